-- The warning that an edit of overrides lowers the limit of a recent caller.
--
-- It compares limits before and after the statement by a rule of PostgreSQL's: a STABLE trigger,
-- with the STABLE functions that it calls, does not see the changes of the statement that
-- fired it, and a VOLATILE function does.

CREATE FUNCTION pglimit.limit_after_edit(
    p_key text, p_workspace text, p_plan text, p_plan_limit bigint, p pglimit.policies, p_at timestamptz)
RETURNS bigint
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    RETURN (SELECT l.max_requests FROM pglimit.limit_in_force(p_key, p_workspace, p_plan, p.name, p_plan_limit, p.max_requests, p_at) AS l);
END $$;

-- Returns "from 1000 to 200" if the edit lowers the limit of such a caller, or else NULL. Unless p_is_known,
-- the limit that the application passes could be any, and the edit must lower it whichever that is.
CREATE FUNCTION pglimit.lowering(
    p_key text, p_workspace text, p_plan text, p_plan_limit bigint, p_is_known boolean, p pglimit.policies, p_at timestamptz)
RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_least bigint := CASE WHEN p_is_known THEN p_plan_limit ELSE 0 END;
    v_most  bigint := CASE WHEN p_is_known THEN p_plan_limit ELSE pglimit.highest_limit() END;
    v_old   bigint := (SELECT l.max_requests FROM pglimit.limit_in_force(p_key, p_workspace, p_plan, p.name, v_least, p.max_requests, p_at) AS l);
    v_new   bigint := pglimit.limit_after_edit(p_key, p_workspace, p_plan, v_most, p, p_at);
BEGIN
    RETURN CASE WHEN v_new < v_old THEN format('from %s to %s', v_old, v_new) END;
END $$;

-- Describes up to p_most of a subject's recent callers whose limit the edit lowers.
-- A counter under another policy shows a caller's workspace and plan, but not the limit that it passes.
CREATE FUNCTION pglimit.lowered_callers(p_key text, p_workspace text, p_plan text, p pglimit.policies, p_at timestamptz, p_most integer)
RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_lowered text[] := '{}';
    v_groups  text[];
    v_words   text;
    caller    record;
BEGIN
    -- If a plan's edit lowers neither the lowest limit that the application can pass nor the
    -- highest, it lowers none. That spares reading all counters when a plan is raised.
    IF p_plan IS NOT NULL AND pglimit.lowering(NULL, NULL, p_plan, 0, true, p, p_at) IS NULL
                          AND pglimit.lowering(NULL, NULL, p_plan, pglimit.highest_limit(), true, p, p_at) IS NULL THEN
        RETURN '{}';
    END IF;

    -- Many callers share a plan and a limit, so those are tried once each, and single callers only where that lowers.
    IF p_key IS NULL THEN
        v_groups := ARRAY(
            WITH groups AS MATERIALIZED (
                SELECT DISTINCT c.plan, c.policy, c.plan_limit FROM pglimit.recent_callers(NULL, p_workspace, p_plan, p.per) AS c)
            SELECT ROW(g.plan, g.policy, g.plan_limit)::text FROM groups g
            WHERE pglimit.lowering(NULL, p_workspace, g.plan, g.plan_limit, g.policy = p.name, p, p_at) IS NOT NULL);
        IF v_groups = '{}' THEN
            RETURN '{}';
        END IF;
    END IF;

    FOR caller IN
        SELECT * FROM pglimit.recent_callers(p_key, p_workspace, p_plan, p.per) AS c
        WHERE p_key IS NOT NULL OR ROW(c.plan, c.policy, c.plan_limit)::text = ANY (v_groups)
    LOOP
        -- A counter under this policy, or else the newest, knows best which plan the caller is on.
        IF caller.policy <> p.name THEN
            SELECT * INTO caller FROM pglimit.recent_callers(caller.key, caller.workspace, NULL, p.per) AS c
            ORDER BY c.policy = p.name DESC, c.seen_at DESC LIMIT 1;
        END IF;
        v_words := pglimit.subject_in_words(caller.key, caller.workspace) || ' '
                || pglimit.lowering(caller.key, caller.workspace, caller.plan, caller.plan_limit, caller.policy = p.name, p, p_at)
                || ' under policy "' || p.name || '"';
        CONTINUE WHEN v_words IS NULL OR v_words = ANY (v_lowered);
        v_lowered := v_lowered || v_words;
        EXIT WHEN cardinality(v_lowered) >= p_most;
    END LOOP;
    RETURN v_lowered;
END $$;

CREATE FUNCTION pglimit.warn_of_lowering() RETURNS trigger
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_most    integer     := 10;
    v_now     timestamptz := pglimit.clock();
    v_edited  pglimit.overrides[];
    v_lowered text[]      := '{}';
    s         record;
BEGIN
    IF TG_OP <> 'INSERT' THEN
        v_edited := ARRAY(SELECT ROW(o.*)::pglimit.overrides FROM old_rows o);
    END IF;
    IF TG_OP <> 'DELETE' THEN
        v_edited := v_edited || ARRAY(SELECT ROW(o.*)::pglimit.overrides FROM new_rows o);
    END IF;
    IF v_edited = '{}' OR pglimit.is_restoring() THEN
        RETURN NULL;
    END IF;

    FOR s IN
        SELECT o.key, o.workspace, o.plan, p AS policy
        FROM (SELECT DISTINCT key, workspace, plan, policy FROM unnest(v_edited)) AS o JOIN pglimit.policies p ON p.name = o.policy
    LOOP
        v_lowered := v_lowered || pglimit.lowered_callers(s.key, s.workspace, s.plan, s.policy, v_now, v_most + 1 - cardinality(v_lowered));
        EXIT WHEN cardinality(v_lowered) > v_most;
    END LOOP;
    IF v_lowered <> '{}' THEN
        RAISE WARNING 'this lowers %', (SELECT string_agg(DISTINCT words, ', ') FROM unnest(v_lowered[:v_most]) AS words)
                                       || CASE WHEN cardinality(v_lowered) > v_most THEN ', and more' ELSE '' END
            USING HINT = 'If that is a mistake, pglimit.undo reverses it. pglimit.raise_limit lowers nobody.';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER warn_of_lowering_insert AFTER INSERT ON pglimit.overrides REFERENCING NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.warn_of_lowering();
CREATE TRIGGER warn_of_lowering_update AFTER UPDATE ON pglimit.overrides REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.warn_of_lowering();
CREATE TRIGGER warn_of_lowering_delete AFTER DELETE ON pglimit.overrides REFERENCING OLD TABLE AS old_rows
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.warn_of_lowering();
