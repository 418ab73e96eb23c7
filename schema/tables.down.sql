-- Undoes tables.up.sql and tables.first.sql. It runs with the tables locked, after the
-- current functions, views and triggers are dropped and before the released ones are created.
-- A limit that the released columns cannot hold becomes the highest that they can.

-- The released schema has no place for these. Without them callers would get other limits, or be let in.
DO $$
DECLARE
    v_now  timestamptz := pglimit.clock();
    v_lost text        := concat_ws(', ',
        (SELECT 'the limits of plans (overrides.plan)' FROM pglimit.overrides
         WHERE plan IS NOT NULL AND coalesce(expires_at > v_now, true) LIMIT 1),
        (SELECT 'raised limits (overrides.at_least)' FROM pglimit.overrides WHERE at_least AND coalesce(expires_at > v_now, true) LIMIT 1),
        (SELECT 'blocks (pglimit.blocks)' FROM pglimit.blocks WHERE coalesce(expires_at > v_now, true) LIMIT 1),
        (SELECT 'the end of a suspension (policies.suspended_until)' FROM pglimit.policies WHERE suspended AND suspended_until > v_now LIMIT 1));
BEGIN
    IF v_lost <> '' THEN
        RAISE 'going down would lose %. Save them, remove them, and go down again', v_lost;
    END IF;
END $$;
DROP TABLE pglimit.blocks, pglimit.pending_denials;
DELETE FROM pglimit.overrides WHERE plan IS NOT NULL OR at_least;
DELETE FROM pglimit.override_history WHERE kind <> 'override' OR plan IS NOT NULL OR old_at_least OR new_at_least;
UPDATE pglimit.policies SET suspended = false WHERE suspended_until IS NOT NULL;

ALTER TABLE pglimit.changes DROP COLUMN version, DROP COLUMN erased_version, RESET (vacuum_truncate);
COMMENT ON TABLE pglimit.changes IS 'Numbers the transactions in override_history.';

ALTER TABLE pglimit.override_history
    DROP COLUMN kind, DROP COLUMN plan, DROP COLUMN old_at_least, DROP COLUMN new_at_least, DROP COLUMN restores,
    ALTER COLUMN override_id SET NOT NULL,
    ALTER COLUMN policy SET NOT NULL,
    ALTER COLUMN old_max_requests TYPE integer USING CASE WHEN old_max_requests > 2147483647 THEN 2147483647 ELSE old_max_requests END,
    ALTER COLUMN new_max_requests TYPE integer USING CASE WHEN new_max_requests > 2147483647 THEN 2147483647 ELSE new_max_requests END;
COMMENT ON TABLE  pglimit.override_history             IS 'Every change to an override. A move to another key, workspace or policy is a delete and an insert.';
COMMENT ON COLUMN pglimit.override_history.override_id IS 'The id in overrides.';
COMMENT ON COLUMN pglimit.override_history.key         IS 'The override''s key, or NULL for a workspace''s.';
COMMENT ON COLUMN pglimit.override_history.workspace   IS 'The override''s workspace, or NULL for a key''s.';
COMMENT ON COLUMN pglimit.override_history.policy      IS 'The override''s policy.';

ALTER TABLE pglimit.overrides
    DROP CONSTRAINT overrides_one_subject,
    DROP COLUMN plan, DROP COLUMN at_least,
    ADD CONSTRAINT overrides_one_subject CHECK (num_nonnulls(key, workspace) = 1),
    ALTER COLUMN max_requests TYPE integer USING least(max_requests, 2147483647),
    RESET (vacuum_truncate);
COMMENT ON TABLE  pglimit.overrides           IS 'Limits for one key or one workspace. A committed edit holds everywhere within a second.';
COMMENT ON COLUMN pglimit.overrides.key       IS 'The API key''s ID, never its secret. Leave it out for a workspace.';
COMMENT ON COLUMN pglimit.overrides.workspace IS 'The workspace, each of whose keys gets this limit. Leave it out for a key.';

DROP TABLE pglimit.declarations;

DELETE FROM pglimit.policies WHERE algorithm NOT IN ('fixed', 'rolling');
ALTER TABLE pglimit.policies
    DROP COLUMN capacity, DROP COLUMN lockout_seconds, DROP COLUMN period, DROP COLUMN unit,
    DROP COLUMN conflicts_with, DROP COLUMN suspended_until,
    ALTER COLUMN max_requests TYPE integer USING least(max_requests, 2147483647),
    ALTER COLUMN window_seconds SET NOT NULL,
    ADD CONSTRAINT policies_algorithm_check CHECK (algorithm IN ('fixed', 'rolling')),
    RESET (vacuum_truncate);
COMMENT ON TABLE  pglimit.policies           IS 'The limits that the code declares, as of the instance that started last. Only "suspended" can be edited.';
COMMENT ON COLUMN pglimit.policies.window_seconds IS 'The length of the window.';
COMMENT ON COLUMN pglimit.policies.algorithm IS 'fixed: the window opens on the first request. rolling: any span of that length counts.';

-- The released schema has no place for billing records, and they must not vanish unasked.
DO $$
BEGIN
    IF EXISTS (SELECT FROM pglimit.quota_periods) THEN
        RAISE 'going down would delete the record of quota usage. Save the view pglimit.quota_usage, run TRUNCATE pglimit.quota_periods, and go down again';
    END IF;
END $$;
DROP TABLE pglimit.quota_periods, pglimit.quota_additions, pglimit.late_writes;
DROP SEQUENCE pglimit.flushed, pglimit.horizon, pglimit.swept_at;
DROP INDEX pglimit.resets_of_counter, pglimit.counters_of_workspace;

UPDATE pglimit.counters c
SET (workspace, span, plan_limit, max_requests, window_start, newest_at, count, total, slots)
  = (v.workspace, v.span, v.plan_limit, v.max_requests, v.window_start, v.newest_at, v.count, v.total, v.slots)
FROM (SELECT DISTINCT ON (key, meter) * FROM pglimit.counter_versions ORDER BY key, meter, revision DESC) AS v
WHERE (c.key, c.meter) = (v.key, v.meter) AND c.revision > 100 AND v.revision > c.revision;
DROP TABLE pglimit.counter_versions;

DELETE FROM pglimit.counters WHERE split_part(meter, '/', 3) NOT IN ('fixed', 'rolling') OR newest_at = 'epoch';
UPDATE pglimit.counters SET span = split_part(meter, '/', 4)::integer * interval '1 second' WHERE slots IS NULL;
ALTER TABLE pglimit.counters
    DROP COLUMN revision, DROP COLUMN generation, DROP COLUMN plan,
    DROP COLUMN credit, DROP COLUMN refilled_at, DROP COLUMN token_parts, DROP COLUMN capacity,
    ALTER COLUMN plan_limit   TYPE integer USING CASE WHEN plan_limit > 2147483647 THEN 2147483647 ELSE plan_limit END,
    ALTER COLUMN max_requests TYPE integer USING least(max_requests, 2147483647),
    RESET (vacuum_truncate, autovacuum_vacuum_scale_factor, autovacuum_vacuum_cost_limit);
COMMENT ON COLUMN pglimit.counters.span      IS 'The window''s length, with no days in it, so that summer time cannot stretch it.';
COMMENT ON COLUMN pglimit.counters.newest_at IS 'The time of the newest slot. The row is dead one span later.';
COMMENT ON COLUMN pglimit.counters.total     IS 'Rolling only: all that this row has admitted.';
COMMENT ON COLUMN pglimit.counters.slots     IS 'Rolling only: for each slot but the newest, newest first, its time in microseconds and the total then.';

WITH by_app AS (
    DELETE FROM pglimit.denials WHERE app <> '' RETURNING *
)
INSERT INTO pglimit.denials AS d (minute, key, workspace, policy, shadow, denied)
SELECT minute, key, workspace, policy, shadow, sum(denied) FROM by_app GROUP BY 1, 2, 3, 4, 5
ON CONFLICT (key, minute, policy, workspace, shadow, app) DO UPDATE SET denied = d.denied + excluded.denied;
DROP INDEX pglimit.denials_of_workspace;
COMMENT ON COLUMN pglimit.denials.policy IS 'The policy that the answer named.';
ALTER TABLE pglimit.denials
    DROP COLUMN app, DROP COLUMN max_requests,
    ADD PRIMARY KEY (key, minute, policy, workspace, shadow);
