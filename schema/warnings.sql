-- Warnings about edits that lower a caller's limit, or that may have no effect.

CREATE FUNCTION pglimit.warn_of_no_traffic(p_key text, p_workspace text, p_plan text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pglimit.has_recent_traffic(p_key, p_workspace, p_plan) THEN
        RAISE WARNING '% has no recent traffic', pglimit.override_subject_in_words(p_key, p_workspace, p_plan)
            USING HINT = 'The edit is made. Check the spelling: letter case matters, a key goes by its ID, never its secret, '
                         'and a workspace or a plan is passed as workspace => ''name'' or plan => ''name''.';
    END IF;
END $$;

-- Reports whether httpmw.ByAddress could give this key, which begins with "ip:".
CREATE FUNCTION pglimit.is_address_key(p_key text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_address inet;
BEGIN
    v_address := substr(p_key, 4);
    RETURN substr(p_key, 4) = CASE WHEN family(v_address) = 4 OR v_address <<= '64:ff9b:1::/48' THEN host(v_address)
                                   ELSE network(set_masklen(v_address, 64))::text END;
EXCEPTION WHEN invalid_text_representation THEN
    RETURN false;
END $$;

-- This is no error, because an application may make up such keys itself.
CREATE FUNCTION pglimit.warn_of_odd_address() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT (pglimit.is_address_key(NEW.key) OR pglimit.is_restoring() OR pglimit.has_recent_traffic(NEW.key, NULL)) THEN
        RAISE WARNING 'key "%" matches no caller: keys are compared as text, so a range does not cover its addresses', NEW.key
            USING HINT = 'An IPv4 caller is named like ip:192.0.2.7, and an IPv6 caller by its /64, like ip:2001:db8::/64. '
                         'For a range, have the application give those callers a plan or a workspace.';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER warn_of_odd_address AFTER INSERT OR UPDATE OF key ON pglimit.overrides
FOR EACH ROW WHEN (NEW.key LIKE 'ip:%') EXECUTE FUNCTION pglimit.warn_of_odd_address();
CREATE TRIGGER warn_of_odd_address AFTER INSERT OR UPDATE OF key ON pglimit.blocks
FOR EACH ROW WHEN (NEW.key LIKE 'ip:%') EXECUTE FUNCTION pglimit.warn_of_odd_address();

-- An instance with traffic declares all of its policies every minute, and deletes the
-- declarations that nobody has renewed. The warning is given once in a transaction.
CREATE FUNCTION pglimit.warn_of_retired_policy() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_change bigint;
BEGIN
    IF EXISTS (SELECT FROM pglimit.declarations d WHERE d.name = NEW.policy) OR NOT EXISTS (SELECT FROM pglimit.declarations)
       OR pglimit.is_restoring() THEN
        RETURN NULL;
    END IF;
    -- The trigger "record" has run before this one, because triggers run in the order of their names.
    v_change := pglimit.current_change();
    IF NOT EXISTS (SELECT FROM pglimit.override_history h WHERE h.change_id = v_change AND h.policy = NEW.policy OFFSET 1) THEN
        RAISE WARNING 'policy "%" may be retired: instances are running, and none has had it in the last minutes', NEW.policy
            USING HINT = 'The limit is set, but it does nothing unless a service with that policy is only idle. pglimit.usage shows the policies in use.';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER warn_of_retired_policy AFTER INSERT OR UPDATE OF policy, max_requests ON pglimit.overrides
FOR EACH ROW EXECUTE FUNCTION pglimit.warn_of_retired_policy();

-- Warns when a new limit may have no effect: the name may be misspelt, the policy may not be enforced,
-- the caller may be blocked, or a workspace's keys may have overrides of their own. Returns its argument.
CREATE FUNCTION pglimit.warn_of_no_effect(c pglimit.limit_change) RETURNS pglimit.limit_change
LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_now       timestamptz := pglimit.clock();
    v_outranked text[];
BEGIN
    PERFORM pglimit.warn_of_no_traffic(c.key, c.workspace, c.plan), pglimit.warn_of_block(c.key, c.workspace);

    IF EXISTS (SELECT FROM pglimit.policies p WHERE p.name = c.policy AND (p.shadow OR pglimit.is_suspended(p, v_now))) THEN
        RAISE WARNING 'policy "%" is a shadow or suspended, so it denies nothing', c.policy;
    END IF;

    -- Without MATERIALIZED, the planner may read the whole primary key to get the keys in order.
    v_outranked := ARRAY(
        WITH members AS MATERIALIZED (SELECT m.key FROM pglimit.counters m WHERE m.workspace = c.workspace)
        SELECT DISTINCT m.key
        FROM members m, pglimit.limit_in_force(m.key, c.workspace, NULL, c.policy, NULL, NULL, v_now) AS l
        WHERE l.source = 'key override'
        ORDER BY 1 LIMIT 20);
    IF v_outranked <> '{}' THEN
        RAISE WARNING 'the new limit of workspace "%" is outranked for keys with an override of their own, such as %',
            c.workspace, array_to_string(v_outranked, ', ')
            USING HINT = 'Remove those with pglimit.clear_limit.';
    END IF;
    RETURN c;
END $$;

-- The rest of this file compares limits before and after a statement that edits overrides. It relies on
-- a rule of PostgreSQL's: a STABLE trigger, with the STABLE functions that it calls, does not see the
-- changes of the statement that fired it, and a VOLATILE function does.

CREATE FUNCTION pglimit.limit_after_edit(
    p_key text, p_workspace text, p_plan text, p_plan_limit bigint, p pglimit.policies, p_at timestamptz)
RETURNS bigint
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    RETURN (SELECT l.max_requests FROM pglimit.limit_in_force(p_key, p_workspace, p_plan, p.name, p_plan_limit, p.max_requests, p_at) AS l);
END $$;

-- Returns "from 1000 to 200" if the edit lowers the limit of such a caller, or else NULL.
CREATE FUNCTION pglimit.lowering(p_key text, p_workspace text, p_plan text, p_plan_limit bigint, p pglimit.policies, p_at timestamptz)
RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_old bigint := (SELECT l.max_requests FROM pglimit.limit_in_force(p_key, p_workspace, p_plan, p.name, p_plan_limit, p.max_requests, p_at) AS l);
    v_new bigint := pglimit.limit_after_edit(p_key, p_workspace, p_plan, p_plan_limit, p, p_at);
BEGIN
    RETURN CASE WHEN v_new < v_old THEN format('from %s to %s', v_old, v_new) END;
END $$;

-- Describes up to p_most of a subject's recent callers whose limit the edit lowers.
CREATE FUNCTION pglimit.lowered_callers(p_key text, p_workspace text, p_plan text, p pglimit.policies, p_at timestamptz, p_most integer)
RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_groups text[];
BEGIN
    -- If a plan's edit lowers neither the lowest limit that the application can pass nor the
    -- highest, it lowers none. That spares reading all counters when a plan is raised.
    IF p_plan IS NOT NULL AND pglimit.lowering(NULL, NULL, p_plan, 0, p, p_at) IS NULL
                          AND pglimit.lowering(NULL, NULL, p_plan, pglimit.highest_limit(), p, p_at) IS NULL THEN
        RETURN '{}';
    END IF;

    -- Many callers share a plan and a limit, so those are tried once each, and single callers only where that lowers.
    v_groups := ARRAY(
        WITH groups AS MATERIALIZED (
            SELECT DISTINCT c.plan, c.plan_limit FROM pglimit.recent_callers(p_key, p_workspace, p_plan, p.name, p.per) AS c)
        SELECT ROW(g.plan, g.plan_limit)::text FROM groups g
        WHERE p_key IS NOT NULL OR pglimit.lowering(NULL, p_workspace, g.plan, g.plan_limit, p, p_at) IS NOT NULL);
    IF v_groups = '{}' THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(
        SELECT format('%s %s under policy "%s"', pglimit.subject_in_words(c.key, c.workspace), words, p.name)
        FROM (SELECT * FROM pglimit.recent_callers(p_key, p_workspace, p_plan, p.name, p.per) AS c
              WHERE ROW(c.plan, c.plan_limit)::text = ANY (v_groups) OFFSET 0) AS c,
             pglimit.lowering(c.key, c.workspace, c.plan, c.plan_limit, p, p_at) AS words
        WHERE words IS NOT NULL LIMIT p_most);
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
