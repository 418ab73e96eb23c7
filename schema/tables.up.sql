-- Table changes since the last release. They run with the tables locked, after the
-- released functions, views and triggers are dropped and before the current ones
-- are created. Slow changes that block no decision belong in tables.first.sql.

-- Counters.
ALTER TABLE pglimit.counters
    ALTER COLUMN plan_limit   TYPE bigint,
    ALTER COLUMN max_requests TYPE bigint,
    ADD COLUMN revision    bigint NOT NULL DEFAULT 0,
    ADD COLUMN generation  bigint NOT NULL DEFAULT 0,
    ADD COLUMN credit      bigint,
    ADD COLUMN refilled_at bigint,
    ADD COLUMN token_parts bigint,
    ADD COLUMN capacity    bigint,
    ADD COLUMN plan        text COLLATE "C",
    -- Truncation would lock the table against every decision. Short-lived keys need an early, quick vacuum.
    SET (vacuum_truncate = off, autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_limit = 1000);

-- A key seldom changes its workspace, so this index leaves updates HOT.
CREATE INDEX counters_of_workspace ON pglimit.counters (workspace) WHERE workspace IS NOT NULL;

COMMENT ON COLUMN pglimit.counters.span         IS 'The window''s length, which a lock-out extends. It has no days in it, so summer time cannot stretch it.';
COMMENT ON COLUMN pglimit.counters.newest_at    IS 'The latest time in the row.';
COMMENT ON COLUMN pglimit.counters.total        IS 'Rolling and token bucket: all that this row has admitted, modulo 2^62. Quota: the period''s fast_total, as far as count includes it.';
COMMENT ON COLUMN pglimit.counters.slots        IS 'Pairs of a time in microseconds and a number. Rolling: each slot but the newest, and the total at its end. Concurrent: each place, and its holder.';
COMMENT ON COLUMN pglimit.counters.revision     IS 'Up to 100, the updates under an old snapshot. Above that, newer states are in counter_versions.';
COMMENT ON COLUMN pglimit.counters.credit       IS 'Token bucket: the parts of the next token that have refilled.';
COMMENT ON COLUMN pglimit.counters.refilled_at  IS 'Token bucket: newest_at in microseconds.';
COMMENT ON COLUMN pglimit.counters.token_parts  IS 'Token bucket: the parts of one token, which are the window''s microseconds.';
COMMENT ON COLUMN pglimit.counters.capacity     IS 'Token bucket: the capacity that was in force for the last request.';
COMMENT ON COLUMN pglimit.counters.plan         IS 'The plan that the last admitted request named.';
COMMENT ON COLUMN pglimit.counters.generation   IS 'Changes when the counter is cleared or its times are moved, so that older reservations get no refund from it.';

CREATE TABLE pglimit.counter_versions (
    LIKE pglimit.counters,
    PRIMARY KEY (key, meter, revision)
) WITH (vacuum_truncate = off, autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_limit = 1000);
CREATE SEQUENCE pglimit.counter_revisions MINVALUE 101 OWNED BY pglimit.counter_versions.revision;
COMMENT ON TABLE pglimit.counter_versions IS 'The states of busy counters while an old snapshot is open. Read the view usage instead.';

CREATE INDEX resets_of_counter ON pglimit.resets (key, meter);

-- These two are variables that all sessions share. Unlike a row, a sequence has no
-- old versions for a snapshot to keep, and no lock to wait for.
CREATE SEQUENCE pglimit.horizon MINVALUE 0;
CREATE SEQUENCE pglimit.swept_at MINVALUE 0;
COMMENT ON SEQUENCE pglimit.horizon  IS 'The oldest transaction ID that a snapshot needs while that is old, or else 0.';
COMMENT ON SEQUENCE pglimit.swept_at IS 'When an instance last swept, in microseconds since 1970.';

-- Quotas. Their record has tables of its own, because counters may be truncated or left out of a dump.
CREATE TABLE pglimit.quota_periods (
    key          text COLLATE "C" NOT NULL,
    meter        text COLLATE "C" NOT NULL,
    workspace    text COLLATE "C",
    period_start timestamptz      NOT NULL,
    period_end   timestamptz      NOT NULL,
    plan_limit   bigint,
    max_requests bigint           NOT NULL,
    used         bigint           NOT NULL,
    counted      bigint           NOT NULL,
    fast_total   bigint           NOT NULL DEFAULT 0,
    plan         text COLLATE "C",
    padding      text             DEFAULT pglimit.padding(),
    PRIMARY KEY (key, meter, period_start)
) WITH (fillfactor = 70, vacuum_truncate = off);
CREATE INDEX quota_periods_of_workspace ON pglimit.quota_periods (workspace) WHERE workspace IS NOT NULL;
COMMENT ON TABLE  pglimit.quota_periods         IS 'One row for each subject and period, kept until the owner deletes it. Read the view quota_usage instead.';
COMMENT ON COLUMN pglimit.quota_periods.fast_total IS 'What has been added to this row without updating its counter.';
COMMENT ON COLUMN pglimit.quota_periods.padding IS 'Spaces that the first update drops, which leaves room on the page for later ones.';
COMMENT ON COLUMN pglimit.quota_periods.used    IS 'What was served, apart from what is still in quota_additions.';
COMMENT ON COLUMN pglimit.quota_periods.counted IS 'The part of that which counts against the limit. A reset takes it to 0.';

CREATE TABLE pglimit.quota_additions (
    id           bigint GENERATED ALWAYS AS IDENTITY,
    key          text COLLATE "C" NOT NULL,
    meter        text COLLATE "C" NOT NULL,
    period_start timestamptz      NOT NULL,
    used         bigint           NOT NULL,
    counted      bigint           NOT NULL,
    PRIMARY KEY (key, meter, period_start, id)
) WITH (vacuum_truncate = off, autovacuum_vacuum_scale_factor = 0.05);
COMMENT ON TABLE pglimit.quota_additions IS 'Usage from the time of an old snapshot, which the sweep adds to quota_periods. Never leave it out of a dump.';

CREATE TABLE pglimit.late_writes (
    id         bigint      PRIMARY KEY,
    written_at timestamptz NOT NULL
) WITH (vacuum_truncate = off);
COMMENT ON TABLE pglimit.late_writes IS 'The calls of the last 14 days that wrote quota usage after an outage, so that none is carried out twice.';

CREATE SEQUENCE pglimit.flushed;
COMMENT ON SEQUENCE pglimit.flushed IS 'Written to make a commit wait for the disk. Its value means nothing.';

-- Policies.
ALTER TABLE pglimit.policies
    ALTER COLUMN max_requests TYPE bigint,
    ALTER COLUMN window_seconds DROP NOT NULL,
    DROP CONSTRAINT policies_algorithm_check,
    ADD COLUMN capacity        bigint,
    ADD COLUMN lockout_seconds integer,
    ADD COLUMN period          text,
    ADD COLUMN unit            text,
    ADD COLUMN conflicts_with  jsonb,
    ADD COLUMN suspended_until timestamptz,
    SET (vacuum_truncate = off);

COMMENT ON TABLE  pglimit.policies                 IS 'The limits that the code declares, as the newest instance that uses each has it. Only "suspended" and "suspended_until" can be edited.';
COMMENT ON COLUMN pglimit.policies.algorithm       IS 'fixed: the window opens on the first request. rolling: any span of that length counts. token_bucket: refills evenly. concurrent: limits work in progress. quota: counts by the calendar, and keeps the totals.';
COMMENT ON COLUMN pglimit.policies.window_seconds  IS 'The length of the window, or NULL for a quota.';
COMMENT ON COLUMN pglimit.policies.capacity        IS 'What a token bucket holds, or NULL if that is its limit.';
COMMENT ON COLUMN pglimit.policies.lockout_seconds IS 'How long a caller who has spent the whole limit is kept out.';
COMMENT ON COLUMN pglimit.policies.period          IS 'A quota''s period: day, week or month.';
COMMENT ON COLUMN pglimit.policies.unit            IS 'What the limit counts, or NULL for requests.';
COMMENT ON COLUMN pglimit.policies.conflicts_with  IS 'Another definition of this name that has been in use beside this one for 15 minutes.';
COMMENT ON COLUMN pglimit.policies.suspended_until IS 'When the suspension ends by itself, or NULL if it lasts until it is lifted.';

CREATE TABLE pglimit.declarations (
    name          text COLLATE "C" NOT NULL,
    definition    jsonb            NOT NULL,
    started_at    timestamptz      NOT NULL,
    first_seen_at timestamptz      NOT NULL,
    last_seen_at  timestamptz      NOT NULL,
    PRIMARY KEY (name, definition)
);
COMMENT ON TABLE  pglimit.declarations            IS 'Each definition of a policy that instances have lately used. Read the table policies instead.';
COMMENT ON COLUMN pglimit.declarations.started_at IS 'When the newest instance with this definition started.';

CREATE UNLOGGED TABLE pglimit.pending_denials (
    minute       timestamptz      NOT NULL,
    key          text COLLATE "C" NOT NULL,
    workspace    text COLLATE "C" NOT NULL,
    policy       text COLLATE "C" NOT NULL,
    app          text COLLATE "C" NOT NULL,
    shadow       boolean          NOT NULL,
    max_requests bigint
) WITH (vacuum_truncate = off);
COMMENT ON TABLE pglimit.pending_denials IS 'Always empty. Its trigger logs the denials of pglimit.allow when their transaction commits.';

-- Overrides, blocks and their history.
ALTER TABLE pglimit.overrides
    ALTER COLUMN max_requests TYPE bigint,
    ADD COLUMN plan     text COLLATE "C",
    ADD COLUMN at_least boolean NOT NULL DEFAULT false,
    DROP CONSTRAINT overrides_one_subject,
    ADD CONSTRAINT overrides_one_subject CHECK (num_nonnulls(key, workspace, plan) = 1),
    SET (vacuum_truncate = off);
CREATE UNIQUE INDEX overrides_of_plan ON pglimit.overrides (plan, policy, (expires_at IS NULL)) WHERE plan IS NOT NULL;
COMMENT ON TABLE  pglimit.overrides           IS 'Limits for one key, one workspace or one plan. A committed edit holds everywhere within a second.';
COMMENT ON COLUMN pglimit.overrides.key       IS 'The API key''s ID, never its secret. Give one of key, workspace and plan.';
COMMENT ON COLUMN pglimit.overrides.workspace IS 'The workspace, each of whose keys gets this limit.';
COMMENT ON COLUMN pglimit.overrides.plan      IS 'The plan, as the application names it. Each caller on it gets this limit.';
COMMENT ON COLUMN pglimit.overrides.at_least  IS 'If true, a caller whose limit would otherwise be higher keeps that.';

CREATE TABLE pglimit.blocks (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key        text COLLATE "C",
    workspace  text COLLATE "C",
    expires_at timestamptz,
    reason     text,
    CONSTRAINT blocks_one_subject CHECK (num_nonnulls(key, workspace) = 1)
) WITH (vacuum_truncate = off);
CREATE UNIQUE INDEX blocks_of_key       ON pglimit.blocks (key)       WHERE key IS NOT NULL;
CREATE UNIQUE INDEX blocks_of_workspace ON pglimit.blocks (workspace) WHERE workspace IS NOT NULL;
COMMENT ON TABLE  pglimit.blocks            IS 'Keys and workspaces that are denied under every policy. Edit it with pglimit.block and pglimit.unblock.';
COMMENT ON COLUMN pglimit.blocks.id         IS 'Filled in for you.';
COMMENT ON COLUMN pglimit.blocks.key        IS 'The API key''s ID, or NULL for a workspace.';
COMMENT ON COLUMN pglimit.blocks.workspace  IS 'The workspace, all of whose keys are blocked, or NULL for a key.';
COMMENT ON COLUMN pglimit.blocks.expires_at IS 'When the block ends by itself, or NULL if it lasts until it is lifted.';
COMMENT ON COLUMN pglimit.blocks.reason     IS 'Why, for whoever looks next. The caller is not told.';

ALTER TABLE pglimit.override_history
    ALTER COLUMN old_max_requests TYPE bigint,
    ALTER COLUMN new_max_requests TYPE bigint,
    ALTER COLUMN override_id DROP NOT NULL,
    ALTER COLUMN policy DROP NOT NULL,
    ADD COLUMN plan         text COLLATE "C",
    ADD COLUMN old_at_least boolean,
    ADD COLUMN new_at_least boolean,
    ADD COLUMN kind         text GENERATED ALWAYS AS (
        CASE WHEN override_id IS NOT NULL THEN 'override' WHEN policy IS NULL THEN 'block' ELSE 'suspension' END) STORED,
    ADD COLUMN restores     bigint;
CREATE INDEX override_history_in_order ON pglimit.override_history (coalesce(key, workspace, plan, policy), step);
COMMENT ON TABLE  pglimit.override_history              IS 'Every change to an override, a block or a suspension. A move to another subject or policy is a delete and an insert.';
COMMENT ON COLUMN pglimit.override_history.override_id  IS 'The id in overrides, or NULL for a block or a suspension.';
COMMENT ON COLUMN pglimit.override_history.key          IS 'The key, if the change was for one.';
COMMENT ON COLUMN pglimit.override_history.workspace    IS 'The workspace, if the change was for one.';
COMMENT ON COLUMN pglimit.override_history.policy       IS 'The policy, or NULL for a block.';
COMMENT ON COLUMN pglimit.override_history.plan         IS 'The plan, if the change was for one.';
COMMENT ON COLUMN pglimit.override_history.old_at_least IS 'True if the override only raised a limit before.';
COMMENT ON COLUMN pglimit.override_history.new_at_least IS 'True if it only raises a limit after.';
COMMENT ON COLUMN pglimit.override_history.kind         IS 'What was changed: override, block or suspension.';
COMMENT ON COLUMN pglimit.override_history.restores     IS 'If undo made this step, the earlier step whose result it brought back.';

ALTER TABLE pglimit.changes ADD COLUMN version bigint, ADD COLUMN erased_version bigint, SET (vacuum_truncate = off);
CREATE SEQUENCE pglimit.change_versions OWNED BY pglimit.changes.version;
UPDATE pglimit.changes SET version = nextval('pglimit.change_versions');
CREATE UNIQUE INDEX changes_by_version ON pglimit.changes (version) WHERE version IS NOT NULL;
CREATE INDEX changes_that_erase ON pglimit.changes (erased_version) WHERE erased_version IS NOT NULL;
COMMENT ON TABLE  pglimit.changes         IS 'Numbers the transactions that edit overrides, blocks or suspensions, or reset usage.';
COMMENT ON COLUMN pglimit.changes.version IS 'Rises in the order in which they commit.';
COMMENT ON COLUMN pglimit.changes.erased_version IS 'The highest version whose history this change has deleted, if any.';
