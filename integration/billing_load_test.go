package integration_test

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const (
	billers       = 3
	billerCallers = 8 // for each quota
)

type billerTally struct{ exact, degraded, abandoned int }

// startBillers starts the processes. stop ends them, and returns their sums by policy.
func startBillers(t *testing.T, program string, db *testdb.DB, args ...string) (stop func() map[string]billerTally) {
	t.Helper()
	var cmds [billers]*exec.Cmd
	var inputs [billers]io.Closer
	var outputs [billers]bytes.Buffer
	for i := range cmds {
		cmd := exec.CommandContext(t.Context(), program, append(args, "-callers", fmt.Sprint(billerCallers))...)
		cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), "DATABASE_URL="+db.URL), &outputs[i], t.Output()
		stdin, err := cmd.StdinPipe()
		requireFaultStep(t, err)
		requireFaultStep(t, cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() }) // The test's context has ended it by then.
		cmds[i], inputs[i] = cmd, stdin
	}
	awaitLimiterSessions(t, db, billers)

	return func() map[string]billerTally {
		sums := map[string]billerTally{}
		for i, cmd := range cmds {
			requireFaultStep(t, inputs[i].Close())
			requireFaultStep(t, cmd.Wait())
			for outputs[i].Len() > 0 {
				var policy string
				var own billerTally
				_, err := fmt.Fscanln(&outputs[i], &policy, &own.exact, &own.degraded, &own.abandoned)
				requireFaultStep(t, err)
				sum := sums[policy]
				sums[policy] = billerTally{sum.exact + own.exact, sum.degraded + own.degraded, sum.abandoned + own.abandoned}
			}
		}
		if len(sums) != 2 {
			t.Fatalf("the processes reported %v, want two policies", sums)
		}
		return sums
	}
}

func TestBillingOnThreeProcesses(t *testing.T) {
	t.Parallel()
	program := filepath.Join(t.TempDir(), "biller")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-o", program, "./testdata/biller").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	awaitLoad := func(t *testing.T, db *testdb.DB) {
		t.Helper()
		const decided = totalUsed + " WHERE policy = 'refuse'" // No late write adds to it.
		goal := testdb.Value[int](t, db.Pool, decided) + sized(1000, 5000)
		awaitCondition(t, 4*faultPatience, "the load", func() bool {
			time.Sleep(50 * time.Millisecond)
			return testdb.Value[int](t, db.Pool, decided) >= goal
		})
	}
	usedUnder := func(t *testing.T, db *testdb.DB, policy string, sum billerTally) int {
		t.Helper()
		used := testdb.Value[int](t, db.Pool, totalUsed+" WHERE policy = $1", policy)
		t.Logf("%s: used %d, served %d, %+v", policy, used, sum.exact+sum.degraded, sum)
		return used
	}

	t.Run("the database is killed", func(t *testing.T) {
		// With these, a commit that nobody waits for stays in memory, where the kill loses it.
		server, db := testdb.NewServer(t, map[string]string{"wal_writer_delay": "10s", "wal_writer_flush_after": "1GB", "wal_buffers": "64MB"})
		stop := startBillers(t, program, db)
		kills := sized(1, 3)
		for range kills {
			awaitLoad(t, db)
			requireFaultStep(t, server.Crash())
			requireFaultStep(t, server.Restart(t.Context()))
			db.Pool.Reset()
			awaitLimiterSessions(t, db, billers)
		}
		awaitLoad(t, db)

		inFlight := kills * billers * billerCallers
		for policy, sum := range stop() {
			// A request in flight is refused though it may be counted, or else served though it may not be.
			least, most := sum.exact, sum.exact+inFlight
			if policy == "local" {
				least, most = max(sum.exact, sum.exact+sum.degraded-inFlight), sum.exact+sum.degraded
				if sum.degraded == 0 {
					t.Error("no request met the outage")
				}
			}
			if used := usedUnder(t, db, policy, sum); used < least || used > most {
				t.Errorf("%s: want from %d to %d used", policy, least, most)
			}
		}
	})

	t.Run("callers leave at random", func(t *testing.T) {
		_, db := testdb.NewServer(t, nil)
		stop := startBillers(t, program, db, "-patience", "5ms")
		awaitLoad(t, db)
		for policy, sum := range stop() {
			if usedUnder(t, db, policy, sum) != sum.exact+sum.degraded || sum.abandoned == 0 {
				t.Errorf("%s: want as much used as served, and some requests abandoned", policy)
			}
		}
	})
}

// slowDownFlushes stands in for a slow disk, on which only a commit that waits takes longer.
func slowDownFlushes(t *testing.T, db *testdb.DB, delay time.Duration) {
	t.Helper()
	db.Exec(t, fmt.Sprintf(`CREATE OR REPLACE FUNCTION pglimit.flush_v2() RETURNS void LANGUAGE sql
		BEGIN ATOMIC SELECT pg_sleep(%f); SELECT setval('pglimit.flushed', 1); END`, delay.Seconds()))
}

// The database admits requests whose callers were refused or denied, and denies some that were served.
func TestBillingWhenRequestsTimeOut(t *testing.T) {
	t.Parallel()
	for name, mode := range map[string]pglimit.FailureMode{"local": pglimit.FailLocal, "admit": pglimit.FailAdmit, "refuse": pglimit.FailRefuse} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db, _ := newBillingDB(t)
			lim := startFaultLimiter(t, db.Pool, pglimit.Config{Policies: billingPolicies(10), FailureMode: mode, Timeout: time.Second})
			requireExactRace(t, startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: billingPolicies(10)}), billed("key_0"), 10, 10)
			slowDownFlushes(t, db, 1200*time.Millisecond)

			var served, degraded atomic.Int64
			var wg sync.WaitGroup
			for caller := range 8 {
				wg.Go(func() {
					for range 4 {
						d, _ := lim.Allow(t.Context(), billed(fmt.Sprint("key_", caller%2)))
						if d.Allowed {
							served.Add(1)
						}
						if d.Degraded {
							degraded.Add(1)
						}
					}
				})
			}
			wg.Wait()
			slowDownFlushes(t, db, 0)
			awaitCondition(t, faultPatience, "the recovery", func() bool { return !lim.Stats().BreakerOpen })
			lim.Close()
			expectValue(t, db, 10+served.Load(), totalUsed)
			if degraded.Load() == 0 {
				t.Error("no request timed out")
			}
		})
	}
}

func TestBillingAcrossTheEndOfAPeriod(t *testing.T) {
	t.Parallel()
	db, clock := newBillingDB(t)
	limiters := startPatientLimiters(t, 3, db.Pool, pglimit.Config{Policies: billingPolicies(pglimit.MaxLimit)})

	var mu sync.Mutex
	served := map[int64]int{} // by the end of the period that the caller was told of
	var stopping atomic.Bool
	var wg sync.WaitGroup
	stop := func() { stopping.Store(true); wg.Wait() }
	defer stop()
	for caller := range 24 {
		wg.Go(func() {
			for req := billed(fmt.Sprint("key_", caller%2)); !stopping.Load(); {
				d, err := limiters[caller%3].Allow(t.Context(), req)
				if err != nil || d.Degraded || !d.Allowed {
					t.Errorf("got %+v and error %v, want an exact admission", d, err)
					return
				}
				mu.Lock()
				served[d.Reset.Unix()]++
				mu.Unlock()
			}
		})
	}
	for month := range sized(6, 120) {
		end := endOfMarch.AddDate(0, month, 0)
		clock.Set(end.AddDate(0, -1, 0))
		awaitCondition(t, faultPatience, "requests in the period", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return served[end.Unix()] >= 100
		})
	}
	stop()

	total := 0
	for end, n := range served {
		total += n
		expectValue(t, db, n, fmt.Sprintf("%s WHERE period_end = to_timestamp(%d)", totalUsed, end))
	}
	expectValue(t, db, total, totalUsed)
	expectValue(t, db, 0, `SELECT count(*) FROM pglimit.quota_usage a JOIN pglimit.quota_usage b USING (key)
		WHERE a.period_start < b.period_start AND b.period_start < a.period_end`)
}

func TestBillingSpendsFromBothOrNeither(t *testing.T) {
	t.Parallel()
	for _, quota := range []int{faultLimit - 5, faultLimit + 5} {
		db, _ := newBillingDB(t)
		limiters := startPatientLimiters(t, 3, db.Pool, pglimit.Config{Policies: billingPolicies(quota)})
		want := min(quota, faultLimit)
		requireExactRace(t, limiters, billed("key_123", "default"), 100, want)
		expectValue(t, db, want, totalUsed)
		expectValue(t, db, want, "SELECT used FROM pglimit.usage WHERE policy = 'default'")
	}
}
