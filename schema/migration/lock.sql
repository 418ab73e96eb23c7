-- Locks the views and tables whose names match a pattern.
-- Decisions queue behind a lock that is being waited for,
-- so each attempt is short, and a failed one releases all that it took.
-- The order is that of the queries: outer views, inner views, and then policies, which
-- a decision reads first. idempotency_keys is left alone, because requests keep it
-- locked for as long as their handlers run.
DO $$
DECLARE
    v_relations regclass[] := ARRAY(
        SELECT oid FROM pg_class
        WHERE relnamespace = 'pglimit'::regnamespace AND relkind IN ('r', 'v') AND pg_has_role(relowner, 'USAGE')
          AND relname <> 'idempotency_keys' AND relname !~ '^migration_' AND relname ~ '{{.}}'
        ORDER BY relkind = 'r', relname <> 'policies', oid DESC);
    -- LOCK TABLE on a view would also lock its tables, out of order. This ALTER changes nothing, and locks the view alone.
    v_locks text := (
        SELECT string_agg(CASE relkind WHEN 'v' THEN format('ALTER VIEW %s OWNER TO %s', relation, relowner::regrole)
                                       ELSE format('LOCK TABLE %s IN ACCESS EXCLUSIVE MODE', relation) END, '; ' ORDER BY n)
        FROM unnest(v_relations) WITH ORDINALITY AS r (relation, n) JOIN pg_class ON oid = relation);
BEGIN
    SET LOCAL lock_timeout = '100ms';
    FOR attempt IN 1 .. 20 LOOP
        BEGIN
            EXECUTE v_locks;
            SET LOCAL lock_timeout = '2s';
            RETURN;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(0.4);
        END;
    END LOOP;
    RAISE lock_not_available USING MESSAGE = format(
        'pglimit''s tables stayed in use for 10 seconds, as they do during a backup or an open transaction. '
        'Migrate again when that has ended. These processes hold locks on them: %s',
        (SELECT string_agg(DISTINCT pid::text, ', ') FROM pg_locks
         WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
           AND relation = ANY (v_relations) AND pid <> pg_backend_pid()));
END $$;
