package integration_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// insertCounters gives a workspace n keys, from <workspace>_1 on, that have spent the policy "default".
func insertCounters(t *testing.T, db *testdb.DB, workspace string, n int) {
	t.Helper()
	db.Exec(t, `INSERT INTO pglimit.counters (key, meter, workspace, span, max_requests, window_start, newest_at, count)
		SELECT $1 || '_' || n, 'default/key/fixed/3600/', $1::text, '3600 s', $3::bigint, now(), now(), $3
		FROM generate_series(1, $2::integer) AS n`, workspace, n, faultLimit)
}

// rowsRead runs a statement in tx, and returns how many rows and index entries of pglimit's it read, and how long it took.
func rowsRead(t *testing.T, tx pgx.Tx, sql string) (int64, time.Duration) {
	t.Helper()
	const total = `SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class WHERE relnamespace = 'pglimit'::regnamespace`
	before, began := testdb.Value[int64](t, tx, total), time.Now()
	_, err := tx.Exec(t.Context(), sql)
	requireFaultStep(t, err)
	took := time.Since(began).Round(time.Millisecond)
	return testdb.Value[int64](t, tx, total) - before, took
}

// inTransaction commits what work does on conn, which keeps its plans from one transaction to the next.
func inTransaction(t *testing.T, conn *pgx.Conn, work func(pgx.Tx)) {
	t.Helper()
	requireFaultStep(t, pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error {
		work(tx)
		return nil
	}))
}

func openSession(t *testing.T, databaseURL string) *pgx.Conn {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), databaseURL)
	requireFaultStep(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

// A bystander's call, on the fast path and on the general one, while resets may be pending.
const (
	bystanderArguments = `p_lock_timeout => '5s', p_clean_version => -1, p_turn => NULL, p_turn_timeout => NULL, p_meters => '{ample/key/fixed/3600/}', p_policies => '{ample}',
		p_per_key => '{t}', p_spans => '{3600s}', p_limits => '{1000}', p_keys => '{bystander}', p_meter_of => '{1}',
		p_workspaces => '{other}', p_plans => NULL, p_plan_limits => NULL, p_costs => '{1}', p_capacities => NULL, p_algorithms => '{fixed}',
		p_copy_version => coalesce(pg_sequence_last_value('pglimit.change_versions'), 0), p_copy_times => '(,)', p_max_requests => '{1000}'`
	bystanderCalls = `SELECT FROM pglimit.spend_fixed_v2(` + bystanderArguments + `);
		SELECT FROM pglimit.decide_v2(` + bystanderArguments + `, p_mode => 'wait', p_request_keys => '{bystander}',
		p_lockouts => NULL, p_shadow => '{f}', p_burst_factors => '{0}', p_bursts => 0, p_counter_of => '{1}', p_burst_of => '{0}',
		p_holders => '{0}', p_zones => NULL, p_anchors => NULL, p_ends => '{1}')`
)

func TestALargeResetCostsOthersNothing(t *testing.T) {
	t.Parallel()
	for _, snapshot := range []bool{false, true} {
		t.Run(fmt.Sprint("old snapshot ", snapshot), func(t *testing.T) {
			t.Parallel()
			db, counters := testdb.New(t), shortOrLong(3000, 100_000)
			insertCounters(t, db, "acme", counters)
			insertCounters(t, db, "globex", counters/10)
			db.Exec(t, "ANALYZE pglimit.counters, pglimit.resets")
			if snapshot {
				holdTransaction(t, db.URL, "SELECT")
				db.Exec(t, `DO $$ BEGIN FOR n IN 1 .. 1100 LOOP
					SET LOCAL synchronous_commit = off; PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$`)
			}
			limiters := startQuietFleet(t, 1, db.Pool, pglimit.Config{Timeout: calmTimeout(), SweepInterval: -1})
			traffic := startSteadyTraffic(t, limiters[0])

			bystander, support := openSession(t, db.URL), openSession(t, db.URL)
			expectCheapDecisions := func(when string, sessions ...*pgx.Conn) {
				t.Helper()
				for _, session := range append(sessions, bystander) {
					inTransaction(t, session, func(tx pgx.Tx) {
						rows, _ := rowsRead(t, tx, bystanderCalls)
						expectAtMost(t, "rows that two decisions read "+when, rows, 100)
					})
				}
			}
			reset := func(tx pgx.Tx, workspace string, counters int) {
				t.Helper()
				rows, took := rowsRead(t, tx, `SELECT pglimit.reset_usage(workspace => '`+workspace+`')`)
				expectAtMost(t, fmt.Sprintf("rows that a reset of %d counters read in %v", counters, took), rows, 3*int64(counters))
			}

			expectCheapDecisions("before")
			inTransaction(t, support, func(tx pgx.Tx) {
				reset(tx, "acme", counters)
				// The statistics now say that the table has many pages and no rows.
				db.Exec(t, "ANALYZE pglimit.resets")
				expectCheapDecisions("while it is open", openSession(t, db.URL))
			})
			expectCheapDecisions("after its commit", openSession(t, db.URL))
			inTransaction(t, support, func(tx pgx.Tx) {
				rows, _ := rowsRead(t, tx, `SELECT used FROM pglimit.usage WHERE workspace = 'globex'`)
				expectAtMost(t, "rows read for another workspace's usage", rows, 3*int64(counters))
				reset(tx, "globex", counters/10)
			})
			requireExactRace(t, limiters, pglimit.Request{Key: "acme_1", Workspace: "acme"}, 2*faultLimit, faultLimit)

			startQuietFleet(t, 1, db.Pool, pglimit.Config{SweepInterval: 100 * time.Millisecond})
			took := awaitCondition(t, 2*faultPatience, "the sweep", func() bool {
				time.Sleep(100 * time.Millisecond)
				return testdb.Value[bool](t, db.Pool, `SELECT NOT EXISTS (SELECT FROM pglimit.resets)`)
			})
			expectCheapDecisions("after the sweep")
			expectValue(t, db, faultLimit, `SELECT sum(used) FROM pglimit.usage WHERE policy = 'default'`)
			tally := traffic.stop()
			t.Logf("swept in %v; the longest of %d other decisions took %v", took.Round(time.Millisecond), tally.exact, tally.longest.Round(time.Millisecond))
			expectAtMost(t, "degraded", int64(tally.degraded), 0)
		})
	}
}

func TestALargeTableCostsSupportNothingAndIsSweptOnce(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	startQuietFleet(t, 1, db.Pool, pglimit.Config{})[0].Close()
	insertCounters(t, db, "acme", shortOrLong(5000, 1_000_000))

	t.Run("support", func(t *testing.T) {
		for _, statistics := range []string{"SELECT", "ANALYZE pglimit.counters"} {
			db.Exec(t, statistics)
			inTransaction(t, openSession(t, db.URL), func(tx pgx.Tx) {
				for _, call := range []string{
					`set_limit(workspace => 'idle', policy => 'default', max_requests => 5)`, `limits_for(workspace => 'idle')`,
					`clear_limit(workspace => 'idle', policy => 'default')`, `reset_usage(workspace => 'idle')`,
					`set_limit('acme_7', 5, 'default')`, `usage WHERE key = 'acme_7'`, `usage WHERE workspace = 'idle'`,
				} {
					rows, took := rowsRead(t, tx, "SELECT * FROM pglimit."+call)
					expectAtMost(t, fmt.Sprintf("rows that %s read in %v", call, took), rows, 100)
				}
			})
		}
	})

	t.Run("sweep", func(t *testing.T) {
		const pagesPerStep = 32
		steps := testdb.Value[int64](t, db.Pool, `SELECT pglimit.pages('pglimit.counters')`)/pagesPerStep + 1
		interval, tap := shortOrLong(500*time.Millisecond, 5*time.Second), newWiretap(t, db.URL)
		tap.word = "counters" // It is the stage of the sweep that reads that table.
		began := time.Now()
		limiters := startQuietFleet(t, shortOrLong(10, 40), tap.pool, pglimit.Config{Timeout: calmTimeout(), SweepInterval: interval})
		time.Sleep(3 * interval)
		awaitCondition(t, faultPatience, "a whole pass", func() bool { return tap.matches.Load() >= steps })

		// One instance alone may start a pass after three quarters of its interval.
		what := fmt.Sprintf("steps of %d instances in %v, at %d a pass", len(limiters), time.Since(began).Round(time.Second), steps)
		expectAtMost(t, what, tap.matches.Load(), steps*int64(1+time.Since(began)/(interval*3/4)))
	})
}

// Such a transaction has an ID but no snapshot, and still holds back pruning.
func TestAnOpenEditCountsAsAnOldSnapshot(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	lim := startPatientLimiters(t, 1, db.Pool, pglimit.Config{})[0]
	holdTransaction(t, db.URL, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pglimit.set_limit('key_456', 1, 'ample')")
	sent := 0
	awaitCondition(t, faultPatience, "the counter to stop updating its row", func() bool {
		for range 200 {
			awaitExactDecision(t, lim.Allow, pglimit.Request{Key: "key_123", Policies: []string{"ample"}})
			sent++
		}
		return testdb.Value[bool](t, db.Pool, `SELECT EXISTS (SELECT FROM pglimit.counter_versions)`)
	})
	expectValue(t, db, sent, `SELECT used FROM pglimit.usage`)
}

// Vacuum cuts empty pages off a table under a lock that would stop every decision.
func TestVacuumSettingsComeWithTheMigration(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	startQuietFleet(t, 1, db.Pool, pglimit.Config{})
	inTransaction(t, openSession(t, db.URL), func(tx pgx.Tx) {
		rowsRead(t, tx, bystanderCalls)
		const truncatable = `SELECT coalesce(string_agg(DISTINCT relname, ', '), '') FROM pg_locks JOIN pg_class ON oid = relation
			WHERE pid = pg_backend_pid() AND relnamespace = 'pglimit'::regnamespace AND relkind = 'r'
			  AND NOT coalesce(reloptions && '{vacuum_truncate=off,vacuum_truncate=false}', false)`
		if names := testdb.Value[string](t, tx, truncatable); names != "" {
			t.Errorf("vacuum may truncate tables that decisions use: %s", names)
		}
	})
	expectValue(t, db, "counter_versions counters", `SELECT string_agg(relname, ' ' ORDER BY relname COLLATE "C") FROM pg_class
		WHERE reloptions @> '{vacuum_truncate=off,autovacuum_vacuum_scale_factor=0.05,autovacuum_vacuum_cost_limit=1000}'`)
}
