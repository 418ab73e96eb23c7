-- The common decision: requests under one policy each, well within their limits.
--
-- A call takes its batch as parallel arrays. The first of them define its meters
-- (a meter is a policy for one app), and the others point into those by position.
-- Counters arrive once each, sorted by key and meter. Every call locks them in
-- that order, so calls do not deadlock.
--
-- The entry points pin their plans. A generic one spares planning each call,
-- and without enable_seqscan a plan made for an empty table would stay a scan.

-- Prepares a transaction that decides, and returns the suspended policies, or NULL.
CREATE FUNCTION pglimit.begin_call(p_lock_timeout text) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    v_setting   text;
    v_suspended text[];
    v_resets    boolean;
BEGIN
    -- As a SET clause, synchronous_commit would be undone before the commit.
    v_setting := set_config('synchronous_commit', 'off', true);
    v_setting := set_config('lock_timeout', p_lock_timeout, true);

    SELECT ARRAY(SELECT name FROM pglimit.policies WHERE suspended), EXISTS (SELECT FROM pglimit.resets)
    INTO v_suspended, v_resets;
    IF v_resets THEN
        PERFORM pglimit.apply_resets();
    END IF;
    RETURN nullif(v_suspended, '{}');
END $$;

-- Spends from each counter whose whole cost fits, and returns those counters in
-- order. The rest belong to decide_v1.
CREATE FUNCTION pglimit.spend_v1(
    p_lock_timeout text,
    -- for each meter
    p_meters text[], p_policies text[], p_per_key boolean[], p_spans interval[], p_rolling boolean[], p_limits integer[],
    -- for each counter
    p_keys text[], p_meter_of integer[], p_workspaces text[], p_plan_limits integer[], p_costs bigint[])
RETURNS TABLE (decided_at timestamptz, suspended text[],
               spent_key text, spent_meter text, max_count integer, new_count bigint, opened_at timestamptz)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
BEGIN
    suspended  := pglimit.begin_call(p_lock_timeout);
    decided_at := pglimit.clock();

    RETURN QUERY
    INSERT INTO pglimit.counters AS c
        (key, meter, workspace, span, plan_limit, max_requests, window_start, newest_at, count, total, slots)
    SELECT d.key, p_meters[d.m], d.workspace, p_spans[d.m], d.plan_limit, l.max_requests, decided_at, decided_at, d.cost,
           CASE WHEN p_rolling[d.m] THEN d.cost END, CASE WHEN p_rolling[d.m] THEN '{}'::bigint[] END
    FROM (SELECT unnest(p_keys), unnest(p_meter_of), unnest(p_workspaces), unnest(p_plan_limits), unnest(p_costs))
         AS d (key, m, workspace, plan_limit, cost),
         pglimit.limit_in_force(CASE WHEN p_per_key[d.m] THEN d.key END, d.workspace,
                                p_policies[d.m], d.plan_limit, p_limits[d.m], decided_at) AS l
    WHERE d.cost <= l.max_requests
    ON CONFLICT (key, meter) DO UPDATE
    SET padding      = NULL,
        workspace    = excluded.workspace,
        plan_limit   = excluded.plan_limit,
        max_requests = excluded.max_requests,
        window_start = pglimit.next_window_start(c, decided_at),
        newest_at    = pglimit.next_newest_at(c, decided_at),
        count        = pglimit.used(c, decided_at) + excluded.count,
        total        = c.total + excluded.count,
        slots        = pglimit.next_slots(c, decided_at)
    -- The clock was read before any wait for this row, so the row can be newer.
    WHERE c.newest_at <= decided_at
      AND pglimit.used(c, decided_at) + excluded.count <= excluded.max_requests
    RETURNING decided_at, suspended, c.key, c.meter, c.max_requests, c.count, c.window_start;
END $$;
