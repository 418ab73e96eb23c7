package integration_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestLockedCounterDegradesItsKeyAlone(t *testing.T) {
	t.Parallel()
	const meter = "ample/key/fixed/3600/"
	for name, c := range map[string]struct {
		before int // requests that the key has sent
		lock   string
	}{
		"updated":  {3, `UPDATE pglimit.counters SET count = 0 WHERE key = 'locked'`},
		"deleted":  {3, `DELETE FROM pglimit.counters WHERE key = 'locked'`},
		"inserted": {0, `INSERT INTO pglimit.counters SELECT * FROM pglimit.blank_counter('locked', '` + meter + `', '1 hour')`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testdb.New(t)

			// A busy machine must not degrade the other keys.
			const timeout = 3 * time.Second
			lim := startFaultLimiter(t, db.Pool, pglimit.Config{Timeout: timeout})
			locked := pglimit.Request{Key: "locked", Policies: []string{"ample"}}
			requireExactRace(t, []*pglimit.Limiter{lim}, locked, c.before, c.before)
			others := startSteadyTraffic(t, lim)

			tx := holdTransaction(t, db.URL, c.lock)
			var longest atomic.Int64
			var wg sync.WaitGroup
			for range 4 {
				wg.Go(func() {
					// This outlasts the second for which the limiter expects held rows.
					for began := time.Now(); time.Since(began) < leastOutage; time.Sleep(10 * time.Millisecond) {
						start := time.Now()
						d, err := lim.Allow(t.Context(), locked)
						took := time.Since(start)
						longest.Store(max(longest.Load(), int64(took)))
						if err != nil || !d.Allowed || !d.Degraded || took > timeout+decisionSlack {
							t.Errorf("the locked key got %+v and error %v after %v, want a degraded admission", d, err, took)
							return
						}
					}
				})
			}
			wg.Wait()
			requireFaultStep(t, tx.Rollback(t.Context()))

			released := time.Now()
			d := awaitExactDecision(t, lim.Allow, locked)
			recovery := time.Since(released)
			if count := d.Limit - d.Remaining; count != c.before+1 {
				t.Errorf("the locked key's count is %d, want %d", count, c.before+1)
			}
			tally := others.stop()
			t.Logf("longest decision %v for the locked key and %v for others, exact again after %v",
				time.Duration(longest.Load()).Round(time.Millisecond), tally.longest.Round(time.Millisecond), recovery.Round(time.Millisecond))
			if tally.degraded > 0 || tally.exact == 0 {
				t.Errorf("other keys had %d degraded and %d exact decisions", tally.degraded, tally.exact)
			}
			for key, sent := range tally.sent {
				if stored := storedCount(t, db.Pool, key); stored != sent {
					t.Errorf("%s sent %d requests, and the database counted %d", key, sent, stored)
				}
			}
		})
	}
}

// A call that waits for the held counter keeps its workspace's counter locked meanwhile.
func TestLockedCounterSparesItsWorkspaceOnEveryInstance(t *testing.T) {
	t.Parallel()
	for _, policies := range [][]string{{"key", "workspace"}, {"workspace", "key"}} {
		t.Run(policies[0]+" first", func(t *testing.T) {
			t.Parallel()
			const timeout = 3 * time.Second
			db := testdb.New(t)
			limiters := make([]*pglimit.Limiter, 4)
			for i := range limiters {
				limiters[i] = startFaultLimiter(t, db.Pool, pglimit.Config{Timeout: timeout, Policies: []pglimit.Policy{
					{Name: "key", Limit: pglimit.MaxLimit, Window: time.Hour},
					{Name: "workspace", Limit: pglimit.MaxLimit, Window: time.Hour, Per: pglimit.PerWorkspace},
				}})
			}
			awaitExactDecision(t, limiters[0].Allow, pglimit.Request{Key: "locked", Workspace: "acme", Policies: policies})
			holdTransaction(t, db.URL, `UPDATE pglimit.counters SET count = 0 WHERE key = 'locked'`)

			var wg sync.WaitGroup
			for _, lim := range limiters {
				for key, workspace := range map[string]string{"locked": "acme", "colleague": "acme", "stranger": "other"} {
					wg.Go(func() {
						for began := time.Now(); time.Since(began) < 2*timeout; time.Sleep(20 * time.Millisecond) {
							d, err := lim.Allow(t.Context(), pglimit.Request{Key: key, Workspace: workspace, Policies: policies})
							if err != nil || d.Degraded != (key == "locked") {
								t.Errorf("the key %q got %+v and error %v", key, d, err)
								return
							}
						}
					})
				}
			}
			wg.Wait()
		})
	}
}

// A reset of a locked counter is queued, which takes a new version of the limits.
func TestLockedVersionFailsAQueuedResetAlone(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	lim := startFaultLimiter(t, db.Pool, pglimit.Config{Timeout: 3 * time.Second})
	locked, free := pglimit.Request{Key: "locked"}, pglimit.Request{Key: "free"}
	requireExactRace(t, []*pglimit.Limiter{lim}, locked, 3, 3)
	counter := holdTransaction(t, db.URL, `SELECT FROM pglimit.counters WHERE key = 'locked' FOR UPDATE`)
	edit := holdTransaction(t, db.URL, `SELECT pglimit.block('abuser'); SET CONSTRAINTS ALL IMMEDIATE`)
	stop := startTrickle(t, 5*time.Millisecond, lim)

	if err := lim.Reset(t.Context(), locked); !errors.Is(err, pglimit.ErrUnavailable) {
		t.Errorf("Reset returned %v, want ErrUnavailable", err)
	}
	if failures := lim.Stats().Failures; failures > 0 {
		t.Errorf("%d calls failed", failures)
	}
	requireFaultStep(t, lim.Reset(t.Context(), free))

	requireFaultStep(t, edit.Commit(t.Context()))
	requireFaultStep(t, lim.Reset(t.Context(), locked))
	requireFaultStep(t, counter.Rollback(t.Context()))
	requireExactRace(t, []*pglimit.Limiter{lim}, locked, 2*faultLimit, faultLimit)
	requireNoneDegraded(t, stop)
}
