package integration_test

import (
	"testing"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// Instances learn of edits from the history, which the owner may delete before they have read it.
func TestAnEditHoldsAlthoughItsHistoryIsErased(t *testing.T) {
	t.Parallel()
	for name, statements := range map[string][]string{
		"with the edit": {"DELETE FROM pglimit.overrides WHERE key = 'k'; DELETE FROM pglimit.override_history WHERE key = 'k'"},
		"later":         {"DELETE FROM pglimit.overrides", "DELETE FROM pglimit.override_history"},
		"by TRUNCATE":   {"DELETE FROM pglimit.overrides", "TRUNCATE pglimit.override_history"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := startPathDrill(t, core.Environment{})
			d.db.Exec(t, "SELECT pglimit.set_limit('k', 5000, 'd')")
			d.expectLimit(5000)
			for _, sql := range statements {
				d.db.Exec(t, sql)
			}
			d.expectLimit(1000)
		})
	}
}

func TestErasingHistoryThatAnInstanceHasReadCostsItNoReload(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	startLimiterIn(t, core.Environment{}, db.Pool, pglimit.Config{Policies: mixedPolicies}).Close()
	db.Exec(t, "SELECT pglimit.set_limit('k', 5000, 'd')")
	read := testdb.Value[int](t, db.Pool, "SELECT pglimit.committed_version()")
	db.Exec(t, "DELETE FROM pglimit.override_history")
	for version, want := range map[int]bool{read: true, read - 1: false} {
		if got := testdb.Value[bool](t, db.Pool, "SELECT follows FROM pglimit.read_version_v2('1s', $1)", version); got != want {
			t.Errorf("a copy at version %d can follow the changes: %v, want %v", version, got, want)
		}
	}
}
