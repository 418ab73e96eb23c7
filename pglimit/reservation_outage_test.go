package pglimit_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// hourly keeps real time, which an outage runs on, from refilling anything in a test.
func hourly(p pglimit.Policy) pglimit.Policy {
	p.Window = time.Hour
	return p
}

func startFailing(t *testing.T, mode pglimit.FailureMode, policies ...pglimit.Policy) *frozen {
	t.Helper()
	db := testdb.New(t)
	config := pglimit.Config{Policies: policies, FailureMode: mode, Timeout: 2 * time.Second, SweepInterval: -1}
	return &frozen{Limiter: startWith(t, db, config), t: t, db: db}
}

// outage makes the database fail until the function that it returns is called.
func (f *frozen) outage() (end func()) {
	f.t.Helper()
	lock := hold(f.t, f.db, "LOCK TABLE pglimit.counters")
	eventually(f.t, "the breaker opens", func() bool {
		_, _ = f.Peek(f.t.Context(), pglimit.Request{Key: "probe"})
		return f.Stats().BreakerOpen
	})
	return func() {
		testdb.Require(f.t, lock.Rollback(f.t.Context()))
		eventually(f.t, "the breaker closes", func() bool { return !f.Stats().BreakerOpen })
	}
}

func TestFailLocalRunsEveryShapeOfLimit(t *testing.T) {
	t.Parallel()
	f := startFailing(t, pglimit.FailLocal, hourly(perMinute(10_000)), named("bucket", hourly(bucket(1, 3))),
		named("login", lockingOut(2, time.Hour)), atATime("exports", 2))
	under := func(policy string) pglimit.Request { return pglimit.Request{Key: "k", Policies: []string{policy}} }
	before, heldBefore := f.reserve(costing(5000)), f.reserve(anExport)
	end := f.outage()

	equal(t, "a bucket", degraded(t, f.Limiter, 5, under("bucket")), 3)
	equal(t, "a lock-out", degraded(t, f.Limiter, 5, under("login")), 2)
	d, err := f.Allow(t.Context(), under("login"))
	equal(t, "its wait outlasts the window", err == nil && d.RetryAfter > 50*time.Minute, true)

	f.settle(before, 4000)
	during := f.reserve(costing(100))
	equal(t, "remaining of the last known count", during.Remaining, 5900)
	f.settle(during, 6000)
	equal(t, "admitted after a high cost", degraded(t, f.Limiter, 1, costing(1)), 0)

	held := takePlaces(t, f.Limiter, 3, anExport)
	equal(t, "places beside the known one", len(held), 1)
	testdb.Require(t, held[0].Cancel(t.Context()))
	local := f.reserve(anExport)
	equal(t, "InProgress", f.Stats().Policies[3].InProgress, 2)

	// The database hears of work that is still in progress, and of no cost.
	end()
	local.Renew()
	equal(t, "used", f.used(), "default=5000 exports=2")
	testdb.Require(t, errors.Join(local.Settle(t.Context(), nil), heldBefore.Settle(t.Context(), nil)))
	equal(t, "used at the end", f.used(), "default=5000")
}

func TestARefundOfALocalAdmissionTakesNothingFromTheDatabase(t *testing.T) {
	t.Parallel()
	f := startFailing(t, pglimit.FailLocal, hourly(perMinute(100)))
	f.reserve(costing(60))
	end := f.outage()
	res := f.reserve(costing(30))
	end()
	testdb.Require(t, res.Cancel(t.Context()))
	equal(t, "used", f.used(), "default=60")
}

func TestFailAdmitAdmitsAndSettlesBlindly(t *testing.T) {
	t.Parallel()
	f := startFailing(t, pglimit.FailAdmit, hourly(bucket(1, 1)), atATime("exports", 1))
	both := pglimit.Request{Key: "k", Policies: []string{"default", "exports"}}
	before := f.reserve(both)
	f.outage()
	held := takePlaces(t, f.Limiter, 3, both)
	equal(t, "admitted", len(held), 3)
	for _, res := range append(held, before) {
		f.settle(res, 50)
	}
	equal(t, "InProgress", f.Stats().Policies[1].InProgress, 0)
	d, err := f.Wait(t.Context(), costing(1))
	equal(t, "Wait admits", err == nil && d.Allowed && d.Degraded, true)
}

func TestFailRefuseRefusesReserveSettleAndWait(t *testing.T) {
	t.Parallel()
	f := startFailing(t, pglimit.FailRefuse, hourly(perMinute(1)), atATime("exports", 1))
	dear, place := f.reserve(costing(1)), f.reserve(anExport)
	waiter := f.waitInLine(t.Context(), costing(1))
	f.outage()
	_, err := f.Reserve(t.Context(), anExport)
	for what, err := range map[string]error{
		"Reserve": err, "Settle": dear.Settle(t.Context(), costs{"default": 2}), "Cancel": place.Cancel(t.Context()), "Wait": (<-waiter).err,
	} {
		equal(t, what+" is refused", errors.Is(err, pglimit.ErrUnavailable), true)
	}
	stats := f.Stats().Policies[1]
	equal(t, "refused and in progress", [2]int{int(stats.Degraded.Refused), stats.InProgress}, [2]int{1, 0})
}

func TestWaitGoesOnUnderFailLocal(t *testing.T) {
	t.Parallel()
	f := startFailing(t, pglimit.FailLocal, pglimit.Policy{Name: "default", Algorithm: pglimit.TokenBucket, Limit: 20, Window: time.Second, Capacity: 1})
	f.outage()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var last time.Time
	for range 4 {
		d, err := f.Wait(ctx, costing(1))
		if err != nil || !d.Degraded || d.Reset.Sub(last) < 50*time.Millisecond {
			t.Errorf("Wait = %+v, %v, after an admission that reset at %v", d, err, last)
		}
		last = d.Reset
	}
}

func TestABlindAdmissionBringsNoImpossibleNumberOfPlacesToTheDatabase(t *testing.T) {
	t.Parallel()
	f := startFailing(t, pglimit.FailAdmit, hourly(perMinute(1)), atATime("exports", 3))
	end := f.outage()
	var held []*pglimit.Reservation
	for _, places := range []int{2, 1001} {
		held = append(held, takePlaces(t, f.Limiter, 1, pglimit.Request{Key: "k", Policies: anExport.Policies, Costs: costs{"exports": places}})...)
	}
	end()
	for _, res := range held {
		res.Renew()
	}
	equal(t, "used", f.used(), "exports=2")
}
