-- What the limiter's entry points share.
--
-- A call takes its batch as parallel arrays. The first of them define its meters,
-- and the others point into those by position. Counters arrive once each, sorted by
-- algorithm, key and meter. Every call locks them in that order, so calls do not deadlock.
--
-- The entry points pin their plans. A generic plan spares planning each call, and
-- without enable_seqscan a plan made for an empty table would stay a scan.

CREATE TYPE pglimit.call AS (
    version    bigint,  -- of the last change, which may be about to commit
    suspended  text[],  -- the suspended policies, or NULL
    horizon    bigint,
    has_resets boolean,
    waited     interval, -- for its turn, or NULL
    began_at   timestamptz); -- when it had its turn

-- A call that has waited for its turn has that much less time for a row, so the two cannot add
-- up to its timeout. Timeouts are in milliseconds. The lock's first key spells "pglt" in ASCII.
CREATE FUNCTION pglimit.wait_for_turn(p_turn integer, p_timeout text) RETURNS interval
LANGUAGE plpgsql STRICT AS $$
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
-- Returns how long it has waited, or NULL if the turn was free. With no timeout it goes on without the turn.
CREATE FUNCTION pglimit.take_turn(p_turn integer, p_timeout text) RETURNS interval
LANGUAGE sql VOLATILE
RETURN CASE WHEN NOT pg_try_advisory_xact_lock(1885826164, p_turn) THEN coalesce(pglimit.wait_for_turn(p_turn, p_timeout), '0') END;

CREATE FUNCTION pglimit.suspended_policies() RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := pglimit.clock();
BEGIN
    RETURN nullif(ARRAY(SELECT p.name FROM pglimit.policies p WHERE pglimit.is_suspended(p, v_now)), '{}');
END $$;

-- Prepares a transaction that decides. p_clean_version is a version at which the caller saw
-- no pending reset and no suspension, which spares looking for them until the next change.
CREATE FUNCTION pglimit.begin_call(p_lock_timeout text, p_clean_version bigint, p_turn integer, p_turn_timeout text)
RETURNS pglimit.call
LANGUAGE plpgsql AS $$
DECLARE
    -- As a SET clause, synchronous_commit would be undone before the commit.
    v_setting   text    := set_config('synchronous_commit', 'off', true) || set_config('lock_timeout', p_lock_timeout, true);
    v_version   bigint  := coalesce(pg_sequence_last_value('pglimit.change_versions'), 0);
    v_is_clean  boolean := v_version IS NOT DISTINCT FROM p_clean_version;
    v_suspended text[]  := CASE WHEN NOT v_is_clean THEN pglimit.suspended_policies() END;

    -- Measuring costs as much as a few calls, so one call in a hundred does it for all.
    v_horizon bigint   := CASE WHEN random() < 0.01 THEN pglimit.measure_horizon()
                               ELSE coalesce(pg_sequence_last_value('pglimit.horizon'), 0) END;
    v_waited  interval := pglimit.take_turn(p_turn, p_turn_timeout);
BEGIN
    RETURN ROW(v_version, v_suspended, v_horizon, NOT v_is_clean, v_waited, pglimit.clock())::pglimit.call;
END $$;

-- Whether a call may rely on what its instance has taken from its copy of the overrides and
-- blocks. Nothing that the instance has used expires within p_times.
CREATE FUNCTION pglimit.copy_is_current(p_call pglimit.call, p_version bigint, p_times tstzrange) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN ((p_call).version = p_version AND p_times @> (p_call).began_at) IS TRUE;

-- The limit in force for each item. An instance passes those that it knows from its copy of the
-- overrides in p_known, and this looks up the others. p_counter_of is NULL if each item is a counter.
CREATE FUNCTION pglimit.limits_in_force(
    p_policies text[], p_per_key boolean[], p_limits bigint[], p_keys text[], p_meter_of integer[],
    p_counter_of integer[], p_workspaces text[], p_plans text[], p_plan_limits bigint[], p_known bigint[], p_at timestamptz)
RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT coalesce(d.known, (
            SELECT l.max_requests
            FROM (SELECT coalesce(p_counter_of[d.i], d.i)) AS its (counter),
                 LATERAL (SELECT p_meter_of[its.counter]) AS meter (m),
                 pglimit.limit_in_force(CASE WHEN p_per_key[meter.m] THEN p_keys[its.counter] END, p_workspaces[d.i], p_plans[d.i],
                                        p_policies[meter.m], p_plan_limits[d.i], p_limits[meter.m], p_at) AS l))
        FROM (SELECT generate_series(1, cardinality(coalesce(p_counter_of, p_meter_of))), unnest(p_known)) AS d (i, known));
END $$;
