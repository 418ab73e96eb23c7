-- A burst is a fixed window of its own. It is open from its first request, and then
-- stays closed for one window of its policy, which is the rest of its span.

CREATE FUNCTION pglimit.burst_is_closed(burst pglimit.counters, p_policy_span interval, p_at timestamptz) RETURNS boolean
LANGUAGE sql STABLE
RETURN pglimit.is_released(burst.window_start, burst.span - p_policy_span, p_at)
       AND NOT pglimit.is_released(burst.window_start, burst.span, p_at);

-- What a key under the terms t can draw from the burst.
CREATE FUNCTION pglimit.burst_left(burst pglimit.counters, t pglimit.terms, p_factor integer, p_at timestamptz) RETURNS bigint
LANGUAGE sql STABLE
RETURN CASE WHEN pglimit.burst_is_closed(burst, t.span, p_at) THEN 0
            ELSE (p_factor - 1) * t.max_requests - pglimit.fixed_used(burst, p_at) END;

-- A burst belongs to no one key, so its row keeps no limit and no workspace.
CREATE FUNCTION pglimit.burst_terms(burst pglimit.counters) RETURNS pglimit.terms
LANGUAGE sql STABLE
RETURN ROW('fixed', burst.span, NULL, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL)::pglimit.terms;

-- The positions, in order, of the bursts whose keys could run out in this batch.
-- Leaving the others unlocked keeps a workspace's keys out of each other's way.
CREATE FUNCTION pglimit.needed_bursts(
    p_counters pglimit.counters[], p_terms pglimit.terms[], p_counter_of integer[], p_burst_of integer[], p_costs bigint[])
RETURNS integer[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT d.burst
        FROM (SELECT d.*, sum(greatest(d.cost, 1)) OVER (PARTITION BY d.counter) AS demand
              FROM unnest(p_counter_of, p_burst_of, p_costs) WITH ORDINALITY AS d (counter, burst, cost, item)) AS d
        WHERE d.burst > 0 AND (p_counters[d.counter]).count + d.demand > (p_terms[d.item]).max_requests
        ORDER BY d.burst);
END $$;
