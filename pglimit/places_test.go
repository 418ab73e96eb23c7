package pglimit_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/fakeclock"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func atATime(name string, limit int) pglimit.Policy {
	return pglimit.Policy{Name: name, Algorithm: pglimit.Concurrent, Limit: limit, Window: time.Minute}
}

var anExport = pglimit.Request{Key: "k", Workspace: "w", Policies: []string{"exports"}}

// takePlaces reserves n times, and returns the reservations that were admitted.
func takePlaces(t *testing.T, limiter *pglimit.Limiter, n int, r pglimit.Request) (held []*pglimit.Reservation) {
	t.Helper()
	for range n {
		res, err := limiter.Reserve(t.Context(), r)
		testdb.Require(t, err)
		if res.Allowed {
			held = append(held, res)
		}
	}
	return held
}

func TestEachWayToEndAPlace(t *testing.T) {
	t.Parallel()
	f := freeze(t, atATime("exports", 3))
	ctx, cancel := context.WithCancel(t.Context())
	_, err := f.Reserve(ctx, anExport)
	testdb.Require(t, err)
	held := takePlaces(t, f.Limiter, 5, anExport)
	equal(t, "used", f.used(), "exports=3")
	equal(t, "InProgress", f.Stats().Policies[0].InProgress, 3)

	denied, err := f.Reserve(t.Context(), anExport)
	testdb.Require(t, err)
	equal(t, "the hint", denied.RetryAfter, time.Second)
	testdb.Require(t, denied.Cancel(t.Context()))

	testdb.Require(t, held[0].Settle(t.Context(), nil))
	again := f.reserve(anExport) // No cached denial stands in its way.
	testdb.Require(t, held[0].Cancel(t.Context()))
	equal(t, "after Settle and another", f.used(), "exports=3")
	testdb.Require(t, held[1].Cancel(t.Context()))
	again.Release()
	equal(t, "after Cancel and Release", f.used(), "exports=1")
	cancel()
	eventually(t, "the context's place ends", func() bool { return f.used() == "" })
	equal(t, "InProgress", f.Stats().Policies[0].InProgress, 0)
}

func TestCostsCanBeSettledAfterThePlaceHasEnded(t *testing.T) {
	t.Parallel()
	f := freeze(t, perMinute(100), atATime("exports", 3))
	res := f.reserve(pglimit.Request{Key: "k", Policies: []string{"default", "exports"}, Cost: 5, Costs: costs{"exports": 2}})
	equal(t, "used", f.used(), "default=5 exports=2")
	res.Release()
	equal(t, "after Release", f.used(), "default=5")
	f.settle(res, 7)
	equal(t, "after Settle", f.used(), "default=7")
}

func TestALiveHolderRenewsAndAClosedOneDoesNot(t *testing.T) {
	t.Parallel()
	f := freeze(t, atATime("exports", 1))
	var local fakeclock.Clock
	holder, err := pglimit.New(core.WithEnvironment(t.Context(), core.Environment{Clock: &local}), f.db.Pool, pglimit.Config{
		Policies: f.Policies(), Timeout: time.Minute, SweepInterval: -1, Logger: slog.New(slog.DiscardHandler),
	})
	testdb.Require(t, err)
	defer holder.Close()
	pass := func(thirds int) {
		for range thirds {
			f.advance(20 * time.Second)
			local.Advance(20 * time.Second)
		}
	}

	mustReserve(t, holder, anExport)
	pass(10)
	equal(t, "after three windows", f.used(), "exports=1")
	f.db.Exec(t, "SELECT pglimit.reset_usage('k')")
	equal(t, "after reset_usage", f.used(), "")
	pass(1)
	equal(t, "after the next renewal", f.used(), "exports=1")

	holder.Close()
	pass(2)
	equal(t, "admitted within the window", len(takePlaces(t, f.Limiter, 1, anExport)), 0)
	pass(1)
	equal(t, "admitted after it", len(takePlaces(t, f.Limiter, 2, anExport)), 1)
}

func TestAnotherInstanceForgetsADenialOfPlacesIn50ms(t *testing.T) {
	t.Parallel()
	f := freeze(t, atATime("exports", 1))
	other := start(t, f.db, f.Policies()...)
	res := f.reserve(anExport)
	equal(t, "admitted", len(takePlaces(t, other, 1, anExport)), 0)
	testdb.Require(t, res.Cancel(t.Context()))
	time.Sleep(50 * time.Millisecond)
	mustReserve(t, other, anExport)
}

func TestPlacesFollowOverridesPlansAndShadows(t *testing.T) {
	t.Parallel()
	trial := atATime("trial", 1)
	trial.Shadow = true
	f := freeze(t, atATime("exports", 1), trial)
	f.db.Exec(t, "SELECT pglimit.set_limit('k', 4, 'exports')")
	equal(t, "under an override", len(takePlaces(t, f.Limiter, 6, anExport)), 4)
	equal(t, "under a plan", len(takePlaces(t, f.Limiter, 6, pglimit.Request{Key: "p", Policies: anExport.Policies, Limits: costs{"exports": 2}})), 2)

	held := takePlaces(t, f.Limiter, 2, pglimit.Request{Key: "k", Policies: []string{"trial"}})
	equal(t, "ShadowDenied", held[1].ShadowDenied, "trial")
	testdb.Require(t, held[1].Cancel(t.Context()))
	equal(t, "used", f.used(), "exports=4 exports=2 trial=1")
}

func TestACallerWhoLeavesBeforeTheAnswerLeaksNoPlace(t *testing.T) {
	t.Parallel()
	f := freeze(t, atATime("exports", 3))
	f.reserve(anExport)
	version := func() string { return testdb.Value[string](t, f.db.Pool, "SELECT xmin::text FROM pglimit.counters") }
	before := version()

	lock := hold(t, f.db, "LOCK TABLE pglimit.counters")
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		eventually(t, "the call is in flight", func() bool {
			return testdb.Value[bool](t, f.db.Pool, `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock')`)
		})
	}()
	_, err := f.Reserve(ctx, anExport)
	equal(t, "the error", err, context.Canceled)
	testdb.Require(t, lock.Rollback(t.Context()))
	eventually(t, "its place has come and gone", func() bool { return version() != before && f.used() == "exports=1" })
}

// The request waits for the disk in one queue, and what frees its place goes through the other.
func TestACallerWithAQuotaWhoLeavesBeforeTheAnswerLeaksNoPlace(t *testing.T) {
	t.Parallel()
	f := freeze(t, atATime("exports", 3), pglimit.Policy{Name: "daily", Algorithm: pglimit.Quota, Period: pglimit.Day, Limit: 9, Per: pglimit.PerWorkspace})
	r := pglimit.Request{Key: "k", Workspace: "acme", Policies: []string{"daily", "exports"}}
	f.reserve(r)
	f.reserve(pglimit.Request{Key: "other", Policies: anExport.Policies}).Release()
	eventually(t, "each queue has a connection", func() bool {
		return testdb.Value[bool](t, f.db.Pool, `SELECT count(*) = 2 FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pglimit'`)
	})
	version := func() string {
		return testdb.Value[string](t, f.db.Pool, "SELECT xmin::text FROM pglimit.counters WHERE key = 'acme'")
	}
	before := version()

	lock := hold(t, f.db, "SELECT FROM pglimit.counters WHERE key = 'acme' FOR UPDATE")
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		eventually(t, "the call is in flight", func() bool {
			return testdb.Value[bool](t, f.db.Pool, `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock')`)
		})
	}()
	_, err := f.Reserve(ctx, r)
	equal(t, "the error", err, context.Canceled)
	time.Sleep(100 * time.Millisecond) // A clean-up that does not wait has its chance to come first.
	testdb.Require(t, lock.Rollback(t.Context()))
	eventually(t, "the request has been decided", func() bool { return version() != before })
	eventually(t, "its place has gone", func() bool {
		return testdb.Value[int](t, f.db.Pool, "SELECT count FROM pglimit.counters WHERE key = 'k'") == 1
	})
}
