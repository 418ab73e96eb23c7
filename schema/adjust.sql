-- Changes to counters that are never refused: settling a reservation, renewing its
-- places, and Limiter.Reset. The arrays work as in decide_v2.

-- The counter after a reservation's true cost has replaced its estimate.
CREATE FUNCTION pglimit.settled(c pglimit.counters, t pglimit.terms, r pglimit.receipt, p_cost bigint, p_at timestamptz)
RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF p_cost < r.cost THEN
        RETURN pglimit.refunded(c, t, r, r.cost - p_cost, p_at);
    ELSIF c.count >= pglimit.highest_count() AND pglimit.used(c, t, p_at) >= pglimit.highest_count() THEN
        RETURN c;
    END IF;
    RETURN pglimit.charged(c, t, p_cost - r.cost, p_at);
END $$;

-- The fast path for settling any algorithm but a quota. It leaves out a counter that is missing or has spilled.
CREATE FUNCTION pglimit.settle_v2(
    p_lock_timeout text, p_clean_version bigint, p_turn integer, p_turn_timeout text,
    -- for each meter
    p_meters text[], p_spans interval[], p_algorithms text[], p_lockouts interval[],
    -- for each counter
    p_keys text[], p_meter_of integer[], p_workspaces text[], p_plans text[], p_plan_limits bigint[], p_costs bigint[],
    p_holders bigint[], p_max_requests bigint[], p_max_counts bigint[], p_paid bigint[], p_paid_at bigint[],
    p_generations bigint[], p_totals bigint[])
RETURNS TABLE (decided_at timestamptz, version bigint, suspended text[], waited interval, item integer, state bigint[])
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET enable_hashjoin = off
SET enable_mergejoin = off
SET jit = off AS $$
DECLARE
    v_call pglimit.call := pglimit.begin_call(p_lock_timeout, p_clean_version, p_turn, p_turn_timeout);
    v_now  timestamptz  := v_call.began_at;
BEGIN
    IF v_call.has_resets THEN
        p_costs := pglimit.without_resets(p_meters, p_keys, p_meter_of, p_costs);
    END IF;

    -- While the fixed window that paid is open, and has no lock-out, settling only changes its count.
    IF 'fixed' = ALL (p_algorithms) AND coalesce(cardinality(p_lockouts), 0) = 0 THEN
        RETURN QUERY
        UPDATE pglimit.counters c
        SET count    = c.count + d.cost - d.paid,
            padding  = NULL,
            revision = pglimit.next_revision(c.revision, v_call.horizon)
        FROM (SELECT generate_series(1, cardinality(p_keys)), unnest(p_keys), unnest(p_meter_of), unnest(p_costs), unnest(p_paid))
             AS d (i, key, m, cost, paid)
        WHERE pglimit.is_counter(c.key, c.meter, d.key, p_meters[d.m]) AND d.cost IS NOT NULL AND pglimit.suits_fast_path(c, v_now)
          AND c.span = p_spans[d.m] AND c.count < pglimit.highest_count()
          AND pglimit.fixed_still_counts(c, p_generations[d.i], pglimit.time_of(p_paid_at[d.i]), v_now)
        RETURNING v_now, v_call.version, v_call.suspended, v_call.waited, d.i,
                  CASE WHEN pglimit.is_half_spent(c.count, p_max_counts[d.i]) THEN pglimit.packed(c) END;
        RETURN;
    END IF;

    RETURN QUERY
    UPDATE pglimit.counters c
    SET (workspace, plan, span, plan_limit, max_requests, window_start, newest_at, count, total, slots,
         generation, credit, refilled_at, token_parts, capacity) = (
            SELECT (n).workspace, (n).plan, (n).span, (n).plan_limit, (n).max_requests, (n).window_start, (n).newest_at, (n).count,
                   (n).total, (n).slots, (n).generation, (n).credit, (n).refilled_at, (n).token_parts, (n).capacity
            FROM (SELECT pglimit.settled(c,
                      ROW(p_algorithms[d.m], p_spans[d.m], p_lockouts[d.m], p_max_requests[d.i], p_max_counts[d.i],
                          d.workspace, d.plan, d.plan_limit, p_holders[d.i], NULL, NULL),
                      ROW(p_paid[d.i], pglimit.time_of(p_paid_at[d.i]), p_generations[d.i], p_totals[d.i]),
                      d.cost, v_now)
                  OFFSET 0) AS once (n)),
        padding  = NULL,
        revision = pglimit.next_revision(c.revision, v_call.horizon)
    FROM (SELECT generate_series(1, cardinality(p_keys)), unnest(p_keys), unnest(p_meter_of),
                 unnest(p_workspaces), unnest(p_plans), unnest(p_plan_limits), unnest(p_costs))
         AS d (i, key, m, workspace, plan, plan_limit, cost)
    WHERE pglimit.is_counter(c.key, c.meter, d.key, p_meters[d.m]) AND d.cost IS NOT NULL AND pglimit.suits_fast_path(c, v_now)
    RETURNING v_now, v_call.version, v_call.suspended, v_call.waited, d.i,
              CASE WHEN pglimit.is_half_spent(c.count, p_max_counts[d.i]) THEN pglimit.packed(c) END;
END $$;

-- For each counter, when the oldest reservation that the batch settles was paid, or NULL.
CREATE FUNCTION pglimit.earliest_paid(p_actions text[], p_counter_of integer[], p_paid_at bigint[]) RETURNS timestamptz[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_earliest timestamptz[];
    i          integer;
BEGIN
    FOREACH i IN ARRAY array_positions(p_actions, 'settle') LOOP
        v_earliest[p_counter_of[i]] := least(v_earliest[p_counter_of[i]], pglimit.time_of(p_paid_at[i]));
    END LOOP;
    RETURN v_earliest;
END $$;

-- Carries out requests one after another, and returns a numbered row for each item.
-- An item's action is "settle", "renew" or "reset". If someone has locked its counter, the
-- row has a locker, and the whole request is skipped. A skipped reset is queued instead,
-- unless that would have to wait for a new version.
-- A call with a p_write_id does nothing, and returns nothing, if it has been made before.
CREATE FUNCTION pglimit.adjust_v2(
    p_lock_timeout text, p_clean_version bigint, p_turn integer, p_turn_timeout text, p_mode text, p_write_id bigint,
    -- for each meter
    p_meters text[], p_spans interval[], p_algorithms text[], p_lockouts interval[],
    -- for each counter, with the bursts last
    p_keys text[], p_meter_of integer[],
    -- for each item; its burst is 0 unless that paid
    p_actions text[], p_counter_of integer[], p_burst_of integer[], p_workspaces text[], p_plans text[], p_plan_limits bigint[],
    p_costs bigint[], p_holders bigint[], p_zones text[], p_anchors timestamptz[],
    p_max_requests bigint[], p_max_counts bigint[], p_paid bigint[], p_paid_at bigint[], p_generations bigint[], p_totals bigint[],
    -- for each request, its last item
    p_ends integer[])
RETURNS TABLE (decided_at timestamptz, version bigint, suspended text[], waited interval, item integer, state bigint[], locker bigint)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_call     pglimit.call       := pglimit.begin_call(p_lock_timeout, p_clean_version, p_turn, p_turn_timeout);
    v_since    timestamptz[]      := CASE WHEN p_mode = 'skip' THEN pglimit.earliest_paid(p_actions, p_counter_of, p_paid_at) END;
    v_counters pglimit.counters[] := pglimit.take_counters(pglimit.blank_counters(p_meters, p_spans, p_keys, p_meter_of), p_mode, v_call, v_since);
    v_changed  boolean[]          := array_fill(false, ARRAY[cardinality(p_keys)]);
    v_first    integer            := 1;
    v_last     integer;
    v_busy     boolean;
    t          pglimit.terms;
    r          pglimit.receipt;
    c          pglimit.counters;
    k          integer; -- the position of c
    m          integer;
    v_quota    record;
    v_deltas   pglimit.quota_delta[];
BEGIN
    IF p_write_id IS NOT NULL THEN
        INSERT INTO pglimit.late_writes VALUES (p_write_id, pglimit.clock()) ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            RETURN;
        END IF;
    END IF;

    decided_at := pglimit.clock();
    version    := v_call.version;
    suspended  := v_call.suspended;
    waited     := v_call.waited;
    FOR n IN 1 .. cardinality(v_counters) LOOP
        IF (v_counters[n]).newest_at > decided_at THEN
            v_counters[n] := pglimit.rewound(v_counters[n], decided_at);
            v_changed[n]  := true;
        END IF;
    END LOOP;

    FOREACH v_last IN ARRAY p_ends LOOP
        locker := NULL;
        v_busy := p_mode = 'skip'
            AND pglimit.locker(v_counters, p_meters, p_keys, p_meter_of,
                               p_counter_of[v_first:v_last] || p_burst_of[v_first:v_last], v_since) IS NOT NULL;
        IF v_busy AND p_actions[v_first] = 'reset' THEN
            v_busy := NOT pglimit.try_lock_versions();
        END IF;

        FOR i IN v_first .. v_last LOOP
            item  := i;
            state := NULL;
            k     := p_counter_of[i];
            m     := p_meter_of[k];
            IF v_busy THEN
                locker := pglimit.locker(v_counters, p_meters, p_keys, p_meter_of, ARRAY[k, p_burst_of[i]], v_since);
            ELSIF (v_counters[k]).key IS NULL THEN
                INSERT INTO pglimit.resets (key, meter) VALUES (p_keys[k], p_meters[m]);
            ELSE
                t := ROW(p_algorithms[m], p_spans[m], p_lockouts[m], p_max_requests[i], p_max_counts[i],
                         p_workspaces[i], p_plans[i], p_plan_limits[i], p_holders[i], p_zones[i], p_anchors[i]);
                r := ROW(p_paid[i], pglimit.time_of(p_paid_at[i]), p_generations[i], p_totals[i]);

                -- A burst that paid gets the refund, and also takes a higher cost unless it has closed.
                IF p_burst_of[i] > 0 THEN
                    c := v_counters[p_burst_of[i]];
                    IF p_costs[i] < r.cost OR NOT pglimit.burst_is_closed(c, t.span, decided_at) THEN
                        k := p_burst_of[i];
                        t := pglimit.burst_terms(c);
                    END IF;
                END IF;

                c := v_counters[k];
                IF p_actions[i] = 'reset' THEN
                    c := pglimit.reset_counter(c, true, decided_at);
                ELSIF p_actions[i] = 'renew' THEN
                    c := pglimit.concurrent_charged(c, t, r.cost, decided_at);
                ELSIF t.algorithm = 'quota' THEN
                    v_quota  := pglimit.quota_settled(c, t, r, p_costs[i], decided_at);
                    c        := v_quota.counter;
                    v_deltas := array_append(v_deltas, v_quota.delta);
                ELSE
                    c := pglimit.settled(c, t, r, p_costs[i], decided_at);
                END IF;
                v_counters[k] := c;
                v_changed[k]  := true;

                c     := v_counters[p_counter_of[i]];
                state := CASE WHEN t.algorithm = 'quota' OR c.count > 0 AND pglimit.is_half_spent(c.count, p_max_counts[i])
                              THEN pglimit.packed(c) END;
            END IF;
            RETURN NEXT;
        END LOOP;
        v_first := v_last + 1;
    END LOOP;

    PERFORM pglimit.write_counters(v_counters, v_changed, v_call.horizon);
    IF v_deltas IS NOT NULL THEN
        PERFORM pglimit.record_usage(v_deltas);
    END IF;
END $$;
