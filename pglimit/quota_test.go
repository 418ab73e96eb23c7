package pglimit_test

import (
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func monthly(limit int) pglimit.Policy {
	return pglimit.Policy{Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: limit, Per: pglimit.PerWorkspace}
}

// periods lists the rows of quota_usage in UTC.
func periods(t *testing.T, db *testdb.DB) string {
	t.Helper()
	return testdb.Value[string](t, db.Pool, `
		SELECT coalesce(string_agg(concat_ws(' ', to_char(period_start AT TIME ZONE 'UTC', 'MM-DD HH24:MI'),
			to_char(period_end AT TIME ZONE 'UTC', 'MM-DD HH24:MI'), used, max_requests), ', ' ORDER BY period_start), '')
		FROM pglimit.quota_usage`)
}

func TestAQuotaKeepsEachPeriodsTotal(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	clock := db.FreezeClock(t, noon)
	limiter := start(t, db, monthly(5))
	r := pglimit.Request{Workspace: "acme", Policies: []string{"monthly"}, Zone: "Europe/Berlin"}
	april := time.Date(2030, time.March, 31, 22, 0, 0, 0, time.UTC)

	res, err := limiter.Reserve(t.Context(), r)
	testdb.Require(t, err)
	equal(t, "Window", res.Window, 31*24*time.Hour-time.Hour)
	equal(t, "admitted", admitted(t, limiter, 2, r), 2)
	db.Exec(t, "TRUNCATE pglimit.counters")
	equal(t, "admitted without the counter", admitted(t, limiter, 9, r), 2)
	equal(t, "Reset", allow(t, limiter, r).Reset, april)

	db.Exec(t, "TRUNCATE pglimit.counters")
	equal(t, "counters reset", testdb.Value[int](t, db.Pool, "SELECT pglimit.reset_usage(workspace => 'acme')"), 1)
	testdb.Require(t, limiter.Sweep(t.Context()))
	db.Exec(t, "TRUNCATE pglimit.counters")
	limiter.ForgetDenials()
	equal(t, "admitted after a reset", admitted(t, limiter, 9, r), 5)

	clock.Set(april)
	limiter.ForgetDenials()
	r.Zone = "America/New_York"
	equal(t, "admitted in April", admitted(t, limiter, 3, r), 3)
	testdb.Require(t, res.Settle(t.Context(), map[string]int{"monthly": 101}))
	equal(t, "left in April", admitted(t, limiter, 9, r), 2)
	equal(t, "the record", periods(t, db), "02-28 23:00 03-31 22:00 110 5, 03-31 22:00 05-01 04:00 5 5")
}
