-- Gives each role the access that save_access.sql recorded.
DO $$
DECLARE
    r record;
BEGIN
    REVOKE ALL ON ALL FUNCTIONS IN SCHEMA pglimit FROM PUBLIC;

    -- The owner's default privileges must not bring back a grant that was revoked.
    FOR r IN
        SELECT kind, name, privilege, grantee FROM pglimit.migration_access
        WHERE NOT is_owner AND column_name IS NULL AND (kind, name) IN (SELECT kind, name FROM pglimit.migration_saved_access)
        EXCEPT
        SELECT kind, name, privilege, grantee FROM pglimit.migration_saved_access
    LOOP
        EXECUTE format('REVOKE %s ON %s pglimit.%I FROM %s', r.privilege, r.kind, r.name,
                       coalesce(nullif(r.grantee, 0)::regrole::text, 'PUBLIC'));
    END LOOP;

    FOR r IN
        -- Grants on objects that still exist. An entry point inherits from its other versions.
        SELECT o.kind, o.name, s.column_name, s.privilege, s.grantee, s.is_grantable
        FROM pglimit.migration_saved_access s
        JOIN (SELECT DISTINCT kind, name FROM pglimit.migration_access) AS o
          ON o.kind = s.kind AND regexp_replace(o.name, '_v[0-9]+$', '_v') = regexp_replace(s.name, '_v[0-9]+$', '_v')
        WHERE NOT s.is_owner AND (s.column_name IS NULL OR EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = to_regclass(format('pglimit.%I', o.name)) AND attname = s.column_name))
        UNION
        -- A view calls its functions as the reader, so a role that could call all the old ones gets the new ones.
        SELECT o.kind, o.name, NULL, 'EXECUTE', s.grantee, false
        FROM pglimit.migration_access o, (
            SELECT grantee FROM pglimit.migration_saved_access WHERE reads_only AND NOT is_owner GROUP BY grantee
            HAVING count(DISTINCT name) = (SELECT count(DISTINCT name) FROM pglimit.migration_saved_access WHERE reads_only)) AS s
        WHERE o.reads_only
        EXCEPT
        SELECT kind, name, column_name, privilege, grantee, is_grantable FROM pglimit.migration_access
    LOOP
        EXECUTE format('GRANT %s %s ON %s pglimit.%I TO %s %s',
                       r.privilege, '(' || quote_ident(r.column_name) || ')', r.kind, r.name,
                       coalesce(nullif(r.grantee, 0)::regrole::text, 'PUBLIC'), CASE WHEN r.is_grantable THEN 'WITH GRANT OPTION' END);
    END LOOP;

    FOR r IN TABLE pglimit.migration_saved_roles LOOP
        EXECUTE format('SELECT pglimit.%I(%L)', r.grant_function, r.role);
    END LOOP;

    DROP VIEW pglimit.migration_access;
    DROP TABLE pglimit.migration_saved_access, pglimit.migration_saved_roles;
END $$;
