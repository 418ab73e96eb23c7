-- Which of a caller's limits is in force: the key's override, its workspace's, the
-- caller's plan, or the policy's. A temporary override comes before a standing one.

-- The planner inlines this function, so it costs a decision two index probes.
CREATE FUNCTION pglimit.limit_in_force(
    p_key text, p_workspace text, p_policy text, p_plan_limit bigint, p_policy_limit bigint, p_at timestamptz)
RETURNS TABLE (max_requests bigint, source text, override_id bigint)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT coalesce(of_key.max_requests, of_workspace.max_requests, p_plan_limit, p_policy_limit),
           CASE WHEN of_key.id       IS NOT NULL THEN 'key override'
                WHEN of_workspace.id IS NOT NULL THEN 'workspace override'
                WHEN p_plan_limit    IS NOT NULL THEN 'plan'
                ELSE 'policy' END,
           coalesce(of_key.id, of_workspace.id)
    FROM (SELECT) AS one_row
    LEFT JOIN (
        SELECT o.id, o.max_requests FROM pglimit.overrides o
        WHERE o.key = p_key AND o.policy = p_policy AND (o.expires_at IS NULL OR o.expires_at > p_at)
        ORDER BY o.expires_at IS NULL LIMIT 1
    ) AS of_key ON true
    LEFT JOIN (
        SELECT o.id, o.max_requests FROM pglimit.overrides o
        WHERE o.workspace = p_workspace AND o.policy = p_policy AND (o.expires_at IS NULL OR o.expires_at > p_at)
        ORDER BY o.expires_at IS NULL LIMIT 1
    ) AS of_workspace ON true;
END;
