package migrations_test

import (
	"testing"

	"github.com/pglimit/pglimit/internal/testdb"
)

const setAnyLimit = `SELECT pglimit.set_limit('a', 1, 'bulk')`

func TestUpgradeKeepsHandMadeGrants(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	role := d.db.NewRole(t)
	d.db.Exec(t, `
		GRANT USAGE ON SCHEMA pglimit TO `+role.Name+`;
		GRANT EXECUTE ON FUNCTION pglimit.set_limit TO `+role.Name+` WITH GRANT OPTION;
		GRANT SELECT (key, used) ON pglimit.usage TO `+role.Name+`;
		GRANT SELECT ON pglimit.denials TO `+role.Name+`;
		GRANT EXECUTE ON FUNCTION pglimit.idempotency_sweep_v1 TO `+role.Name)
	d.upgrade(t)

	r := d.as(role.URL)
	r.run(setAnyLimit)
	r.shows("7", `SELECT denied FROM pglimit.denials`)
	r.shows("t|t|f", `SELECT has_function_privilege('pglimit.set_limit'::regproc, 'EXECUTE WITH GRANT OPTION'),
		has_column_privilege('pglimit.usage', 'used', 'SELECT'), has_column_privilege('pglimit.usage', 'workspace', 'SELECT')`)
	r.shows("idempotency_sweep_v1\nset_limit", `
		SELECT proname FROM pg_proc WHERE pronamespace = 'pglimit'::regnamespace AND has_function_privilege(oid, 'EXECUTE') ORDER BY 1`)
}

func TestUpgradeDoesNotWidenANarrowedRole(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	d.db.Exec(t, `
		REVOKE INSERT, UPDATE, DELETE ON pglimit.overrides FROM `+d.support.Name+`;
		REVOKE ALL ON FUNCTION pglimit.set_limit FROM `+d.support.Name+`;
		ALTER DEFAULT PRIVILEGES GRANT EXECUTE ON FUNCTIONS TO `+d.support.Name+`, `+d.app.Name)
	before := d.supportsView()
	d.upgrade(t)

	expectSame(t, before, d.supportsView())
	d.refuses("permission denied", setAnyLimit)
	d.refuses("permission denied", `DELETE FROM pglimit.overrides`)
	d.as(d.app.URL).refuses("permission denied", setAnyLimit)
}

func TestUpgradeKeepsANarrowedReaderReading(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	d.db.Exec(t, `REVOKE UPDATE ON pglimit.policies FROM `+d.support.Name)
	before := d.supportsView()
	d.upgrade(t)

	expectSame(t, before, d.supportsView())
	d.refuses("permission denied", `UPDATE pglimit.policies SET suspended = true`)
}

func TestUpgradeKeepsAnAppRoleThatLacksIdempotency(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	d.db.Exec(t, `REVOKE ALL ON FUNCTION pglimit.idempotency_claim_v1 FROM `+d.app.Name)
	d.upgrade(t)

	d.startLimiter(deskTiers...)
	d.admits(bulkRequest("fixed"), 1)
	d.as(d.app.URL).shows("f", `SELECT has_function_privilege('pglimit.idempotency_claim_v1'::regproc, 'EXECUTE')`)
}

// 0.1.0's grant_app did not close what a restore without privileges had opened.
func TestUpgradeClosesFunctionsThatWereLeftOpenToPublic(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	d.db.Exec(t, `GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pglimit TO PUBLIC`)
	d.upgrade(t)

	d.as(d.app.URL).refuses("permission denied", setAnyLimit)
	d.run(setAnyLimit)
}

func TestObjectsKeepTheirOwnerWhoeverUpgrades(t *testing.T) {
	t.Parallel()
	for name, migrator := range map[string]func(*testing.T, *testdb.DB) string{
		"a superuser": func(_ *testing.T, db *testdb.DB) string { return db.AdminURL },
		"a member of the owner": func(t *testing.T, db *testdb.DB) string {
			member := db.NewRole(t)
			db.ExecAsAdmin(t, "GRANT "+db.Owner+" TO "+member.Name)
			return member.URL
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := released(t)
			up(t, testdb.Connect(t, migrator(t, db)))
			// Each object's privileges name its owner.
			expectCurrentSchema(t, db)
		})
	}
}
