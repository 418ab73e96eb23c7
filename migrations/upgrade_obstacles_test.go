package migrations_test

import (
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/migrations"
)

func expectUpToFail(t *testing.T, pool *pgxpool.Pool, want string) {
	t.Helper()
	if err := migrations.Up(t.Context(), pool); err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want an error with %q", err, want)
	}
}

func TestUpgradeStopsAtAUsersView(t *testing.T) {
	t.Parallel()
	for _, query := range []string{
		"SELECT key, used FROM pglimit.usage",
		"SELECT policy FROM pglimit.limits_for('a')",
	} {
		db := released(t)
		db.Exec(t, "CREATE VIEW report AS "+query)
		before := dump(t, db)
		expectUpToFail(t, db.Pool, "Drop it, migrate, and create it again")
		expectUpToFail(t, db.Pool, "view report")
		expectSame(t, before, dump(t, db))

		db.Exec(t, "DROP VIEW report")
		up(t, db.Pool)
		db.Exec(t, "CREATE VIEW report AS "+query)
	}
}

func TestDecisionsGoOnWhileAnUpgradeWaitsForABackup(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	backup := d.as(d.db.URL)
	backup.run("BEGIN")
	backup.run("LOCK TABLE pglimit.counters IN ACCESS SHARE MODE")

	result := make(chan error, 1)
	go func() { result <- migrations.Up(t.Context(), d.db.Pool) }()
	const waiting = `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep')`
	for !testdb.Value[bool](t, d.db.Pool, waiting) {
		select {
		case err := <-result:
			t.Fatalf("the migration did not wait: %v", err)
		case <-time.After(5 * time.Millisecond):
		}
	}

	// Behind a plain wait for the lock, this would meet its own lock timeout.
	d.as(d.app.URL).shows("4", `SELECT new_count FROM pglimit.spend_v1('5s',
		'{bulk/key/fixed/60/}', '{bulk}', '{t}', '{60s}', '{f}', '{5}', '{fixed}', '{1}', '{acme}', NULL, '{1}')`)
	backup.run("COMMIT")
	if err := <-result; err != nil {
		t.Fatal(err)
	}
	d.db.FreezeClock(t, d.clock.Now())
	d.shows("4", `SELECT used FROM pglimit.usage WHERE key = 'fixed'`)
}

func TestUpgradeGivesUpAndNamesWhoHoldsItsTables(t *testing.T) {
	t.Parallel()
	// A backup holds every table, of which the migration needs denials first.
	for _, table := range []string{"overrides", "denials"} {
		t.Run(table, func(t *testing.T) {
			t.Parallel()
			d := releasedDesk(t)
			d.run("BEGIN")
			d.run("SELECT FROM pglimit." + table)
			expectUpToFail(t, d.db.Pool, "hold locks on them: "+d.run("SELECT pg_backend_pid()"))
		})
	}
}

func TestUpgradeDoesNotWaitForAHandlerThatHoldsAnIdempotencyKey(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	handler := d.as(d.app.URL)
	handler.run("BEGIN")
	handler.shows("claimed", `SELECT state FROM pglimit.idempotency_claim_v1(sha256('a'), 'b', '1h', '24h')`)
	up(t, d.db.Pool)
	handler.run(`SELECT pglimit.idempotency_finish_v1(sha256('a'), 'b', 'c')`)
	handler.run("COMMIT")
	handler.shows("finished", `SELECT state FROM pglimit.idempotency_claim_v1(sha256('a'), 'b', '1h', '24h')`)
}
