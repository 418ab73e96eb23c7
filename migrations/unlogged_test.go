package migrations_test

import (
	"testing"

	"github.com/pglimit/pglimit/internal/testdb"
)

// Each later migration passes through this test, and must neither fail on an unlogged table nor log it again.
func TestMigrationsKeepCountersUnlogged(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	d.db.Exec(t, "ALTER TABLE pglimit.counters SET UNLOGGED")
	before := d.supportsView()
	expectKept := func(after string) {
		t.Helper()
		d.clock = d.db.FreezeClock(t, d.clock.Now())
		expectSame(t, before, d.supportsView())
		unlogged := testdb.Value[string](t, d.db.Pool, `SELECT coalesce(string_agg(relname, ' '), '') FROM pg_class
			WHERE relkind IN ('r', 'S') AND relpersistence = 'u' AND relname <> 'pending_denials'`)
		if unlogged != "counters" {
			t.Errorf("after %s, the unlogged tables and sequences are %q, want only counters", after, unlogged)
		}
	}

	up(t, d.db.Pool)
	expectKept("Up")
	provider := newProvider(t, d.db.URL)
	if _, err := provider.DownTo(t.Context(), firstRelease); err != nil {
		t.Fatal(err)
	}
	expectKept("Down")
	up(t, d.db.Pool)
	expectKept("a second Up")
	if _, err := provider.DownTo(t.Context(), 0); err != nil {
		t.Fatal(err)
	}
}
