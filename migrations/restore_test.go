package migrations_test

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
)

func runProgram(t *testing.T, name string, args ...string) {
	t.Helper()
	if out, err := exec.CommandContext(t.Context(), testdb.Program(t, name), args...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", name, err, out)
	}
}

// copyDatabase runs pg_dump and pg_restore as the owner, each with its own flags.
func copyDatabase(t *testing.T, from, to *testdb.DB, dumpFlags, restoreFlags string) {
	t.Helper()
	archive := filepath.Join(t.TempDir(), "archive")
	runProgram(t, "pg_dump", append(strings.Fields(dumpFlags), "--format=custom", "--file="+archive, "--dbname="+from.URL)...)
	runProgram(t, "pg_restore", append(strings.Fields(restoreFlags), "--exit-on-error", "--dbname="+to.URL, archive)...)
}

func TestUpAfterARestoreWithoutTheSchema(t *testing.T) {
	t.Parallel()
	db := testdb.Empty(t)
	copyDatabase(t, testdb.New(t), db, "--exclude-schema=pglimit", "")
	up(t, db.Pool)
	expectEachFileAppliedOnce(t, db)
	expectCurrentSchema(t, db)
}

func TestUpAfterARestoreOfTheSchemaAlone(t *testing.T) {
	t.Parallel()
	for _, from := range []*testdb.DB{testdb.New(t), released(t)} {
		db := testdb.Empty(t)
		copyDatabase(t, from, db, "--schema=pglimit", "")
		up(t, db.Pool)
		expectEachFileAppliedOnce(t, db)
	}
}

func TestGrantsAfterARestoreWithoutPrivileges(t *testing.T) {
	t.Parallel()
	for _, function := range []string{"grant_app", "grant_support"} {
		from, db := testdb.New(t), testdb.Empty(t)
		copyDatabase(t, from, db, "", "--no-acl")
		grant := "SELECT pglimit." + function + "('" + db.NewRole(t).Name + "')"
		from.Exec(t, grant)
		db.Exec(t, grant)

		const access = `
			SELECT string_agg(concat(proname, ' ', proacl), E'\n' ORDER BY proname) FROM pg_proc WHERE pronamespace = 'pglimit'::regnamespace`
		expectSame(t, testdb.Value[string](t, from.Pool, access), testdb.Value[string](t, db.Pool, access))
	}
}

func TestDataOnlyRestore(t *testing.T) {
	t.Parallel()
	from := upgradedDesk(t)
	// Edits that would be refused or altered if they were made now. "expired" is another.
	from.run(insertOverride + `('gap', NULL, 'bulk', 1, NULL), ('odd', NULL, 'bulk', 2, '2030-04-05 00:00Z')`)
	from.run(`DELETE FROM pglimit.overrides WHERE key = 'gap'`)
	from.run(`UPDATE pglimit.overrides SET reason = $1 WHERE key = 'odd'`, "2030-04-05")
	from.run(`SELECT pglimit.block('lapsed', pglimit.clock() + '1 microsecond'), pglimit.set_limit(plan => 'pro', policy => 'bulk', max_requests => 9)`)
	from.clock.Advance(time.Microsecond)
	last := from.run(lastChange)

	for name, flags := range map[string]struct{ dump, restore string }{
		"from a full archive": {"", "--data-only --schema=pglimit"},
		"in one transaction":  {"--data-only --schema=pglimit", "--single-transaction"},
		"in parallel":         {"--data-only --schema=pglimit", "--jobs=3"},
		"as inserts":          {"--data-only --schema=pglimit --inserts", ""},
		"with quoted names":   {"--data-only --schema=pglimit --column-inserts --quote-all-identifiers", ""},
	} {
		t.Run(name, func(t *testing.T) {
			d := deskAt(t, testdb.New(t))
			d.clock.Set(from.clock.Now())
			copyDatabase(t, from.db, d.db, flags.dump, flags.restore)
			expectSame(t, from.supportsView(), d.supportsView())

			d.startLimiter(deskTiers...)
			d.admits(bulkRequest("raised"), 69)
			d.shows("1", undoChange, last)
			d.run(insertOverride + `('new', NULL, 'bulk', 1, NULL)`)
		})
	}
}

func TestOnlyTheOwnersRestoreSkipsTheChecks(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	owner := d.as(d.db.URL)
	for _, session := range []*desk{d, owner} {
		session.run("SET check_function_bodies = off")
		session.run("SET row_security = off")
	}
	d.refuses("there is no policy", `INSERT INTO pglimit.overrides (id, key, policy, max_requests) VALUES (9, 'a', 'bluk', 1)`)
	owner.refuses("there is no policy", insertOverride+`('a', NULL, 'bluk', 1, NULL)`)
	owner.run(setAnyLimit)
	d.shows("1", `SELECT count(*) FROM pglimit.override_history`)
}
