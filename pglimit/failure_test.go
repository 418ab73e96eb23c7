package pglimit_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// hold runs a statement in a transaction that stays open.
func hold(t *testing.T, db *testdb.DB, sql string) pgx.Tx {
	t.Helper()
	tx, err := db.Pool.Begin(t.Context())
	testdb.Require(t, err)
	t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = tx.Exec(t.Context(), sql)
	testdb.Require(t, err)
	return tx
}

// degraded sends a request n times, none of which the database may decide.
func degraded(t *testing.T, limiter *pglimit.Limiter, n int, r pglimit.Request) (admitted int) {
	t.Helper()
	for range n {
		d, err := limiter.Allow(t.Context(), r)
		if err != nil || !d.Degraded {
			t.Fatalf("Allow(%+v) = %+v, %v", r, d, err)
		}
		if d.Allowed {
			admitted++
		}
	}
	return admitted
}

func TestFailureModes(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	limiter := startWith(t, db, pglimit.Config{Timeout: 2 * time.Second, Policies: []pglimit.Policy{
		perMinute(3),
		{Name: "team", Limit: 4, Window: time.Minute, Per: pglimit.PerWorkspace},
		{Name: "open", Limit: 1, Window: time.Minute, FailureMode: pglimit.FailAdmit},
		{Name: "shut", Limit: 1, Window: time.Minute, FailureMode: pglimit.FailRefuse},
		{Name: "trial", Limit: 1, Window: time.Minute, FailureMode: pglimit.FailRefuse, Shadow: true},
	}})
	db.Exec(t, "INSERT INTO pglimit.overrides (key, policy, max_requests) VALUES ('raised', 'default', 7), ('stopped', 'default', 0)")
	admitted(t, limiter, 1, pglimit.Request{Key: "raised"})
	admitted(t, limiter, 1, pglimit.Request{Key: "stopped"})
	admitted(t, limiter, 4, pglimit.Request{Key: "spent"})
	limiter.ForgetDenials()

	lock := hold(t, db, "LOCK TABLE pglimit.counters")
	both := []string{"default", "team"}
	equal(t, "a new key", degraded(t, limiter, 9, pglimit.Request{Key: "new"}), 3)
	equal(t, "BreakerOpen", limiter.Stats().BreakerOpen, true)
	equal(t, "a raised key", degraded(t, limiter, 9, pglimit.Request{Key: "raised"}), 7)
	equal(t, "a stopped key", degraded(t, limiter, 9, pglimit.Request{Key: "stopped"}), 0)
	equal(t, "a spent key", degraded(t, limiter, 9, pglimit.Request{Key: "spent"}), 0)
	equal(t, "a plan", degraded(t, limiter, 9, pglimit.Request{Key: "paid", Limits: map[string]int{"default": 5}}), 5)
	equal(t, "two limits", degraded(t, limiter, 9, pglimit.Request{Key: "a", Workspace: "w", Policies: both}), 3)
	equal(t, "what those left", degraded(t, limiter, 9, pglimit.Request{Key: "b", Workspace: "w", Policies: both}), 1)
	equal(t, "FailAdmit", degraded(t, limiter, 9, pglimit.Request{Key: "k", Policies: []string{"open"}}), 9)
	equal(t, "a shadow", degraded(t, limiter, 9, pglimit.Request{Key: "k", Policies: []string{"trial"}}), 9)

	_, err := limiter.Allow(t.Context(), pglimit.Request{Key: "k", Policies: []string{"default", "shut"}})
	equal(t, "FailRefuse", errors.Is(err, pglimit.ErrUnavailable), true)
	equal(t, "Reset", errors.Is(limiter.Reset(t.Context(), pglimit.Request{Key: "new"}), pglimit.ErrUnavailable), true)
	equal(t, "after Reset", degraded(t, limiter, 9, pglimit.Request{Key: "new"}), 3)

	testdb.Require(t, lock.Rollback(t.Context()))
	eventually(t, "the breaker closes", func() bool { return !limiter.Stats().BreakerOpen })
	equal(t, "the raised key's exact count", admitted(t, limiter, 9, pglimit.Request{Key: "raised"}), 6)
}

func TestAnUncommittedCounterDegradesItsKeyAlone(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	limiter := startWith(t, db, pglimit.Config{Timeout: 2 * time.Second, Policies: []pglimit.Policy{perMinute(3)}})
	hold(t, db, "INSERT INTO pglimit.counters SELECT (pglimit.blank_counter('held', 'default/key/fixed/60/', '60 s')).*")

	equal(t, "the held key", degraded(t, limiter, 1, pglimit.Request{Key: "held"}), 1)
	for _, key := range []string{"a", "b", "c", "d", "e", "f"} {
		equal(t, "another key", admitted(t, limiter, 5, pglimit.Request{Key: key}), 3)
	}
	equal(t, "Failures", limiter.Stats().Failures, 0)
}

func TestACancelledCallerDisturbsNobody(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	limiter := start(t, db, perMinute(10))
	r := pglimit.Request{Key: "k"}
	allow(t, limiter, r)
	lock := hold(t, db, "SELECT FROM pglimit.counters FOR UPDATE")

	for range 3 {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		_, err := limiter.Allow(ctx, r)
		cancel()
		equal(t, "the error", err, context.DeadlineExceeded)
	}
	patient := make(chan pglimit.Decision)
	go func() { patient <- allow(t, limiter, r) }()
	testdb.Require(t, lock.Rollback(t.Context()))

	// Only the first of the three had been sent.
	if d := <-patient; d.Remaining < 7 || !d.Allowed {
		t.Errorf("the patient caller got %+v", d)
	}
	equal(t, "Failures", limiter.Stats().Failures, 0)
}

func TestAContendedKeyGetsItsTurnBesideAHeldOne(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	limiter := startWith(t, db, pglimit.Config{Timeout: 4 * time.Second, Policies: []pglimit.Policy{perMinute(1_000_000)}})
	held := func(i int) pglimit.Request { return pglimit.Request{Key: fmt.Sprint("held", i)} }
	race(t, []*pglimit.Limiter{limiter}, 20, held)
	hot := pglimit.Request{Key: "hot"}
	allow(t, limiter, hot)
	hold(t, db, "SELECT FROM pglimit.counters WHERE key LIKE 'held%' FOR UPDATE")

	ctx, stop := context.WithCancel(t.Context())
	var others sync.WaitGroup
	defer others.Wait()
	defer stop()
	keepDoing := func(work func()) {
		others.Go(func() {
			for ctx.Err() == nil {
				work()
			}
		})
	}
	for i := range 20 {
		keepDoing(func() { _, _ = limiter.Allow(ctx, held(i)) })
	}
	eventually(t, "the held keys degrade", func() bool { return limiter.Stats().Policies[0].Degraded.Admitted >= 20 })

	// Two sessions pass the hot key's row between them, so it is never free.
	for range 2 {
		keepDoing(func() {
			_, _ = db.Pool.Exec(context.Background(), "SELECT FROM pglimit.counters WHERE key = 'hot' FOR UPDATE; SELECT pg_sleep(0.02)")
		})
	}
	equal(t, "admitted exactly", admitted(t, limiter, 20, hot), 20)
}
