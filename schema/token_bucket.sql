-- The token bucket. At newest_at it lacked count tokens, less credit.
--
-- Amounts below one token are counted in parts, and a token has as many parts as the
-- window has microseconds. A limit of n then refills exactly n parts a microsecond,
-- so nothing is rounded and nothing drifts.
--
-- refilled_at and token_parts are newest_at and span in microseconds. Converting those
-- for each request would cost more than all of the arithmetic.

-- Under another limit than the policy's, the capacity changes in proportion.
CREATE FUNCTION pglimit.scaled_capacity(p_limit bigint, p_policy_limit bigint, p_policy_capacity bigint) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE COST 1 AS $$
BEGIN
    RETURN least(greatest(div(p_policy_capacity::numeric * p_limit, p_policy_limit), least(p_limit, 1)), 1e15);
END $$;

CREATE FUNCTION pglimit.bucket_capacity(p_limit bigint, p_policy_limit bigint, p_policy_capacity bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_policy_capacity IS NULL THEN p_limit
            WHEN p_limit = p_policy_limit  THEN p_policy_capacity
            ELSE pglimit.scaled_capacity(p_limit, p_policy_limit, p_policy_capacity) END;

-- A higher limit refills at once, and a lower one from the next admitted request on.
-- So a bucket is always full by the time that the sweep, which knows only the row, deletes it.
CREATE FUNCTION pglimit.bucket_rate(c pglimit.counters, p_limit bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN greatest(c.max_requests, p_limit);

-- Whole tokens, and the parts of the next, after a refill. Both leave the arithmetic to
-- numeric only if it could overflow.
CREATE FUNCTION pglimit.long_refill(p_micros bigint, p_rate bigint, p_credit bigint, p_token bigint, OUT tokens bigint, OUT parts bigint)
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_parts numeric := p_micros::numeric * p_rate + p_credit;
BEGIN
    tokens := least(div(v_parts, p_token), 2e18);
    parts  := mod(v_parts, p_token);
END $$;

CREATE FUNCTION pglimit.refilled_tokens(p_micros bigint, p_rate bigint, p_credit bigint, p_token bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_micros < 9e18::bigint / p_rate THEN (p_micros * p_rate + p_credit) / p_token
            ELSE (pglimit.long_refill(p_micros, p_rate, p_credit, p_token)).tokens END;

CREATE FUNCTION pglimit.refilled_parts(p_micros bigint, p_rate bigint, p_credit bigint, p_token bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_micros < 9e18::bigint / p_rate THEN (p_micros * p_rate + p_credit) % p_token
            ELSE (pglimit.long_refill(p_micros, p_rate, p_credit, p_token)).parts END;

-- The next two take the time in microseconds. A blank counter is full.
CREATE FUNCTION pglimit.bucket_used(c pglimit.counters, p_limit bigint, p_now bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN c.count = 0 THEN 0
            ELSE greatest(c.count - pglimit.refilled_tokens(p_now - c.refilled_at, pglimit.bucket_rate(c, p_limit), c.credit, c.token_parts), 0) END;

-- What has refilled of the next token. A full bucket refills no further.
CREATE FUNCTION pglimit.bucket_credit(c pglimit.counters, p_limit bigint, p_now bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN pglimit.bucket_used(c, p_limit, p_now) = 0 THEN 0
            ELSE pglimit.refilled_parts(p_now - c.refilled_at, pglimit.bucket_rate(c, p_limit), c.credit, c.token_parts) END;

-- A wait is at most ten years, which keeps any debt within the range of a timestamp.
CREATE FUNCTION pglimit.bucket_falls_to(c pglimit.counters, p_limit bigint, p_keep bigint) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_rate  bigint  := pglimit.bucket_rate(c, p_limit);
    v_parts numeric := (c.count - p_keep)::numeric * c.token_parts - c.credit;
BEGIN
    RETURN c.newest_at + pglimit.span_of(least(div(v_parts + v_rate - 1, v_rate), 315360000000000)::bigint);
END $$;

CREATE FUNCTION pglimit.bucket_charged(c pglimit.counters, t pglimit.terms, p_cost bigint, p_at timestamptz)
RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_now bigint := pglimit.micros(p_at);
    n     pglimit.counters;
BEGIN
    n := pglimit.with_state(c, t, c.span, p_at, p_at,
        p_count => pglimit.bucket_used(c, t.max_requests, v_now) + p_cost,
        p_total => pglimit.wrapped(coalesce(c.total, 0) + p_cost));
    n.credit      := pglimit.bucket_credit(c, t.max_requests, v_now);
    n.capacity    := t.capacity;
    n.refilled_at := v_now;
    n.token_parts := pglimit.span_micros(c.span);
    RETURN n;
END $$;

-- Tokens that have refilled cannot be given back as well, or the bucket could admit
-- more than its capacity at once. What the bucket has lacked ever since the payment
-- is at least what it lacks now less all later costs, and at least the payment
-- less the refill since.
CREATE FUNCTION pglimit.bucket_refunded(c pglimit.counters, t pglimit.terms, r pglimit.receipt, p_amount bigint, p_at timestamptz)
RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_now    bigint  := pglimit.micros(p_at);
    v_token  numeric := pglimit.span_micros(c.span);
    v_lack   numeric := pglimit.bucket_used(c, t.max_requests, v_now) * v_token - pglimit.bucket_credit(c, t.max_requests, v_now);
    v_refund numeric := least(p_amount * v_token, v_lack, greatest(
        v_lack - pglimit.wrapped(c.total - r.total) * v_token,
        r.cost * v_token - pglimit.span_micros(p_at - r.paid_at)::numeric * pglimit.bucket_rate(c, t.max_requests)));
BEGIN
    IF c.generation = r.generation AND v_refund > 0 THEN
        c.count        := div(v_lack - v_refund + v_token - 1, v_token);
        c.credit       := c.count * v_token - (v_lack - v_refund);
        c.window_start := p_at;
        c.newest_at    := p_at;
        c.refilled_at  := v_now;
    END IF;
    RETURN c;
END $$;

-- Whether the bucket lacks no more than p_keep. It is not inlined, because few requests need it.
CREATE FUNCTION pglimit.bucket_fits(c pglimit.counters, p_limit bigint, p_keep bigint, p_now bigint) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN pglimit.bucket_used(c, p_limit, p_now) <= p_keep;
END $$;

-- The fast path.
CREATE FUNCTION pglimit.spend_token_bucket_v2(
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
    v_micros     bigint       := pglimit.micros(v_now);
    v_tokens     bigint[];    -- the parts of one token, for each meter
BEGIN
    FOR m IN 1 .. cardinality(p_spans) LOOP
        v_tokens[m] := pglimit.span_micros(p_spans[m]);
    END LOOP;

    IF pglimit.needs_look_ups(v_call, p_copy_version, p_copy_times, p_max_requests) THEN
        p_max_requests := pglimit.limits_to_spend_under(v_call, p_copy_version, p_copy_times, p_meters, p_policies, p_per_key, p_limits,
                                                        p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests);
    END IF;

    RETURN QUERY
    INSERT INTO pglimit.counters AS c
        (key, meter, workspace, plan, span, plan_limit, max_requests, generation, window_start, newest_at, count,
         total, credit, capacity, refilled_at, token_parts)
    SELECT d.key, d.meter, d.workspace, d.plan, d.span, d.plan_limit, d.max_requests, v_generation,
           v_now, v_now, d.cost, d.cost, 0, its.capacity, v_micros, v_tokens[d.m]
    FROM pglimit.batch_rows('token_bucket', p_meters, p_algorithms, p_spans,
                            p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests, p_costs) AS d,
         LATERAL (SELECT pglimit.bucket_capacity(d.max_requests, p_limits[d.m], p_capacities[d.m])) AS its (capacity)
    WHERE d.cost <= its.capacity
    ON CONFLICT (key, meter) DO UPDATE
    SET padding      = NULL,
        revision     = pglimit.next_revision(c.revision, v_call.horizon),
        workspace    = excluded.workspace,
        plan         = excluded.plan,
        plan_limit   = excluded.plan_limit,
        max_requests = excluded.max_requests,
        capacity     = excluded.capacity,
        window_start = v_now,
        newest_at    = v_now,
        count        = pglimit.bucket_used(c, excluded.max_requests, v_micros) + excluded.count,
        total        = pglimit.wrapped(coalesce(c.total, 0) + excluded.count),
        refilled_at  = v_micros,
        token_parts  = excluded.token_parts,
        credit       = pglimit.bucket_credit(c, excluded.max_requests, v_micros)
    WHERE pglimit.suits_fast_path(c, v_now)
      AND (c.count + excluded.count <= excluded.capacity
           OR pglimit.bucket_fits(c, excluded.max_requests, excluded.capacity - excluded.count, v_micros))
    RETURNING v_now, v_call.version, v_call.suspended, v_call.waited, c.key, c.meter,
              c.max_requests, c.capacity - c.count,
              v_now + pglimit.span_of((c.token_parts - c.credit - 1) / c.max_requests + 1), c.generation, c.total,
              CASE WHEN pglimit.is_half_spent(c.count, c.capacity) THEN pglimit.packed(c) END;
END $$;
