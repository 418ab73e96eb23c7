-- What the limiter's entry points share.
--
-- A call takes its batch as parallel arrays. The first of them define its meters,
-- and the others point into those by position. Counters arrive once each, sorted by
-- key and meter. Every call locks them in that order, so calls do not deadlock.
--
-- The entry points pin their plans. A generic plan spares planning each call, and
-- without enable_seqscan a plan made for an empty table would stay a scan.

CREATE TYPE pglimit.call AS (
    version    bigint,  -- of the last committed change
    suspended  text[],  -- the suspended policies, or NULL
    horizon    bigint,
    has_resets boolean,
    waited     interval); -- for its turn, or NULL

-- A call that has waited for its turn has that much less time for a row, so the two cannot add
-- up to its timeout. Timeouts are in milliseconds. The lock's first key spells "pglt" in ASCII.
CREATE FUNCTION pglimit.wait_for_turn(p_turn integer, p_timeout text) RETURNS interval
LANGUAGE plpgsql AS $$
DECLARE
    v_usual bigint      := pglimit.span_micros(current_setting('lock_timeout')::interval) / 1000;
    v_since timestamptz := clock_timestamp();
    v_left  bigint;
BEGIN
    PERFORM set_config('lock_timeout', p_timeout, true);
    PERFORM pg_advisory_xact_lock(1885826164, p_turn);
    v_left    := p_timeout::bigint - pglimit.span_micros(clock_timestamp() - v_since) / 1000;
    p_timeout := set_config('lock_timeout', least(v_usual, greatest(v_left, p_timeout::bigint / 5, 1))::text, true);
    RETURN clock_timestamp() - v_since;
END $$;

-- p_turn stands for a batch's busiest subject, and calls with the same one take turns.
-- All who wait for a row wake up whenever it is updated, and start again in no order, so
-- in a crowd some would starve. An advisory lock wakes one at a time, first come first
-- served. Only limiters take it, so it is worth a longer timeout than a row is.
-- Returns how long it has waited, or NULL if it did not have to.
CREATE FUNCTION pglimit.take_turn(p_turn integer, p_timeout text) RETURNS interval
LANGUAGE sql VOLATILE
RETURN CASE WHEN NOT pg_try_advisory_xact_lock(1885826164, p_turn) THEN pglimit.wait_for_turn(p_turn, p_timeout) END;

-- Prepares a transaction that decides. p_clean_version is a version at which the
-- caller saw no pending reset, which spares looking for them until the next change.
CREATE FUNCTION pglimit.begin_call(p_lock_timeout text, p_clean_version bigint, p_turn integer, p_turn_timeout text)
RETURNS pglimit.call
LANGUAGE plpgsql AS $$
DECLARE
    v_setting text;
    v_call    pglimit.call;
BEGIN
    -- As a SET clause, synchronous_commit would be undone before the commit.
    v_setting := set_config('synchronous_commit', 'off', true) || set_config('lock_timeout', p_lock_timeout, true);

    SELECT coalesce((SELECT version FROM pglimit.changes WHERE version IS NOT NULL ORDER BY version DESC LIMIT 1), 0),
           nullif(ARRAY(SELECT name FROM pglimit.policies WHERE suspended), '{}')
    INTO v_call.version, v_call.suspended;
    v_call.has_resets := v_call.version <> p_clean_version;

    -- Measuring costs as much as a few calls, so one call in a hundred does it for all.
    v_call.horizon := CASE WHEN random() < 0.01 THEN pglimit.measure_horizon()
                           ELSE coalesce(pg_sequence_last_value('pglimit.horizon'), 0) END;

    v_call.waited := pglimit.take_turn(p_turn, p_turn_timeout);
    RETURN v_call;
END $$;

-- The fast path is one statement for a batch of requests under one policy each. It
-- returns a row for each counter that it has changed, in no particular order, and
-- leaves the others to decide_v2 or adjust_v2.
CREATE TYPE pglimit.spent AS (
    decided_at timestamptz, version bigint, suspended text[], waited interval,
    key text, meter text, max_requests bigint, remaining bigint, resets_at timestamptz,
    generation bigint, total bigint, state bigint[]);

-- The counters of a fast path's call, each with its limit in force. The planner inlines it.
CREATE FUNCTION pglimit.batch_rows(
    p_meters text[], p_policies text[], p_per_key boolean[], p_spans interval[], p_limits bigint[],
    p_keys text[], p_meter_of integer[], p_workspaces text[], p_plan_limits bigint[], p_costs bigint[], p_at timestamptz)
RETURNS TABLE (key text, meter text, m integer, workspace text, span interval, plan_limit bigint, max_requests bigint, cost bigint)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT d.key, p_meters[d.m], d.m, d.workspace, p_spans[d.m], d.plan_limit, l.max_requests, d.cost
    FROM (SELECT unnest(p_keys), unnest(p_meter_of), unnest(p_workspaces), unnest(p_plan_limits), unnest(p_costs))
         AS d (key, m, workspace, plan_limit, cost),
         pglimit.limit_in_force(CASE WHEN p_per_key[d.m] THEN d.key END, d.workspace, NULL,
                                p_policies[d.m], d.plan_limit, p_limits[d.m], p_at) AS l;
END;

-- Joins the table's rows to the counters of a batch. With a plain = on the key, the planner
-- may walk the whole index once its statistics have seen a tiny table. ANY leaves it only the look-up.
CREATE FUNCTION pglimit.is_counter(p_row_key text, p_row_meter text, p_key text, p_meter text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN p_row_key COLLATE "C" = ANY (ARRAY[p_key]) AND p_row_meter COLLATE "C" = p_meter;

-- Whether the fast path may change this row. It reads the clock before it waits for
-- the row's lock, so the row can be newer than its time.
CREATE FUNCTION pglimit.suits_fast_path(c pglimit.counters, p_at timestamptz) RETURNS boolean
LANGUAGE sql STABLE
RETURN c.newest_at <= p_at AND pglimit.is_in_place(c.revision);

-- The costs, with NULL for each counter that has a reset pending, so that the fast path leaves it out.
CREATE FUNCTION pglimit.costs_without_resets(p_meters text[], p_keys text[], p_meter_of integer[], p_costs bigint[])
RETURNS bigint[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN (SELECT r.id FROM pglimit.resets r WHERE (r.key, r.meter) = (d.key, p_meters[d.m]) LIMIT 1) IS NULL
                    THEN d.cost END
        FROM (SELECT unnest(p_keys), unnest(p_meter_of), unnest(p_costs)) AS d (key, m, cost));
END $$;
