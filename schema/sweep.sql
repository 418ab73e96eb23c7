-- The sweep, which keeps the limiter's tables bounded. No decision depends on it.
--
-- Each function takes one short step from a position, and returns the next position,
-- or NULL at the end. Walking a table's pages needs no index on a column that changes.
-- A row is left alone until the horizon has passed it. Vacuum could not free it sooner,
-- and a counter that was deleted and made again would leave more versions to walk.

CREATE FUNCTION pglimit.page_start(p_page bigint) RETURNS tid
LANGUAGE sql STABLE
RETURN format('(%s,0)', p_page)::tid;

CREATE FUNCTION pglimit.pages(p_table regclass) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN pg_relation_size(p_table) / current_setting('block_size')::integer;

-- A counter stays for a while after it expires, because the fast path decides at a
-- time that it read before it reached the row.
CREATE FUNCTION pglimit.sweep_counters(p_page bigint, p_horizon bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_next   bigint      := p_page + 32;
    v_from   tid         := pglimit.page_start(p_page);
    v_to     tid         := pglimit.page_start(v_next);
    v_before timestamptz := pglimit.clock() - interval '10 seconds';
    v_locked tid[];
BEGIN
    v_locked := ARRAY(
        SELECT c.ctid FROM pglimit.counters c
        WHERE c.ctid >= v_from AND c.ctid < v_to
          AND pglimit.is_released(c.newest_at, c.span, v_before) AND pglimit.is_before_horizon(c.xmin, p_horizon)
        FOR UPDATE SKIP LOCKED);

    -- Only a statement that starts after the lock is sure to see a spilled counter's newest state.
    IF v_locked <> '{}' THEN
        DELETE FROM pglimit.counters
        WHERE ctid = ANY (ARRAY(
            SELECT row_id FROM pglimit.current_counters WHERE row_id = ANY (v_locked) AND pglimit.is_expired(counter, v_before)));
    END IF;
    RETURN CASE WHEN v_next < pglimit.pages('pglimit.counters') THEN v_next END;
END $$;

-- Deletes the appended states that are not their counter's newest. Without OFFSET 0 here and in the
-- next function, the planner may walk the whole primary key in each step, to get the rows in order.
CREATE FUNCTION pglimit.sweep_versions(p_page bigint, p_horizon bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_next bigint := p_page + 32;
    v_from tid    := pglimit.page_start(p_page);
    v_to   tid    := pglimit.page_start(v_next);
BEGIN
    DELETE FROM pglimit.counter_versions
    WHERE ctid = ANY (ARRAY(
        SELECT unnest(CASE WHEN (SELECT (c.counter).revision FROM pglimit.current_counters c
                                 WHERE (c.key, c.meter) = (v.key, v.meter)) = v.newest
                           THEN v.rows[2:] ELSE v.rows END)
        FROM (SELECT key, meter, max(revision) AS newest, array_agg(ctid ORDER BY revision DESC) AS rows
              FROM (SELECT ctid, key, meter, revision FROM pglimit.counter_versions
                    WHERE ctid >= v_from AND ctid < v_to AND pglimit.is_before_horizon(xmin, p_horizon) OFFSET 0) AS on_pages
              GROUP BY key, meter) AS v));
    RETURN CASE WHEN v_next < pglimit.pages('pglimit.counter_versions') THEN v_next END;
END $$;

-- Moves additions into their periods' rows, apart from rows that are in use. Those of a
-- period that the owner has deleted go too.
CREATE FUNCTION pglimit.sweep_additions(p_page bigint, p_horizon bigint) RETURNS bigint
LANGUAGE plpgsql
SET enable_hashjoin = off
SET enable_mergejoin = off AS $$
DECLARE
    v_next bigint := p_page + 16;
    v_from tid    := pglimit.page_start(p_page);
    v_to   tid    := pglimit.page_start(v_next);
    v_rows tid[];
BEGIN
    v_rows := ARRAY(
        SELECT unnest(a.rows)
        FROM (SELECT key, meter, period_start, array_agg(ctid) AS rows
              FROM (SELECT ctid, key, meter, period_start FROM pglimit.quota_additions
                    WHERE ctid >= v_from AND ctid < v_to AND pglimit.is_before_horizon(xmin, p_horizon) OFFSET 0) AS on_pages
              GROUP BY 1, 2, 3) AS a
        WHERE coalesce(
            (SELECT true FROM pglimit.quota_periods q WHERE (q.key, q.meter, q.period_start) = (a.key, a.meter, a.period_start)
             FOR NO KEY UPDATE SKIP LOCKED),
            (SELECT false FROM pglimit.quota_periods q WHERE (q.key, q.meter, q.period_start) = (a.key, a.meter, a.period_start)),
            true));

    IF v_rows <> '{}' THEN
        WITH moved AS (
            DELETE FROM pglimit.quota_additions WHERE ctid = ANY (v_rows) RETURNING *
        )
        UPDATE pglimit.quota_periods q
        SET used = pglimit.sum_of(q.used, a.used), counted = pglimit.sum_of(q.counted, a.counted)
        FROM (SELECT key, meter, period_start, sum(used) AS used, sum(counted) AS counted FROM moved GROUP BY 1, 2, 3) AS a
        WHERE (q.key, q.meter, q.period_start) = (a.key, a.meter, a.period_start);
    END IF;
    RETURN CASE WHEN v_next < pglimit.pages('pglimit.quota_additions') THEN v_next END;
END $$;

-- Deletes the denials, and the IDs of late writes, that are over 14 days old.
CREATE FUNCTION pglimit.sweep_denials() RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_before timestamptz := pglimit.clock() - interval '336 hours';
BEGIN
    DELETE FROM pglimit.late_writes
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM pglimit.late_writes WHERE id > 0 AND written_at < v_before LIMIT 1000 FOR UPDATE SKIP LOCKED));
    DELETE FROM pglimit.denials
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM pglimit.denials WHERE minute < v_before LIMIT 1000 FOR UPDATE SKIP LOCKED));
    RETURN CASE WHEN FOUND THEN 0 END;
END $$;

-- Takes one step of a pass, and returns where to go on. A pass begins with the stage
-- "start", and ends with "done". It ends at once, as "taken", if any instance has
-- taken a step within p_pause, so that all of them together do the work of one.
CREATE FUNCTION pglimit.sweep_v2(p_stage text, p_position bigint, p_pause interval, OUT stage text, OUT next_position bigint, OUT pages bigint)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET enable_sort = off
SET jit = off
SET lock_timeout = '10ms' AS $$
DECLARE
    v_stages  text[] := '{start,resets,counters,versions,additions,denials,done}';
    v_now     bigint := pglimit.micros(clock_timestamp());
    v_horizon bigint := coalesce(pg_sequence_last_value('pglimit.horizon'), 0);
BEGIN
    SET LOCAL synchronous_commit = off;
    pages := 0;
    CASE p_stage
    WHEN 'start' THEN
        -- The lock's first key spells "pgli" in ASCII.
        IF NOT pg_try_advisory_xact_lock(1885826153, 1)
           OR abs(v_now - coalesce(pg_sequence_last_value('pglimit.swept_at'), 0)) < pglimit.span_micros(p_pause) THEN
            SELECT 'taken', 0 INTO stage, next_position;
            RETURN;
        END IF;
        PERFORM pglimit.measure_horizon();
        pages := pglimit.pages('pglimit.counters') + pglimit.pages('pglimit.counter_versions') + pglimit.pages('pglimit.quota_additions');
    WHEN 'resets'    THEN next_position := pglimit.sweep_resets(p_position, v_horizon);
    WHEN 'counters'  THEN next_position := pglimit.sweep_counters(p_position, v_horizon);
    WHEN 'versions'  THEN next_position := pglimit.sweep_versions(p_position, v_horizon);
    WHEN 'additions' THEN next_position := pglimit.sweep_additions(p_position, v_horizon);
    WHEN 'denials'   THEN next_position := pglimit.sweep_denials();
    END CASE;

    PERFORM setval('pglimit.swept_at', v_now);
    stage         := CASE WHEN next_position IS NULL THEN v_stages[array_position(v_stages, p_stage) + 1] ELSE p_stage END;
    next_position := coalesce(next_position, 0);
END $$;
