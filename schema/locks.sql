-- How decide_v2 and adjust_v2 take counters from the table, and put them back.

CREATE FUNCTION pglimit.blank_counters(p_meters text[], p_spans interval[], p_keys text[], p_meter_of integer[])
RETURNS pglimit.counters[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT pglimit.blank_counter(d.key, p_meters[d.m], p_spans[d.m])
                 FROM (SELECT unnest(p_keys), unnest(p_meter_of)) AS d (key, m));
END $$;

-- The state of a counter whose row may not have all of it.
CREATE FUNCTION pglimit.newest_state(c pglimit.counters, p_xmin xid, p_horizon bigint) RETURNS pglimit.counters
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT pglimit.is_in_place(c.revision) THEN
        c := pglimit.read_spilled(c, p_xmin, p_horizon);
    END IF;
    IF pglimit.is_quota(c.meter) THEN
        RETURN pglimit.quota_caught_up(c);
    END IF;
    RETURN c;
END $$;

-- The stored state of each given counter, or the given blank if it has none. A counter
-- that can move back into its row comes with revision 0.
CREATE FUNCTION pglimit.read_counters(p_blanks pglimit.counters[], p_horizon bigint) RETURNS pglimit.counters[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT coalesce((SELECT CASE WHEN pglimit.is_in_place(c.revision) AND NOT pglimit.is_quota(c.meter) THEN c
                                     ELSE pglimit.newest_state(c, c.xmin, p_horizon) END
                         FROM pglimit.counters c WHERE (c.key, c.meter) = (b.key, b.meter)), b)
        FROM unnest(p_blanks) AS b);
END $$;

-- Locks one counter without waiting, and creates it if it is missing.
CREATE FUNCTION pglimit.try_lock_counter(p_blank pglimit.counters) RETURNS boolean
LANGUAGE plpgsql
SET lock_timeout = '1ms' AS $$
BEGIN
    PERFORM FROM pglimit.counters c WHERE (c.key, c.meter) = (p_blank.key, p_blank.meter) FOR NO KEY UPDATE SKIP LOCKED;
    IF FOUND THEN
        RETURN true;
    ELSIF EXISTS (SELECT FROM pglimit.counters c WHERE (c.key, c.meter) = (p_blank.key, p_blank.meter)) THEN
        RETURN false;
    END IF;

    -- A row whose insert is not committed cannot be seen, and so cannot be skipped.
    BEGIN
        INSERT INTO pglimit.counters VALUES (p_blank.*) ON CONFLICT DO NOTHING;
        RETURN FOUND;
    EXCEPTION WHEN lock_not_available THEN
        RETURN false;
    END;
END $$;

-- Locks the rows of a quota's periods that are open or end after p_since, without waiting. Returns
-- the transaction that has one of them, or NULL if there is none, as for any other algorithm.
CREATE FUNCTION pglimit.try_lock_periods(p_key text, p_meter text, p_since timestamptz) RETURNS xid
LANGUAGE plpgsql AS $$
DECLARE
    q record;
BEGIN
    IF pglimit.is_quota(p_meter) THEN
        FOR q IN SELECT xmax, period_start, period_end FROM pglimit.quota_periods
                 WHERE (key, meter) = (p_key, p_meter) ORDER BY period_start DESC
        LOOP
            EXIT WHEN q.period_end <= least(p_since, pglimit.clock());
            PERFORM FROM pglimit.quota_periods WHERE (key, meter, period_start) = (p_key, p_meter, q.period_start) FOR NO KEY UPDATE SKIP LOCKED;
            IF NOT FOUND THEN
                RETURN q.xmax;
            END IF;
        END LOOP;
    END IF;
    RETURN NULL;
END $$;

-- The transaction that last locked the first skipped counter at one of the positions: 0 if its
-- row is not committed, and NULL if none was skipped. One that stays the same holds the
-- counter. One that keeps changing is mere contention. While a quota's period is held, limiters
-- come and go on its counter, and the other way round, so the older of the two lockers counts.
CREATE FUNCTION pglimit.locker(
    p_counters pglimit.counters[], p_meters text[], p_keys text[], p_meter_of integer[], p_positions integer[], p_since timestamptz[] DEFAULT NULL)
RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_of_counter xid;
    v_of_period  xid;
    n            integer;
BEGIN
    FOREACH n IN ARRAY p_positions LOOP
        IF n > 0 AND (p_counters[n]).key IS NULL THEN
            v_of_counter := (SELECT c.xmax FROM pglimit.counters c WHERE (c.key, c.meter) = (p_keys[n], p_meters[p_meter_of[n]]));
            v_of_period  := pglimit.try_lock_periods(p_keys[n], p_meters[p_meter_of[n]], p_since[n]);
            RETURN coalesce(CASE WHEN v_of_counter = '0'::xid OR age(v_of_period) > age(v_of_counter) THEN v_of_period END,
                            v_of_counter, '0')::text::bigint;
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

-- Returns the state of the given counters, in order. p_mode says how:
--   wait  locks each, creating those that are missing
--   skip  does the same, but gives NULL for a counter that someone else has locked, and for
--         a quota's if they have locked its open period, or one that ends after its time in p_since
--   peek  only reads
CREATE FUNCTION pglimit.take_counters(p_blanks pglimit.counters[], p_mode text, p_call pglimit.call, p_since timestamptz[] DEFAULT NULL)
RETURNS pglimit.counters[]
LANGUAGE plpgsql AS $$
DECLARE
    v_counters pglimit.counters[];
    v_skipped  integer[] := '{}';
    n          integer;
BEGIN
    -- At a stricter level, the read below could miss what the lock's last holder appended.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE serialization_failure USING MESSAGE = 'pglimit decides only at the isolation level read committed';
    END IF;

    IF p_mode = 'wait' THEN
        INSERT INTO pglimit.counters AS c SELECT * FROM unnest(p_blanks)
        ON CONFLICT (key, meter) DO UPDATE SET count = c.count WHERE false;
    ELSIF p_mode = 'skip' THEN
        LOCK TABLE pglimit.counters IN ROW EXCLUSIVE MODE;
        v_skipped := ARRAY(SELECT i FROM generate_subscripts(p_blanks, 1) AS i
                           WHERE NOT pglimit.try_lock_counter(p_blanks[i])
                              OR pglimit.try_lock_periods((p_blanks[i]).key, (p_blanks[i]).meter, p_since[i]) IS NOT NULL);
    END IF;

    v_counters := pglimit.read_counters(p_blanks, p_call.horizon);
    FOREACH n IN ARRAY v_skipped LOOP
        v_counters[n] := NULL;
    END LOOP;
    IF p_call.has_resets THEN
        RETURN pglimit.apply_resets(v_counters, p_mode <> 'peek', p_call.horizon);
    END IF;
    RETURN v_counters;
END $$;

-- Stores the counters that changed. Each of their rows exists, and is locked.
CREATE FUNCTION pglimit.write_counters(p_counters pglimit.counters[], p_changed boolean[], p_horizon bigint) RETURNS void
LANGUAGE plpgsql
SET enable_hashjoin = off
SET enable_mergejoin = off AS $$
BEGIN
    IF p_horizon <> 0 THEN
        p_changed := pglimit.append_spilled(p_counters, p_changed);
        IF NOT true = ANY (p_changed) THEN
            RETURN;
        END IF;
    END IF;

    UPDATE pglimit.counters c
    SET (padding, workspace, plan, span, plan_limit, max_requests, window_start, newest_at, count, total, slots,
         generation, credit, refilled_at, token_parts, capacity)
      = (NULL, n.workspace, n.plan, n.span, n.plan_limit, n.max_requests, n.window_start, n.newest_at, n.count, n.total, n.slots,
         n.generation, n.credit, n.refilled_at, n.token_parts, n.capacity),
        revision = CASE WHEN pglimit.is_in_place(n.revision) THEN pglimit.next_revision(n.revision, p_horizon)
                        ELSE nextval('pglimit.counter_revisions') END
    FROM unnest(p_counters) WITH ORDINALITY AS n
    WHERE p_changed[n.ordinality] AND pglimit.is_counter(c.key, c.meter, n.key, n.meter);
END $$;
