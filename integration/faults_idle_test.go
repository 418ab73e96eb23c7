package integration_test

import (
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// soonIdle makes a minute take 200 ms.
var soonIdle = core.Environment{Speedup: 300}

// awaitSilence waits until nothing has been sent for longer than the pause between two logins in an outage.
func (tap *wiretap) awaitSilence(t *testing.T) {
	t.Helper()
	sent, since := int64(0), time.Now()
	awaitCondition(t, faultPatience, "silence", func() bool {
		if now := tap.writes.Load() + tap.logins.Load(); now != sent {
			sent, since = now, time.Now()
		}
		return time.Since(since) > soonIdle.Scale(15*time.Minute)
	})
}

func TestIdleInstanceSendsNothingInAnOutage(t *testing.T) {
	t.Parallel()
	locking := func(table string) func(*testing.T, *testdb.DB, *faultProxy) func() {
		return func(t *testing.T, db *testdb.DB, _ *faultProxy) func() {
			holder := holdTransaction(t, db.URL, "LOCK pglimit."+table)
			return func() { requireFaultStep(t, holder.Rollback(t.Context())) }
		}
	}
	for name, begin := range map[string]func(*testing.T, *testdb.DB, *faultProxy) (end func()){
		"out of reach": func(t *testing.T, _ *testdb.DB, proxy *faultProxy) func() {
			proxy.Stop()
			return func() { proxy.open(t) }
		},
		"counters locked": locking("counters"),
		"quotas locked":   locking("quota_periods"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db, _ := newBillingDB(t)
			proxy := startFaultProxy(t, db)
			tap := newWiretap(t, proxy.url)
			lim := startLimiterIn(t, soonIdle, tap.pool, pglimit.Config{Policies: billingPolicies(20), FailureMode: pglimit.FailRefuse, Timeout: 4 * time.Second})
			limiters := []*pglimit.Limiter{lim}
			requireExactRace(t, limiters, billed("key_123"), 3, 3)

			end := begin(t, db, proxy)
			for range 2 {
				awaitCondition(t, faultPatience, "the breaker", func() bool {
					_, _ = lim.Allow(t.Context(), billed("key_456"))
					return lim.Stats().BreakerOpen
				})
				tap.awaitSilence(t)
			}

			// The outage ends unseen, and costs the next requests nothing.
			end()
			requireExactRace(t, limiters, billed("key_123"), 30, 17)
		})
	}
}

func TestIdleInstanceWritesItsUsageAfterAnOutage(t *testing.T) {
	t.Parallel()
	db, _ := newBillingDB(t)
	proxy := startFaultProxy(t, db)
	tap := newWiretap(t, proxy.url)
	lim := startLimiterIn(t, soonIdle, tap.pool, pglimit.Config{Policies: billingPolicies(20)})
	cutOff(t, proxy, lim)
	serveDegraded(t, lim, billed("key_123"), 5, 5)

	// These take many times as long as the instance needs to fall idle.
	logins := tap.logins.Load()
	awaitCondition(t, faultPatience, "more logins", func() bool { return tap.logins.Load() >= logins+5 })
	if !lim.Stats().BreakerOpen {
		t.Error("the breaker has closed")
	}
	proxy.open(t)
	awaitValue(t, db, 5, totalUsed)
	tap.awaitSilence(t)
}
