-- The table of policies, which is for people. Decisions read only suspensions from
-- it, because each call carries its policy's definition.

CREATE FUNCTION pglimit.definition(p pglimit.policies) RETURNS jsonb
LANGUAGE sql STABLE
RETURN jsonb_strip_nulls(to_jsonb(p) - '{name,suspended,suspended_until,conflicts_with}'::text[]);

-- Records that an instance, which started p_uptime ago, uses these definitions, given by
-- name. Each instance that has traffic calls it every minute. Returns the names that have
-- had two definitions in use for 15 minutes. A row that someone is editing is left
-- for the next call, so that no open transaction can hold up a deploy.
CREATE FUNCTION pglimit.declare_v2(p_lock_timeout text, p_definitions jsonb, p_uptime interval) RETURNS TABLE (conflict text)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET jit = off AS $$
DECLARE
    v_now    timestamptz := pglimit.clock();
    v_unused timestamptz := v_now - interval '3 minutes';
    v_shown  pglimit.policies;
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true), set_config('lock_timeout', p_lock_timeout, true);

    INSERT INTO pglimit.declarations AS d (name, definition, started_at, first_seen_at, last_seen_at)
    SELECT mine.key, mine.value, clock_timestamp() - p_uptime, v_now, v_now
    FROM jsonb_each(p_definitions) AS mine
    WHERE NOT EXISTS (SELECT FROM pglimit.declarations d
                      WHERE d.name = mine.key AND d.definition = mine.value AND p_uptime > '30 seconds'
                        AND d.last_seen_at BETWEEN v_now - interval '30 seconds' AND v_now)
    ORDER BY mine.key COLLATE "C"
    ON CONFLICT (name, definition) DO UPDATE
    SET started_at    = CASE WHEN d.last_seen_at < v_unused THEN excluded.started_at ELSE greatest(d.started_at, excluded.started_at) END,
        first_seen_at = CASE WHEN d.last_seen_at < v_unused THEN v_now ELSE d.first_seen_at END,
        last_seen_at  = v_now;

    DELETE FROM pglimit.declarations
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM pglimit.declarations WHERE last_seen_at < v_unused FOR UPDATE SKIP LOCKED));

    PERFORM pglimit.tidy_suspensions(v_now);

    FOR v_shown IN
        SELECT shown.*
        FROM (SELECT DISTINCT ON (name) * FROM pglimit.declarations
              WHERE p_definitions ? name AND last_seen_at >= v_unused ORDER BY name, started_at DESC) AS newest,
             jsonb_populate_record(NULL::pglimit.policies, newest.definition || jsonb_build_object(
                 'name', newest.name, 'suspended', false, 'conflicts_with',
                 (SELECT other.definition FROM pglimit.declarations other
                  WHERE other.name = newest.name AND other.definition <> newest.definition AND other.last_seen_at >= v_unused
                    AND least(other.last_seen_at, newest.last_seen_at) - greatest(other.first_seen_at, newest.first_seen_at) >= '15 minutes'
                  ORDER BY other.started_at DESC LIMIT 1))) AS shown
        ORDER BY newest.name
    LOOP
        PERFORM pglimit.show_policy(v_shown);
        IF v_shown.conflicts_with IS NOT NULL THEN
            conflict := v_shown.name;
            RETURN NEXT;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pglimit.show_policy(n pglimit.policies) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pglimit.policies p WHERE p.name = n.name) THEN
        INSERT INTO pglimit.policies VALUES (n.*) ON CONFLICT DO NOTHING;
        RETURN;
    END IF;
    UPDATE pglimit.policies
    SET (max_requests, window_seconds, algorithm, per, per_app, burst_factor, burst_seconds, shadow,
         capacity, lockout_seconds, period, unit, conflicts_with)
      = (n.max_requests, n.window_seconds, n.algorithm, n.per, n.per_app, n.burst_factor, n.burst_seconds, n.shadow,
         n.capacity, n.lockout_seconds, n.period, n.unit, n.conflicts_with)
    WHERE name = (SELECT p.name FROM pglimit.policies p
                  WHERE p.name = n.name
                    AND (pglimit.definition(p), p.conflicts_with) IS DISTINCT FROM (pglimit.definition(n), n.conflicts_with)
                  FOR NO KEY UPDATE SKIP LOCKED);
END $$;

-- A definition that no instance has declared would be shown by the views, and enforced by nobody.
CREATE FUNCTION pglimit.check_policy() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (NEW.name, pglimit.definition(NEW)) <> (OLD.name, pglimit.definition(OLD))
       AND NOT EXISTS (SELECT FROM pglimit.declarations d WHERE d.name = NEW.name AND d.definition = pglimit.definition(NEW)) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('policy "%s" is defined in the application''s code, so editing it here would change no decision', OLD.name),
            HINT    = 'Change it in the code, or give a key, workspace or plan its own limit with pglimit.set_limit. Only suspensions can be edited.';
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER check_policy BEFORE UPDATE ON pglimit.policies
FOR EACH ROW EXECUTE FUNCTION pglimit.check_policy();
