package pglimit_test

import (
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/denials"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// startOnClock returns a limiter whose cached denials age only as the clock moves.
func startOnClock(t testing.TB, db *testdb.DB, clock *testdb.Clock, policies ...pglimit.Policy) *pglimit.Limiter {
	t.Helper()
	limiter, err := pglimit.New(clock.Context(t.Context()), db.Pool,
		pglimit.Config{Policies: policies, Timeout: 30 * time.Second, SweepInterval: -1, Logger: slog.New(slog.DiscardHandler)})
	testdb.Require(t, err)
	t.Cleanup(limiter.Close)
	return limiter
}

func TestAFloodIsAnsweredLocallyAndLoggedWhole(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	limiter := startOnClock(t, db, db.FreezeClock(t, noon), perMinute(1))
	r := pglimit.Request{Key: "k"}
	admitted(t, limiter, 2, r)

	before := limiter.Stats().BatchSize.Count
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() { equal(t, "admitted", admitted(t, limiter, 5000, r), 0) })
	}
	wg.Wait()
	equal(t, "database calls", limiter.Stats().BatchSize.Count-before, 0)

	testdb.Require(t, limiter.FlushDenials(t.Context()))
	testdb.Require(t, limiter.FlushDenials(t.Context()))
	equal(t, "logged denials", testdb.Value[int](t, db.Pool, "SELECT denied FROM pglimit.denials"), 40_001)
}

func TestDeniedRequestsOfEverDifferentCostsShareOneCachedDenial(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	clock := db.FreezeClock(t, noon)
	policies := []pglimit.Policy{
		{Name: "fixed", Limit: 1000, Window: time.Hour},
		{Name: "rolling", Limit: 1000, Window: time.Hour, Algorithm: pglimit.Rolling},
		{Name: "bucket", Limit: 1000, Window: time.Hour, Algorithm: pglimit.TokenBucket},
	}
	limiter := startOnClock(t, db, clock, policies...)
	for _, p := range policies {
		r := pglimit.Request{Key: "k", Policies: []string{p.Name}, Cost: 1000}
		equal(t, "admitted", admitted(t, limiter, 2, r), 1)

		before := limiter.Stats().BatchSize.Count
		for round := range 4 {
			clock.Advance(denials.MaxAge)
			for n := range 500 { // In the later rounds, the costs never fit.
				r.Cost = 1 + 500*round + n
				equal(t, "Allowed", allow(t, limiter, r).Allowed, false)
			}
		}
		equal(t, p.Name+": database calls for 2,000 costs in two seconds", limiter.Stats().BatchSize.Count-before, 4)
	}
}

func TestACachedDenialNeverOutlivesItsWait(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	clock := db.FreezeClock(t, noon)
	limiter := startOnClock(t, db, clock, pglimit.Policy{Name: "default", Limit: 1, Window: time.Second})
	r := pglimit.Request{Key: "k"}
	allow(t, limiter, r)

	clock.Advance(800 * time.Millisecond)
	allow(t, limiter, r)
	clock.Advance(allow(t, limiter, r).ResetAfter)
	equal(t, "Allowed after the wait", allow(t, limiter, r).Allowed, true)
}

func TestACachedDenialFollowsTheCallersOwnSpending(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	clock := db.FreezeClock(t, noon)
	limiter := startOnClock(t, db, clock, rolling(perMinute(6)))
	spend := func(cost int) pglimit.Decision { return allow(t, limiter, pglimit.Request{Key: "k", Cost: cost}) }

	spend(1)
	clock.Advance(30 * time.Second)
	spend(2)
	equal(t, "the wait for 4", spend(4).RetryAfter, 30*time.Second)
	equal(t, "the wait for 5", spend(5).RetryAfter, 60*time.Second)
	equal(t, "a smaller cost", spend(1).Allowed, true)
	equal(t, "the wait for 4 after that", spend(4).RetryAfter, 60*time.Second)
}

func TestTheDenialLogIsCapped(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	db.FreezeClock(t, noon)
	limiter := start(t, db, perMinute(0))
	race(t, []*pglimit.Limiter{limiter}, 1500, func(i int) pglimit.Request { return pglimit.Request{Key: fmt.Sprint(i)} })
	limiter.Close()

	equal(t, "named rows", testdb.Value[int](t, db.Pool, "SELECT count(*) FROM pglimit.denials WHERE key <> '(others)'"), 1000)
	equal(t, "all denials", testdb.Value[int](t, db.Pool, "SELECT sum(denied)::integer FROM pglimit.denials"), 1500)
}
