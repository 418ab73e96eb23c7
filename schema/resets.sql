-- Clearing counters from SQL.
--
-- reset_usage only adds rows to the table resets, so an open transaction of support's
-- locks no counter. Once it has committed, a decision carries out the resets of its
-- own counters first, and the sweep carries out the rest.

CREATE FUNCTION pglimit.reset_usage(key text DEFAULT NULL, policy text DEFAULT NULL, workspace text DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET enable_hashjoin = off
SET enable_mergejoin = off
SET jit = off AS $$
DECLARE
    v_subject record := pglimit.read_subject(key, workspace);
    v_policy  text   := CASE WHEN policy IS NOT NULL THEN (pglimit.read_policy(policy)).name END;
    v_keys    text[];
    v_meters  text[];
BEGIN
    -- The counters are listed first, because the view reads the table that the insert fills.
    SELECT array_agg(c.key), array_agg(c.meter) INTO v_keys, v_meters
    FROM (SELECT c.key, c.meter, c.policy FROM pglimit.live_counters c WHERE c.key = v_subject.key AND c.per = 'key'
          UNION ALL
          SELECT c.key, c.meter, c.policy FROM pglimit.live_counters c WHERE c.workspace = v_subject.workspace AND c.per = 'key'
          UNION ALL
          SELECT c.key, c.meter, c.policy FROM pglimit.live_counters c WHERE c.key = v_subject.workspace AND c.per <> 'key'
          UNION
          -- A quota's period is open even if its counter is gone.
          SELECT q.key, q.meter, m.policy FROM pglimit.quota_periods q, pglimit.parse_meter(q.meter) AS m
          WHERE (q.key = v_subject.key AND m.per = 'key' OR q.workspace = v_subject.workspace) AND q.period_end > pglimit.clock()
            AND (SELECT true FROM pglimit.resets r WHERE (r.key, r.meter) = (q.key, q.meter) LIMIT 1) IS NULL) AS c
    WHERE v_policy IS NULL OR c.policy = v_policy;

    IF v_keys IS NULL THEN
        RAISE WARNING '% has no usage to reset', pglimit.subject_in_words(v_subject.key, v_subject.workspace)
            USING HINT = 'Check the spelling, and look in pglimit.denials for the policy that denies it.';
        RETURN 0;
    END IF;
    INSERT INTO pglimit.resets (key, meter) SELECT * FROM unnest(v_keys, v_meters);
    RETURN cardinality(v_keys);
END $$;
COMMENT ON FUNCTION pglimit.reset_usage IS 'Clears what a key has used, or a workspace with its keys and bursts, under one policy or all. Returns how many counters that is.';

-- A new version tells the limiters to look for resets.
CREATE FUNCTION pglimit.announce_resets() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT pglimit.is_restoring() THEN
        PERFORM pglimit.current_change();
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER announce AFTER INSERT ON pglimit.resets
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.announce_resets();

-- The counter after a reset. With p_store, a quota's record shows it too.
CREATE FUNCTION pglimit.reset_counter(c pglimit.counters, p_store boolean, p_at timestamptz) RETURNS pglimit.counters
LANGUAGE plpgsql AS $$
BEGIN
    IF pglimit.is_quota(c.meter) THEN
        RETURN pglimit.quota_reset(c, p_store, p_at);
    END IF;
    RETURN pglimit.cleared(c);
END $$;

-- The counters after their pending resets. With p_store they are locked, and the resets are carried out.
CREATE FUNCTION pglimit.apply_resets(p_counters pglimit.counters[], p_store boolean, p_horizon bigint) RETURNS pglimit.counters[]
LANGUAGE plpgsql
SET enable_hashjoin = off
SET enable_mergejoin = off AS $$
DECLARE
    v_cleared boolean[] := array_fill(false, ARRAY[cardinality(p_counters)]);
    v_ids     bigint[];
    v_reset   record;
BEGIN
    FOR v_reset IN
        SELECT c.ordinality AS n, r.id
        FROM unnest(p_counters) WITH ORDINALITY AS c,
             LATERAL (SELECT r.id FROM pglimit.resets r WHERE (r.key, r.meter) = (c.key, c.meter) OFFSET 0) AS r
    LOOP
        p_counters[v_reset.n] := pglimit.reset_counter(p_counters[v_reset.n], p_store, pglimit.clock());
        v_cleared[v_reset.n]  := true;
        v_ids                 := array_append(v_ids, v_reset.id);
    END LOOP;

    IF p_store AND v_ids IS NOT NULL THEN
        DELETE FROM pglimit.resets WHERE id = ANY (v_ids);
        PERFORM pglimit.write_counters(p_counters, v_cleared, p_horizon);
    END IF;
    RETURN p_counters;
END $$;

-- Carries out a batch of the resets after p_after, and returns the last id that it saw,
-- or NULL at the end. It waits for no lock: the reset of a counter that is in use stays.
CREATE FUNCTION pglimit.sweep_resets(p_after bigint, p_horizon bigint) RETURNS bigint
LANGUAGE plpgsql
SET enable_hashjoin = off
SET enable_mergejoin = off AS $$
DECLARE
    v_resets pglimit.resets[] := ARRAY(SELECT r FROM pglimit.resets r WHERE r.id > p_after ORDER BY r.id LIMIT 200 FOR UPDATE SKIP LOCKED);
    v_quotas pglimit.counters[];
    v_last   bigint;
BEGIN
    IF v_resets = '{}' THEN
        RETURN NULL;
    END IF;
    v_last := (v_resets[cardinality(v_resets)]).id;

    -- Deleting a quota's counter would not reset it, so those are taken as a decision takes them.
    v_quotas := ARRAY(SELECT pglimit.blank_counter(r.key, r.meter, '0')
                      FROM (SELECT DISTINCT key, meter FROM unnest(v_resets) WHERE pglimit.is_quota(meter)) AS r);
    IF v_quotas <> '{}' THEN
        PERFORM pglimit.take_counters(v_quotas, 'skip', ROW(NULL, NULL, p_horizon, true, NULL, NULL));
        v_resets := ARRAY(SELECT r FROM unnest(v_resets) AS r WHERE NOT pglimit.is_quota(r.meter));
    END IF;

    DELETE FROM pglimit.counters
    WHERE ctid = ANY (ARRAY(
        SELECT c.ctid FROM unnest(v_resets) AS r,
             LATERAL (SELECT c.ctid FROM pglimit.counters c WHERE (c.key, c.meter) = (r.key, r.meter) FOR UPDATE SKIP LOCKED) AS c));
    DELETE FROM pglimit.resets
    WHERE id = ANY (ARRAY(
        SELECT r.id FROM unnest(v_resets) AS r
        WHERE (SELECT true FROM pglimit.counters c WHERE (c.key, c.meter) = (r.key, r.meter)) IS NULL));
    RETURN v_last;
END $$;
