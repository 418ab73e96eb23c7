-- The history of overrides, and undoing a change. Blocks and suspensions share both.

-- Returns this transaction's row in changes, which it adds on the first call.
CREATE FUNCTION pglimit.current_change() RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_xact xid8 := pg_current_xact_id();
    v_id   bigint;
BEGIN
    SELECT id INTO v_id FROM pglimit.changes WHERE (xact, began_at) = (v_xact, transaction_timestamp());
    IF NOT FOUND THEN
        INSERT INTO pglimit.changes (xact, began_at) VALUES (v_xact, transaction_timestamp()) RETURNING id INTO v_id;
    END IF;
    RETURN v_id;
END $$;

CREATE FUNCTION pglimit.record_step(p_action text, p_old pglimit.overrides, p_new pglimit.overrides) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_either pglimit.overrides := coalesce(p_new, p_old);
BEGIN
    INSERT INTO pglimit.override_history (change_id, action, override_id, key, workspace, plan, policy,
        old_max_requests, new_max_requests, old_at_least, new_at_least, old_expires_at, new_expires_at, old_reason, new_reason)
    VALUES (pglimit.current_change(), p_action, v_either.id, v_either.key, v_either.workspace, v_either.plan, v_either.policy,
        p_old.max_requests, p_new.max_requests, p_old.at_least, p_new.at_least, p_old.expires_at, p_new.expires_at, p_old.reason, p_new.reason);
END $$;

CREATE FUNCTION pglimit.record_override() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pglimit.is_restoring() THEN
        RETURN NULL;
    ELSIF TG_OP = 'TRUNCATE' THEN
        PERFORM pglimit.record_step('delete', o, NULL) FROM pglimit.overrides o;
    ELSIF TG_OP = 'UPDATE' AND (OLD.key, OLD.workspace, OLD.plan, OLD.policy) IS DISTINCT FROM (NEW.key, NEW.workspace, NEW.plan, NEW.policy) THEN
        PERFORM pglimit.record_step('delete', OLD, NULL);
        PERFORM pglimit.record_step('insert', NULL, NEW);
    ELSIF OLD IS DISTINCT FROM NEW THEN
        PERFORM pglimit.record_step(lower(TG_OP COLLATE "C"), OLD, NEW);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER record AFTER INSERT OR UPDATE OR DELETE ON pglimit.overrides
FOR EACH ROW EXECUTE FUNCTION pglimit.record_override();
CREATE TRIGGER record_truncate BEFORE TRUNCATE ON pglimit.overrides
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.record_override();

-- Whether what the step left behind would still be in force at this time.
CREATE FUNCTION pglimit.leaves_in_force(h pglimit.override_history, p_at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN h.action <> 'delete' AND coalesce(h.new_expires_at > p_at, true);

-- Whether what the step found would be. Undo brings nothing else back.
CREATE FUNCTION pglimit.found_in_force(h pglimit.override_history, p_at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN h.action <> 'insert' AND coalesce(h.old_expires_at > p_at, true);

-- Of the override, block or suspension that h changed, returns the step that had given it its
-- values before the step p_before, or NULL. What undo has brought back counts as the earlier step's.
CREATE FUNCTION pglimit.origin_before(h pglimit.override_history, p_before bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(s.restores, s.step) FROM pglimit.override_history s
            WHERE coalesce(s.key, s.workspace, s.plan, s.policy) = coalesce(h.key, h.workspace, h.plan, h.policy) AND s.step < p_before
              AND (s.key, s.workspace, s.plan, s.policy, s.override_id) IS NOT DISTINCT FROM (h.key, h.workspace, h.plan, h.policy, h.override_id)
            ORDER BY s.step DESC LIMIT 1);
END $$;

-- Whether a later step has replaced what this one would have in force, even if with the same values.
CREATE FUNCTION pglimit.is_superseded(h pglimit.override_history, p_at timestamptz) RETURNS boolean
LANGUAGE sql STABLE
RETURN pglimit.leaves_in_force(h, p_at) AND pglimit.origin_before(h, 9e18::bigint) <> coalesce(h.restores, h.step);

-- Reverses one step, or returns false if the override has been changed since.
-- Steps from before at_least existed have NULL there.
CREATE FUNCTION pglimit.undo_override_step(h pglimit.override_history) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := pglimit.clock();
    o     pglimit.overrides;
BEGIN
    SELECT * INTO o FROM pglimit.overrides WHERE id = h.override_id FOR UPDATE;
    IF FOUND AND (o.key, o.workspace, o.plan, o.policy, o.max_requests, o.at_least, o.expires_at, o.reason) IS DISTINCT FROM
                 (h.key, h.workspace, h.plan, h.policy, h.new_max_requests, h.new_at_least IS TRUE, h.new_expires_at, h.new_reason)
       OR NOT FOUND AND pglimit.leaves_in_force(h, v_now) OR pglimit.is_superseded(h, v_now) THEN
        RETURN false;
    ELSIF pglimit.found_in_force(h, v_now) THEN
        INSERT INTO pglimit.overrides (id, key, workspace, plan, policy, max_requests, at_least, expires_at, reason)
        VALUES (h.override_id, h.key, h.workspace, h.plan, h.policy, h.old_max_requests, h.old_at_least IS TRUE, h.old_expires_at, h.old_reason)
        ON CONFLICT (id) DO UPDATE
        SET (max_requests, at_least, expires_at, reason) = (excluded.max_requests, excluded.at_least, excluded.expires_at, excluded.reason);
    ELSE
        DELETE FROM pglimit.overrides WHERE id = o.id;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION pglimit.undo(change_id bigint) RETURNS SETOF pglimit.override_history
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET lock_timeout = '2s' AS $$
DECLARE
    v_change bigint := pglimit.current_change();
    v_before bigint := (SELECT coalesce(max(s.step), 0) FROM pglimit.override_history s WHERE s.change_id = v_change);
    v_last   bigint := v_before;
    v_clear  boolean;
    h        pglimit.override_history;
    later    pglimit.override_history;
BEGIN
    BEGIN
        FOR h IN SELECT * FROM pglimit.override_history s WHERE s.change_id = undo.change_id ORDER BY s.step DESC LOOP
            v_clear := CASE h.kind WHEN 'override'   THEN pglimit.undo_override_step(h)
                                   WHEN 'block'      THEN pglimit.undo_block_step(h)
                                   WHEN 'suspension' THEN pglimit.undo_suspension_step(h) END;
            EXIT WHEN NOT v_clear;
            WITH added AS (
                UPDATE pglimit.override_history s SET restores = pglimit.origin_before(h, h.step)
                WHERE s.change_id = v_change AND s.step > v_last RETURNING s.step
            )
            SELECT coalesce(max(added.step), v_last) INTO v_last FROM added;
        END LOOP;
    EXCEPTION WHEN unique_violation THEN
        v_clear := false;
    END;

    IF v_clear IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('there is no change %s', coalesce(change_id::text, 'to undo')),
            HINT    = 'Take a change_id from pglimit.override_history.';
    ELSIF NOT v_clear THEN
        SELECT * INTO later FROM pglimit.override_history s
        WHERE (s.key, s.workspace, s.plan, s.policy) IS NOT DISTINCT FROM (h.key, h.workspace, h.plan, h.policy) AND s.step > h.step
        ORDER BY s.change_id = v_change, s.step DESC LIMIT 1;
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('nothing was undone: %s has since changed %s, in change %s', later.changed_by,
                             concat_ws(' of ', CASE WHEN h.kind <> 'override' THEN 'the ' || h.kind END, 'policy "' || h.policy || '"',
                                       pglimit.override_subject_in_words(h.key, h.workspace, h.plan)),
                             later.change_id),
            HINT    = 'Undo the later change first, or make the edit that you want yourself.';
    END IF;

    RETURN QUERY SELECT * FROM pglimit.override_history s WHERE s.change_id = v_change AND s.step > v_before ORDER BY s.step;
    IF NOT FOUND THEN
        RAISE WARNING 'nothing was undone: the edits of change % have expired', change_id;
    END IF;
END $$;
COMMENT ON FUNCTION pglimit.undo IS 'Reverses all that one transaction did to overrides, blocks and suspensions, or nothing if one has changed since. Returns its own steps.';
