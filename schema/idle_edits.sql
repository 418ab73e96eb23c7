-- An edit that is left uncommitted ends by itself.

-- A forgotten transaction locks nothing that a decision needs, but it keeps
-- PostgreSQL from pruning the counters. A timeout that the session has stays.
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
CREATE TRIGGER bound_idle_time AFTER UPDATE OF suspended ON pglimit.policies
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.bound_idle_time();
CREATE TRIGGER bound_idle_time AFTER INSERT ON pglimit.resets
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.bound_idle_time();
