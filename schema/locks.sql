-- How decide_v1 takes counters from the table, and puts them back.

-- The stored state of each given counter, or the given blank if it has none.
CREATE FUNCTION pglimit.read_counters(p_blanks pglimit.counters[]) RETURNS pglimit.counters[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT coalesce((SELECT c FROM pglimit.counters c WHERE (c.key, c.meter) = (b.key, b.meter)), b)
                 FROM unnest(p_blanks) AS b);
END $$;

-- Locks one counter without waiting, or returns NULL if someone else holds it.
CREATE FUNCTION pglimit.try_lock_counter(p_blank pglimit.counters) RETURNS pglimit.counters
LANGUAGE plpgsql
SET lock_timeout = '1ms' AS $$
DECLARE
    v_counter pglimit.counters;
BEGIN
    SELECT * INTO v_counter FROM pglimit.counters c
    WHERE (c.key, c.meter) = (p_blank.key, p_blank.meter) FOR NO KEY UPDATE SKIP LOCKED;
    IF FOUND THEN
        RETURN v_counter;
    ELSIF EXISTS (SELECT FROM pglimit.counters c WHERE (c.key, c.meter) = (p_blank.key, p_blank.meter)) THEN
        RETURN NULL;
    END IF;

    -- A row whose insert is not committed cannot be seen, and so not skipped.
    BEGIN
        INSERT INTO pglimit.counters VALUES (p_blank.*) ON CONFLICT DO NOTHING;
        RETURN CASE WHEN FOUND THEN p_blank END;
    EXCEPTION WHEN lock_not_available THEN
        RETURN NULL;
    END;
END $$;

-- Returns the state of the given counters, in order. p_mode says how:
--   wait  locks each, creating those that are missing
--   skip  does the same, but gives NULL for a counter that someone else holds
--   peek  only reads
CREATE FUNCTION pglimit.take_counters(p_blanks pglimit.counters[], p_mode text) RETURNS pglimit.counters[]
LANGUAGE plpgsql AS $$
BEGIN
    IF p_mode = 'skip' THEN
        LOCK TABLE pglimit.counters IN ROW EXCLUSIVE MODE;
        RETURN ARRAY(SELECT pglimit.try_lock_counter(b) FROM unnest(p_blanks) AS b);
    ELSIF p_mode = 'wait' THEN
        INSERT INTO pglimit.counters AS c SELECT * FROM unnest(p_blanks)
        ON CONFLICT (key, meter) DO UPDATE SET count = c.count WHERE false;
    END IF;
    RETURN pglimit.read_counters(p_blanks);
END $$;

-- Stores the counters that changed. Each of their rows exists, and is locked.
CREATE FUNCTION pglimit.write_counters(p_counters pglimit.counters[], p_changed boolean[]) RETURNS void
LANGUAGE plpgsql
SET enable_hashjoin = off
SET enable_mergejoin = off AS $$
BEGIN
    UPDATE pglimit.counters c
    SET (padding, workspace, plan_limit, max_requests, window_start, newest_at, count, total, slots)
      = (NULL, n.workspace, n.plan_limit, n.max_requests, n.window_start, n.newest_at, n.count, n.total, n.slots)
    FROM unnest(p_counters) WITH ORDINALITY AS n
    WHERE p_changed[n.ordinality] AND (c.key, c.meter) = (n.key, n.meter);
END $$;
