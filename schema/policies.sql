-- The policies that the application has declared. Decisions read only
-- "suspended" from here, because each call carries its policy's definition.

-- Records a starting instance's policies. A row that someone is editing is left
-- as it is, so that no open transaction can hold up a deploy.
CREATE FUNCTION pglimit.declare_v1(p_policies jsonb) RETURNS void
LANGUAGE sql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT set_config('synchronous_commit', 'off', true);
    WITH declared AS (
        SELECT * FROM jsonb_populate_recordset(NULL::pglimit.policies, p_policies)
    ), changed AS (
        SELECT d.*
        FROM declared d
        JOIN pglimit.policies p USING (name)
        WHERE to_jsonb(p) - 'suspended' <> to_jsonb(d) - 'suspended'
        FOR NO KEY UPDATE OF p SKIP LOCKED
    ), updated AS (
        UPDATE pglimit.policies p
        SET (max_requests, window_seconds, algorithm, per, per_app, burst_factor, burst_seconds, shadow)
          = (d.max_requests, d.window_seconds, d.algorithm, d.per, d.per_app, d.burst_factor, d.burst_seconds, d.shadow)
        FROM changed d
        WHERE p.name = d.name
    )
    INSERT INTO pglimit.policies (name, max_requests, window_seconds, algorithm, per, per_app, burst_factor, burst_seconds, shadow)
    SELECT name, max_requests, window_seconds, algorithm, per, per_app, burst_factor, burst_seconds, shadow
    FROM declared d
    WHERE NOT EXISTS (SELECT FROM pglimit.policies p WHERE p.name = d.name)
    ORDER BY name
    ON CONFLICT DO NOTHING;
END;
