-- What the algorithms' fast paths share.
--
-- A fast path is one statement for a batch of requests that are merged by counter. It spends
-- from each counter of its algorithm that holds the whole cost, returns a row for each of
-- those in no particular order, and leaves the others to decide_v2.
--
-- The caller passes the limits that it knows from its copy of the overrides, and leaves out
-- requests that are blocked. So nothing is spent unless that copy is current.

CREATE TYPE pglimit.spent AS (
    decided_at timestamptz, version bigint, suspended text[], waited interval,
    key text, meter text, max_requests bigint, remaining bigint, resets_at timestamptz,
    generation bigint, total bigint, state bigint[]);

-- The batch's counters of one algorithm that have a limit, in order. The planner inlines this function.
CREATE FUNCTION pglimit.batch_rows(
    p_algorithm text, p_meters text[], p_algorithms text[], p_spans interval[],
    p_keys text[], p_meter_of integer[], p_workspaces text[], p_plans text[], p_plan_limits bigint[], p_max_requests bigint[], p_costs bigint[])
RETURNS TABLE (key text, meter text, m integer, span interval, workspace text, plan text, plan_limit bigint, max_requests bigint, cost bigint)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT d.key, p_meters[d.m], d.m, p_spans[d.m], d.workspace, d.plan, d.plan_limit, d.max_requests, d.cost
    FROM (SELECT unnest(p_keys), unnest(p_meter_of), unnest(p_workspaces), unnest(p_plans), unnest(p_plan_limits),
                 unnest(p_max_requests), unnest(p_costs)) AS d (key, m, workspace, plan, plan_limit, max_requests, cost)
    WHERE p_algorithms[d.m] = p_algorithm AND d.max_requests IS NOT NULL;
END;

-- Joins the table's rows to the counters of a batch. With a plain = on the key, the planner
-- may walk the whole index once its statistics have seen a tiny table. ANY leaves it only the look-up.
CREATE FUNCTION pglimit.is_counter(p_row_key text, p_row_meter text, p_key text, p_meter text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN p_row_key COLLATE "C" = ANY (ARRAY[p_key]) AND p_row_meter COLLATE "C" = p_meter;

-- Whether the fast path may change this row. It reads the clock before it waits for
-- the row's lock, so the row can be newer than its time.
CREATE FUNCTION pglimit.suits_fast_path(c pglimit.counters, p_at timestamptz) RETURNS boolean
LANGUAGE sql STABLE
RETURN c.newest_at <= p_at AND pglimit.is_in_place(c.revision);

-- The values, one for each counter, with NULL for those that have a reset pending.
CREATE FUNCTION pglimit.without_resets(p_meters text[], p_keys text[], p_meter_of integer[], p_values bigint[])
RETURNS bigint[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN (SELECT r.id FROM pglimit.resets r WHERE (r.key, r.meter) = (d.key, p_meters[d.m]) LIMIT 1) IS NULL
                    THEN d.value END
        FROM (SELECT unnest(p_keys), unnest(p_meter_of), unnest(p_values)) AS d (key, m, value));
END $$;

-- Whether the limits that the caller has passed need limits_to_spend_under. Most calls are spared it.
CREATE FUNCTION pglimit.needs_look_ups(p_call pglimit.call, p_copy_version bigint, p_copy_times tstzrange, p_known bigint[])
RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (p_call).has_resets OR NOT pglimit.copy_is_current(p_call, p_copy_version, p_copy_times) OR array_position(p_known, NULL) > 0;

-- The limit in force for each counter, or NULL for one that the fast path must leave out.
CREATE FUNCTION pglimit.limits_to_spend_under(
    p_call pglimit.call, p_copy_version bigint, p_copy_times tstzrange,
    p_meters text[], p_policies text[], p_per_key boolean[], p_limits bigint[],
    p_keys text[], p_meter_of integer[], p_workspaces text[], p_plans text[], p_plan_limits bigint[], p_known bigint[])
RETURNS bigint[]
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pglimit.copy_is_current(p_call, p_copy_version, p_copy_times) THEN
        RETURN NULL;
    ELSIF array_position(p_known, NULL) > 0 THEN
        p_known := pglimit.limits_in_force(p_policies, p_per_key, p_limits, p_keys, p_meter_of, NULL,
                                           p_workspaces, p_plans, p_plan_limits, p_known, p_call.began_at);
    END IF;
    RETURN CASE WHEN p_call.has_resets THEN pglimit.without_resets(p_meters, p_keys, p_meter_of, p_known) ELSE p_known END;
END $$;
