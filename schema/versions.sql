-- How each instance keeps its copy of the overrides, for use in an outage.
--
-- Every reply carries the version of the last committed change. When that moves, the
-- instance reads what has changed, in the background.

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

-- The version is read first, so every reset up to it is either pending or carried out.
CREATE FUNCTION pglimit.read_version_v2(
    p_lock_timeout text, OUT decided_at timestamptz, OUT version bigint, OUT suspended text[], OUT has_resets boolean)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_call pglimit.call := pglimit.begin_call(p_lock_timeout, NULL, NULL, NULL);
BEGIN
    decided_at := pglimit.clock();
    version    := v_call.version;
    suspended  := v_call.suspended;
    has_resets := EXISTS (SELECT FROM pglimit.resets);
END $$;

-- A page of the overrides of some policies: either those of 0, or the others.
CREATE FUNCTION pglimit.read_overrides_v2(p_lock_timeout text, p_policies text[], p_zeros boolean, p_after bigint, p_rows integer)
RETURNS TABLE (id bigint, key text, workspace text, policy text, temporary boolean, max_requests bigint, expires_at timestamptz)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET enable_sort = off
SET jit = off AS $$
DECLARE
    v_now timestamptz := pglimit.clock();
BEGIN
    PERFORM set_config('lock_timeout', p_lock_timeout, true);
    RETURN QUERY
    SELECT o.id, o.key, o.workspace, o.policy, o.expires_at IS NOT NULL, o.max_requests, o.expires_at
    FROM pglimit.overrides o
    WHERE o.id > p_after AND o.policy = ANY (p_policies) AND (o.max_requests = 0) = p_zeros
      AND (o.expires_at IS NULL OR o.expires_at > v_now)
    ORDER BY o.id LIMIT p_rows;
END $$;

-- The standing and the temporary override of each subject and policy that has changed
-- after p_version, with no limit where there is none. It reads p_rows steps of the
-- history at most, and "steps" says how many that was.
CREATE FUNCTION pglimit.read_changes_v2(p_lock_timeout text, p_policies text[], p_version bigint, p_rows integer)
RETURNS TABLE (steps bigint, key text, workspace text, policy text, temporary boolean, max_requests bigint, expires_at timestamptz)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off AS $$
BEGIN
    PERFORM set_config('lock_timeout', p_lock_timeout, true);
    RETURN QUERY
    WITH changed AS (
        SELECT h.key, h.workspace, h.policy
        FROM pglimit.changes c JOIN pglimit.override_history h ON h.change_id = c.id
        WHERE c.version > p_version AND h.policy = ANY (p_policies)
        LIMIT p_rows
    )
    SELECT (SELECT count(*) FROM changed), s.key, s.workspace, s.policy, kind.temporary, o.max_requests, o.expires_at
    FROM (SELECT DISTINCT * FROM changed) AS s
    CROSS JOIN (VALUES (true), (false)) AS kind (temporary)
    LEFT JOIN LATERAL (
        SELECT o.max_requests, o.expires_at FROM pglimit.overrides o WHERE o.key = s.key AND o.policy = s.policy
        UNION ALL
        SELECT o.max_requests, o.expires_at FROM pglimit.overrides o WHERE o.workspace = s.workspace AND o.policy = s.policy
    ) AS o ON (o.expires_at IS NOT NULL) = kind.temporary;
END $$;
