-- The periods of a quota. A policy's span stands for its period: 24 hours for a day, 168
-- for a week, and anything longer for a month. internal/memory has the same in Go.

CREATE FUNCTION pglimit.is_zone(p_zone text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN p_zone IS NULL OR timestamptz 'epoch' AT TIME ZONE p_zone IS NOT NULL;
EXCEPTION WHEN invalid_parameter_value THEN
    RETURN false;
END $$;

-- When the zone's clocks first show p_wall. AT TIME ZONE alone takes the second time where
-- they repeat it, which would put a month's first hour into the month before. Where they
-- skip it, this is when they would have shown it.
CREATE FUNCTION pglimit.moment_of(p_wall timestamp, p_zone text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_unchanged timestamptz := ((p_wall - interval '1 day') AT TIME ZONE p_zone) + interval '24 hours';
BEGIN
    RETURN CASE WHEN v_unchanged AT TIME ZONE p_zone = p_wall THEN v_unchanged ELSE p_wall AT TIME ZONE p_zone END;
END $$;

-- Boundary n lies n periods after the anchor, by the zone's wall clock. Counting from the
-- anchor lets the 31st fall back to a short month's last day, and then return.
CREATE FUNCTION pglimit.boundary(p_first timestamp, p_period interval, p_zone text, n integer) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN pglimit.moment_of(p_first + n * p_period, p_zone);

-- The period that a request at p_at opens. p_last_end is the end of the subject's period
-- before it, or NULL.
--
-- It starts at p_last_end unless a whole period has gone by since, so a new zone or anchor
-- leaves no gap. If that would make it shorter than both its span and four days, it runs
-- to the following boundary. Otherwise a caller could earn quotas by changing zones, which
-- moves a midnight by up to 26 hours, and an anchor from 28 February to 1 March.
CREATE FUNCTION pglimit.new_period(t pglimit.terms, p_last_end timestamptz, p_at timestamptz, OUT period_start timestamptz, OUT period_end timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_zone   text      := coalesce(t.zone, 'UTC');
    v_period interval  := CASE t.span WHEN '24 hours' THEN '1 day' WHEN '168 hours' THEN '7 days' ELSE '1 month' END;
    v_length numeric   := CASE t.span WHEN '24 hours' THEN 86400   WHEN '168 hours' THEN 604800   ELSE 2629746 END;
    v_first  timestamp := coalesce(t.anchor AT TIME ZONE v_zone, '2001-01-01'); -- a Monday
    n        integer   := floor(extract(epoch FROM (p_at AT TIME ZONE v_zone) - v_first) / v_length);
BEGIN
    WHILE pglimit.boundary(v_first, v_period, v_zone, n) > p_at LOOP
        n := n - 1;
    END LOOP;
    WHILE pglimit.boundary(v_first, v_period, v_zone, n + 1) <= p_at LOOP
        n := n + 1;
    END LOOP;
    period_start := pglimit.boundary(v_first, v_period, v_zone, n);
    period_end   := pglimit.boundary(v_first, v_period, v_zone, n + 1);

    IF p_last_end > pglimit.boundary(v_first, v_period, v_zone, n - 1) THEN
        IF p_last_end > period_start AND period_end < p_last_end + least(t.span, '96 hours') THEN
            period_end := pglimit.boundary(v_first, v_period, v_zone, n + 2);
        END IF;
        period_start := p_last_end;
    END IF;
END $$;
