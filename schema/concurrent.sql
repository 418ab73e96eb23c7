-- The limit on work in progress. slots has a pair for each place: when its holder
-- last renewed it, and who that is. A place that is not renewed ends one span later.

CREATE FUNCTION pglimit.concurrent_capacity(p_limit bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN least(p_limit, 1000);

-- The places that have not ended, apart from those of one holder.
CREATE FUNCTION pglimit.other_places(c pglimit.counters, p_holder bigint, p_at timestamptz) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_cutoff bigint   := pglimit.micros(p_at - c.span);
    v_slots  bigint[] := c.slots;
    v_places bigint[] := '{}';
BEGIN
    FOR n IN 1 .. coalesce(cardinality(v_slots), 0) BY 2 LOOP
        IF v_slots[n] > v_cutoff AND v_slots[n + 1] IS DISTINCT FROM p_holder THEN
            v_places := array_append(v_places, v_slots[n]);
            v_places := array_append(v_places, v_slots[n + 1]);
        END IF;
    END LOOP;
    RETURN v_places;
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
