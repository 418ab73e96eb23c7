-- Keeping a decision's cost flat while an old snapshot is open.
--
-- PostgreSQL keeps every row version that an open snapshot might need, and each
-- look-up of a row walks through all of them. So while the horizon is old, a
-- counter's row takes only 100 more updates. Then the counter spills: its row stays
-- as its lock, and each new state is appended to counter_versions, where the newest
-- is the first that an index scan meets. Locking a row makes no new version.
--
-- The state moves back into the row once the row's own versions can be pruned.

-- Looks up the oldest transaction that a snapshot may need, and publishes it if it is
-- old. Any role may read these columns. A vacuum holds back no pruning.
CREATE FUNCTION pglimit.measure_horizon() RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_horizon bigint;
BEGIN
    SELECT coalesce(min(xmin::text::bigint), 0) INTO v_horizon
    FROM (SELECT xmin
          FROM (SELECT a.backend_xmin FROM pg_stat_get_activity(NULL) AS a
                WHERE (a.datid IS NULL OR a.datid = (SELECT oid FROM pg_database WHERE datname = current_database()))
                  AND a.pid <> ALL (ARRAY(SELECT pid FROM pg_stat_get_progress_info('VACUUM')))
                UNION ALL
                SELECT s.xmin FROM pg_get_replication_slots() AS s) AS holders (xmin)
          WHERE xmin IS NOT NULL AND age(xmin) > 1000
          ORDER BY age(xmin) DESC LIMIT 1) AS oldest;

    -- pglimit.peek may run in a transaction that cannot write.
    IF v_horizon <> (SELECT last_value FROM pglimit.horizon) AND current_setting('transaction_read_only') = 'off' THEN
        PERFORM setval('pglimit.horizon', v_horizon);
    END IF;
    RETURN v_horizon;
END $$;

-- Whether no snapshot needs the versions that came before one written by p_xmin.
CREATE FUNCTION pglimit.is_before_horizon(p_xmin xid, p_horizon bigint) RETURNS boolean
LANGUAGE sql STABLE
RETURN p_horizon = 0 OR age(p_xmin) > age(p_horizon::text::xid);

-- Whether the counter's row may take another update that is not a spill.
CREATE FUNCTION pglimit.is_in_place(p_revision bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN p_revision < 100;

CREATE FUNCTION pglimit.is_spilled(p_revision bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN p_revision > 100;

CREATE FUNCTION pglimit.next_revision(p_revision bigint, p_horizon bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_horizon = 0 THEN 0 ELSE p_revision + 1 END;

CREATE VIEW pglimit.current_counters AS
SELECT c.key, c.meter, c.workspace, c.ctid AS row_id, c.xmin AS written_by, coalesce(newest.counter, c) AS counter
FROM pglimit.counters c
LEFT JOIN LATERAL (
    SELECT ROW(v.*)::pglimit.counters AS counter FROM pglimit.counter_versions v
    WHERE pglimit.is_spilled(c.revision) AND v.key = c.key AND v.meter = c.meter AND v.revision > c.revision
    ORDER BY v.revision DESC LIMIT 1
) AS newest ON true;
COMMENT ON VIEW pglimit.current_counters IS 'Each counter''s newest state, wherever that is stored. Read the view usage instead.';

-- The newest state of a counter whose row takes no more updates. If it may take them
-- again, the state comes with revision 0. It does not read the view, which would
-- look the row up again. A plan that sorts would read every version.
CREATE FUNCTION pglimit.read_spilled(c pglimit.counters, p_xmin xid, p_horizon bigint) RETURNS pglimit.counters
LANGUAGE plpgsql STABLE
SET enable_sort = off AS $$
BEGIN
    c := coalesce((SELECT ROW(v.*)::pglimit.counters FROM pglimit.counter_versions v
                   WHERE pglimit.is_spilled(c.revision) AND v.key = c.key AND v.meter = c.meter AND v.revision > c.revision
                   ORDER BY v.revision DESC LIMIT 1), c);
    IF pglimit.is_before_horizon(p_xmin, p_horizon) THEN
        c.revision := 0;
    END IF;
    RETURN c;
END $$;

-- Appends the state of each spilled counter that changed, and returns which counters are left to write.
CREATE FUNCTION pglimit.append_spilled(p_counters pglimit.counters[], p_changed boolean[]) RETURNS boolean[]
LANGUAGE plpgsql AS $$
DECLARE
    v_spilled pglimit.counters[];
    c         pglimit.counters;
BEGIN
    FOR n IN 1 .. cardinality(p_counters) LOOP
        c := p_counters[n];
        IF p_changed[n] AND pglimit.is_spilled(c.revision) THEN
            -- A workspace finds its counters by their rows, so a row that has none gets the first that comes.
            -- The last appended state mostly shows that it has one, and is quicker to reach.
            IF c.workspace IS NOT NULL
               AND (SELECT v.workspace FROM pglimit.counter_versions v WHERE (v.key, v.meter, v.revision) = (c.key, c.meter, c.revision)) IS NULL THEN
                UPDATE pglimit.counters r SET workspace = c.workspace WHERE (r.key, r.meter) = (c.key, c.meter) AND r.workspace IS NULL;
            END IF;
            c.revision   := nextval('pglimit.counter_revisions');
            c.padding    := NULL;
            v_spilled    := array_append(v_spilled, c);
            p_changed[n] := false;
        END IF;
    END LOOP;
    IF v_spilled IS NOT NULL THEN
        INSERT INTO pglimit.counter_versions SELECT * FROM unnest(v_spilled);
    END IF;
    RETURN p_changed;
END $$;
