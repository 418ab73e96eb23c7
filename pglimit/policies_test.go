package pglimit_test

import (
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestSeveralLimitsSpendAllOrNothing(t *testing.T) {
	t.Parallel()
	limiter := start(t, testdb.New(t),
		pglimit.Policy{Name: "key", Limit: 5, Window: time.Minute},
		pglimit.Policy{Name: "workspace", Limit: 10, Window: time.Minute, Per: pglimit.PerWorkspace})
	both := []string{"key", "workspace", "key"}

	equal(t, "admitted for A", admitted(t, limiter, 8, pglimit.Request{Key: "A", Workspace: "w", Policies: both}), 5)
	equal(t, "admitted for B", admitted(t, limiter, 5, pglimit.Request{Key: "B", Workspace: "w", Policies: both}), 5)
	equal(t, "binding for C", allow(t, limiter, pglimit.Request{Key: "C", Workspace: "w", Policies: both}).Policy, "workspace")
	equal(t, "left for C", admitted(t, limiter, 8, pglimit.Request{Key: "C", Policies: both[:1]}), 5)
}

func TestAShadowReportsAndDeniesNothing(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	db.FreezeClock(t, noon)
	limiter := start(t, db, pglimit.Policy{Name: "trial", Limit: 1, Window: time.Minute, Shadow: true}, perMinute(3))

	for i := range 5 {
		d := allow(t, limiter, pglimit.Request{Key: "k", Policies: []string{"trial", "default"}})
		equal(t, "Allowed", d.Allowed, i < 3)
		equal(t, "Policy", d.Policy, "default")
		equal(t, "reported", d.ShadowDenied == "trial", i > 0)
	}
	equal(t, "a shadow alone", allow(t, limiter, pglimit.Request{Key: "k", Policies: []string{"trial"}}),
		pglimit.Decision{Allowed: true, ShadowDenied: "trial"})

	stats := limiter.Stats()
	equal(t, "the shadow's outcomes", stats.Policies[0].Exact, pglimit.Outcomes{Admitted: 1, ShadowDenied: 5})
	equal(t, "the enforced outcomes", stats.Policies[1].Exact, pglimit.Outcomes{Admitted: 3, Denied: 2})

	limiter.Close()
	equal(t, "denials", testdb.Value[string](t, db.Pool,
		"SELECT string_agg(concat_ws(' ', key, policy, shadow, denied), ', ' ORDER BY policy) FROM pglimit.denials WHERE minute = $1", noon),
		"k default f 2, k trial t 5")
}

func TestABurstOpensClosesAndReturns(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	clock := db.FreezeClock(t, noon)
	policy := perMinute(4)
	policy.Burst = pglimit.Burst{Factor: 2, For: 10 * time.Second}
	limiter := start(t, db, policy)
	at := func(second float64, key string, n int) int {
		clock.Set(noon.Add(seconds(second)))
		limiter.ForgetDenials()
		return admitted(t, limiter, n, pglimit.Request{Key: key, Workspace: "w"})
	}

	equal(t, "own limit and two of the burst", at(0, "a", 6), 6)
	equal(t, "another key shares it", at(9.999, "b", 5), 5)
	equal(t, "closed", at(10, "a", 1), 0)
	equal(t, "not back yet", at(69.999, "a", 9), 4)
	equal(t, "back", at(70, "a", 9), 4)
	equal(t, "no workspace, no burst", admitted(t, limiter, 9, pglimit.Request{Key: "c"}), 4)
}

func TestOverridesApplyToTheLiveCount(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	clock := db.FreezeClock(t, noon)
	limiter := startOnClock(t, db, clock, perMinute(100))
	r := pglimit.Request{Key: "k", Workspace: "w"}
	wantLimit := func(want int) {
		t.Helper()
		limiter.ForgetDenials()
		equal(t, "Limit", allow(t, limiter, r).Limit, want)
	}

	admitted(t, limiter, 20, r)
	db.Exec(t, "INSERT INTO pglimit.overrides (key, policy, max_requests) VALUES ('k', 'default', 10)")
	limiter.ForgetDenials()
	d := allow(t, limiter, r)
	equal(t, "Allowed under 10", d.Allowed, false)
	equal(t, "Remaining under 10", d.Remaining, 0)

	db.Exec(t, "UPDATE pglimit.overrides SET max_requests = 30")
	clock.Advance(time.Second) // An edit holds within a second.
	equal(t, "admitted under 30", admitted(t, limiter, 20, r), 10)

	db.Exec(t, "INSERT INTO pglimit.overrides (key, policy, max_requests, expires_at) VALUES ('k', 'default', 40, $1)", clock.Now().Add(time.Second))
	db.Exec(t, "INSERT INTO pglimit.overrides (workspace, policy, max_requests) VALUES ('w', 'default', 50)")
	r.Limits = map[string]int{"default": 60}
	wantLimit(40)
	clock.Advance(time.Second)
	wantLimit(30)
	db.Exec(t, "DELETE FROM pglimit.overrides WHERE key = 'k'")
	wantLimit(50)
	db.Exec(t, "DELETE FROM pglimit.overrides")
	wantLimit(60)
	r.Limits = nil
	wantLimit(100)
}

func TestPeekSpendsNothingAndResetClears(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	limiter := start(t, db, perMinute(2))
	r := pglimit.Request{Key: "k"}
	peek := func() pglimit.Decision {
		d, err := limiter.Peek(t.Context(), r)
		testdb.Require(t, err)
		return d
	}

	for range 100 {
		equal(t, "Remaining", peek().Remaining, 2)
	}
	equal(t, "counters", testdb.Value[int](t, db.Pool, "SELECT count(*) FROM pglimit.counters"), 0)

	equal(t, "admitted", admitted(t, limiter, 3, r), 2)
	equal(t, "admitted for another key", admitted(t, limiter, 1, pglimit.Request{Key: "other"}), 1)
	equal(t, "a peek when full", peek().Allowed, false)

	testdb.Require(t, limiter.Reset(t.Context(), r))
	equal(t, "admitted after Reset", admitted(t, limiter, 3, r), 2)
	equal(t, "left for the other key", admitted(t, limiter, 3, pglimit.Request{Key: "other"}), 1)
}

func TestANewWindowStartsANewCounterAndANewLimitDoesNot(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	r := pglimit.Request{Key: "k"}
	hourly := perMinute(3)
	hourly.Window = time.Hour

	equal(t, "admitted", admitted(t, start(t, db, perMinute(3)), 9, r), 3)
	equal(t, "admitted under a higher limit", admitted(t, start(t, db, perMinute(5)), 9, r), 2)
	equal(t, "admitted under another algorithm", admitted(t, start(t, db, rolling(perMinute(3))), 9, r), 3)
	equal(t, "admitted under another window", admitted(t, start(t, db, hourly), 9, r), 3)
	equal(t, "the declared window", testdb.Value[int](t, db.Pool, "SELECT window_seconds FROM pglimit.policies"), 3600)
}
