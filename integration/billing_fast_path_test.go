package integration_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// spendWeekly is a call that takes the fast path if its counter allows, or else the general one.
func spendWeekly(cost int) string {
	return fmt.Sprintf("SELECT pglimit.allow('a', '{weekly}', 'acme', cost => %d);", cost)
}

// decideWeekly always takes the general path, as SQL does for several policies.
func decideWeekly(cost int) string {
	return fmt.Sprintf(`SELECT pglimit.allow('a', '{weekly,trial}', 'acme', cost => %d);`, cost)
}

// The waiting statement's snapshot shows the counter and the period as they were before the holder changed them.
func TestAQuotasFastPathSeesWhatItWaitedFor(t *testing.T) {
	t.Parallel()
	const (
		reset    = "SELECT pglimit.reset_usage('a');"
		nextWeek = "next week"
		spill    = "UPDATE pglimit.counters SET revision = 100;"
	)
	// Of a limit of 10, the general path has spent 1 and the fast path 2. The waiter asks for 3.
	for _, c := range []struct {
		name, holder string
		allowed      bool
		remaining    int
		used         string
	}{
		{"the fast path", spendWeekly(4), true, 0, "10"},
		{"the fast path, which leaves too little", spendWeekly(5), false, 2, "8"},
		{"the general path", decideWeekly(4), true, 0, "10"},
		{"the general path, which leaves too little", decideWeekly(5), false, 2, "8"},
		{"both paths", spendWeekly(1) + decideWeekly(1) + spendWeekly(1), true, 1, "9"},
		{"both paths, which leave too little", spendWeekly(2) + decideWeekly(1) + spendWeekly(2), false, 2, "8"},
		{"a reset", spendWeekly(7) + reset + spendWeekly(1) + spendWeekly(1), true, 5, "15"},
		{"a higher limit", `SELECT pglimit.allow('a', '{weekly}', 'acme', cost => 6, limits => '{"weekly": 20}')`, false, 1, "9"},
		{"a lost counter", spendWeekly(1) + "DELETE FROM pglimit.counters;" + spendWeekly(1) + spendWeekly(1), true, 1, "9"},
		{"a deleted period", "DELETE FROM pglimit.quota_periods;" + spendWeekly(1) + spendWeekly(1), true, 5, "5"},
		{"a spill", spendWeekly(1) + spill + spendWeekly(1) + spendWeekly(1), true, 1, "9"},
		{"a spill, which leaves too little", spendWeekly(1) + spill + spendWeekly(1) + spendWeekly(3), false, 2, "8"},
		{nextWeek, spendWeekly(4) + spendWeekly(1), true, 2, "3 8"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(10)})
			s.db.Exec(t, spendWeekly(1)+spendWeekly(2))
			if strings.Contains(c.holder, spill) {
				holdOldSnapshot(t, s.db)
			}
			holder := holdTransaction(t, s.db.URL, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT FROM pglimit.counters FOR NO KEY UPDATE")
			r := inAcme("a", "weekly")
			r.Cost = 3
			finish := s.startWaiting(r)
			if c.name == nextWeek {
				s.clock.Advance(7 * 24 * time.Hour)
			}
			_, err := holder.Exec(t.Context(), c.holder)
			testdb.Require(t, err)
			s.end(holder.Commit)

			if d := finish(); d.Allowed != c.allowed || c.allowed && d.Remaining != c.remaining {
				t.Errorf("got %+v, want Allowed %t with %d remaining", d, c.allowed, c.remaining)
			}
			expectValue(t, s.db, c.used, usedBy("a"))
			expectValue(t, s.db, c.remaining, "SELECT remaining FROM pglimit.peek('a', '{weekly}', 'acme')")
			if c.name != "a higher limit" { // The view goes by the last admitted request's.
				expectValue(t, s.db, c.remaining, "SELECT remaining FROM pglimit.usage WHERE policy = 'weekly'")
			}
		})
	}
}

// The fast path leaves a period's terms alone, so whatever changes the counter's must change those too.
func TestAPeriodKeepsTheTermsOfItsLastRequest(t *testing.T) {
	t.Parallel()
	const (
		upgraded = `SELECT pglimit.allow('a', '{weekly}', 'globex', plan => 'pro', limits => '{"weekly": 50}', cost => %d);`
		terms    = "SELECT concat_ws(' ', workspace, used, max_requests) FROM pglimit.quota_usage"
	)
	for _, name := range []string{"a plain request", "a cost of 0", "a spilled counter"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(10)})
			s.db.Exec(t, spendWeekly(1))
			switch name {
			case "a cost of 0":
				s.db.Exec(t, fmt.Sprintf(upgraded, 0))
			case "a spilled counter":
				spillUnderASnapshot(t, s.db)
			}
			s.db.Exec(t, fmt.Sprintf(upgraded, 20))
			expectValue(t, s.db, "globex 21 50", terms)
			s.clock.Advance(7 * 24 * time.Hour)
			expectValue(t, s.db, "globex 21 50", terms)
		})
	}
}

func TestAQuotasFastPathAloneLeadsToASpill(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(1000)})
	holdOldSnapshot(t, s.db)
	s.db.Exec(t, strings.Repeat(spendWeekly(1), 150))
	expectAtMost(t, "updates of the period's row", testdb.Value[int64](t, s.db.Pool, "SELECT used FROM pglimit.quota_periods"), 100)
	expectValue(t, s.db, "150", usedBy("a"))
	expectValue(t, s.db, 850, "SELECT remaining FROM pglimit.usage")
}

// A session keeps the plans that it made while the tables were tiny.
func TestAQuotasPlansReadOnlyTheirOwnRows(t *testing.T) {
	t.Parallel()
	const (
		analyze = "VACUUM ANALYZE pglimit.counters, pglimit.quota_periods"
		grow    = `
			INSERT INTO pglimit.quota_periods (key, meter, workspace, period_start, period_end, max_requests, used, counted)
			SELECT n, meter, workspace, period_start, period_end, 10, 1, 1 FROM pglimit.quota_periods, generate_series(1, 2000) AS n WHERE key = 'a';
			INSERT INTO pglimit.quota_periods (key, meter, workspace, period_start, period_end, max_requests, used, counted)
			SELECT key, meter, workspace, period_start - n * interval '7 days', period_end - n * interval '7 days', 10, 1, 1
			FROM pglimit.quota_periods, generate_series(1, 500) AS n WHERE key = 'a';
			INSERT INTO pglimit.counters SELECT b.* FROM generate_series(1, 2000) AS n, pglimit.blank_counter(n::text, 'weekly/key/quota/604800/', '7 days') AS b`
	)
	for name, prepare := range map[string][]string{
		"no statistics": nil,
		"no rows":       {analyze},
		"one row":       {spendWeekly(1), analyze},
		"a few rows":    {spendWeekly(1), "SELECT pglimit.allow('key' || n, '{weekly}') FROM generate_series(1, 5) AS n", analyze},
	} {
		for _, underSnapshot := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", under a snapshot: ", underSnapshot), func(t *testing.T) {
				t.Parallel()
				s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(100)})
				s.db.Exec(t, "ALTER TABLE pglimit.counters SET (autovacuum_enabled = off); ALTER TABLE pglimit.quota_periods SET (autovacuum_enabled = off)")
				for _, sql := range prepare {
					s.db.Exec(t, sql)
				}
				if underSnapshot {
					holdOldSnapshot(t, s.db)
				}
				conn := openSession(t, s.db.URL)
				takeEachPath := func() {
					for _, sql := range []string{spendWeekly(1), decideWeekly(1), spendWeekly(1)} {
						inTransaction(t, conn, func(tx pgx.Tx) {
							rows, _ := rowsRead(t, tx, sql)
							expectAtMost(t, "rows read by "+sql, rows, 100)
						})
					}
				}
				takeEachPath()
				s.db.Exec(t, grow)
				takeEachPath()
			})
		}
	}
}
