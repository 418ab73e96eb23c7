-- The quota. Its counter is a fixed window whose start and span are those of the open
-- period. The counter is also the subject's lock, but it is only a copy: whenever it has no
-- open period, as after TRUNCATE counters, that is read from the record again.
--
-- The fast path locks the counter, but writes only the period's row, where it keeps a running
-- total of its own. The counter's total says how much of that its count includes.

-- The counter with all that the fast path has spent. p_fast_total is NULL if the owner has deleted the period.
CREATE FUNCTION pglimit.with_fast_total(c pglimit.counters, p_fast_total bigint) RETURNS pglimit.counters
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    c.count := CASE WHEN p_fast_total IS NULL THEN 0 ELSE c.count + greatest(p_fast_total - c.total, 0) END;
    c.total := coalesce(p_fast_total, 0);
    RETURN c;
END $$;

-- The same for a counter as it is stored. One that has spilled takes no fast path, so it lacks nothing.
CREATE FUNCTION pglimit.quota_caught_up(c pglimit.counters) RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_fast_total bigint;
BEGIN
    IF pglimit.is_spilled(c.revision) THEN
        RETURN c;
    END IF;
    SELECT q.fast_total INTO v_fast_total FROM pglimit.quota_periods q WHERE (q.key, q.meter, q.period_start) = (c.key, c.meter, c.window_start);
    RETURN pglimit.with_fast_total(c, v_fast_total);
END $$;

-- The counter with the subject's latest recorded period, if it has none that is open itself.
CREATE FUNCTION pglimit.quota_reloaded(c pglimit.counters, p_at timestamptz) RETURNS pglimit.counters
LANGUAGE plpgsql AS $$
DECLARE
    q record;
BEGIN
    IF pglimit.is_released(c.window_start, c.span, p_at) THEN
        SELECT * INTO q FROM pglimit.quota_totals WHERE (key, meter) = (c.key, c.meter) ORDER BY period_start DESC LIMIT 1;
        IF FOUND THEN
            c := pglimit.in_period(c, q.period_start, q.period_end, least(greatest(q.counted, 0), pglimit.highest_count()));
            c.total        := q.fast_total;
            c.workspace    := q.workspace;
            c.plan         := q.plan;
            c.plan_limit   := q.plan_limit;
            c.max_requests := q.max_requests;
        END IF;
    END IF;
    RETURN c;
END $$;

CREATE FUNCTION pglimit.in_period(c pglimit.counters, p_start timestamptz, p_end timestamptz, p_count bigint) RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
BEGIN
    c.window_start := p_start;
    c.newest_at    := p_start;
    c.span         := pglimit.span_of(pglimit.micros(p_end) - pglimit.micros(p_start));
    c.count        := p_count;
    c.total        := 0;
    RETURN c;
END $$;

-- The counter with the period that a request at p_at falls into. Nothing is stored, so a
-- request that is denied opens no period.
CREATE FUNCTION pglimit.quota_opened(c pglimit.counters, t pglimit.terms, p_at timestamptz) RETURNS pglimit.counters
LANGUAGE plpgsql AS $$
DECLARE
    p record;
BEGIN
    IF pglimit.is_released(c.window_start, c.span, p_at) THEN
        c := pglimit.quota_reloaded(c, p_at);
        IF pglimit.is_released(c.window_start, c.span, p_at) THEN
            p := pglimit.new_period(t, c.window_start + c.span, p_at);
            c := pglimit.in_period(c, p.period_start, p.period_end, 0);
        END IF;
    END IF;
    RETURN c;
END $$;

CREATE FUNCTION pglimit.quota_charged(c pglimit.counters, t pglimit.terms, p_cost bigint) RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pglimit.with_state(c, t, c.span, c.window_start, c.newest_at, least(c.count + p_cost, pglimit.highest_count()), c.total);
END $$;

-- The recorded period that holds p_at. Usage from an outage can fall where there is none
-- yet, and then this adds one that fits between its neighbours.
CREATE FUNCTION pglimit.recorded_period(p_key text, p_meter text, t pglimit.terms, p_at timestamptz) RETURNS pglimit.quota_periods
LANGUAGE plpgsql AS $$
DECLARE
    q pglimit.quota_periods;
    p record;
BEGIN
    SELECT * INTO q FROM pglimit.quota_periods WHERE (key, meter) = (p_key, p_meter) AND period_start <= p_at ORDER BY period_start DESC LIMIT 1;
    IF q.period_end > p_at THEN
        RETURN q;
    END IF;

    -- It has been served, so it is recorded even if this server does not know its zone.
    t.zone := CASE WHEN pglimit.is_zone(t.zone) THEN t.zone END;
    p      := pglimit.new_period(t, q.period_end, p_at);
    INSERT INTO pglimit.quota_periods (key, meter, workspace, plan, period_start, period_end, plan_limit, max_requests, used, counted)
    SELECT p_key, p_meter, t.workspace, t.plan, p.period_start, least(p.period_end, min(later.period_start)),
           t.plan_limit, t.max_requests, 0, 0
    FROM pglimit.quota_periods later WHERE (later.key, later.meter) = (p_key, p_meter) AND later.period_start > p_at
    RETURNING * INTO q;
    RETURN q;
END $$;

-- Corrects the period that admitted a request. That changes the room only while the period
-- is open, and a refund gives back none that a reset has given already. A receipt of
-- generation 0 comes from an outage, and suits any.
CREATE FUNCTION pglimit.quota_settled(
    c pglimit.counters, t pglimit.terms, r pglimit.receipt, p_cost bigint, p_at timestamptz,
    OUT counter pglimit.counters, OUT delta pglimit.quota_delta)
LANGUAGE plpgsql AS $$
DECLARE
    v_change bigint := p_cost - r.cost;
    q        pglimit.quota_periods;
BEGIN
    IF r.paid_at < c.window_start OR pglimit.is_released(c.window_start, c.span, greatest(p_at, r.paid_at)) THEN
        q := pglimit.recorded_period(c.key, c.meter, t, r.paid_at);
        c := pglimit.quota_reloaded(c, greatest(p_at, r.paid_at));
        IF q.period_start <> c.window_start OR q.period_end <= p_at THEN
            counter := c;
            delta   := ROW(q.key, q.meter, q.workspace, q.plan, q.period_start, q.period_end, q.plan_limit, q.max_requests,
                           v_change, 0, NOT pglimit.is_in_place(c.revision));
            RETURN;
        END IF;
    END IF;

    counter := c;
    IF v_change > 0 OR r.generation IN (0, c.generation) THEN
        counter.count := least(greatest(c.count + v_change, 0), pglimit.highest_count());
    END IF;
    delta := pglimit.delta_of(counter, v_change, counter.count - c.count);
END $$;

-- A reset gives the room back, and leaves what was used. A period that has ended is left
-- alone, because it has no room to give back and a billing job may have locked it.
CREATE FUNCTION pglimit.quota_reset(c pglimit.counters, p_store boolean, p_at timestamptz) RETURNS pglimit.counters
LANGUAGE plpgsql AS $$
BEGIN
    c := pglimit.quota_reloaded(c, p_at);
    IF p_store AND c.count <> 0 AND NOT pglimit.is_released(c.window_start, c.span, p_at) THEN
        PERFORM pglimit.record_usage(ARRAY[pglimit.delta_of(c, 0, -c.count)]);
    END IF;
    c.count      := 0;
    c.generation := c.generation + 1;
    RETURN c;
END $$;

-- The fast path, for counters whose period is open and whose terms have not changed. Instances keep every
-- quota's state, and packing each would be dear. So total carries the period's start, which is all that they lack.
CREATE FUNCTION pglimit.spend_quota_v2(
    p_lock_timeout text, p_clean_version bigint, p_turn integer, p_turn_timeout text, p_copy_version bigint, p_copy_times tstzrange,
    -- for each meter
    p_meters text[], p_policies text[], p_per_key boolean[], p_spans interval[], p_limits bigint[], p_capacities bigint[], p_algorithms text[],
    -- for each counter
    p_keys text[], p_meter_of integer[], p_workspaces text[], p_plans text[], p_plan_limits bigint[], p_max_requests bigint[], p_costs bigint[],
    p_call pglimit.call DEFAULT NULL)
RETURNS SETOF pglimit.spent
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET enable_hashjoin = off
SET enable_mergejoin = off
SET jit = off AS $$
DECLARE
    v_call pglimit.call := coalesce(p_call, pglimit.begin_call(p_lock_timeout, p_clean_version, p_turn, p_turn_timeout));
    v_now  timestamptz  := v_call.began_at;
BEGIN
    IF pglimit.needs_look_ups(v_call, p_copy_version, p_copy_times, p_max_requests) THEN
        p_max_requests := pglimit.limits_to_spend_under(v_call, p_copy_version, p_copy_times, p_meters, p_policies, p_per_key, p_limits,
                                                        p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests);
    END IF;

    -- Under an old snapshot the period's row gathers versions, so its counter has to count towards a spill.
    IF v_call.horizon <> 0 THEN
        UPDATE pglimit.counters c SET revision = c.revision + 1
        FROM pglimit.batch_rows('quota', p_meters, p_algorithms, p_spans,
                                p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests, p_costs) AS d
        WHERE pglimit.is_counter(c.key, c.meter, d.key, d.meter) AND pglimit.is_in_place(c.revision);
    END IF;

    RETURN QUERY
    UPDATE pglimit.quota_periods q
    SET padding    = NULL,
        used       = least(q.used + d.cost, 8e18::bigint),
        counted    = q.counted + d.cost,
        fast_total = q.fast_total + d.cost
    FROM pglimit.batch_rows('quota', p_meters, p_algorithms, p_spans,
                            p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests, p_costs) AS d,
         LATERAL (SELECT c.key, c.meter, c.window_start, c.generation, d.max_requests - c.count + c.total AS highest_total
                  FROM pglimit.counters c
                  WHERE (c.key, c.meter) = (d.key, d.meter) AND pglimit.suits_fast_path(c, v_now)
                    AND NOT pglimit.is_released(c.window_start, c.span, v_now)
                    AND (c.workspace, c.plan, c.plan_limit, c.max_requests) IS NOT DISTINCT FROM (d.workspace, d.plan, d.plan_limit, d.max_requests)
                  FOR NO KEY UPDATE) AS locked
    WHERE pglimit.is_counter(q.key, q.meter, locked.key, locked.meter) AND q.period_start = locked.window_start
      AND q.fast_total + d.cost <= least(locked.highest_total, pglimit.highest_count())
    RETURNING v_now, v_call.version, v_call.suspended, v_call.waited, q.key, q.meter,
              d.max_requests, locked.highest_total - q.fast_total, q.period_end, locked.generation, pglimit.micros(q.period_start), NULL::bigint[];
END $$;
