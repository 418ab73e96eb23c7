-- The rolling (sliding) window. Requests are grouped in slots of 1/60 span, and a slot
-- is released one span after its last request.
--
-- newest_at and total describe the newest slot, and slots holds the others, newest
-- first. count is what the window held from window_start on. An update then changes
-- only the front of the array, and PostgreSQL logs only the bytes that differ.
--
-- An instance that prefetches serves a cost for a moment after it has paid, so it asks for a
-- span that is longer by that moment. The counter keeps the longest, for all who share it.

-- The time of slot n, where 0 is the newest, and the total at its end.
CREATE FUNCTION pglimit.slot_at(p_slots bigint[], p_newest_at timestamptz, n integer) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN coalesce(pglimit.time_of(p_slots[2 * n - 1]), p_newest_at);

CREATE FUNCTION pglimit.slot_total(p_slots bigint[], n integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN p_slots[2 * n];

-- Slots are cut from the Unix epoch, so every instance agrees on them.
CREATE FUNCTION pglimit.in_same_slot(p_earlier timestamptz, p_at timestamptz, p_span interval) RETURNS boolean
LANGUAGE sql STABLE
RETURN date_bin(p_span / 60, p_at, timestamptz 'epoch') <= p_earlier;

-- The number of the oldest slot that is not released.
CREATE FUNCTION pglimit.oldest_slot(p_slots bigint[], p_span interval, p_at timestamptz) RETURNS integer
LANGUAGE plpgsql STABLE COST 1 AS $$
DECLARE
    v_cutoff bigint := pglimit.micros(p_at - p_span);
BEGIN
    FOR n IN REVERSE cardinality(p_slots) / 2 .. 1 LOOP
        IF p_slots[2 * n - 1] > v_cutoff THEN
            RETURN n;
        END IF;
    END LOOP;
    RETURN 0;
END $$;

CREATE FUNCTION pglimit.rolling_used(c pglimit.counters, p_at timestamptz) RETURNS bigint
LANGUAGE sql STABLE
RETURN CASE WHEN NOT pglimit.is_released(c.window_start, c.span, p_at) THEN c.count
            WHEN pglimit.is_released(c.newest_at, c.span, p_at) THEN 0
            ELSE pglimit.wrapped(c.total - pglimit.slot_total(c.slots, pglimit.oldest_slot(c.slots, c.span, p_at) + 1)) END;

CREATE FUNCTION pglimit.rolling_falls_to(c pglimit.counters, p_keep bigint, p_at timestamptz) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF p_keep = c.count - 1 THEN
        RETURN c.window_start + c.span;
    END IF;
    FOR n IN REVERSE pglimit.oldest_slot(c.slots, c.span, p_at) .. 1 LOOP
        IF pglimit.wrapped(c.total - pglimit.slot_total(c.slots, n)) <= p_keep THEN
            RETURN pglimit.slot_at(c.slots, c.newest_at, n) + c.span;
        END IF;
    END LOOP;
    RETURN c.newest_at + c.span;
END $$;

-- The time of the oldest slot, once a request at p_at has joined the window.
CREATE FUNCTION pglimit.oldest_slot_at(p_slots bigint[], p_newest_at timestamptz, p_span interval, p_at timestamptz)
RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pglimit.slot_at(p_slots,
                           CASE WHEN pglimit.in_same_slot(p_newest_at, p_at, p_span) THEN p_at ELSE p_newest_at END,
                           pglimit.oldest_slot(p_slots, p_span, p_at));
END $$;

-- The slots once the newest has given way to another. Released ones are dropped
-- 20 at a time, because cutting the array's end makes the update log all of it.
CREATE FUNCTION pglimit.pushed_slots(p_slots bigint[], p_newest_at timestamptz, p_total bigint, p_span interval, p_at timestamptz)
RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF pglimit.is_released(p_newest_at, p_span, p_at) THEN
        RETURN '{}';
    ELSIF p_slots[cardinality(p_slots) - 39] <= pglimit.micros(p_at - p_span) THEN
        p_slots := trim_array(p_slots, 40);
    END IF;
    RETURN ARRAY[pglimit.micros(p_newest_at), p_total] || p_slots;
END $$;

-- The next two give a column's value after a request is admitted at p_at.
CREATE FUNCTION pglimit.rolling_start(c pglimit.counters, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN c.window_start < c.newest_at AND NOT pglimit.is_released(c.window_start, c.span, p_at) THEN c.window_start
            WHEN pglimit.is_released(c.newest_at, c.span, p_at) THEN p_at
            ELSE pglimit.oldest_slot_at(c.slots, c.newest_at, c.span, p_at) END;

CREATE FUNCTION pglimit.rolling_slots(c pglimit.counters, p_at timestamptz) RETURNS bigint[]
LANGUAGE sql STABLE
RETURN CASE WHEN pglimit.in_same_slot(c.newest_at, p_at, c.span) THEN c.slots
            ELSE pglimit.pushed_slots(c.slots, c.newest_at, c.total, c.span, p_at) END;

CREATE FUNCTION pglimit.rolling_charged(c pglimit.counters, t pglimit.terms, p_cost bigint, p_at timestamptz)
RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pglimit.with_state(c, t, greatest(c.span, t.span),
        p_window_start => pglimit.rolling_start(c, p_at),
        p_newest_at    => p_at,
        p_count        => pglimit.rolling_used(c, p_at) + p_cost,
        p_total        => pglimit.wrapped(coalesce(c.total, 0) + p_cost),
        p_slots        => pglimit.rolling_slots(c, p_at));
END $$;

-- The refund comes off the slot that paid. If that empties the slot, the slot goes,
-- because its release would no longer free anything.
CREATE FUNCTION pglimit.rolling_refunded(c pglimit.counters, r pglimit.receipt, p_amount bigint, p_at timestamptz)
RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_slots bigint[] := ARRAY[pglimit.micros(c.newest_at), c.total] || c.slots; -- with the newest as slot 1
    v_paid  bigint   := pglimit.micros(r.paid_at);
    v_start bigint   := pglimit.micros(c.window_start);
    v_last  integer  := cardinality(v_slots) / 2;
    n       integer  := 0;
BEGIN
    WHILE v_slots[2 * v_last - 1] < v_start LOOP
        v_last := v_last - 1;
    END LOOP;
    WHILE n < v_last AND v_slots[2 * n + 1] >= v_paid LOOP
        n := n + 1;
        v_slots[2 * n] := pglimit.wrapped(v_slots[2 * n] - p_amount);
    END LOOP;
    IF c.generation <> r.generation OR n = 0
       OR NOT pglimit.in_same_slot(r.paid_at, pglimit.slot_at(v_slots, NULL, n), c.span)
       OR pglimit.is_released(pglimit.slot_at(v_slots, NULL, n), c.span, p_at) THEN
        RETURN c;
    ELSIF c.count = p_amount THEN
        RETURN pglimit.cleared(c);
    END IF;

    v_slots := v_slots[:2 * v_last];
    IF pglimit.slot_total(v_slots, n) = coalesce(pglimit.slot_total(v_slots, n + 1), pglimit.wrapped(c.total - c.count)) THEN
        v_slots := v_slots[:2 * n - 2] || v_slots[2 * n + 1:];
    END IF;
    c.count        := c.count - p_amount;
    c.window_start := pglimit.slot_at(v_slots, NULL, cardinality(v_slots) / 2);
    c.newest_at    := pglimit.slot_at(v_slots, NULL, 1);
    c.total        := pglimit.slot_total(v_slots, 1);
    c.slots        := v_slots[3:];
    RETURN c;
END $$;

-- The fast path.
CREATE FUNCTION pglimit.spend_rolling_v2(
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
SET jit = off AS $$
DECLARE
    v_call       pglimit.call := coalesce(p_call, pglimit.begin_call(p_lock_timeout, p_clean_version, p_turn, p_turn_timeout));
    v_now        timestamptz  := v_call.began_at;
    v_generation bigint       := pglimit.new_generation();
BEGIN
    IF pglimit.needs_look_ups(v_call, p_copy_version, p_copy_times, p_max_requests) THEN
        p_max_requests := pglimit.limits_to_spend_under(v_call, p_copy_version, p_copy_times, p_meters, p_policies, p_per_key, p_limits,
                                                        p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests);
    END IF;

    RETURN QUERY
    INSERT INTO pglimit.counters AS c
        (key, meter, workspace, plan, span, plan_limit, max_requests, generation, window_start, newest_at, count, total, slots)
    SELECT d.key, d.meter, d.workspace, d.plan, d.span, d.plan_limit, d.max_requests, v_generation, v_now, v_now, d.cost, d.cost, '{}'
    FROM pglimit.batch_rows('rolling', p_meters, p_algorithms, p_spans,
                            p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests, p_costs) AS d
    WHERE d.cost <= d.max_requests
    ON CONFLICT (key, meter) DO UPDATE
    SET padding      = NULL,
        revision     = pglimit.next_revision(c.revision, v_call.horizon),
        workspace    = excluded.workspace,
        plan         = excluded.plan,
        plan_limit   = excluded.plan_limit,
        max_requests = excluded.max_requests,
        window_start = pglimit.rolling_start(c, v_now),
        newest_at    = v_now,
        count        = pglimit.rolling_used(c, v_now) + excluded.count,
        total        = pglimit.wrapped(coalesce(c.total, 0) + excluded.count),
        slots        = pglimit.rolling_slots(c, v_now)
    WHERE pglimit.suits_fast_path(c, v_now) AND c.span >= excluded.span
      AND pglimit.rolling_used(c, v_now) + excluded.count <= excluded.max_requests
    RETURNING v_now, v_call.version, v_call.suspended, v_call.waited, c.key, c.meter,
              c.max_requests, c.max_requests - c.count, c.window_start + c.span, c.generation, c.total,
              CASE WHEN pglimit.is_half_spent(c.count, c.max_requests) THEN pglimit.packed(c) END;
END $$;
