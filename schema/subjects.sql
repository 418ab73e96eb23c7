-- The keys, workspaces and plans that support names, and what recent requests say about them.
-- Only the application knows a key's workspace and plan. Its counters hold those of its last request.

CREATE FUNCTION pglimit.fingerprint(name text) RETURNS text
LANGUAGE sql STABLE
RETURN encode(sha256(convert_to(name, 'UTF8')), 'hex');
COMMENT ON FUNCTION pglimit.fingerprint IS 'What pglimit.Fingerprint gives in Go: the SHA-256 in hexadecimal. Letter case and spaces matter.';

-- Reads the subject of an override, which is one key, one workspace or one plan.
CREATE FUNCTION pglimit.read_override_subject(INOUT key text, INOUT workspace text, INOUT plan text)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    key       := pglimit.stored_name(key);
    workspace := pglimit.stored_name(workspace);
    plan      := pglimit.stored_name(plan);
    IF num_nonnulls(key, workspace, plan) = 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'key and workspace are both empty, and so is plan',
            HINT    = 'Give an API key''s ID as key, a workspace as workspace, or a plan as plan.';
    ELSIF plan IS NULL THEN
        PERFORM pglimit.read_subject(key, workspace);
    ELSIF num_nonnulls(key, workspace) > 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('both %s and plan "%s" are given', pglimit.subject_in_words(key, workspace), plan),
            HINT    = 'Give the plan alone, for all who are on it. Only the application can put a caller on a plan.';
    END IF;
END $$;

CREATE FUNCTION pglimit.override_subject_in_words(p_key text, p_workspace text, p_plan text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce(pglimit.subject_in_words(p_key, p_workspace), 'plan "' || p_plan || '"');

-- The counters, under all policies that count by p_per, that belong to a key, or else to a
-- workspace, or else to a plan. key is NULL where a whole workspace is counted together.
--
-- A plan's are found by reading the whole table, because an index would slow down decisions.
CREATE FUNCTION pglimit.recent_callers(p_key text, p_workspace text, p_plan text, p_per text)
RETURNS TABLE (key text, workspace text, plan text, policy text, plan_limit bigint, seen_at timestamptz)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT CASE p_per WHEN 'key' THEN c.key END, c.workspace, c.plan, split_part(c.meter, '/', 1), c.plan_limit, c.newest_at
    FROM (SELECT key, meter, (counter).workspace, (counter).plan, (counter).plan_limit, (counter).newest_at
          FROM pglimit.current_counters WHERE key = CASE p_per WHEN 'key' THEN p_key ELSE p_workspace END
          UNION ALL
          SELECT key, meter, (counter).workspace, (counter).plan, (counter).plan_limit, (counter).newest_at
          FROM pglimit.current_counters WHERE p_per = 'key' AND p_key IS NULL AND workspace = p_workspace
          UNION ALL
          SELECT key, meter, workspace, plan, plan_limit, newest_at
          FROM pglimit.counters WHERE p_key IS NULL AND p_workspace IS NULL AND p_plan IS NOT NULL AND plan = p_plan) AS c
    -- A counter that is blank, or was just reset, holds no request.
    WHERE split_part(c.meter, '/', 2) = p_per AND c.newest_at > 'epoch';
END;

CREATE FUNCTION pglimit.last_workspace(p_key text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT c.workspace FROM pglimit.counters c, pglimit.parse_meter(c.meter) AS m
         WHERE c.key = p_key AND m.per = 'key' AND c.workspace IS NOT NULL ORDER BY c.newest_at DESC LIMIT 1),
        (SELECT nullif(d.workspace, '') FROM pglimit.denials d WHERE d.key = p_key ORDER BY d.minute DESC LIMIT 1));
END $$;

CREATE FUNCTION pglimit.last_plan(p_key text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT (c.counter).plan FROM pglimit.current_counters c, pglimit.parse_meter(c.meter) AS m
            WHERE c.key = p_key AND m.per = 'key' ORDER BY (c.counter).newest_at DESC LIMIT 1);
END $$;

-- Reports whether a subject has a counter or a denial. Each query names one column,
-- and repeats the condition of its partial index, so that it can use it.
CREATE FUNCTION pglimit.has_recent_traffic(p_key text, p_workspace text, p_plan text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql STABLE
SET enable_seqscan = off
SET enable_bitmapscan = off
SET jit = off AS $$
BEGIN
    IF p_key IS NOT NULL THEN
        RETURN EXISTS (SELECT FROM pglimit.counters c, pglimit.parse_meter(c.meter) AS m WHERE c.key = p_key AND m.per = 'key')
            OR EXISTS (SELECT FROM pglimit.denials d WHERE d.key = p_key);
    ELSIF p_plan IS NOT NULL THEN
        RETURN EXISTS (SELECT FROM pglimit.counters c WHERE c.plan = p_plan);
    END IF;
    RETURN EXISTS (SELECT FROM pglimit.counters c WHERE c.workspace = p_workspace)
        OR EXISTS (SELECT FROM pglimit.denials d WHERE d.workspace = p_workspace AND d.workspace <> '');
END $$;
