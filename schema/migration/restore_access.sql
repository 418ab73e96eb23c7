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
        WITH before AS (
            SELECT * FROM pglimit.migration_saved_access
        ), after AS (
            SELECT * FROM pglimit.migration_access
        ), succession (old_names, new_names) AS (
            -- New entry points take over from the ones that were dropped.
            SELECT ARRAY(SELECT name FROM before WHERE name ~ '_v[0-9]+$' AND kind = 'FUNCTION' EXCEPT SELECT name FROM after),
                   ARRAY(SELECT name FROM after WHERE name ~ '_v[0-9]+$' AND kind = 'FUNCTION' EXCEPT SELECT name FROM before)
            UNION ALL
            -- A view calls its functions as the reader, so a reader needs the new ones.
            SELECT ARRAY(SELECT name FROM before WHERE reads_only), ARRAY(SELECT name FROM after WHERE reads_only)
        )
        -- Grants on objects and columns that still exist.
        SELECT kind, name, column_name, privilege, grantee, is_grantable FROM before b
        WHERE NOT is_owner AND (kind, name) IN (SELECT kind, name FROM after) AND (column_name IS NULL OR EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = to_regclass(format('pglimit.%I', b.name)) AND attname = b.column_name))
        UNION
        -- A role that could call all the old functions of a group gets the new ones.
        SELECT 'FUNCTION', new_name, NULL, 'EXECUTE', b.grantee, false
        FROM (SELECT grantee, array_agg(name) AS names FROM before WHERE kind = 'FUNCTION' AND NOT is_owner GROUP BY grantee) AS b
        JOIN succession s ON s.old_names <> '{}' AND b.names @> s.old_names,
             unnest(s.new_names) AS new_name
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
