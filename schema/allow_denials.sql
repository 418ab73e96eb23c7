-- The denial log of pglimit.allow.
--
-- A row of the log is shared with other callers and with the Go instances, so a transaction
-- must not hold it while it stays open. A denial therefore only passes through the table
-- pending_denials, whose deferred trigger adds it to the log when the transaction commits.

CREATE FUNCTION pglimit.minute_of(p_at timestamptz) RETURNS timestamptz
LANGUAGE sql IMMUTABLE
RETURN date_bin('1 minute', p_at, timestamptz 'epoch');

CREATE FUNCTION pglimit.log_at_commit(
    p_at timestamptz, p_key text, p_workspace text, p_policy text, p_app text, p_shadow boolean, p_limit bigint)
RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_row tid;
BEGIN
    INSERT INTO pglimit.pending_denials (minute, key, workspace, policy, app, shadow, max_requests)
    VALUES (pglimit.minute_of(p_at), coalesce(p_key, ''), coalesce(p_workspace, ''), p_policy, coalesce(p_app, ''), p_shadow, p_limit)
    RETURNING ctid INTO v_row;
    -- The trigger fires for a deleted row too.
    DELETE FROM pglimit.pending_denials WHERE ctid = v_row;
END $$;

-- Once a minute has 1,000 rows, further keys are counted together, as each instance does
-- with its own. A denial whose row stays locked is not logged, rather than fail the commit.
CREATE FUNCTION pglimit.log_pending_denial() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off
SET lock_timeout = '100ms' AS $$
BEGIN
    UPDATE pglimit.denials d SET denied = d.denied + 1, max_requests = NEW.max_requests
    WHERE d.key = NEW.key AND d.minute = NEW.minute
      AND (d.policy, d.workspace, d.shadow, d.app) = (NEW.policy, NEW.workspace, NEW.shadow, NEW.app);
    IF FOUND THEN
        RETURN NULL;
    ELSIF EXISTS (SELECT FROM pglimit.denials d WHERE d.minute = NEW.minute OFFSET 999) THEN
        SELECT '(others)', '', '' INTO NEW.key, NEW.workspace, NEW.app;
    END IF;
    INSERT INTO pglimit.denials AS d (minute, key, workspace, policy, app, shadow, max_requests, denied)
    VALUES (NEW.minute, NEW.key, NEW.workspace, NEW.policy, NEW.app, NEW.shadow, NEW.max_requests, 1)
    ON CONFLICT (key, minute, policy, workspace, shadow, app) DO UPDATE
    SET denied = d.denied + 1, max_requests = excluded.max_requests;
    RETURN NULL;
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER log AFTER INSERT ON pglimit.pending_denials DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION pglimit.log_pending_denial();
