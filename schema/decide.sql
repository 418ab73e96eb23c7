-- The general path, which takes any decision: the edge of a limit, a burst, a block, a
-- spilled counter, a peek. It locks the counters and then the bursts, only then reads
-- the clock, walks through the requests, and writes what was spent.

-- Decides requests one after another, each all or nothing. A request is a run of
-- items, one for each of its policies, and each item gets a numbered row with a verdict:
--   fits     the counter holds the cost
--   burst    the counter does not, but the workspace's burst does
--   over     neither does
--   never    the cost is above the capacity
--   blocked  the request's key or workspace is blocked, so the row says nothing else
--   busy     someone else has locked one of the request's counters, so nothing is decided
--   zone     this server does not know the request's time zone, so nothing is decided
-- A cost of 0 spends nothing, but needs room for 1. p_mode is as for take_counters.
--
-- A caller whose copy of the overrides shows none of the requests to be blocked passes that
-- copy's version, and the limits that it knows. They count only if the copy is current.
CREATE FUNCTION pglimit.decide_v2(
    p_lock_timeout text, p_clean_version bigint, p_turn integer, p_turn_timeout text, p_mode text,
    -- for each meter
    p_meters text[], p_policies text[], p_per_key boolean[], p_spans interval[], p_limits bigint[], p_capacities bigint[],
    p_algorithms text[], p_lockouts interval[], p_shadow boolean[], p_burst_factors integer[],
    -- for each counter, of which the last p_bursts are bursts
    p_keys text[], p_meter_of integer[], p_bursts integer,
    -- for each item; a burst of 0 is none
    p_counter_of integer[], p_burst_of integer[], p_workspaces text[], p_plans text[], p_plan_limits bigint[], p_costs bigint[],
    p_holders bigint[], p_zones text[], p_anchors timestamptz[],
    -- for each request, its key and its last item
    p_request_keys text[], p_ends integer[],
    p_copy_version bigint DEFAULT NULL, p_copy_times tstzrange DEFAULT NULL, p_max_requests bigint[] DEFAULT NULL)
RETURNS TABLE (decided_at timestamptz, version bigint, suspended text[], waited interval,
               item integer, verdict text, max_count bigint, remaining bigint, resets_at timestamptz,
               generation bigint, total bigint, state bigint[], burst_state bigint[], spilled boolean, locker bigint)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_call     pglimit.call       := pglimit.begin_call(p_lock_timeout, p_clean_version, NULL, NULL);
    v_counters pglimit.counters[] := pglimit.blank_counters(p_meters, p_spans, p_keys, p_meter_of);
    v_own      integer            := cardinality(p_keys) - p_bursts;
    v_changed  boolean[]          := array_fill(false, ARRAY[cardinality(p_keys)]);
    v_first    integer            := 1;
    v_last     integer;
    v_taken    pglimit.counters[];
    v_needed   integer[];
    v_terms    pglimit.terms[];
    v_verdicts text[];
    v_used     bigint[];
    v_busy     integer; -- the position of a counter that was skipped
    v_blocked  boolean[]; -- at each request's last item
    v_admitted boolean;
    v_bad_zone boolean;
    v_served   pglimit.quota_delta[];
    t          pglimit.terms;
    c          pglimit.counters;
    burst      pglimit.counters;
    k          integer; -- the position of c
    b          integer; -- the position of burst
BEGIN
    version   := v_call.version;
    suspended := v_call.suspended;

    -- What needs no lock comes first, because a crowd waits for all that follows its turn.
    decided_at := v_call.began_at;
    IF NOT pglimit.copy_is_current(v_call, p_copy_version, p_copy_times) THEN
        p_max_requests := ARRAY[NULL::bigint];
        FOR v_last IN
            SELECT d.last FROM (SELECT unnest(p_request_keys), unnest(p_ends)) AS d (key, last),
                               pglimit.block_in_force(d.key, p_workspaces[d.last], decided_at) AS block
            WHERE block.blocked
        LOOP
            v_blocked[v_last] := true;
        END LOOP;
    END IF;
    IF array_position(p_max_requests, NULL) > 0 THEN
        p_max_requests := pglimit.limits_in_force(p_policies, p_per_key, p_limits, p_keys, p_meter_of, p_counter_of,
                                                  p_workspaces, p_plans, p_plan_limits, p_max_requests, decided_at);
    END IF;
    v_terms := ARRAY(
        SELECT ROW(p_algorithms[its.m], p_spans[its.m], p_lockouts[its.m], d.max_requests,
                   pglimit.capacity(p_algorithms[its.m], d.max_requests, p_limits[its.m], p_capacities[its.m]),
                   d.workspace, d.plan, d.plan_limit, d.holder, d.zone, d.anchor)::pglimit.terms
        FROM (SELECT unnest(p_counter_of), unnest(p_max_requests), unnest(p_workspaces), unnest(p_plans), unnest(p_plan_limits),
                     unnest(p_holders), unnest(p_zones), unnest(p_anchors))
             AS d (counter, max_requests, workspace, plan, plan_limit, holder, zone, anchor),
             LATERAL (SELECT p_meter_of[d.counter]) AS its (m));

    -- Lock.
    waited     := pglimit.take_turn(p_turn, p_turn_timeout);
    v_counters := pglimit.take_counters(v_counters[:v_own], p_mode, v_call) || v_counters[v_own + 1:];
    decided_at := pglimit.clock();
    IF p_bursts > 0 THEN
        v_needed := pglimit.needed_bursts(v_counters, v_terms, p_counter_of, p_burst_of, p_costs);
        IF v_needed <> '{}' THEN
            v_taken := pglimit.take_counters(ARRAY(SELECT v_counters[n] FROM unnest(v_needed) AS n), p_mode, v_call);
            FOR n IN 1 .. cardinality(v_needed) LOOP
                v_counters[v_needed[n]] := v_taken[n];
            END LOOP;
            decided_at := pglimit.clock();
        END IF;
    END IF;

    FOREACH v_last IN ARRAY p_ends LOOP
        IF v_blocked[v_last] THEN
            verdict := 'blocked';
            FOR i IN v_first .. v_last LOOP
                item := i;
                RETURN NEXT;
            END LOOP;
            v_first := v_last + 1;
            CONTINUE;
        END IF;

        -- Judge. Only a shadow may say "over" or "never" of an admitted request.
        v_busy     := NULL;
        v_admitted := true;
        v_bad_zone := false;
        FOR i IN v_first .. v_last LOOP
            k := p_counter_of[i];
            c := v_counters[k];
            t := v_terms[i];
            IF t.algorithm = 'quota' AND c.key IS NOT NULL THEN
                v_bad_zone := NOT pglimit.is_zone(t.zone);
                EXIT WHEN v_bad_zone;
                c := pglimit.quota_opened(c, t, decided_at);
                -- A lost counter that was read from the record is stored even for a denial, so that usage shows it.
                IF c.count > 0 AND c.window_start <> (v_counters[k]).window_start THEN
                    v_counters[k] := c;
                    v_changed[k]  := true;
                END IF;
            ELSIF c.newest_at > decided_at THEN
                c := pglimit.rewound(c, decided_at);
                v_counters[k] := c;
                v_changed[k]  := true;
            END IF;
            v_used[i] := pglimit.used(c, t, decided_at);
            IF v_used[i] + greatest(p_costs[i], 1) <= t.capacity AND c.key IS NOT NULL THEN
                v_verdicts[i] := 'fits';
                CONTINUE;
            END IF;

            b := p_burst_of[i];
            IF c.key IS NULL THEN
                v_busy := k;
            ELSIF greatest(p_costs[i], 1) > t.capacity THEN
                v_verdicts[i] := 'never';
            ELSIF b = 0 THEN
                v_verdicts[i] := 'over';
            ELSIF (v_counters[b]).key IS NULL THEN
                v_busy := b;
            ELSE
                IF (v_counters[b]).newest_at > decided_at THEN
                    v_counters[b] := pglimit.rewound(v_counters[b], decided_at);
                    v_changed[b]  := true;
                END IF;
                v_verdicts[i] := CASE WHEN greatest(p_costs[i], 1) <= pglimit.burst_left(v_counters[b], t, p_burst_factors[p_meter_of[k]], decided_at)
                                      THEN 'burst' ELSE 'over' END;
            END IF;
            v_admitted := v_admitted AND v_busy IS NULL
                AND (v_verdicts[i] = 'burst' OR p_shadow[p_meter_of[k]] OR (p_policies[p_meter_of[k]] = ANY (suspended)) IS TRUE);
        END LOOP;

        FOR i IN v_first .. v_last LOOP
            item := i;
            IF v_busy IS NOT NULL OR v_bad_zone THEN
                verdict := CASE WHEN v_bad_zone THEN 'zone' ELSE 'busy' END;
                locker  := pglimit.locker(v_counters, p_meters, p_keys, p_meter_of, ARRAY[p_counter_of[i], p_burst_of[i]]);
                RETURN NEXT;
                CONTINUE;
            END IF;
            k       := p_counter_of[i];
            c       := v_counters[k];
            t       := v_terms[i];
            verdict := v_verdicts[i];

            -- Spend. A quota counts all that is served, even as a shadow past its limit.
            IF t.algorithm = 'quota' THEN
                c := pglimit.quota_opened(c, t, decided_at);
                IF v_admitted AND p_mode <> 'peek' THEN
                    c             := pglimit.quota_charged(c, t, p_costs[i]);
                    v_served      := array_append(v_served, pglimit.delta_of(c, p_costs[i], p_costs[i]));
                    v_counters[k] := c;
                    v_changed[k]  := true;
                    v_used[i]     := c.count;
                END IF;
            ELSIF verdict = 'fits' AND v_admitted AND p_mode <> 'peek' AND p_costs[i] > 0 THEN
                c             := pglimit.charged(c, t, p_costs[i], decided_at);
                v_counters[k] := c;
                v_changed[k]  := true;
                v_used[i]     := v_used[i] + p_costs[i];
            END IF;

            -- Describe. A wait is worked out as if there were no burst.
            max_count   := t.max_requests;
            remaining   := t.capacity - v_used[i];
            generation  := c.generation;
            total       := c.total;
            spilled     := NOT pglimit.is_in_place(c.revision);
            state       := CASE WHEN NOT v_admitted OR verdict <> 'fits' OR t.algorithm = 'quota'
                                     OR pglimit.is_half_spent(v_used[i], t.capacity)
                                THEN pglimit.packed(c) END;
            burst_state := NULL;
            IF verdict = 'fits' OR (verdict = 'burst' AND v_admitted) THEN
                resets_at := pglimit.resets_at(c, t, v_used[i], decided_at);
            ELSIF verdict = 'never' THEN
                resets_at := pglimit.window_away(c, t, decided_at);
            ELSE
                resets_at := pglimit.falls_to(c, t, t.capacity - greatest(p_costs[i], 1), decided_at);
            END IF;

            -- Spend from the burst, and describe it.
            IF verdict IN ('burst', 'over') AND p_burst_of[i] > 0 THEN
                b     := p_burst_of[i];
                burst := v_counters[b];
                IF verdict = 'burst' AND v_admitted THEN
                    IF p_mode <> 'peek' AND p_costs[i] > 0 THEN
                        burst         := pglimit.fixed_charged(burst, pglimit.burst_terms(burst), p_costs[i], decided_at);
                        v_counters[b] := burst;
                        v_changed[b]  := true;
                    END IF;
                    remaining  := pglimit.burst_left(burst, t, p_burst_factors[p_meter_of[k]], decided_at);
                    generation := burst.generation;
                END IF;
                burst_state := pglimit.packed(burst);
            END IF;
            RETURN NEXT;
        END LOOP;
        v_first := v_last + 1;
    END LOOP;

    IF p_mode <> 'peek' AND true = ANY (v_changed) THEN
        PERFORM pglimit.write_counters(v_counters, v_changed, v_call.horizon);
    END IF;
    IF v_served IS NOT NULL THEN
        PERFORM pglimit.record_usage(v_served);
    END IF;
END $$;
