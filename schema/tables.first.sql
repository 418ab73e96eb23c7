-- Slow table changes that block no decision. They run with denials locked, before the
-- migration locks the other tables, and while the released functions still exist.

ALTER TABLE pglimit.denials
    ADD COLUMN app          text COLLATE "C" NOT NULL DEFAULT '',
    ADD COLUMN max_requests bigint,
    DROP CONSTRAINT denials_pkey,
    ADD PRIMARY KEY (key, minute, policy, workspace, shadow, app);
CREATE INDEX denials_of_workspace ON pglimit.denials (workspace) WHERE workspace <> '';

COMMENT ON COLUMN pglimit.denials.policy       IS 'The policy that the answer named, or ''(blocked)'' if the key or its workspace was blocked.';
COMMENT ON COLUMN pglimit.denials.app          IS 'The app that the requests named, or empty.';
COMMENT ON COLUMN pglimit.denials.max_requests IS 'The limit that was in force, or NULL where it was not recorded.';
