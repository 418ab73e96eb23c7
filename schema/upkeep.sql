-- The denial log, and the sweep that keeps the limiter's tables bounded.

CREATE FUNCTION pglimit.log_denials_v1(
    p_minutes timestamptz[], p_keys text[], p_workspaces text[], p_policies text[], p_shadow boolean[], p_denied bigint[])
RETURNS void
LANGUAGE sql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET lock_timeout = '1s'
BEGIN ATOMIC
    SELECT set_config('synchronous_commit', 'off', true);
    INSERT INTO pglimit.denials AS d (minute, key, workspace, policy, shadow, denied)
    SELECT * FROM unnest(p_minutes, p_keys, p_workspaces, p_policies, p_shadow, p_denied)
    ORDER BY 1, 2, 3, 4, 5
    ON CONFLICT (key, minute, policy, workspace, shadow) DO UPDATE SET denied = d.denied + excluded.denied;
END;

-- Deletes the dead counters in 64 pages of the table, from p_page on, and returns
-- the page to go on from, or NULL at the end. Walking the pages needs no index on
-- a column that changes. A counter is kept for a while after its window, because
-- spend_v1 decides at a time that it read before it reached the row.
CREATE FUNCTION pglimit.sweep_counters_v1(p_page bigint) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off
SET lock_timeout = '100ms' AS $$
DECLARE
    v_next   bigint      := p_page + 64;
    v_from   tid         := format('(%s,0)', p_page);
    v_to     tid         := format('(%s,0)', v_next);
    v_before timestamptz := pglimit.clock() - interval '10 seconds';
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM pglimit.counters
    WHERE ctid = ANY (ARRAY(
        SELECT c.ctid FROM pglimit.counters c
        WHERE c.ctid >= v_from AND c.ctid < v_to AND pglimit.is_released(c.newest_at, c.span, v_before)
        FOR UPDATE SKIP LOCKED));
    RETURN CASE WHEN v_next * current_setting('block_size')::integer < pg_relation_size('pglimit.counters') THEN v_next END;
END $$;

-- Deletes a batch of old denials, and reports whether there may be more.
CREATE FUNCTION pglimit.sweep_denials_v1() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off
SET lock_timeout = '100ms' AS $$
DECLARE
    v_before timestamptz := pglimit.clock() - interval '336 hours';
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM pglimit.denials
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM pglimit.denials WHERE minute < v_before LIMIT 1000 FOR UPDATE SKIP LOCKED));
    RETURN FOUND;
END $$;
