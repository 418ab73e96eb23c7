package pglimit_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
	"github.com/pglimit/pglimit/pglimit/pglimittest"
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

// A quotaRig is a limiter on PostgreSQL or, where db is nil, one from pglimittest.
type quotaRig struct {
	*pglimit.Limiter
	t       *testing.T
	db      *testdb.DB
	setTime func(time.Time)
}

// onBothDatabases starts the clock at noon. The sessions get a time zone that no test asks for.
func onBothDatabases(t *testing.T, policies []pglimit.Policy, test func(*testing.T, *quotaRig)) {
	t.Helper()
	t.Run("PostgreSQL", func(t *testing.T) {
		t.Parallel()
		db := testdb.New(t)
		db.Exec(t, "ALTER DATABASE "+db.Name+" SET timezone = 'America/St_Johns'")
		db.Pool.Reset()
		clock, limiter := db.FreezeClock(t, noon), start(t, db, policies...)
		test(t, &quotaRig{limiter, t, db, func(at time.Time) {
			clock.Set(at)
			limiter.ForgetDenials()
		}})
	})
	t.Run("pglimittest", func(t *testing.T) {
		t.Parallel()
		limiter, db := pglimittest.New(t, pglimit.Config{Policies: policies})
		db.SetTime(noon)
		test(t, &quotaRig{limiter, t, nil, db.SetTime})
	})
}

func (q *quotaRig) peek(r pglimit.Request) pglimit.Decision {
	q.t.Helper()
	d, err := q.Peek(q.t.Context(), r)
	testdb.Require(q.t, err)
	return d
}

// recorded checks quota_usage, which pglimittest lacks.
func (q *quotaRig) recorded(want string) {
	q.t.Helper()
	if q.db != nil {
		equal(q.t, "the record", periods(q.t, q.db), want)
	}
}

func ofAcme(cost int) pglimit.Request {
	return pglimit.Request{Key: "k", Workspace: "acme", Policies: []string{"monthly"}, Costs: costs{"monthly": cost}}
}

var firstOfApril = utc("2030-04-01 00:00")

// rowsOf gives a query's rows as in "(a,1) (b,2)".
func rowsOf(t *testing.T, db *testdb.DB, query string) string {
	t.Helper()
	return testdb.Value[string](t, db.Pool, fmt.Sprintf("SELECT coalesce(string_agg(q::text, ' '), '') FROM (%s) AS q", query))
}

func TestAQuotaAndAWindowSpendFromBothOrNeither(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, []pglimit.Policy{monthly(5), perMinute(3)}, func(t *testing.T, q *quotaRig) {
		r := pglimit.Request{Key: "k", Workspace: "acme", Policies: []string{"monthly", "default"}, Cost: 4}
		equal(t, "a cost above the window's limit", allow(t, q.Limiter, r).Allowed, false)
		q.recorded("")

		r.Cost = 1
		equal(t, "admitted in the first minute", admitted(t, q.Limiter, 9, r), 3)
		q.setTime(noon.Add(time.Minute))
		equal(t, "admitted in the second", admitted(t, q.Limiter, 9, r), 2)
		equal(t, "the wait's end", allow(t, q.Limiter, r).Reset, firstOfApril)
		equal(t, "left in the window", q.peek(pglimit.Request{Key: "k"}).Remaining, 1)
		q.recorded("03-01 00:00 04-01 00:00 5 5")
	})
}

func TestPeeksAndCostsOf0SpendNoQuota(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, []pglimit.Policy{monthly(2)}, func(t *testing.T, q *quotaRig) {
		rest := firstOfApril.Sub(noon)
		want := pglimit.Decision{Allowed: true, Policy: "monthly", Limit: 2, Remaining: 2, Window: 31 * 24 * time.Hour, Reset: firstOfApril, ResetAfter: rest}
		equal(t, "a peek", q.peek(ofAcme(1)), want)
		q.recorded("")
		equal(t, "a cost of 0", allow(t, q.Limiter, ofAcme(0)), want)
		q.recorded("03-01 00:00 04-01 00:00 0 2")

		want.Allowed, want.NeverFits, want.RetryAfter = false, true, rest
		equal(t, "a cost above the limit", q.peek(ofAcme(3)), want)
		allow(t, q.Limiter, ofAcme(2))
		want.NeverFits, want.Remaining = false, 0
		equal(t, "a cost of 0 with nothing left", allow(t, q.Limiter, ofAcme(0)), want)
		q.recorded("03-01 00:00 04-01 00:00 2 2")
	})
}

func TestARememberedDenialKeepsToItsOwnZone(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	limiter, err := pglimit.New(db.FreezeClock(t, noon).Context(t.Context()), db.Pool, pglimit.Config{Policies: []pglimit.Policy{monthly(0)}})
	testdb.Require(t, err)
	defer limiter.Close()
	r := ofAcme(1)
	equal(t, "Reset in UTC", allow(t, limiter, r).Reset, firstOfApril)
	r.Zone = "Asia/Tokyo"
	equal(t, "Reset in Tokyo", allow(t, limiter, r).Reset, firstOfApril.Add(-9*time.Hour))
}

func TestSettlingCorrectsThePeriodThatAdmitted(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, []pglimit.Policy{monthly(100)}, func(t *testing.T, q *quotaRig) {
		var open []*pglimit.Reservation
		for range 6 {
			open = append(open, mustReserve(t, q.Limiter, ofAcme(10)))
		}
		settle := func(n, cost int) { testdb.Require(t, open[n].Settle(t.Context(), costs{"monthly": cost})) }
		settle(0, 3)
		equal(t, "left after a refund", q.peek(ofAcme(1)).Remaining, 47)
		settle(1, 200)
		equal(t, "admitted past the limit", q.peek(ofAcme(1)).Allowed, false)
		q.recorded("03-01 00:00 04-01 00:00 243 100")

		q.setTime(firstOfApril)
		settle(2, 11) // April is not open yet.
		allow(t, q.Limiter, ofAcme(30))
		settle(3, 50)
		testdb.Require(t, open[4].Cancel(t.Context()))
		equal(t, "left in April", q.peek(ofAcme(1)).Remaining, 70)
		q.recorded("03-01 00:00 04-01 00:00 274 100, 04-01 00:00 05-01 00:00 30 100")
	})
}

func TestResetGivesTheRoomBackOnceAndLeavesUsed(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, []pglimit.Policy{monthly(10)}, func(t *testing.T, q *quotaRig) {
		testdb.Require(t, q.Reset(t.Context(), ofAcme(1)))
		q.recorded("")
		res := mustReserve(t, q.Limiter, ofAcme(10))
		testdb.Require(t, q.Reset(t.Context(), ofAcme(1)))
		equal(t, "the period", periodOf(allow(t, q.Limiter, ofAcme(7))), "2030-03-01 00:00 to 2030-04-01 00:00")
		q.recorded("03-01 00:00 04-01 00:00 17 10")

		testdb.Require(t, res.Settle(t.Context(), costs{"monthly": 4}))
		equal(t, "left after a refund from before the reset", q.peek(ofAcme(1)).Remaining, 3)
		q.recorded("03-01 00:00 04-01 00:00 11 10")
	})
}

func TestAShadowQuotaCountsItsOverage(t *testing.T) {
	t.Parallel()
	soft := monthly(2)
	soft.Shadow = true
	onBothDatabases(t, []pglimit.Policy{soft, perMinute(4)}, func(t *testing.T, q *quotaRig) {
		r := pglimit.Request{Key: "k", Workspace: "acme", Policies: []string{"monthly", "default"}}
		for _, want := range []string{"", "", "monthly"} {
			d := allow(t, q.Limiter, r)
			equal(t, "admitted", d.Allowed, true)
			equal(t, "ShadowDenied", d.ShadowDenied, want)
		}
		equal(t, "admitted until the window is full", admitted(t, q.Limiter, 5, r), 1)
		testdb.Require(t, mustReserve(t, q.Limiter, ofAcme(50)).Settle(t.Context(), costs{"monthly": 20}))
		q.recorded("03-01 00:00 04-01 00:00 24 2")
	})
}

func TestWaitOutlastsAQuotasPeriod(t *testing.T) {
	t.Parallel()
	f := freeze(t, monthly(1))
	f.ask(ofAcme(1))
	_, err := f.Wait(t.Context(), ofAcme(2))
	equal(t, "is ErrNeverFits", errors.Is(err, pglimit.ErrNeverFits), true)

	first := f.waitInLine(t.Context(), ofAcme(1))
	soon, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	d, err := f.Wait(soon, ofAcme(1))
	equal(t, "is DeadlineExceeded", errors.Is(err, context.DeadlineExceeded), true)
	equal(t, "Window", d.Window, 31*24*time.Hour)

	f.advance(firstOfApril.Sub(noon))
	got := <-first
	testdb.Require(t, got.err)
	equal(t, "the period", periodOf(got.Decision), "2030-04-01 00:00 to 2030-05-01 00:00")
	equal(t, "the record", periods(t, f.db), "03-01 00:00 04-01 00:00 1 1, 04-01 00:00 05-01 00:00 1 1")
}

func TestAQuotaFollowsPlansOverridesAndSuspensions(t *testing.T) {
	t.Parallel()
	f := freeze(t, monthly(2))
	r := ofAcme(1)
	expect := func(more int, usage, limits string) {
		t.Helper()
		f.ForgetDenials()
		equal(t, "admitted", admitted(t, f.Limiter, 5, r), more)
		equal(t, "usage", rowsOf(t, f.db, `SELECT used, max_requests, remaining, source, enforced, window_seconds / 3600,
			resets_at = '2030-04-01 00:00Z' FROM pglimit.usage`), usage)
		equal(t, "limits_for", rowsOf(t, f.db, "SELECT max_requests, source, window_seconds FROM pglimit.limits_for(workspace => 'acme')"), limits)
	}
	equal(t, "policies", rowsOf(t, f.db, "SELECT name, algorithm, period, window_seconds, max_requests FROM pglimit.policies"), "(monthly,quota,month,,2)")
	expect(2, "(2,2,0,policy,t,744,t)", "(2,policy,)")
	r.Limits = costs{"monthly": 5}
	expect(3, "(5,5,0,plan,t,744,t)", "(5,plan,)")

	f.db.Exec(t, "SELECT pglimit.set_limit(workspace => 'acme', policy => 'monthly', max_requests => 6)")
	equal(t, "the record before another request", periods(t, f.db), "03-01 00:00 04-01 00:00 5 6")
	expect(1, `(6,6,0,"workspace override",t,744,t)`, `(6,"workspace override",)`)
	f.db.Exec(t, "UPDATE pglimit.policies SET suspended = true")
	expect(5, `(11,6,0,"workspace override",f,744,t)`, `(6,"workspace override",)`)
	f.db.Exec(t, "UPDATE pglimit.policies SET suspended = false")
	expect(0, `(11,6,0,"workspace override",t,744,t)`, `(6,"workspace override",)`)

	f.advance(firstOfApril.Sub(noon))
	f.db.Exec(t, "SELECT pglimit.clear_limit(workspace => 'acme', policy => 'monthly')")
	equal(t, "usage in April", f.used(), "")
	equal(t, "the closed period keeps its limit", periods(t, f.db), "03-01 00:00 04-01 00:00 11 6")
}

func TestAQuotaForEachKeyAndApp(t *testing.T) {
	t.Parallel()
	f := freeze(t, pglimit.Policy{Name: "default", Algorithm: pglimit.Quota, Period: pglimit.Day, Limit: 2, PerApp: true})
	f.db.Exec(t, "SELECT pglimit.set_limit('b', 3, 'default')")
	for _, r := range []pglimit.Request{{Key: "a", Workspace: "acme", App: "x/y"}, {Key: "a", Workspace: "acme"}, {Key: "b", App: "x/y"}} {
		admitted(t, f.Limiter, 4, r)
	}
	const record = "SELECT key, workspace, app, used, max_requests FROM pglimit.quota_usage ORDER BY key, app"
	equal(t, "the record", rowsOf(t, f.db, record), "(a,acme,x/y,2,2) (a,acme,,2,2) (b,,x/y,3,3)")

	equal(t, "counters reset", testdb.Value[int](t, f.db.Pool, "SELECT pglimit.reset_usage(workspace => 'acme')"), 2)
	equal(t, "admitted after that", f.ask(pglimit.Request{Key: "a", Workspace: "acme"}).Allowed, true)
	equal(t, "another key", f.ask(pglimit.Request{Key: "b", App: "x/y"}).Allowed, false)
	equal(t, "the record", rowsOf(t, f.db, record), "(a,acme,x/y,2,2) (a,acme,,3,2) (b,,x/y,3,3)")
}

func TestADenialBringsALostCounterBackIntoUsage(t *testing.T) {
	t.Parallel()
	f := freeze(t, monthly(2))
	f.ask(ofAcme(2))
	f.db.Exec(t, "TRUNCATE pglimit.counters")
	equal(t, "admitted", f.ask(ofAcme(1)).Allowed, false)
	equal(t, "used", f.used(), "monthly=2")
	equal(t, "the record", periods(t, f.db), "03-01 00:00 04-01 00:00 2 2")
}
