-- A transaction that edits limits and is then left idle is ended after a minute.

-- A forgotten transaction locks nothing that a decision needs, but it keeps
-- PostgreSQL from pruning old row versions. A session that has its own timeout keeps it.
CREATE FUNCTION pglimit.bound_idle_time() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('idle_in_transaction_session_timeout') = '0' THEN
        SET LOCAL idle_in_transaction_session_timeout = '1min';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER bound_idle_time AFTER INSERT OR UPDATE OR DELETE ON pglimit.overrides
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.bound_idle_time();
CREATE TRIGGER bound_idle_time AFTER UPDATE OF suspended, suspended_until ON pglimit.policies
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.bound_idle_time();
CREATE TRIGGER bound_idle_time AFTER INSERT OR UPDATE OR DELETE ON pglimit.blocks
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.bound_idle_time();
CREATE TRIGGER bound_idle_time AFTER INSERT ON pglimit.resets
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.bound_idle_time();
