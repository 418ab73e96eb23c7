-- Warnings about edits that may have no effect.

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
-- declarations that nobody has renewed. A setting that lasts for the transaction lists the
-- policies that have been warned of, so that a bulk load gets one warning for each.
CREATE FUNCTION pglimit.warn_of_retired_policy() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_warned text[] := nullif(current_setting('pglimit.warned_policies', true), '');
BEGIN
    IF NEW.policy = ANY (v_warned) OR EXISTS (SELECT FROM pglimit.declarations d WHERE d.name = NEW.policy)
       OR NOT EXISTS (SELECT FROM pglimit.declarations) OR pglimit.is_restoring() THEN
        RETURN NULL;
    END IF;
    PERFORM set_config('pglimit.warned_policies', (v_warned || NEW.policy)::text, true);
    RAISE WARNING 'policy "%" may be retired: instances are running, and none has had it in the last minutes', NEW.policy
        USING HINT = 'The limit is set, but it does nothing unless a service with that policy is only idle. pglimit.usage shows the policies in use.';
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
