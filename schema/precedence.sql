-- Which of a caller's limits is in force, and whether the caller is blocked.
--
-- Overrides rank in this order: the key's, its workspace's, its plan's, and for each of
-- these the temporary one before the standing one. After them come the limit that the
-- application passed and the policy's. The first that is not "at least" is the base.
-- The "at least" overrides that rank before it are floors, and the highest of all holds.
--
-- An entry is an override as the array {rank, max_requests, id}, so that arrays sort by rank.

-- Returns the highest floor if that is above the base, or else the base. p_base is
-- NULL if no override is the base, and p_default is then the limit to exceed.
CREATE FUNCTION pglimit.highest_entry(p_floors bigint[], p_base bigint[], p_default bigint) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_highest bigint[] := p_base;
    v_floor   bigint[];
BEGIN
    FOREACH v_floor SLICE 1 IN ARRAY p_floors LOOP
        IF (p_base IS NULL OR v_floor[1] < p_base[1]) AND v_floor[2] > coalesce(v_highest[2], p_default, -1) THEN
            v_highest := v_floor;
        END IF;
    END LOOP;
    RETURN v_highest;
END $$;

-- The planner inlines this function, so it costs a decision one index probe for each kind of subject.
CREATE FUNCTION pglimit.limit_in_force(
    p_key text, p_workspace text, p_plan text, p_policy text, p_plan_limit bigint, p_policy_limit bigint, p_at timestamptz)
RETURNS TABLE (max_requests bigint, source text, override_id bigint)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT coalesce(entry[2], p_plan_limit, p_policy_limit),
           coalesce(('{key override,workspace override,plan override}'::text[])[entry[1] / 2],
                    CASE WHEN p_plan_limit IS NULL THEN 'policy' ELSE 'plan' END),
           entry[3]
    FROM (SELECT CASE WHEN floors IS NULL THEN base
                      ELSE pglimit.highest_entry(floors, base, coalesce(p_plan_limit, p_policy_limit)) END AS entry
          FROM (SELECT min(entry) FILTER (WHERE NOT at_least) AS base, array_agg(entry) FILTER (WHERE at_least) AS floors
                FROM (SELECT ARRAY[o.rank + (o.expires_at IS NULL)::integer, o.max_requests, o.id] AS entry, o.at_least
                      FROM (SELECT 2::bigint AS rank, * FROM pglimit.overrides WHERE key = p_key
                            UNION ALL
                            SELECT 4::bigint, * FROM pglimit.overrides WHERE workspace = p_workspace
                            UNION ALL
                            SELECT 6::bigint, * FROM pglimit.overrides WHERE plan = p_plan) AS o
                      WHERE o.policy = p_policy AND (o.expires_at IS NULL OR o.expires_at > p_at)) AS live) AS ranked) AS highest;
END;

-- Returns exactly one row. The planner inlines this function too.
CREATE FUNCTION pglimit.block_in_force(p_key text, p_workspace text, p_at timestamptz) RETURNS TABLE (blocked boolean)
LANGUAGE sql STABLE
BEGIN ATOMIC
    -- EXISTS could become a hash of the whole table, built anew for each call.
    SELECT (SELECT true
            FROM (SELECT expires_at FROM pglimit.blocks WHERE key = p_key
                  UNION ALL
                  SELECT expires_at FROM pglimit.blocks WHERE workspace = p_workspace) AS b
            WHERE b.expires_at IS NULL OR b.expires_at > p_at
            LIMIT 1) IS NOT NULL;
END;

CREATE FUNCTION pglimit.is_suspended(p pglimit.policies, p_at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN p.suspended AND (p.suspended_until IS NULL OR p.suspended_until > p_at);
