-- Triggers that check and tidy every edit of an override, however it is made.

-- Reports whether the schema's owner is loading a dump into overrides, blocks or resets. Those rows were
-- checked when they were written, may have expired since, and come with their own
-- history, so the triggers let them through unchanged. A dump is recognized by two
-- settings that pg_dump puts at its top, and by the form of its statements.
CREATE FUNCTION pglimit.is_restoring() RETURNS boolean
LANGUAGE plpgsql STABLE
SET standard_conforming_strings = on AS $$
BEGIN
    IF current_setting('check_function_bodies')::boolean OR current_setting('row_security')::boolean THEN
        RETURN false;
    END IF;
    -- The triggers run as the owner, so current_user names the owner here.
    RETURN pg_has_role(session_user, current_user, 'MEMBER')
       AND current_query() ~ '(COPY|INSERT INTO) "?pglimit"?\."?(overrides|blocks|resets)"? (\("?id"?,|OVERRIDING|VALUES)';
END $$;

-- Checks an override and brings it into its stored form. Sequential scans are off
-- because a plan cached for an empty table would scan it for each row of a bulk load.
CREATE FUNCTION pglimit.clean_override() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_now    timestamptz := pglimit.clock();
    v_policy pglimit.policies;
BEGIN
    IF pglimit.is_restoring() THEN
        RETURN NEW;
    END IF;

    -- A table editor sends NULL for an empty id, and an id that the sequence has not
    -- reached would collide with a later one. Both are replaced.
    IF TG_OP = 'INSERT' AND (NEW.id <= pg_sequence_last_value('pglimit.overrides_id_seq')) IS NOT TRUE THEN
        NEW.id := nextval('pglimit.overrides_id_seq');
    ELSIF TG_OP = 'UPDATE' AND NEW.id IS DISTINCT FROM OLD.id THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('the id of override %s cannot change', OLD.id),
            HINT    = 'The history refers to it. Leave that column as it is.';
    END IF;

    SELECT * INTO NEW.key, NEW.workspace, NEW.plan FROM pglimit.read_override_subject(NEW.key, NEW.workspace, NEW.plan);
    NEW.at_least := coalesce(NEW.at_least, false);
    v_policy     := pglimit.read_policy(NEW.policy);
    NEW.policy   := v_policy.name;
    NEW.reason   := pglimit.trimmed(NEW.reason);

    IF NEW.key IS NOT NULL AND v_policy.per = 'workspace' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('policy "%s" counts whole workspaces, so key "%s" cannot have a limit of its own', NEW.policy, NEW.key),
            HINT    = 'Give the key''s workspace instead of the key.';
    ELSIF NEW.max_requests IS NULL OR NEW.max_requests NOT BETWEEN 0 AND pglimit.highest_limit() THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('max_requests is %s, must be from 0 to %s',
                             coalesce(NEW.max_requests::text, 'missing'), pglimit.highest_limit()),
            HINT    = '0 stops the caller, and there is no unlimited. Delete the override to return to the usual limit.';
    ELSIF v_policy.algorithm = 'concurrent' AND NEW.max_requests > pglimit.concurrent_capacity(NEW.max_requests) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('max_requests is %s, but policy "%s" limits work in progress, to at most %s',
                             NEW.max_requests, NEW.policy, pglimit.concurrent_capacity(NEW.max_requests));
    ELSIF (NEW.max_requests, NEW.expires_at) IS DISTINCT FROM (OLD.max_requests, OLD.expires_at) AND NEW.expires_at IS NOT NULL THEN
        PERFORM pglimit.check_expiry('expires_at', NEW.expires_at,
                                     'override of ' || pglimit.override_subject_in_words(NEW.key, NEW.workspace, NEW.plan));
    END IF;

    -- A subject has one temporary override for each policy, so an expired one is deleted first.
    IF NEW.expires_at IS NOT NULL THEN
        DELETE FROM pglimit.overrides o
        WHERE (o.key = NEW.key OR o.workspace = NEW.workspace OR o.plan = NEW.plan) AND o.policy = NEW.policy
          AND o.expires_at <= v_now AND o.id <> NEW.id;
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER clean BEFORE INSERT OR UPDATE ON pglimit.overrides
FOR EACH ROW EXECUTE FUNCTION pglimit.clean_override();

-- Only the expiries that the statement has changed can have been typed in it.
CREATE FUNCTION pglimit.confirm_expiries() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_OP = 'INSERT' THEN
        PERFORM pglimit.confirm_times(ARRAY(SELECT expires_at FROM new_rows));
    ELSE
        PERFORM pglimit.confirm_times(ARRAY(
            SELECT expires_at FROM (SELECT id, expires_at FROM new_rows EXCEPT SELECT id, expires_at FROM old_rows) AS changed));
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER confirm_inserted_expiries AFTER INSERT ON pglimit.overrides REFERENCING NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.confirm_expiries();
CREATE TRIGGER confirm_updated_expiries AFTER UPDATE ON pglimit.overrides REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.confirm_expiries();
