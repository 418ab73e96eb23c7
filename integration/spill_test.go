package integration_test

import (
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/pglimit"
)

func TestAWorkspaceFindsAKeyThatSpilledBeforeItHadOne(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(10)})
	s.allow(pglimit.Request{Key: "a"})
	spillUnderASnapshot(t, s.db)
	for range 3 {
		s.allow(pglimit.Request{Key: "a"})
	}
	s.allow(inAcme("a"))
	expectValue(t, s.db, 5, "SELECT coalesce(sum(used), 0)::bigint FROM pglimit.usage WHERE workspace = 'acme'")
	expectValue(t, s.db, 1, "SELECT pglimit.reset_usage(workspace => 'acme')")
	if d := s.allow(inAcme("a")); d.Remaining != 9 {
		t.Errorf("%d remain after the reset, want 9", d.Remaining)
	}
}

// Grouping by counter tempts the planner to walk the primary key, and so the whole table, in every step.
func TestAStepOfTheSweepReadsOnlyItsOwnAppendedStates(t *testing.T) {
	t.Parallel()
	const states = 50_000
	for _, statistics := range []string{"SELECT", "ANALYZE pglimit.counter_versions"} {
		s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(10), SweepInterval: -1})
		s.allow(pglimit.Request{Key: "a"})
		s.db.Exec(t, statistics)
		conn := openSession(t, s.db.URL)
		step := func(times int) (rows int64) {
			for range times {
				inTransaction(t, conn, func(tx pgx.Tx) { rows, _ = rowsRead(t, tx, "SELECT pglimit.sweep_v2('versions', 0, '0')") })
			}
			return rows
		}
		step(7) // The session settles on its plans while the table is empty.

		s.db.Exec(t, `INSERT INTO pglimit.counter_versions
			SELECT v.* FROM pglimit.counters c, generate_series(1, $1::integer) AS n,
			                jsonb_populate_record(c, jsonb_build_object('revision', 1000 + n)) AS v`, states)
		expectAtMost(t, "rows read", step(1), states/10)
		if appendedStates(t, s.db) == states {
			t.Error("the step deleted nothing")
		}
	}
}
