-- The functions that set and clear overrides.

CREATE TYPE pglimit.limit_change AS (
    key text, workspace text, policy text, old_limit bigint, new_limit bigint, source text, expires_at timestamptz, plan text);
COMMENT ON TYPE pglimit.limit_change IS 'The limit in force before and after an edit, where it now comes from, and the expiry that was set. NULL where the database cannot know.';

-- Checks the subject and the policy of an edit that is about to be made, and notes the old limit.
CREATE FUNCTION pglimit.begin_edit(p_key text, p_workspace text, p_plan text, p_policy text) RETURNS pglimit.limit_change
LANGUAGE plpgsql AS $$
DECLARE
    c        pglimit.limit_change;
    v_policy pglimit.policies;
BEGIN
    SELECT * INTO c.key, c.workspace, c.plan FROM pglimit.read_override_subject(p_key, p_workspace, p_plan);
    v_policy := pglimit.read_policy(p_policy);
    c.policy := v_policy.name;
    SELECT l.max_requests INTO c.old_limit
    FROM pglimit.current_limit(c.key, coalesce(c.workspace, pglimit.last_workspace(c.key)), c.plan, v_policy) AS l WHERE l.certain;
    RETURN c;
END $$;

-- Adds the new limit. Where that is not certain, it is the least that overrides guarantee, if they do.
CREATE FUNCTION pglimit.end_edit(c pglimit.limit_change) RETURNS pglimit.limit_change
LANGUAGE plpgsql AS $$
DECLARE
    v_now       timestamptz := pglimit.clock();
    v_workspace text        := coalesce(c.workspace, pglimit.last_workspace(c.key));
BEGIN
    SELECT l.max_requests, l.source INTO c.new_limit, c.source
    FROM pglimit.current_limit(c.key, v_workspace, c.plan, pglimit.read_policy(c.policy)) AS l WHERE l.certain;
    IF NOT FOUND THEN
        SELECT l.max_requests, l.source INTO c.new_limit, c.source
        FROM pglimit.limit_in_force(c.key, v_workspace, c.plan, c.policy, NULL, NULL, v_now) AS l WHERE l.override_id IS NOT NULL;
    END IF;
    RETURN c;
END $$;

-- Adds the override n, or gives its values to the one of the same kind that its subject has. Returns that one
-- as it was, or NULLs. An override that means "at least" does not replace a higher one, which would lower the limit.
--
-- ON CONFLICT DO UPDATE names one index, and each kind of subject has its own, so it would have to be planned for each call.
CREATE FUNCTION pglimit.store_override(n pglimit.overrides) RETURNS pglimit.overrides
LANGUAGE plpgsql AS $$
DECLARE
    v_old pglimit.overrides;
BEGIN
    -- This goes round again only if someone deletes the override between the two statements.
    WHILE v_old.id IS NULL LOOP
        INSERT INTO pglimit.overrides (key, workspace, plan, policy, max_requests, at_least, expires_at, reason)
        VALUES (n.key, n.workspace, n.plan, n.policy, n.max_requests, n.at_least, n.expires_at, n.reason)
        ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN NULL;
        END IF;
        SELECT * INTO v_old FROM pglimit.overrides o
        WHERE (o.key = n.key OR o.workspace = n.workspace OR o.plan = n.plan) AND o.policy = n.policy
          AND (o.expires_at IS NULL) = (n.expires_at IS NULL)
        FOR NO KEY UPDATE;
    END LOOP;
    UPDATE pglimit.overrides SET (max_requests, at_least, expires_at, reason) = (n.max_requests, n.at_least, n.expires_at, n.reason)
    WHERE id = v_old.id AND (NOT n.at_least OR n.max_requests >= max_requests);
    RETURN v_old;
END $$;

-- Sets a subject's standing or temporary override, and says how that goes with the ones that it has.
-- Generic plans spare a spreadsheet the planning of each query for each of its rows.
CREATE FUNCTION pglimit.put_override(
    p_key text, p_workspace text, p_policy text, p_max_requests bigint, p_expires_at timestamptz, p_reason text,
    p_plan text DEFAULT NULL, p_at_least boolean DEFAULT false)
RETURNS pglimit.limit_change
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    c         pglimit.limit_change := pglimit.begin_edit(p_key, p_workspace, p_plan, p_policy);
    v_subject text                 := pglimit.override_subject_in_words(c.key, c.workspace, c.plan);
    v_now     timestamptz          := pglimit.clock();
    v_new     pglimit.overrides;
    v_other   pglimit.overrides;
BEGIN
    SELECT c.key, c.workspace, c.plan, c.policy, p_max_requests, p_at_least, p_expires_at, p_reason
    INTO v_new.key, v_new.workspace, v_new.plan, v_new.policy, v_new.max_requests, v_new.at_least, v_new.expires_at, v_new.reason;
    v_other      := pglimit.store_override(v_new);
    c.expires_at := p_expires_at;

    IF p_at_least AND v_other.max_requests > p_max_requests THEN
        IF v_other.expires_at < p_expires_at THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('%s has a temporary override of %s until %s, which this one would replace and lower',
                                 v_subject, v_other.max_requests, pglimit.time_in_words(v_other.expires_at)),
                HINT    = 'Raise it to that limit or more, or clear that override first.';
        END IF;
        RAISE WARNING 'nothing was changed: % already has an override of %', v_subject, v_other.max_requests;
        c.expires_at := v_other.expires_at;
    ELSIF p_at_least AND v_other.expires_at > p_expires_at THEN
        RAISE WARNING '% had a temporary override of % until %, which this shorter one replaces',
            v_subject, v_other.max_requests, pglimit.time_in_words(v_other.expires_at)
            USING HINT = 'That one does not come back when this one ends. Set it again then, or reverse this with pglimit.undo.';
    ELSIF p_expires_at IS NULL THEN
        SELECT * INTO v_other FROM pglimit.overrides o
        WHERE (o.key = c.key OR o.workspace = c.workspace OR o.plan = c.plan) AND o.policy = c.policy AND o.expires_at > v_now;
        IF NOT v_other.at_least OR v_other.max_requests > p_max_requests THEN
            RAISE WARNING 'the new limit of % is outranked by its temporary override of %, until %',
                v_subject, v_other.max_requests, pglimit.time_in_words(v_other.expires_at)
                USING HINT = 'To end that one now, call pglimit.clear_limit with kind => ''temporary''.';
        END IF;
    END IF;
    RETURN pglimit.end_edit(c);
END $$;

-- expires_at takes any type, so that a quoted time arrives as it was typed,
-- rather than as the session's date style and zone would read it.
CREATE FUNCTION pglimit.set_limit(
    key text DEFAULT NULL, max_requests bigint DEFAULT NULL, policy text DEFAULT NULL,
    expires_at anycompatible DEFAULT NULL::text, reason text DEFAULT NULL, workspace text DEFAULT NULL, plan text DEFAULT NULL)
RETURNS SETOF pglimit.limit_change
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET datestyle = ISO
SET lock_timeout = '2s' AS $$
BEGIN
    RETURN NEXT pglimit.warn_of_no_effect(pglimit.put_override(
        key, workspace, policy, max_requests, pglimit.read_expiry(format('%s', expires_at), NULL), reason, plan, p_at_least => false));
END $$;
COMMENT ON FUNCTION pglimit.set_limit IS 'Sets the standing override of a key, a workspace or a plan, or with expires_at its temporary one. Returns the old and the new limit.';

CREATE FUNCTION pglimit.raise_limit(
    key text DEFAULT NULL, max_requests bigint DEFAULT NULL, policy text DEFAULT NULL,
    expires_at anycompatible DEFAULT NULL::text, reason text DEFAULT NULL, workspace text DEFAULT NULL, plan text DEFAULT NULL)
RETURNS SETOF pglimit.limit_change
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET datestyle = ISO
SET lock_timeout = '2s' AS $$
BEGIN
    RETURN NEXT pglimit.warn_of_no_effect(pglimit.put_override(
        key, workspace, policy, max_requests, pglimit.read_expiry(format('%s', expires_at), NULL), reason, plan, p_at_least => true));
END $$;
COMMENT ON FUNCTION pglimit.raise_limit IS 'Like set_limit, but the override means "at least": a caller whose limit is higher, now or later, keeps that.';

CREATE FUNCTION pglimit.clear_limit(
    key text DEFAULT NULL, policy text DEFAULT NULL, kind text DEFAULT 'both', workspace text DEFAULT NULL, plan text DEFAULT NULL)
RETURNS SETOF pglimit.limit_change
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET lock_timeout = '2s' AS $$
DECLARE
    c      pglimit.limit_change := pglimit.begin_edit(key, workspace, plan, policy);
    v_kind text                 := lower(pglimit.trimmed(kind) COLLATE "C");
BEGIN
    IF v_kind IS NULL OR v_kind NOT IN ('standing', 'temporary', 'both') THEN
        RAISE invalid_parameter_value USING MESSAGE = format('kind is %L, must be standing, temporary or both', kind);
    END IF;

    DELETE FROM pglimit.overrides o
    WHERE (o.key = c.key OR o.workspace = c.workspace OR o.plan = c.plan) AND o.policy = c.policy
      AND v_kind IN ('both', CASE WHEN o.expires_at IS NULL THEN 'standing' ELSE 'temporary' END);
    IF NOT FOUND THEN
        RAISE WARNING '% has no % to clear under policy "%"', pglimit.override_subject_in_words(c.key, c.workspace, c.plan),
            concat_ws(' ', nullif(v_kind, 'both'), 'override'), c.policy;
    END IF;
    RETURN NEXT pglimit.end_edit(c);
END $$;
COMMENT ON FUNCTION pglimit.clear_limit IS 'Deletes the standing override of a key, a workspace or a plan, its temporary one, or both. Returns the old and the new limit.';
