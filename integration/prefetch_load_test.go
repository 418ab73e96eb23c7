package integration_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// The limit of "shared" is low enough to be reached.
var leasedAndExactPolicies = []pglimit.Policy{
	{Name: "fixed", Limit: 1_000_000, Window: time.Hour},
	{Name: "leased", Limit: 1_000_000, Window: time.Hour, Prefetch: true},
	{Name: "shared", Limit: 1500, Window: time.Hour, Algorithm: pglimit.Rolling, Per: pglimit.PerWorkspace, Prefetch: true},
	{Name: "quota", Limit: 1_000_000, Algorithm: pglimit.Quota, Period: pglimit.Month, Per: pglimit.PerWorkspace},
}

// serveThroughEdits has three instances reserve under random policies while support blocks and
// limits keys. It closes them, and returns what they have served under each policy.
func serveThroughEdits(t *testing.T, db *testdb.DB, callersLeave bool) map[string]*atomic.Int64 {
	limiters := startPatientLimiters(t, 3, db.Pool, pglimit.Config{Policies: leasedAndExactPolicies})
	served := make(map[string]*atomic.Int64)
	for _, p := range leasedAndExactPolicies {
		served[p.Name] = new(atomic.Int64)
	}
	edits := []string{
		"SELECT pglimit.block('k1')", "SELECT pglimit.set_limit('k2', 5, 'fixed')", "SELECT pglimit.unblock('k1')", "DELETE FROM pglimit.overrides",
	}
	reserve := func(lim *pglimit.Limiter, random *rand.Rand) error {
		key := random.IntN(6)
		r := pglimit.Request{Key: fmt.Sprint("k", key), Workspace: fmt.Sprint("w", key%2), Cost: 1 + random.IntN(3)}
		for _, i := range random.Perm(len(leasedAndExactPolicies))[:1+random.IntN(3)] {
			r.Policies = append(r.Policies, leasedAndExactPolicies[i].Name)
		}
		ctx, leave := context.WithCancel(t.Context())
		defer leave()
		if callersLeave && random.IntN(4) == 0 {
			time.AfterFunc(time.Duration(random.IntN(5000))*time.Microsecond, leave)
		}
		res, err := lim.Reserve(ctx, r)
		switch {
		case err != nil || !res.Allowed:
			return err
		case random.IntN(10) == 0:
			return res.Cancel(ctx)
		}
		for _, name := range r.Policies {
			served[name].Add(int64(r.Cost))
		}
		return nil
	}

	var callers sync.WaitGroup
	for caller := range 24 {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(caller)))
			for n := range 240 {
				err := reserve(limiters[caller%len(limiters)], random)
				if err == nil && caller == 0 && n%20 == 0 {
					_, err = db.Pool.Exec(t.Context(), edits[n/20%len(edits)])
				}
				if err != nil && !errors.Is(err, context.Canceled) {
					t.Error(err)
					return
				}
			}
		})
	}
	callers.Wait()
	for _, lim := range limiters {
		lim.Close()
	}
	return served
}

func TestPrefetchedAndExactCountsEqualWhatWasServed(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	for policy, served := range serveThroughEdits(t, db, false) {
		if got := testdb.Value[int64](t, db.Pool, "SELECT sum(used) FROM pglimit.usage WHERE policy = $1", policy); got != served.Load() {
			t.Errorf("%s has counted %d, and served %d", policy, got, served.Load())
		}
	}
}

func TestAQuotaBesidePrefetchRecordsNothingForCallersWhoLeave(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	served := serveThroughEdits(t, db, true)["quota"].Load()
	if got := testdb.Value[int64](t, db.Pool, "SELECT sum(used) FROM pglimit.quota_usage"); got != served {
		t.Errorf("the quota has recorded %d, and served %d", got, served)
	}
}
