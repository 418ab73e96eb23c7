-- Prepares the transaction. Every setting made here ends with it.
DO $$
DECLARE
    v_owner name := (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = 'pglimit.counters'::regclass);
BEGIN
    -- These settings change how the text of the next statements is read.
    SET LOCAL standard_conforming_strings = on;
    SET LOCAL array_nulls = on;

    -- New objects belong to the owner of the old ones, whoever migrates.
    PERFORM set_config('pglimit.migrating_role', current_setting('role'), true);
    IF v_owner <> current_user THEN
        PERFORM set_config('role', v_owner, true);
    END IF;

    -- This lock blocks no query. Waiting for it makes autovacuum give way, which the
    -- short waits for the stronger locks would not.
    SET LOCAL lock_timeout = '30s';
    EXECUTE format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE', (
        SELECT string_agg(oid::regclass::text, ', ' ORDER BY relname) FROM pg_class
        WHERE relnamespace = 'pglimit'::regnamespace AND relkind = 'r' AND relname <> 'idempotency_keys'));
END $$;
