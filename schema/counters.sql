-- What the counters of all algorithms have in common.
--
-- A counter is a value of the row type pglimit.counters. Each algorithm is a set of
-- pure functions on that value, which algorithms.sql lists.
--
-- The planner inlines functions that are written in SQL, and each call pays to set
-- up all that is inlined. So those hold what most requests need, and PL/pgSQL the rest.

-- The policy and the limit under which one request meets a counter.
CREATE TYPE pglimit.terms AS (
    algorithm    text,
    span         interval, -- the policy's window
    lockout      interval,
    max_requests bigint,   -- the limit in force
    capacity     bigint,   -- the most that the counter may hold under that limit
    workspace    text,
    plan         text,
    plan_limit   bigint,
    holder       bigint,   -- the reservation that takes or frees a concurrent place
    zone         text,     -- these two shape a quota's next period
    anchor       timestamptz);

-- What a reservation paid, and the counter's generation and total just afterwards.
CREATE TYPE pglimit.receipt AS (cost bigint, paid_at timestamptz, generation bigint, total bigint);

-- PostgreSQL prunes a page on every visit once inserts have filled it to its
-- fillfactor. So a new row carries padding, which its first update drops. The room
-- that this frees holds a dozen updates between prunings, and that saves a fifth of
-- a decision's cost and of its WAL.
CREATE FUNCTION pglimit.padding() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN repeat(' ', 48);

CREATE FUNCTION pglimit.parse_meter(p_meter text)
RETURNS TABLE (policy text, per text, algorithm text, window_seconds integer, app text)
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT split_part(p_meter, '/', 1), split_part(p_meter, '/', 2), split_part(p_meter, '/', 3),
           split_part(p_meter, '/', 4)::integer, nullif(regexp_replace(p_meter, '^([^/]*/){4}', ''), '');
END;

CREATE FUNCTION pglimit.is_quota(p_meter text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN split_part(p_meter, '/', 3) = 'quota';

-- The generation of a new row, which differs from that of any row that it replaces.
CREATE FUNCTION pglimit.new_generation() RETURNS bigint
LANGUAGE sql STABLE
RETURN pglimit.micros(statement_timestamp());

-- A counter that has admitted nothing, and whose window is long over.
CREATE FUNCTION pglimit.blank_counter(p_key text, p_meter text, p_span interval) RETURNS pglimit.counters
LANGUAGE sql STABLE
RETURN ROW(p_key, p_meter, pglimit.padding(), NULL, p_span, NULL, 0, timestamptz 'epoch', timestamptz 'epoch', 0,
           NULL, NULL, 0, pglimit.new_generation(), NULL, NULL, NULL, NULL, NULL)::pglimit.counters;

CREATE FUNCTION pglimit.cleared(c pglimit.counters) RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_blank pglimit.counters := pglimit.blank_counter(c.key, c.meter, c.span);
BEGIN
    v_blank.workspace  := c.workspace;
    v_blank.plan       := c.plan;
    v_blank.revision   := c.revision;
    v_blank.generation := c.generation + 1;
    RETURN v_blank;
END $$;

-- The counter with a new state, and with the terms of the request that led to it.
CREATE FUNCTION pglimit.with_state(
    c pglimit.counters, t pglimit.terms, p_span interval, p_window_start timestamptz, p_newest_at timestamptz, p_count bigint,
    p_total bigint DEFAULT NULL, p_slots bigint[] DEFAULT NULL)
RETURNS pglimit.counters
LANGUAGE sql STABLE
RETURN ROW(c.key, c.meter, NULL, t.workspace, p_span, t.plan_limit, t.max_requests, p_window_start, p_newest_at, p_count,
           p_total, p_slots, c.revision, c.generation, NULL, NULL, NULL, NULL, t.plan)::pglimit.counters;

-- Nothing is added to a count of a thousand times the highest limit, so that it cannot overflow.
CREATE FUNCTION pglimit.highest_count() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN 1e18::bigint;

-- A total grows for as long as its row lives, so it wraps around. The difference
-- between two totals is right once it is wrapped too.
CREATE FUNCTION pglimit.wrapped(p_total bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN p_total & ((1::bigint << 62) - 1);

-- A counter from the future means that the clock has stepped back. Moving all its
-- times back keeps its count, and lengthens no wait. A quota's period stays where it is.
CREATE FUNCTION pglimit.rewound(c pglimit.counters, p_at timestamptz) RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_step  bigint   := pglimit.micros(c.newest_at) - pglimit.micros(p_at);
    v_slots bigint[] := c.slots;
BEGIN
    IF pglimit.is_quota(c.meter) THEN
        RETURN c;
    END IF;
    FOR n IN 1 .. coalesce(cardinality(v_slots), 0) / 2 LOOP
        v_slots[2 * n - 1] := v_slots[2 * n - 1] - v_step;
    END LOOP;
    c.slots        := v_slots;
    c.window_start := c.window_start - pglimit.span_of(v_step);
    c.newest_at    := p_at;
    c.refilled_at  := c.refilled_at - v_step;
    c.generation   := c.generation + 1;
    RETURN c;
END $$;

-- The counter's state as one value, for an instance to keep in memory.
CREATE FUNCTION pglimit.packed(c pglimit.counters) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY[pglimit.micros(c.window_start), pglimit.micros(c.newest_at), pglimit.span_micros(c.span), c.max_requests,
                 c.count, coalesce(c.total, 0), coalesce(c.credit, 0), c.generation] || c.slots;
END $$;

-- An instance keeps the state of such a counter, to start from in an outage.
CREATE FUNCTION pglimit.is_half_spent(p_used bigint, p_capacity bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN p_used * 2 >= p_capacity;
