package integration_test

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// With -v it logs how long the waiters took, which only a quiet machine keeps near 4.9 s.
func TestWaitersOnThreeInstancesArePaced(t *testing.T) {
	t.Parallel()
	const waiters, spacing = 50, 100 * time.Millisecond
	db := testdb.New(t)
	limiters := make([]*pglimit.Limiter, 3)
	for i := range limiters {
		lim, err := pglimit.New(t.Context(), db.Pool, pglimit.Config{Timeout: time.Minute, Policies: []pglimit.Policy{
			{Name: "default", Algorithm: pglimit.TokenBucket, Limit: 10, Window: time.Second, Capacity: 1},
		}})
		testdb.Require(t, err)
		t.Cleanup(lim.Close)
		limiters[i] = lim
	}

	admittedAt := make([]time.Time, waiters) // on the database's clock
	var all sync.WaitGroup
	began := time.Now()
	for i := range waiters {
		lim := limiters[i%len(limiters)]
		all.Go(func() {
			d, err := lim.Wait(t.Context(), pglimit.Request{Key: "partner"})
			if err != nil || !d.Allowed || d.Degraded {
				t.Errorf("Wait = %+v, %v", d, err)
			}
			admittedAt[i] = d.Reset.Add(-d.ResetAfter)
		})
		// The next arrives only when this one is in line or through.
		for ; !t.Failed(); time.Sleep(100 * time.Microsecond) {
			through := int(lim.Stats().Policies[0].Exact.Admitted)
			if through+lim.Stats().Waiting > i/len(limiters) {
				break
			}
		}
	}
	all.Wait()
	took := time.Since(began)

	for i := len(limiters); i < waiters; i++ {
		if !admittedAt[i].After(admittedAt[i-len(limiters)]) {
			t.Errorf("waiter %d overtook the one before it on its instance", i)
		}
	}
	slices.SortFunc(admittedAt, time.Time.Compare)
	var gaps []time.Duration
	for i := 1; i < waiters; i++ {
		gaps = append(gaps, admittedAt[i].Sub(admittedAt[i-1]))
	}
	slices.Sort(gaps)
	if gaps[0] < spacing {
		t.Errorf("two admissions were %v apart, want at least %v", gaps[0], spacing)
	}
	t.Logf("%d waiters took %v, with gaps from %v to %v and a median of %v", waiters, took, gaps[0], gaps[len(gaps)-1], gaps[len(gaps)/2])
}
