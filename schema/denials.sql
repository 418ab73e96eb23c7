-- The denial log, which each instance gathers in memory and adds to the table.

CREATE FUNCTION pglimit.log_denials_v2(
    p_lock_timeout text, p_minutes timestamptz[], p_keys text[], p_workspaces text[], p_policies text[], p_apps text[],
    p_shadow boolean[], p_limits bigint[], p_denied bigint[], OUT written integer)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true), set_config('lock_timeout', p_lock_timeout, true);
    INSERT INTO pglimit.denials AS d (minute, key, workspace, policy, app, shadow, max_requests, denied)
    SELECT * FROM unnest(p_minutes, p_keys, p_workspaces, p_policies, p_apps, p_shadow, p_limits, p_denied)
    ORDER BY 1, 2, 3, 4, 5, 6
    ON CONFLICT (key, minute, policy, workspace, shadow, app) DO UPDATE
    SET denied = d.denied + excluded.denied, max_requests = excluded.max_requests;
    GET DIAGNOSTICS written = ROW_COUNT;
END $$;
