-- How each instance keeps its copy of the overrides and blocks. The copy spares a
-- decision its look-ups while it is current, and stands in for the database in an outage.
--
-- Every reply carries the last version that has been given to a change. When that moves,
-- the instance reads what has changed, in the background.

-- A change gets its version as it commits, under a lock that lasts only for the commit.
-- So versions are in commit order, and open transactions do not wait for each other.
CREATE FUNCTION pglimit.number_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off AS $$
BEGIN
    -- The lock's first key spells "pgli" in ASCII.
    PERFORM pg_advisory_xact_lock(1885826153, 2);
    UPDATE pglimit.changes SET version = nextval('pglimit.change_versions') WHERE id = NEW.id;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER number AFTER INSERT ON pglimit.changes
DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.version IS NULL) EXECUTE FUNCTION pglimit.number_change();

-- Takes that lock early, if it is free, for a transaction that must not wait at its commit.
CREATE FUNCTION pglimit.try_lock_versions() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_try_advisory_xact_lock(1885826153, 2);

-- The owner may delete history that an instance has yet to read. That instance must reload its copy.
CREATE FUNCTION pglimit.note_erased_history() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_change bigint := pglimit.current_change();
    v_erased bigint := 9e18; -- stands for every version, this transaction's own included
BEGIN
    IF TG_OP = 'DELETE' THEN
        v_erased := (SELECT max(coalesce(c.version, v_erased)) FROM pglimit.changes c WHERE c.id IN (SELECT change_id FROM old_rows));
    END IF;
    UPDATE pglimit.changes SET erased_version = greatest(erased_version, v_erased) WHERE id = v_change;
    RETURN NULL;
END $$;

CREATE TRIGGER note_deleted AFTER DELETE ON pglimit.override_history REFERENCING OLD TABLE AS old_rows
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.note_erased_history();
CREATE TRIGGER note_truncated AFTER TRUNCATE ON pglimit.override_history
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.note_erased_history();

-- A crash, or a commit that fails, leaves the sequence ahead of the last committed version.
-- No copy would then count as current, so this adds an empty change, which closes the gap.
CREATE FUNCTION pglimit.close_version_gap() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- A change that is committing holds this lock.
    IF pglimit.try_lock_versions() THEN
        IF pg_sequence_last_value('pglimit.change_versions') > pglimit.committed_version() THEN
            PERFORM pglimit.current_change();
        END IF;
    END IF;
END $$;

CREATE FUNCTION pglimit.committed_version() RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce((SELECT version FROM pglimit.changes WHERE version IS NOT NULL ORDER BY version DESC LIMIT 1), 0);
END $$;

-- Returns the last committed version. That is read first, so every reset up to it is either
-- pending or carried out. "follows" is false if a failover or a restore has lost the change
-- p_copy_version, or if the history of a later one has been deleted.
CREATE FUNCTION pglimit.read_version_v2(
    p_lock_timeout text, p_copy_version bigint,
    OUT decided_at timestamptz, OUT version bigint, OUT suspended text[], OUT has_resets boolean, OUT follows boolean,
    OUT suspended_until timestamptz[])
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_call pglimit.call := pglimit.begin_call(p_lock_timeout, NULL, NULL, NULL);
BEGIN
    decided_at := v_call.began_at;
    version    := pglimit.committed_version();
    suspended  := pglimit.suspended_policies();
    has_resets := EXISTS (SELECT FROM pglimit.resets);
    follows    := (p_copy_version = 0 OR EXISTS (SELECT FROM pglimit.changes c WHERE c.version = p_copy_version))
              AND NOT EXISTS (SELECT FROM pglimit.changes c WHERE c.version > p_copy_version AND c.erased_version > p_copy_version);
    suspended_until := ARRAY(SELECT (SELECT p.suspended_until FROM pglimit.policies p WHERE p.name = s.name)
                             FROM unnest(suspended) WITH ORDINALITY AS s (name, n) ORDER BY s.n);
    IF v_call.version > version THEN
        PERFORM pglimit.close_version_gap();
    END IF;
END $$;

-- A page of one part of the copy. The parts are, from the most needed to the least:
--   blocks  which come with no policy, and a limit of 0
--   first   the policies' overrides that stop a caller or belong to a plan
--   rest    their other overrides
CREATE FUNCTION pglimit.read_overrides_v2(p_lock_timeout text, p_policies text[], p_part text, p_after bigint, p_rows integer)
RETURNS TABLE (id bigint, key text, workspace text, plan text, policy text, temporary boolean,
               max_requests bigint, at_least boolean, expires_at timestamptz)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET enable_sort = off
SET jit = off AS $$
DECLARE
    v_now timestamptz := pglimit.clock();
BEGIN
    PERFORM set_config('lock_timeout', p_lock_timeout, true);
    IF p_part = 'blocks' THEN
        RETURN QUERY
        SELECT b.id, b.key, b.workspace, NULL, NULL, b.expires_at IS NOT NULL, 0::bigint, false, b.expires_at
        FROM pglimit.blocks b
        WHERE b.id > p_after AND (b.expires_at IS NULL OR b.expires_at > v_now)
        ORDER BY b.id LIMIT p_rows;
    ELSE
        RETURN QUERY
        SELECT o.id, o.key, o.workspace, o.plan, o.policy, o.expires_at IS NOT NULL, o.max_requests, o.at_least, o.expires_at
        FROM pglimit.overrides o
        WHERE o.id > p_after AND o.policy = ANY (p_policies) AND (o.max_requests = 0 OR o.plan IS NOT NULL) = (p_part = 'first')
          AND (o.expires_at IS NULL OR o.expires_at > v_now)
        ORDER BY o.id LIMIT p_rows;
    END IF;
END $$;

-- The standing and the temporary override, or block, of each subject and policy that has
-- changed after p_version, with no limit where there is none. It reads p_rows steps of the
-- history at most, and "steps" says how many that was.
CREATE FUNCTION pglimit.read_changes_v2(p_lock_timeout text, p_policies text[], p_version bigint, p_rows integer)
RETURNS TABLE (steps bigint, key text, workspace text, plan text, policy text, temporary boolean,
               max_requests bigint, at_least boolean, expires_at timestamptz)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off AS $$
BEGIN
    PERFORM set_config('lock_timeout', p_lock_timeout, true);
    RETURN QUERY
    WITH changed AS (
        SELECT h.key, h.workspace, h.plan, h.policy
        FROM pglimit.changes c,
             -- As a plain join, this would read the whole history once statistics have seen one large change.
             LATERAL (SELECT * FROM pglimit.override_history h WHERE h.change_id = c.id OFFSET 0) AS h
        WHERE c.version > p_version AND (h.kind = 'block' OR h.kind = 'override' AND h.policy = ANY (p_policies))
        LIMIT p_rows
    )
    SELECT (SELECT count(*) FROM changed), s.key, s.workspace, s.plan, s.policy, kind.temporary, o.max_requests, o.at_least, o.expires_at
    FROM (SELECT DISTINCT * FROM changed) AS s
    CROSS JOIN (VALUES (true), (false)) AS kind (temporary)
    LEFT JOIN LATERAL (
        SELECT o.max_requests, o.at_least, o.expires_at FROM pglimit.overrides o WHERE o.key = s.key AND o.policy = s.policy
        UNION ALL
        SELECT o.max_requests, o.at_least, o.expires_at FROM pglimit.overrides o WHERE o.workspace = s.workspace AND o.policy = s.policy
        UNION ALL
        SELECT o.max_requests, o.at_least, o.expires_at FROM pglimit.overrides o WHERE o.plan = s.plan AND o.policy = s.policy
        UNION ALL
        SELECT 0, false, b.expires_at FROM pglimit.blocks b WHERE b.key = s.key AND s.policy IS NULL
        UNION ALL
        SELECT 0, false, b.expires_at FROM pglimit.blocks b WHERE b.workspace = s.workspace AND s.policy IS NULL
    ) AS o ON (o.expires_at IS NOT NULL) = kind.temporary;
END $$;
