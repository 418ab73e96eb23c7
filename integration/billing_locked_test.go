package integration_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const lockPeriod = `SELECT FROM pglimit.quota_periods WHERE key = 'locked' `

func TestLockedPeriodDegradesItsKeyAlone(t *testing.T) {
	t.Parallel()
	for name, lock := range map[string]string{
		"selected":               lockPeriod + `FOR UPDATE`,
		"shared, in a savepoint": `SAVEPOINT s; ` + lockPeriod + `FOR SHARE; RELEASE s`,
		"deleted":                `DELETE FROM pglimit.quota_periods WHERE key = 'locked'`,
		"only its counter":       `SELECT FROM pglimit.counters WHERE key = 'locked' FOR UPDATE`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const timeout = 3 * time.Second
			db, _ := newBillingDB(t)
			var log stateLog
			limiters := make([]*pglimit.Limiter, 3)
			for i := range limiters {
				limiters[i] = startFaultLimiter(t, db.Pool, pglimit.Config{Policies: billingPolicies(1_000_000), Timeout: timeout, Logger: log.logger()})
			}
			awaitExactDecision(t, limiters[0].Allow, billed("locked"))
			holder := holdTransaction(t, db.URL, lock)

			var locked, others loadTally
			var wg sync.WaitGroup
			for i, lim := range limiters {
				for key, tally := range map[string]*loadTally{"locked": &locked, fmt.Sprint("other_", i): &others} {
					wg.Go(func() {
						for began := time.Now(); time.Since(began) < 2*timeout; time.Sleep(20 * time.Millisecond) {
							tally.send(t, lim, billed(key))
						}
					})
				}
			}
			wg.Wait()
			others.require(t, "other keys", len(others.latencies))
			if locked.degraded != len(locked.latencies) {
				t.Errorf("%d of the locked key's %d decisions were degraded, want all", locked.degraded, len(locked.latencies))
			}
			if got := strings.Join(log.read(), ""); strings.Contains(got, "failing") || !strings.Contains(got, "holds a counter") {
				t.Errorf("the log is\n%swant only a held counter", got)
			}

			requireFaultStep(t, holder.Rollback(t.Context()))
			awaitValue(t, db, fmt.Sprint(1+locked.admitted), usedBy("locked"))
			awaitExactDecision(t, limiters[0].Allow, billed("locked"))
		})
	}
}

func TestLockedPeriodThatHasEndedDelaysOnlyItsSettlements(t *testing.T) {
	t.Parallel()
	db, clock := newBillingDB(t)
	var log stateLog
	lim := startFaultLimiter(t, db.Pool, pglimit.Config{Policies: billingPolicies(20), Timeout: 3 * time.Second, Logger: log.logger()})
	res := reserveQuota(t, lim, "locked", 2, false)
	clock.Set(endOfMarch.Add(time.Minute))
	holder := holdTransaction(t, db.URL, lockPeriod+`FOR UPDATE`)

	requireFaultStep(t, lim.Reset(t.Context(), billed("locked")))
	settleQuota(t, res, 7)
	if got := strings.Join(log.read(), ""); strings.Contains(got, "failing") {
		t.Errorf("the log is\n%swant no failure", got)
	}
	requireExactRace(t, []*pglimit.Limiter{lim}, billed("other"), 3, 3)
	requireExactRace(t, []*pglimit.Limiter{lim}, billed("locked"), 3, 3)

	requireFaultStep(t, holder.Rollback(t.Context()))
	awaitValue(t, db, "7 3", usedBy("locked"))
}

func TestLockedPeriodDelaysOnlyItsOwnReset(t *testing.T) {
	t.Parallel()
	db, _ := newBillingDB(t)
	limiters := startQuietFleet(t, 1, db.Pool, pglimit.Config{Policies: billingPolicies(20), Timeout: 3 * time.Second, SweepInterval: 50 * time.Millisecond})
	requireExactRace(t, limiters, billed("locked"), 3, 3)
	requireExactRace(t, limiters, billed("other"), 3, 3)
	holder := holdTransaction(t, db.URL, lockPeriod+`FOR UPDATE`)

	requireFaultStep(t, limiters[0].Reset(t.Context(), billed("locked")))
	db.Exec(t, `SELECT pglimit.reset_usage('other')`)
	awaitValue(t, db, "locked", `SELECT string_agg(key, ' ') FROM pglimit.resets`)

	requireFaultStep(t, holder.Rollback(t.Context()))
	awaitValue(t, db, 0, `SELECT count(*) FROM pglimit.resets`)
	if !testdb.Value[bool](t, db.Pool, `SELECT bool_and((used, counted) = (3, 0)) FROM pglimit.quota_totals`) {
		t.Error("the periods do not show both resets")
	}
}

// Linger puts both settlements into one batch, and only one of them needs a locked period.
func TestLockedPeriodThatHasEndedSparesTheRestOfTheBatch(t *testing.T) {
	t.Parallel()
	db, clock := newBillingDB(t)
	exports := pglimit.Policy{Name: "exports", Algorithm: pglimit.Concurrent, Limit: 1, Window: time.Hour}
	lim := startFaultLimiter(t, db.Pool, pglimit.Config{
		Policies: append(billingPolicies(20), exports), Timeout: 3 * time.Second, Linger: 200 * time.Millisecond,
	})
	late := reserveQuota(t, lim, "locked", 2, false)
	awaitExactDecision(t, lim.Allow, billed("other"))
	clock.Set(endOfMarch.Add(time.Minute))
	export := billed("other")
	export.Policies = append(export.Policies, exports.Name)
	timely, err := lim.Reserve(t.Context(), export)
	requireFaultStep(t, err)
	holdTransaction(t, db.URL, `SELECT FROM pglimit.quota_periods WHERE period_end <= pglimit.clock() FOR UPDATE`)

	var wg sync.WaitGroup
	for _, res := range []*pglimit.Reservation{late, timely} {
		wg.Go(func() {
			if err := res.Cancel(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if d := awaitExactDecision(t, lim.Peek, export); !d.Allowed {
		t.Errorf("got %+v, want the place to be free", d)
	}
}
