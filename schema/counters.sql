-- Counters, and the arithmetic of their windows.
--
-- A window is a run of slots, each released one span after its time. A rolling
-- window has a slot for each 1/60 span that saw a request, timed by its last
-- one. A fixed window has a single slot, timed by its first.
--
-- The planner inlines the SQL functions, and each call pays to set up all that is
-- inlined. So they hold only what most requests need, and PL/pgSQL holds the rest.

-- PostgreSQL prunes a page on every visit once it is filled past its fillfactor,
-- and inserts fill it right up to there. So a row is born with padding, and drops
-- it at its first update. The room that this leaves takes a dozen updates
-- between prunings, which spares a fifth of a decision's cost and of its WAL.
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

CREATE FUNCTION pglimit.micros(p_at timestamptz) RETURNS bigint
LANGUAGE sql STABLE
RETURN (date_part('epoch', p_at) * 1000000)::bigint;

CREATE FUNCTION pglimit.is_released(p_slot_at timestamptz, p_span interval, p_at timestamptz) RETURNS boolean
LANGUAGE sql STABLE
RETURN p_slot_at + p_span <= p_at;

-- The time of slot n, where 0 is the newest, and the total at its end.
CREATE FUNCTION pglimit.slot_at(p_slots bigint[], p_newest_at timestamptz, n integer) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN coalesce(timestamptz 'epoch' + p_slots[2 * n - 1] * interval '1 microsecond', p_newest_at);

CREATE FUNCTION pglimit.slot_total(p_slots bigint[], n integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN p_slots[2 * n];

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

-- What the window holds at p_at.
CREATE FUNCTION pglimit.used(c pglimit.counters, p_at timestamptz) RETURNS bigint
LANGUAGE sql STABLE
RETURN CASE WHEN NOT pglimit.is_released(c.window_start, c.span, p_at) THEN c.count
            WHEN pglimit.is_released(c.newest_at, c.span, p_at) THEN 0
            ELSE c.total - pglimit.slot_total(c.slots, pglimit.oldest_slot(c.slots, c.span, p_at) + 1) END;

-- Slots are cut from the Unix epoch, so every instance agrees on them.
CREATE FUNCTION pglimit.in_same_slot(p_earlier timestamptz, p_at timestamptz, p_span interval) RETURNS boolean
LANGUAGE sql STABLE
RETURN date_bin(p_span / 60, p_at, timestamptz 'epoch') <= p_earlier;

-- The time of a rolling window's oldest slot, once a request at p_at has joined it.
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

-- The next three give a counter's columns after a request is admitted at p_at.
CREATE FUNCTION pglimit.next_window_start(c pglimit.counters, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN (c.slots IS NULL OR c.window_start < c.newest_at)
                 AND NOT pglimit.is_released(c.window_start, c.span, p_at) THEN c.window_start
            WHEN pglimit.is_released(c.newest_at, c.span, p_at) THEN p_at
            ELSE pglimit.oldest_slot_at(c.slots, c.newest_at, c.span, p_at) END;

CREATE FUNCTION pglimit.next_newest_at(c pglimit.counters, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN c.slots IS NULL AND NOT pglimit.is_released(c.newest_at, c.span, p_at) THEN c.newest_at
            ELSE p_at END;

CREATE FUNCTION pglimit.next_slots(c pglimit.counters, p_at timestamptz) RETURNS bigint[]
LANGUAGE sql STABLE
RETURN CASE WHEN c.slots IS NULL OR pglimit.in_same_slot(c.newest_at, p_at, c.span) THEN c.slots
            ELSE pglimit.pushed_slots(c.slots, c.newest_at, c.total, c.span, p_at) END;

-- The counter after it admits p_cost at p_at.
CREATE FUNCTION pglimit.charged(c pglimit.counters, p_at timestamptz, p_cost bigint) RETURNS pglimit.counters
LANGUAGE sql STABLE
RETURN ROW(c.key, c.meter, c.padding, c.workspace, c.span, c.plan_limit, c.max_requests,
           pglimit.next_window_start(c, p_at), pglimit.next_newest_at(c, p_at),
           pglimit.used(c, p_at) + p_cost, c.total + p_cost, pglimit.next_slots(c, p_at))::pglimit.counters;

-- When the window, which holds more now, will hold no more than p_keep.
CREATE FUNCTION pglimit.falls_to(c pglimit.counters, p_keep bigint) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    FOR n IN REVERSE coalesce(cardinality(c.slots), 0) / 2 .. 1 LOOP
        IF c.total - pglimit.slot_total(c.slots, n) <= p_keep THEN
            RETURN pglimit.slot_at(c.slots, c.newest_at, n) + c.span;
        END IF;
    END LOOP;
    RETURN c.newest_at + c.span;
END $$;

-- When what remains of p_limit next rises. With nothing to wait for, a span away.
CREATE FUNCTION pglimit.resets_at(c pglimit.counters, p_limit integer, p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN pglimit.is_released(c.newest_at, c.span, p_at) THEN p_at + c.span
            WHEN c.count <= p_limit AND NOT pglimit.is_released(c.window_start, c.span, p_at) THEN c.window_start + c.span
            ELSE pglimit.falls_to(c, least(pglimit.used(c, p_at), p_limit) - 1) END;

-- A counter from the future means that the clock stepped back. Moving all its
-- times back keeps its count, and keeps every wait within one span.
CREATE FUNCTION pglimit.rewound(c pglimit.counters, p_at timestamptz) RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_step  bigint   := pglimit.micros(c.newest_at) - pglimit.micros(p_at);
    v_slots bigint[] := c.slots;
BEGIN
    FOR n IN 1 .. coalesce(cardinality(v_slots), 0) / 2 LOOP
        v_slots[2 * n - 1] := v_slots[2 * n - 1] - v_step;
    END LOOP;
    c.slots        := v_slots;
    c.window_start := c.window_start - v_step * interval '1 microsecond';
    c.newest_at    := p_at;
    RETURN c;
END $$;

-- A counter that has admitted nothing: its window is long over.
CREATE FUNCTION pglimit.blank_counter(p_key text, p_meter text, p_span interval, p_rolling boolean) RETURNS pglimit.counters
LANGUAGE sql STABLE
RETURN ROW(p_key, p_meter, pglimit.padding(), NULL, p_span, NULL, 0, timestamptz 'epoch', timestamptz 'epoch', 0,
           CASE WHEN p_rolling THEN 0 END, CASE WHEN p_rolling THEN '{}'::bigint[] END)::pglimit.counters;
