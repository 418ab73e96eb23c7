-- Suspensions, under which a policy counts without denying.

CREATE FUNCTION pglimit.record_suspension() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO pglimit.override_history (change_id, action, policy, old_expires_at, new_expires_at)
    VALUES (pglimit.current_change(), CASE WHEN NOT OLD.suspended THEN 'insert' WHEN NEW.suspended THEN 'update' ELSE 'delete' END,
            OLD.name, OLD.suspended_until, NEW.suspended_until);
    RETURN NULL;
END $$;

CREATE TRIGGER record AFTER UPDATE ON pglimit.policies
FOR EACH ROW WHEN ((OLD.suspended, OLD.suspended_until) IS DISTINCT FROM (NEW.suspended, NEW.suspended_until))
EXECUTE FUNCTION pglimit.record_suspension();
