-- The five things that an algorithm defines, and what follows from them. A new
-- algorithm adds a line to each of the five. internal/memory has the same in Go.

-- The most that a counter may hold under a limit.
CREATE FUNCTION pglimit.capacity(p_algorithm text, p_limit bigint, p_policy_limit bigint, p_policy_capacity bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE p_algorithm
    WHEN 'token_bucket' THEN pglimit.bucket_capacity(p_limit, p_policy_limit, p_policy_capacity)
    WHEN 'concurrent'   THEN pglimit.concurrent_capacity(p_limit)
    ELSE p_limit END;

-- What the counter holds at p_at. Only the commonest algorithm is inlined, so that
-- a call pays nothing to set up those that it does not use.
CREATE FUNCTION pglimit.used_by_algorithm(c pglimit.counters, t pglimit.terms, p_at timestamptz) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    CASE t.algorithm
    WHEN 'rolling'      THEN RETURN pglimit.rolling_used(c, p_at);
    WHEN 'token_bucket' THEN RETURN pglimit.bucket_used(c, t.max_requests, pglimit.micros(p_at));
    WHEN 'concurrent'   THEN RETURN pglimit.concurrent_used(c, p_at);
    WHEN 'quota'        THEN RETURN pglimit.fixed_used(c, p_at);
    END CASE;
END $$;

CREATE FUNCTION pglimit.used(c pglimit.counters, t pglimit.terms, p_at timestamptz) RETURNS bigint
LANGUAGE sql STABLE
RETURN CASE t.algorithm WHEN 'fixed' THEN pglimit.fixed_used(c, p_at) ELSE pglimit.used_by_algorithm(c, t, p_at) END;

-- When the counter, which holds more than p_keep now, will hold no more than that.
CREATE FUNCTION pglimit.falls_to(c pglimit.counters, t pglimit.terms, p_keep bigint, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE t.algorithm
    WHEN 'fixed'        THEN pglimit.fixed_falls_to(c)
    WHEN 'rolling'      THEN pglimit.rolling_falls_to(c, p_keep, p_at)
    WHEN 'token_bucket' THEN pglimit.bucket_falls_to(c, t.max_requests, p_keep)
    WHEN 'concurrent'   THEN pglimit.concurrent_falls_to(p_at)
    WHEN 'quota'        THEN pglimit.fixed_falls_to(c) END;

-- The counter after a cost above 0 is added to it, whether or not that fits.
CREATE FUNCTION pglimit.charged(c pglimit.counters, t pglimit.terms, p_cost bigint, p_at timestamptz) RETURNS pglimit.counters
LANGUAGE sql STABLE
RETURN CASE t.algorithm
    WHEN 'fixed'        THEN pglimit.fixed_charged(c, t, p_cost, p_at)
    WHEN 'rolling'      THEN pglimit.rolling_charged(c, t, p_cost, p_at)
    WHEN 'token_bucket' THEN pglimit.bucket_charged(c, t, p_cost, p_at)
    WHEN 'concurrent'   THEN pglimit.concurrent_charged(c, t, p_cost, p_at)
    WHEN 'quota'        THEN pglimit.quota_charged(c, t, p_cost) END;

-- The counter after it gives back p_amount of a payment, as far as that still counts.
-- A quota also has its record to correct, so quota_settled takes its place.
CREATE FUNCTION pglimit.refunded(c pglimit.counters, t pglimit.terms, r pglimit.receipt, p_amount bigint, p_at timestamptz)
RETURNS pglimit.counters
LANGUAGE sql STABLE
RETURN CASE t.algorithm
    WHEN 'fixed'        THEN pglimit.fixed_refunded(c, t, r, p_amount, p_at)
    WHEN 'rolling'      THEN pglimit.rolling_refunded(c, r, p_amount, p_at)
    WHEN 'token_bucket' THEN pglimit.bucket_refunded(c, t, r, p_amount, p_at)
    WHEN 'concurrent'   THEN pglimit.concurrent_refunded(c, t, p_at) END;

-- The time that a decision gives when there is nothing to wait for.
CREATE FUNCTION pglimit.window_away(c pglimit.counters, t pglimit.terms, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE t.algorithm WHEN 'quota' THEN pglimit.fixed_falls_to(c) ELSE p_at + t.span END;

-- When what remains next rises.
CREATE FUNCTION pglimit.resets_at(c pglimit.counters, t pglimit.terms, p_used bigint, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN p_used = 0 THEN pglimit.window_away(c, t, p_at)
            ELSE pglimit.falls_to(c, t, greatest(least(p_used, t.capacity) - 1, 0), p_at) END;

-- The terms of the counter's last request, as far as the row keeps them.
CREATE FUNCTION pglimit.stored_terms(c pglimit.counters) RETURNS pglimit.terms
LANGUAGE sql STABLE
RETURN ROW(split_part(c.meter, '/', 3), c.span, NULL, c.max_requests, coalesce(c.capacity, c.max_requests),
           c.workspace, c.plan, c.plan_limit, NULL, NULL, NULL)::pglimit.terms;

-- Whether the counter's window is over and it holds nothing, as a blank one would.
CREATE FUNCTION pglimit.is_expired(c pglimit.counters, p_at timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pglimit.is_released(c.newest_at, c.span, p_at) AND pglimit.used(c, pglimit.stored_terms(c), p_at) = 0;
END $$;
