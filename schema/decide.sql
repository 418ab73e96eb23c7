-- Any decision: several policies, the edge of a limit, a burst, a peek.
-- Lock the counters, then the bursts, only then read the clock, walk the
-- requests, and write what was spent. The arrays work as in spend_v1.

-- A burst is a fixed window that outlasts its policy's by the time for which it
-- is open. This is what a key with p_limit can draw from it at p_at.
CREATE FUNCTION pglimit.burst_left(
    burst pglimit.counters, p_policy_span interval, p_factor integer, p_limit integer, p_at timestamptz) RETURNS bigint
LANGUAGE sql STABLE
RETURN CASE WHEN NOT pglimit.is_released(burst.window_start, burst.span, p_at)
                 AND pglimit.is_released(burst.window_start, burst.span - p_policy_span, p_at) THEN 0
            ELSE (p_factor - 1)::bigint * p_limit - pglimit.used(burst, p_at) END;

-- What one limit says of a cost. burst is NULL if there is none to draw on.
--   fits   the counter holds it
--   burst  the counter does not, but the workspace's burst does
--   over   neither does
--   never  the cost is above the limit
CREATE FUNCTION pglimit.verdict(
    c pglimit.counters, burst pglimit.counters, p_factor integer, p_limit integer, p_cost bigint, p_at timestamptz) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN p_cost > p_limit THEN 'never'
            WHEN pglimit.used(c, p_at) + p_cost <= p_limit THEN 'fits'
            WHEN burst.key IS NULL THEN 'over'
            WHEN p_cost <= pglimit.burst_left(burst, c.span, p_factor, p_limit, p_at) THEN 'burst'
            ELSE 'over' END;

-- When a cost that does not fit will, as if there were no burst.
CREATE FUNCTION pglimit.wait_ends_at(c pglimit.counters, p_limit integer, p_cost bigint, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN p_cost > p_limit THEN p_at + c.span ELSE pglimit.falls_to(c, p_limit - p_cost) END;

-- Until when time alone changes nothing about a limit: it frees something then,
-- or the next burst can open.
CREATE FUNCTION pglimit.stands_until(c pglimit.counters, burst pglimit.counters, p_limit integer, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN least(pglimit.resets_at(c, p_limit, p_at),
             CASE WHEN NOT pglimit.is_released(burst.window_start, burst.span, p_at) THEN burst.window_start + burst.span END);

-- The positions, in order, of the bursts whose keys could run out in this batch.
-- Leaving the others unlocked keeps a workspace's keys out of each other's way.
CREATE FUNCTION pglimit.needed_bursts(
    p_counters pglimit.counters[], p_counter_of integer[], p_burst_of integer[], p_costs bigint[], p_limits integer[])
RETURNS integer[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT d.burst
        FROM (SELECT d.*, sum(d.cost) OVER (PARTITION BY d.counter) AS demand
              FROM unnest(p_counter_of, p_burst_of, p_costs, p_limits) AS d (counter, burst, cost, max_requests)) AS d
        WHERE d.burst > 0 AND (p_counters[d.counter]).count + d.demand > d.max_requests
        ORDER BY d.burst);
END $$;

-- Decides requests one after another, each all or nothing. A request is a run of
-- charges, one for each of its policies, and each charge gets a row. Where someone
-- else holds one of a request's counters, its verdicts are "busy" and nothing is
-- decided. p_mode is as for take_counters.
CREATE FUNCTION pglimit.decide_v1(
    p_lock_timeout text,
    -- for each meter
    p_meters text[], p_policies text[], p_per_key boolean[], p_spans interval[], p_rolling boolean[], p_limits integer[],
    p_shadow boolean[], p_burst_factors integer[],
    -- for each counter, of which the last p_bursts are bursts
    p_keys text[], p_meter_of integer[], p_bursts integer,
    -- for each charge; a burst of 0 is none
    p_counter_of integer[], p_burst_of integer[], p_workspaces text[], p_plan_limits integer[], p_costs bigint[],
    -- for each request, its last charge
    p_ends integer[],
    p_mode text)
RETURNS TABLE (decided_at timestamptz, suspended text[],
               verdict text, max_count integer, remaining bigint, resets_at timestamptz, stands_until timestamptz)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_own      integer   := cardinality(p_keys) - p_bursts;
    v_changed  boolean[] := array_fill(false, ARRAY[cardinality(p_keys)]);
    v_first    integer   := 1;
    v_last     integer;
    v_counters pglimit.counters[];
    v_taken    pglimit.counters[];
    v_needed   integer[];
    v_limits   integer[];
    v_verdicts text[];
    v_busy     boolean;
    v_admitted boolean;
    c          pglimit.counters;
    burst      pglimit.counters;
    k          integer; -- c's position
    b          integer; -- burst's
    m          integer; -- their policy's meter
BEGIN
    suspended := pglimit.begin_call(p_lock_timeout);

    -- Lock.
    v_counters := ARRAY(SELECT pglimit.blank_counter(d.key, p_meters[d.meter], p_spans[d.meter], p_rolling[d.meter])
                        FROM (SELECT unnest(p_keys), unnest(p_meter_of)) AS d (key, meter));
    v_counters := pglimit.take_counters(v_counters[:v_own], p_mode) || v_counters[v_own + 1:];
    decided_at := pglimit.clock();
    v_limits   := ARRAY(
        SELECT l.max_requests
        FROM (SELECT unnest(p_counter_of), unnest(p_workspaces), unnest(p_plan_limits)) AS d (counter, workspace, plan_limit),
             LATERAL (SELECT p_keys[d.counter], p_meter_of[d.counter]) AS its (key, meter),
             pglimit.limit_in_force(CASE WHEN p_per_key[its.meter] THEN its.key END, d.workspace,
                                    p_policies[its.meter], d.plan_limit, p_limits[its.meter], decided_at) AS l);
    IF p_bursts > 0 THEN
        v_needed := pglimit.needed_bursts(v_counters, p_counter_of, p_burst_of, p_costs, v_limits);
    END IF;
    IF v_needed <> '{}' THEN
        v_taken := pglimit.take_counters(ARRAY(SELECT v_counters[n] FROM unnest(v_needed) AS n), p_mode);
        FOR n IN 1 .. cardinality(v_needed) LOOP
            v_counters[v_needed[n]] := v_taken[n];
        END LOOP;
        decided_at := pglimit.clock();
    END IF;
    FOR n IN 1 .. cardinality(v_counters) LOOP
        IF (v_counters[n]).newest_at > decided_at THEN
            v_counters[n] := pglimit.rewound(v_counters[n], decided_at);
            v_changed[n]  := true;
        END IF;
    END LOOP;

    FOREACH v_last IN ARRAY p_ends LOOP
        -- Judge: only a shadow may say "over" or "never" of an admitted request.
        v_busy     := false;
        v_admitted := true;
        FOR i IN v_first .. v_last LOOP
            k := p_counter_of[i];  b     := p_burst_of[i];  m := p_meter_of[k];
            c := v_counters[k];    burst := v_counters[b];
            v_verdicts[i] := pglimit.verdict(c, burst, p_burst_factors[m], v_limits[i], p_costs[i], decided_at);
            IF v_verdicts[i] <> 'fits' THEN
                v_busy     := v_busy OR c.key IS NULL OR (b > 0 AND burst.key IS NULL);
                v_admitted := v_admitted AND (v_verdicts[i] = 'burst' OR p_shadow[m] OR (p_policies[m] = ANY (suspended)) IS TRUE);
            END IF;
        END LOOP;

        FOR i IN v_first .. v_last LOOP
            k := p_counter_of[i];  b     := p_burst_of[i];
            c := v_counters[k];    burst := v_counters[b];
            verdict   := CASE WHEN v_busy THEN 'busy' ELSE v_verdicts[i] END;
            max_count := v_limits[i];

            -- Spend.
            IF NOT v_admitted OR p_mode = 'peek' THEN
                NULL;
            ELSIF verdict = 'fits' THEN
                c.workspace    := p_workspaces[i];
                c.plan_limit   := p_plan_limits[i];
                c.max_requests := max_count;
                c              := pglimit.charged(c, decided_at, p_costs[i]);
                v_counters[k]  := c;
                v_changed[k]   := true;
            ELSIF verdict = 'burst' THEN
                burst         := pglimit.charged(burst, decided_at, p_costs[i]);
                v_counters[b] := burst;
                v_changed[b]  := true;
            END IF;

            -- Describe.
            IF verdict = 'burst' AND v_admitted THEN
                remaining := pglimit.burst_left(burst, c.span, p_burst_factors[p_meter_of[k]], max_count, decided_at);
            ELSE
                remaining := max_count - pglimit.used(c, decided_at);
            END IF;
            IF verdict = 'fits' OR (verdict = 'burst' AND v_admitted) THEN
                resets_at := pglimit.resets_at(c, max_count, decided_at);
            ELSE
                resets_at := pglimit.wait_ends_at(c, max_count, p_costs[i], decided_at);
            END IF;
            IF v_admitted THEN
                stands_until := NULL;
            ELSE
                stands_until := pglimit.stands_until(c, burst, max_count, decided_at);
            END IF;
            RETURN NEXT;
        END LOOP;
        v_first := v_last + 1;
    END LOOP;

    IF p_mode <> 'peek' AND true = ANY (v_changed) THEN
        PERFORM pglimit.write_counters(v_counters, v_changed);
    END IF;
END $$;
