-- Records who has what access, because dropping an object drops its grants.
-- restore_access.sql removes the view and the tables that are made here.
DO $$
DECLARE
    v_role     name;
    v_function text;
    v_complete boolean;
BEGIN
    -- A function goes by its name alone, so its grants outlast a change of its arguments.
    CREATE VIEW pglimit.migration_access AS
    SELECT o.kind, o.name, o.column_name, o.reads_only, a.privilege_type AS privilege, a.is_grantable,
           a.grantee, a.grantee = o.owner AS is_owner
    FROM (SELECT 'FUNCTION', proname, NULL::name, provolatile <> 'v' AND NOT prosecdef, proowner,
                 coalesce(proacl, acldefault('f', proowner))
          FROM pg_proc WHERE pronamespace = 'pglimit'::regnamespace
          UNION ALL
          SELECT 'TABLE', relname, NULL, false, relowner, coalesce(relacl, acldefault('r', relowner))
          FROM pg_class WHERE relnamespace = 'pglimit'::regnamespace AND relkind IN ('r', 'v')
          UNION ALL
          SELECT 'TABLE', relname, attname, false, relowner, attacl
          FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND NOT attisdropped
          WHERE relnamespace = 'pglimit'::regnamespace
         ) AS o (kind, name, column_name, reads_only, owner, acl),
         aclexplode(o.acl) AS a
    WHERE o.name !~ '^migration_';

    CREATE UNLOGGED TABLE pglimit.migration_saved_access AS TABLE pglimit.migration_access;
    CREATE UNLOGGED TABLE pglimit.migration_saved_roles (role name, grant_function text);

    -- PUBLIC's access to functions is left over from a restore without privileges,
    -- unless the owner has also opened the schema to PUBLIC.
    DELETE FROM pglimit.migration_saved_access
    WHERE kind = 'FUNCTION' AND grantee = 0 AND NOT has_schema_privilege('public', 'pglimit', 'USAGE');

    -- A role counts as the application's or as support's if granting it that again
    -- would add nothing. So a role that the owner has narrowed is not widened.
    FOR v_role, v_function IN
        SELECT rolname, f FROM pg_roles, unnest(ARRAY['grant_app', 'grant_support']) AS f
        WHERE oid IN (SELECT grantee FROM pglimit.migration_saved_access WHERE NOT is_owner)
    LOOP
        BEGIN
            EXECUTE format('SELECT pglimit.%I(%L)', v_function, v_role);
            v_complete := NOT EXISTS (
                SELECT kind, name, column_name, privilege, grantee FROM pglimit.migration_access WHERE grantee <> 0
                EXCEPT
                SELECT kind, name, column_name, privilege, grantee FROM pglimit.migration_saved_access);
            RAISE transaction_rollback;
        EXCEPTION WHEN transaction_rollback THEN
            INSERT INTO pglimit.migration_saved_roles SELECT v_role, v_function WHERE v_complete;
        END;
    END LOOP;
END $$;
