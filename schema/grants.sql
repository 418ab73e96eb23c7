-- The two roles' privileges. The owner grants them to roles that already exist,
-- because a migration may not be allowed to create any.

-- Returns the role of that name. GRANT alone would read the name "public" as every role.
CREATE FUNCTION pglimit.read_role(p_name text) RETURNS regrole
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_role regrole := (SELECT oid FROM pg_catalog.pg_roles WHERE rolname = pglimit.trimmed(p_name));
BEGIN
    IF v_role IS NULL THEN
        RAISE undefined_object USING
            MESSAGE = format('there is no role %L', p_name),
            HINT    = 'Create the role first. Letter case matters.';
    END IF;
    RETURN v_role;
END $$;

-- Lets a role into the schema. A restore without privileges leaves every function
-- open to PUBLIC, so that is revoked first, or the role could call them all. An owner
-- who has opened the schema itself to PUBLIC has chosen that, and keeps it.
CREATE FUNCTION pglimit.grant_schema(p_role regrole) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT has_schema_privilege('public', 'pglimit', 'USAGE') THEN
        REVOKE ALL ON ALL FUNCTIONS IN SCHEMA pglimit FROM PUBLIC;
    END IF;
    EXECUTE format('GRANT USAGE ON SCHEMA pglimit TO %s', p_role);
END $$;

-- The application's entry points are allow, peek and the functions with a version in their name.
CREATE FUNCTION pglimit.grant_app(role text) RETURNS void
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_role regrole := pglimit.read_role(role);
BEGIN
    PERFORM pglimit.grant_schema(v_role);
    EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', (
        SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
        WHERE pronamespace = 'pglimit'::regnamespace AND (proname ~ '_v[0-9]+$' OR proname IN ('allow', 'peek'))), v_role);
END $$;
COMMENT ON FUNCTION pglimit.grant_app IS 'Lets a role run the limiter and keep idempotency keys, with no access to any table. Upgrades keep the grant.';

CREATE FUNCTION pglimit.grant_support(role text) RETURNS void
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_role regrole := pglimit.read_role(role);
BEGIN
    PERFORM pglimit.grant_schema(v_role);
    EXECUTE format('GRANT SELECT ON pglimit.usage, pglimit.quota_usage, pglimit.denials, pglimit.blocks, pglimit.override_history TO %s', v_role);
    EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON pglimit.overrides TO %s', v_role);
    EXECUTE format('GRANT SELECT, UPDATE (suspended, suspended_until) ON pglimit.policies TO %s', v_role);
    EXECUTE format('GRANT EXECUTE ON FUNCTION pglimit.limits_for, pglimit.set_limit, pglimit.raise_limit, pglimit.clear_limit, '
                   'pglimit.block, pglimit.unblock, pglimit.load_overrides, pglimit.undo, pglimit.reset_usage, pglimit.clock TO %s', v_role);

    -- A view calls its functions as the reader. These write nothing, and read only what the reader may.
    EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', (
        SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
        WHERE pronamespace = 'pglimit'::regnamespace AND provolatile <> 'v' AND NOT prosecdef), v_role);
END $$;
COMMENT ON FUNCTION pglimit.grant_support IS 'Lets a role read usage and history, edit overrides and blocks, reset usage and suspend policies. Upgrades keep the grant.';
