-- The limit on work in progress. slots has a pair for each place: when its holder
-- last renewed it, and who that is. A place that is not renewed ends one span later.
-- The oldest comes first and a holder's places are side by side, so no request visits them all.

CREATE FUNCTION pglimit.concurrent_capacity(p_limit bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN least(p_limit, 1000);

-- The places that have not ended, apart from those of one holder.
CREATE FUNCTION pglimit.other_places(c pglimit.counters, p_holder bigint, p_at timestamptz) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_cutoff bigint    := pglimit.micros(p_at - c.span);
    v_slots  bigint[]  := coalesce(c.slots, '{}');
    v_own    integer[] := CASE WHEN p_holder IS NOT NULL THEN array_positions(v_slots, p_holder) END;
    v_first  integer   := 1;
BEGIN
    IF v_own <> '{}' THEN
        v_slots := v_slots[:v_own[1] - 2] || v_slots[v_own[cardinality(v_own)] + 1:];
    END IF;
    WHILE v_slots[v_first] <= v_cutoff LOOP
        v_first := v_first + 2;
    END LOOP;
    RETURN v_slots[v_first:];
END $$;

CREATE FUNCTION pglimit.concurrent_used(c pglimit.counters, p_at timestamptz) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN cardinality(pglimit.other_places(c, NULL, p_at)) / 2;
END $$;

-- Nobody knows when the work will end, so this is only a hint.
CREATE FUNCTION pglimit.concurrent_falls_to(p_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN p_at + interval '1 second';

-- Gives the holder p_cost places as of now, in place of any that it has. So this also renews them.
CREATE FUNCTION pglimit.concurrent_charged(c pglimit.counters, t pglimit.terms, p_cost bigint, p_at timestamptz)
RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_places bigint[] := pglimit.other_places(c, t.holder, p_at);
BEGIN
    FOR n IN 1 .. p_cost LOOP
        v_places := v_places || ARRAY[pglimit.micros(p_at), t.holder];
    END LOOP;
    RETURN pglimit.with_state(c, t, c.span, p_at, p_at, cardinality(v_places) / 2, p_slots => v_places);
END $$;

CREATE FUNCTION pglimit.concurrent_refunded(c pglimit.counters, t pglimit.terms, p_at timestamptz) RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
BEGIN
    c.slots := pglimit.other_places(c, t.holder, p_at);
    c.count := cardinality(c.slots) / 2;
    RETURN c;
END $$;
