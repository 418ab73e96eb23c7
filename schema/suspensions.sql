-- Suspensions, under which a policy counts without denying.

CREATE FUNCTION pglimit.clean_suspension() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NEW.suspended_until IS NOT DISTINCT FROM OLD.suspended_until THEN
        -- An end belongs to its own suspension, and must not cut the next one short.
        IF NOT pglimit.is_suspended(NEW, pglimit.clock()) THEN
            NEW.suspended_until := NULL;
        END IF;
    ELSIF NEW.suspended_until IS NOT NULL THEN
        IF NOT NEW.suspended THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('policy "%s" is not suspended, so suspended_until would do nothing', NEW.name),
                HINT    = 'Set suspended to true in the same statement.';
        END IF;
        PERFORM pglimit.check_expiry('suspended_until', NEW.suspended_until, format('suspension of policy "%s"', NEW.name));
        PERFORM pglimit.confirm_times(ARRAY[NEW.suspended_until]);
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER clean BEFORE UPDATE OF suspended, suspended_until ON pglimit.policies
FOR EACH ROW EXECUTE FUNCTION pglimit.clean_suspension();

CREATE FUNCTION pglimit.record_suspension() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_was boolean := pglimit.is_suspended(OLD, pglimit.clock());
BEGIN
    IF v_was OR NEW.suspended THEN
        INSERT INTO pglimit.override_history (change_id, action, policy, old_expires_at, new_expires_at)
        VALUES (pglimit.current_change(), CASE WHEN NOT v_was THEN 'insert' WHEN NEW.suspended THEN 'update' ELSE 'delete' END,
                OLD.name, CASE WHEN v_was THEN OLD.suspended_until END, NEW.suspended_until);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER record AFTER UPDATE ON pglimit.policies
FOR EACH ROW WHEN ((OLD.suspended, OLD.suspended_until) IS DISTINCT FROM (NEW.suspended, NEW.suspended_until))
EXECUTE FUNCTION pglimit.record_suspension();
CREATE TRIGGER record_delete AFTER DELETE ON pglimit.policies
FOR EACH ROW EXECUTE FUNCTION pglimit.record_suspension();

-- Makes the table show that expired suspensions are over. No decision depends on it.
CREATE FUNCTION pglimit.tidy_suspensions(p_at timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pglimit.policies SET suspended = false
    WHERE name = ANY (ARRAY(SELECT name FROM pglimit.policies WHERE suspended AND suspended_until <= p_at FOR NO KEY UPDATE SKIP LOCKED));
END $$;

-- Reverses one step of the history, or returns false if the suspension has been changed since.
CREATE FUNCTION pglimit.undo_suspension_step(h pglimit.override_history) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    v_now     timestamptz := pglimit.clock();
    v_restore boolean     := pglimit.found_in_force(h, v_now);
    p         pglimit.policies;
BEGIN
    SELECT * INTO p FROM pglimit.policies WHERE name = h.policy FOR NO KEY UPDATE;
    IF pglimit.is_suspended(p, v_now) <> pglimit.leaves_in_force(h, v_now)
       OR pglimit.is_suspended(p, v_now) AND p.suspended_until IS DISTINCT FROM h.new_expires_at
       OR pglimit.is_superseded(h, v_now) THEN
        RETURN false;
    END IF;
    UPDATE pglimit.policies SET suspended = v_restore, suspended_until = CASE WHEN v_restore THEN h.old_expires_at END
    WHERE name = h.policy;
    RETURN true;
END $$;
