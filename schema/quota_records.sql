-- The lasting record of what quotas have served.
--
-- Each period has a row in quota_periods, which only the holder of its counter's lock
-- adds to. While that counter has spilled, the row would gather versions as the counter's
-- did, so usage is appended to quota_additions instead. The sweep moves it over.

CREATE TYPE pglimit.quota_delta AS (
    key text, meter text, workspace text, plan text, period_start timestamptz, period_end timestamptz,
    plan_limit bigint, max_requests bigint, used bigint, counted bigint, spilled boolean);

-- A change to the period that the counter holds.
CREATE FUNCTION pglimit.delta_of(c pglimit.counters, p_used bigint, p_counted bigint) RETURNS pglimit.quota_delta
LANGUAGE sql STABLE
RETURN ROW(c.key, c.meter, c.workspace, c.plan, c.window_start, c.window_start + c.span, c.plan_limit, c.max_requests,
           p_used, p_counted, NOT pglimit.is_in_place(c.revision))::pglimit.quota_delta;

-- A sum stops short of overflowing, so that no caller's usage can fail a shared call.
CREATE FUNCTION pglimit.sum_of(p_stored bigint, p_added numeric) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN least(p_stored + p_added, 8e18)::bigint;

CREATE FUNCTION pglimit.record_usage(p_deltas pglimit.quota_delta[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH summed AS (
        SELECT DISTINCT ON (key, meter, period_start)
               key, meter, workspace, plan, period_start, period_end, plan_limit, max_requests, spilled,
               pglimit.sum_of(0, sum(used) OVER period) AS used, pglimit.sum_of(0, sum(counted) OVER period) AS counted
        FROM unnest(p_deltas) WITH ORDINALITY
        WINDOW period AS (PARTITION BY key, meter, period_start)
        ORDER BY key, meter, period_start, ordinality DESC
    ), appended AS (
        INSERT INTO pglimit.quota_additions (key, meter, period_start, used, counted)
        SELECT key, meter, period_start, used, counted FROM summed WHERE spilled
    )
    -- A spilled counter's period gets its row too, but adds nothing to it. New terms are written
    -- even with nothing to add, because the fast path takes the counter's to be the period's.
    INSERT INTO pglimit.quota_periods AS q (key, meter, workspace, plan, period_start, period_end, plan_limit, max_requests, used, counted)
    SELECT key, meter, workspace, plan, period_start, period_end, plan_limit, max_requests,
           CASE WHEN spilled THEN 0 ELSE used END, CASE WHEN spilled THEN 0 ELSE counted END
    FROM summed
    ON CONFLICT (key, meter, period_start) DO UPDATE
    SET (workspace, plan, plan_limit, max_requests) = (excluded.workspace, excluded.plan, excluded.plan_limit, excluded.max_requests),
        padding = NULL,
        used    = pglimit.sum_of(q.used, excluded.used),
        counted = pglimit.sum_of(q.counted, excluded.counted)
    WHERE excluded.used <> 0 OR excluded.counted <> 0
       OR (q.workspace, q.plan, q.plan_limit, q.max_requests)
          IS DISTINCT FROM (excluded.workspace, excluded.plan, excluded.plan_limit, excluded.max_requests);
END $$;

CREATE VIEW pglimit.quota_totals AS
SELECT q.key, q.meter, q.workspace, q.plan, q.period_start, q.period_end, q.plan_limit, q.max_requests, q.fast_total,
       pglimit.sum_of(q.used, a.used) AS used, pglimit.sum_of(q.counted, a.counted) AS counted
FROM pglimit.quota_periods q
CROSS JOIN LATERAL (
    SELECT coalesce(sum(a.used), 0) AS used, coalesce(sum(a.counted), 0) AS counted FROM pglimit.quota_additions a
    WHERE (a.key, a.meter, a.period_start) = (q.key, q.meter, q.period_start)
) AS a;
COMMENT ON VIEW pglimit.quota_totals IS 'Each period with its additions. Read the view quota_usage instead.';

-- Makes its transaction's commit wait as the server's synchronous_commit has it. WAL is
-- written in order, so all that this session has committed before is then as safe.
-- A call that spends from a quota commits first, and sends this in the same round trip,
-- so that it holds no counter while it waits for the disk or a standby.
CREATE FUNCTION pglimit.flush_v2() RETURNS void
LANGUAGE sql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT setval('pglimit.flushed', 1);
END;
