-- The fixed window. It opens on the first admitted request, at window_start, and holds
-- count until it closes one span later. A lock-out lengthens that span.

CREATE FUNCTION pglimit.fixed_used(c pglimit.counters, p_at timestamptz) RETURNS bigint
LANGUAGE sql STABLE
RETURN CASE WHEN pglimit.is_released(c.window_start, c.span, p_at) THEN 0 ELSE c.count END;

CREATE FUNCTION pglimit.fixed_falls_to(c pglimit.counters) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN c.window_start + c.span;

-- The start of the window that a request at p_at falls into.
CREATE FUNCTION pglimit.fixed_start(c pglimit.counters, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN pglimit.is_released(c.window_start, c.span, p_at) THEN p_at ELSE c.window_start END;

-- The span of that window. If the cost spends the last of the limit, the window
-- ends no sooner than one lock-out from now.
CREATE FUNCTION pglimit.fixed_span(c pglimit.counters, t pglimit.terms, p_cost bigint, p_at timestamptz) RETURNS interval
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_span interval := CASE WHEN pglimit.is_released(c.window_start, c.span, p_at) THEN t.span ELSE c.span END;
BEGIN
    IF t.lockout IS NOT NULL AND t.max_requests - pglimit.fixed_used(c, p_at) BETWEEN 1 AND p_cost THEN
        RETURN greatest(v_span, t.lockout + pglimit.span_of(pglimit.micros(p_at) - pglimit.micros(pglimit.fixed_start(c, p_at))));
    END IF;
    RETURN v_span;
END $$;

CREATE FUNCTION pglimit.fixed_charged(c pglimit.counters, t pglimit.terms, p_cost bigint, p_at timestamptz)
RETURNS pglimit.counters
LANGUAGE sql STABLE
RETURN pglimit.with_state(c, t,
    p_span         => CASE WHEN t.lockout IS NULL AND c.span = t.span THEN c.span ELSE pglimit.fixed_span(c, t, p_cost, p_at) END,
    p_window_start => pglimit.fixed_start(c, p_at),
    p_newest_at    => pglimit.fixed_start(c, p_at),
    p_count        => pglimit.fixed_used(c, p_at) + p_cost);

-- Whether the window that was paid at p_paid_at is still open.
CREATE FUNCTION pglimit.fixed_still_counts(c pglimit.counters, p_generation bigint, p_paid_at timestamptz, p_at timestamptz)
RETURNS boolean
LANGUAGE sql STABLE
RETURN c.generation = p_generation AND c.window_start <= p_paid_at AND NOT pglimit.is_released(c.window_start, c.span, p_at);

-- A refund that takes the count back below the limit also lifts the lock-out.
CREATE FUNCTION pglimit.fixed_refunded(c pglimit.counters, t pglimit.terms, r pglimit.receipt, p_amount bigint, p_at timestamptz)
RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT pglimit.fixed_still_counts(c, r.generation, r.paid_at, p_at) THEN
        RETURN c;
    END IF;
    c.count := c.count - p_amount;
    IF c.span > t.span AND c.count < t.max_requests THEN
        c.span := t.span;
        IF pglimit.is_released(c.window_start, c.span, p_at) THEN
            RETURN pglimit.cleared(c);
        END IF;
    END IF;
    RETURN c;
END $$;

-- The fast path, for policies with no lock-out.
CREATE FUNCTION pglimit.spend_fixed_v2(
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
    INSERT INTO pglimit.counters AS c (key, meter, workspace, plan, span, plan_limit, max_requests, generation, window_start, newest_at, count)
    SELECT d.key, d.meter, d.workspace, d.plan, d.span, d.plan_limit, d.max_requests, v_generation, v_now, v_now, d.cost
    FROM pglimit.batch_rows('fixed', p_meters, p_algorithms, p_spans,
                            p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests, p_costs) AS d
    WHERE d.cost <= d.max_requests
    ON CONFLICT (key, meter) DO UPDATE
    SET padding      = NULL,
        revision     = pglimit.next_revision(c.revision, v_call.horizon),
        workspace    = excluded.workspace,
        plan         = excluded.plan,
        plan_limit   = excluded.plan_limit,
        max_requests = excluded.max_requests,
        window_start = pglimit.fixed_start(c, v_now),
        newest_at    = pglimit.fixed_start(c, v_now),
        count        = pglimit.fixed_used(c, v_now) + excluded.count
    WHERE pglimit.suits_fast_path(c, v_now) AND c.span = excluded.span
      AND pglimit.fixed_used(c, v_now) + excluded.count <= excluded.max_requests
    RETURNING v_now, v_call.version, v_call.suspended, v_call.waited, c.key, c.meter,
              c.max_requests, c.max_requests - c.count, pglimit.fixed_falls_to(c), c.generation, c.total,
              CASE WHEN pglimit.is_half_spent(c.count, c.max_requests) THEN pglimit.packed(c) END;
END $$;
