-- Which limits a key, a workspace or a plan has, as far as the database can know.

-- Returns the limit for the next request, assuming that it comes with the same plan and
-- limit as the last. That is not certain if the subject's recent callers have different
-- limits, or if there are none and the application could pass a limit that holds.
CREATE FUNCTION pglimit.current_limit(
    p_key text, p_workspace text, p_plan text, p pglimit.policies,
    OUT max_requests bigint, OUT source text, OUT override_id bigint, OUT certain boolean)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_now       timestamptz := pglimit.clock();
    v_key       text        := CASE p.per WHEN 'key' THEN p_key END;
    v_last_plan text;
BEGIN
    -- An override that holds against the highest limit that the application can pass holds against any.
    SELECT l.*, true INTO max_requests, source, override_id, certain
    FROM pglimit.limit_in_force(v_key, p_workspace, p_plan, p.name, pglimit.highest_limit(), NULL, v_now) AS l;
    IF override_id IS NOT NULL THEN
        RETURN;
    END IF;

    SELECT l.*, min(l.max_requests) OVER () = max(l.max_requests) OVER () INTO max_requests, source, override_id, certain
    FROM (SELECT c.plan, c.plan_limit, max(c.seen_at) AS seen_at
          FROM pglimit.recent_callers(p_key, p_workspace, p_plan, p.per) AS c WHERE c.policy = p.name GROUP BY 1, 2) AS c,
         pglimit.limit_in_force(v_key, p_workspace, coalesce(p_plan, c.plan), p.name, c.plan_limit, p.max_requests, v_now) AS l
    ORDER BY c.seen_at DESC LIMIT 1;
    IF FOUND THEN
        RETURN;
    END IF;

    -- A counter under another policy may show the key's plan.
    v_last_plan := CASE WHEN p_plan IS NULL THEN pglimit.last_plan(p_key) END;
    IF v_last_plan IS NOT NULL THEN
        SELECT * INTO max_requests, source, override_id, certain FROM pglimit.current_limit(p_key, p_workspace, v_last_plan, p);
    ELSE
        SELECT l.*, false INTO max_requests, source, override_id, certain
        FROM pglimit.limit_in_force(v_key, p_workspace, p_plan, p.name, NULL, p.max_requests, v_now) AS l;
    END IF;
END $$;

CREATE FUNCTION pglimit.limits_for(key text DEFAULT NULL, workspace text DEFAULT NULL, plan text DEFAULT NULL)
RETURNS TABLE (policy text, per text, max_requests bigint, window_seconds integer, source text,
               expires_at timestamptz, reason text, enforced boolean, period text, certain boolean)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_now       timestamptz    := pglimit.clock();
    v_key       text           := pglimit.stored_name(key);
    v_workspace text           := coalesce(pglimit.stored_name(workspace), pglimit.last_workspace(v_key));
    v_plan      text           := pglimit.stored_name(plan);
    v_block     pglimit.blocks := pglimit.longest_block(v_key, v_workspace, v_now);
BEGIN
    IF v_key IS NULL AND v_workspace IS NULL THEN
        PERFORM pglimit.read_override_subject(NULL, NULL, v_plan);
        IF NOT (EXISTS (SELECT FROM pglimit.overrides o WHERE o.plan = v_plan) OR pglimit.has_recent_traffic(NULL, NULL, v_plan)) THEN
            RAISE WARNING 'plan "%" has no override and no recent traffic', v_plan USING HINT = 'Check the spelling: letter case matters.';
        END IF;
    ELSIF v_workspace IS NULL THEN
        RAISE NOTICE 'no workspace is known for key "%", so workspace overrides and blocks are left out', v_key
            USING HINT = 'If it has a workspace or a plan, pass those too: pglimit.limits_for(key, workspace, plan).';
    END IF;

    IF v_block.id IS NOT NULL THEN
        RETURN QUERY
        SELECT p.name, p.per, 0::bigint, p.window_seconds, CASE WHEN v_block.key IS NULL THEN 'workspace block' ELSE 'key block' END,
               v_block.expires_at, v_block.reason, true, p.period, true
        FROM pglimit.policies p ORDER BY p.name;
        RETURN;
    END IF;

    RETURN QUERY
    SELECT p.name, p.per, l.max_requests, p.window_seconds, l.source, o.expires_at, o.reason,
           NOT (p.shadow OR pglimit.is_suspended(p, v_now)), p.period, l.certain
    FROM pglimit.policies p
    CROSS JOIN pglimit.current_limit(v_key, v_workspace, v_plan, p) AS l
    LEFT JOIN pglimit.overrides o ON o.id = l.override_id
    ORDER BY p.name;
END $$;
COMMENT ON FUNCTION pglimit.limits_for IS 'The limit in force under each policy, and its source, for a key, a workspace or a plan. Where certain is false, the application may pass another.';
