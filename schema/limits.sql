-- Reading and changing one key's or one workspace's limits.

-- Returns the workspace that came with the key's latest request. Only the application knows the current one.
CREATE FUNCTION pglimit.last_workspace(p_key text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT c.workspace FROM pglimit.counters c, pglimit.parse_meter(c.meter) AS m
         WHERE c.key = p_key AND m.per = 'key' AND c.workspace IS NOT NULL ORDER BY c.newest_at DESC LIMIT 1),
        (SELECT nullif(d.workspace, '') FROM pglimit.denials d WHERE d.key = p_key ORDER BY d.minute DESC LIMIT 1));
END $$;

-- Returns the limit for the next request, assuming that it comes with the same plan limit as the last.
CREATE FUNCTION pglimit.current_limit(
    p_key text, p_workspace text, p pglimit.policies, OUT max_requests bigint, OUT source text, OUT override_id bigint)
LANGUAGE plpgsql AS $$
DECLARE
    v_now  timestamptz := pglimit.clock();
    v_key  text        := CASE p.per WHEN 'key' THEN p_key END;
    v_name text        := CASE p.per WHEN 'key' THEN p_key ELSE p_workspace END;
    v_plan pglimit.counters.plan_limit%TYPE;
BEGIN
    SELECT c.plan_limit INTO v_plan FROM pglimit.counters c, pglimit.parse_meter(c.meter) AS m
    WHERE c.key = v_name AND (m.policy, m.per) = (p.name, p.per) ORDER BY c.newest_at DESC LIMIT 1;

    SELECT * INTO max_requests, source, override_id
    FROM pglimit.limit_in_force(v_key, p_workspace, NULL, p.name, v_plan, p.max_requests, v_now);
END $$;

CREATE FUNCTION pglimit.limits_for(key text DEFAULT NULL, workspace text DEFAULT NULL)
RETURNS TABLE (policy text, per text, max_requests bigint, window_seconds integer, source text,
               expires_at timestamptz, reason text, enforced boolean)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_key       text := pglimit.stored_name(key);
    v_workspace text := coalesce(pglimit.stored_name(workspace), pglimit.last_workspace(v_key));
BEGIN
    IF v_workspace IS NULL THEN
        PERFORM pglimit.read_subject(v_key, NULL);
        RAISE NOTICE 'no workspace is known for key "%", so workspace overrides are left out', v_key
            USING HINT = 'If it has one, pass that too: pglimit.limits_for(key, workspace).';
    END IF;

    RETURN QUERY
    SELECT p.name, p.per, l.max_requests, p.window_seconds, l.source, o.expires_at, o.reason, NOT (p.shadow OR p.suspended)
    FROM pglimit.policies p
    CROSS JOIN pglimit.current_limit(v_key, v_workspace, p) AS l
    LEFT JOIN pglimit.overrides o ON o.id = l.override_id
    ORDER BY p.name;
END $$;
COMMENT ON FUNCTION pglimit.limits_for IS 'The limit in force under each policy, and its source, for a key, a workspace, or a key in a workspace.';

CREATE TYPE pglimit.limit_change AS (
    key text, workspace text, policy text, old_limit bigint, new_limit bigint, source text, expires_at timestamptz);
COMMENT ON TYPE pglimit.limit_change IS 'The limit in force before and after an edit, where it now comes from, and the expiry that was set.';

-- Adds a subject's standing or temporary override, or replaces the one it has.
CREATE FUNCTION pglimit.put_override(
    p_key text, p_workspace text, p_policy text, p_max_requests bigint, p_expires_at timestamptz, p_reason text)
RETURNS pglimit.limit_change
LANGUAGE plpgsql
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_subject   record           := pglimit.read_subject(p_key, p_workspace);
    v_policy    pglimit.policies := pglimit.read_policy(p_policy);
    v_workspace text             := coalesce(v_subject.workspace, pglimit.last_workspace(v_subject.key));
    v_old       record           := pglimit.current_limit(v_subject.key, v_workspace, v_policy);
    v_new       record;
    v_id        bigint;
BEGIN
    -- ON CONFLICT names one index, and keys and workspaces have one each.
    IF v_subject.key IS NOT NULL THEN
        INSERT INTO pglimit.overrides (key, policy, max_requests, expires_at, reason)
        VALUES (v_subject.key, v_policy.name, p_max_requests, p_expires_at, p_reason)
        ON CONFLICT (key, policy, (expires_at IS NULL)) WHERE key IS NOT NULL DO UPDATE
        SET (max_requests, expires_at, reason) = (excluded.max_requests, excluded.expires_at, excluded.reason)
        RETURNING id INTO v_id;
    ELSE
        INSERT INTO pglimit.overrides (workspace, policy, max_requests, expires_at, reason)
        VALUES (v_subject.workspace, v_policy.name, p_max_requests, p_expires_at, p_reason)
        ON CONFLICT (workspace, policy, (expires_at IS NULL)) WHERE workspace IS NOT NULL DO UPDATE
        SET (max_requests, expires_at, reason) = (excluded.max_requests, excluded.expires_at, excluded.reason)
        RETURNING id INTO v_id;
    END IF;

    v_new := pglimit.current_limit(v_subject.key, v_workspace, v_policy);
    IF v_new.override_id <> v_id THEN
        RAISE WARNING 'the new limit of % is outranked by its temporary override of %, until %',
            pglimit.subject_in_words(v_subject.key, v_subject.workspace), v_new.max_requests,
            (SELECT pglimit.time_in_words(o.expires_at) FROM pglimit.overrides o WHERE o.id = v_new.override_id)
            USING HINT = 'To end that one now, call pglimit.clear_limit with kind => ''temporary''.';
    END IF;
    RETURN (v_subject.key, v_subject.workspace, v_policy.name::text, v_old.max_requests, v_new.max_requests, v_new.source, p_expires_at);
END $$;

-- Reports whether a key or a workspace has a counter or a denial. Each query names
-- one column, and repeats the condition of its partial index, so that it can use it.
CREATE FUNCTION pglimit.has_recent_traffic(p_key text, p_workspace text) RETURNS boolean
LANGUAGE plpgsql STABLE
SET enable_seqscan = off
SET enable_bitmapscan = off
SET jit = off AS $$
BEGIN
    IF p_key IS NOT NULL THEN
        RETURN EXISTS (SELECT FROM pglimit.counters c, pglimit.parse_meter(c.meter) AS m WHERE c.key = p_key AND m.per = 'key')
            OR EXISTS (SELECT FROM pglimit.denials d WHERE d.key = p_key);
    END IF;
    RETURN EXISTS (SELECT FROM pglimit.counters c WHERE c.workspace = p_workspace)
        OR EXISTS (SELECT FROM pglimit.denials d WHERE d.workspace = p_workspace AND d.workspace <> '');
END $$;

-- Warns when a new limit may have no effect: the name may be misspelt, the policy
-- may not be enforced, or a workspace's keys may have overrides of their own.
CREATE FUNCTION pglimit.warn_of_no_effect(p_change pglimit.limit_change) RETURNS void
LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_now       timestamptz := pglimit.clock();
    v_outranked text[];
BEGIN
    IF NOT pglimit.has_recent_traffic(p_change.key, p_change.workspace) THEN
        RAISE WARNING '% has no recent traffic', pglimit.subject_in_words(p_change.key, p_change.workspace)
            USING HINT = 'The limit is set. Check the spelling: letter case matters, a key goes by its ID, never its secret, '
                         'and a workspace is passed as workspace => ''name''.';
    END IF;

    IF EXISTS (SELECT FROM pglimit.policies p WHERE p.name = p_change.policy AND (p.shadow OR p.suspended)) THEN
        RAISE WARNING 'policy "%" is a shadow or suspended, so it denies nothing', p_change.policy;
    END IF;

    -- Without MATERIALIZED, the planner may read the whole primary key to get the keys in order.
    v_outranked := ARRAY(
        WITH members AS MATERIALIZED (SELECT c.key FROM pglimit.counters c WHERE c.workspace = p_change.workspace)
        SELECT DISTINCT m.key
        FROM members m, pglimit.limit_in_force(m.key, NULL, NULL, p_change.policy, NULL, NULL, v_now) AS l
        WHERE l.source = 'key override'
        ORDER BY 1 LIMIT 20);
    IF v_outranked <> '{}' THEN
        RAISE WARNING 'the new limit of workspace "%" is outranked for keys with an override of their own, such as %',
            p_change.workspace, array_to_string(v_outranked, ', ')
            USING HINT = 'Remove those with pglimit.clear_limit.';
    END IF;
END $$;

-- expires_at takes any type, so that a quoted time arrives as it was typed,
-- rather than as the session's date style and zone would read it.
CREATE FUNCTION pglimit.set_limit(
    key text DEFAULT NULL, max_requests bigint DEFAULT NULL, policy text DEFAULT NULL,
    expires_at anycompatible DEFAULT NULL::text, reason text DEFAULT NULL, workspace text DEFAULT NULL)
RETURNS SETOF pglimit.limit_change
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET datestyle = ISO
SET lock_timeout = '2s' AS $$
DECLARE
    v_change pglimit.limit_change;
BEGIN
    v_change := pglimit.put_override(key, workspace, policy, max_requests, pglimit.read_expiry(format('%s', expires_at), NULL), reason);
    PERFORM pglimit.warn_of_no_effect(v_change);
    RETURN NEXT v_change;
END $$;
COMMENT ON FUNCTION pglimit.set_limit IS 'Sets the standing override of a key or a workspace, or with expires_at its temporary one. Returns the old and the new limit.';

CREATE FUNCTION pglimit.clear_limit(
    key text DEFAULT NULL, policy text DEFAULT NULL, kind text DEFAULT 'both', workspace text DEFAULT NULL)
RETURNS SETOF pglimit.limit_change
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET lock_timeout = '2s' AS $$
DECLARE
    v_subject   record           := pglimit.read_subject(key, workspace);
    v_policy    pglimit.policies := pglimit.read_policy(policy);
    v_kind      text             := lower(pglimit.trimmed(kind) COLLATE "C");
    v_workspace text             := coalesce(v_subject.workspace, pglimit.last_workspace(v_subject.key));
    v_old       record           := pglimit.current_limit(v_subject.key, v_workspace, v_policy);
BEGIN
    IF v_kind IS NULL OR v_kind NOT IN ('standing', 'temporary', 'both') THEN
        RAISE invalid_parameter_value USING MESSAGE = format('kind is %L, must be standing, temporary or both', kind);
    END IF;

    DELETE FROM pglimit.overrides o
    WHERE (o.key = v_subject.key OR o.workspace = v_subject.workspace) AND o.policy = v_policy.name
      AND v_kind IN ('both', CASE WHEN o.expires_at IS NULL THEN 'standing' ELSE 'temporary' END);
    IF NOT FOUND THEN
        RAISE WARNING '% has no % to clear under policy "%"', pglimit.subject_in_words(v_subject.key, v_subject.workspace),
            concat_ws(' ', nullif(v_kind, 'both'), 'override'), v_policy.name;
    END IF;

    RETURN QUERY
    SELECT v_subject.key, v_subject.workspace, v_policy.name, v_old.max_requests, l.max_requests, l.source, NULL::timestamptz
    FROM pglimit.current_limit(v_subject.key, v_workspace, v_policy) AS l;
END $$;
COMMENT ON FUNCTION pglimit.clear_limit IS 'Deletes the standing override of a key or a workspace, its temporary one, or both. Returns the old and the new limit.';
