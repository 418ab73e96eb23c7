package integration_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const (
	quotasFail    = `level=WARN msg="pglimit: quotas are failing; requests with one are decided by their failure mode"`
	quotasRecover = `level=INFO msg="pglimit: counting quotas exactly again"`
)

var endOfMarch = time.Date(2030, time.April, 1, 0, 0, 0, 0, time.UTC)

// billingPolicies are faultPolicies and the quota "monthly".
func billingPolicies(limit int) []pglimit.Policy {
	quota := pglimit.Policy{Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: limit}
	return append([]pglimit.Policy{quota}, faultPolicies()...)
}

func billed(key string, otherPolicies ...string) pglimit.Request {
	return pglimit.Request{Key: key, Workspace: "acme", Policies: append(otherPolicies, "monthly")}
}

// newBillingDB returns a database whose month cannot end during the test.
func newBillingDB(t *testing.T) (*testdb.DB, *testdb.Clock) {
	t.Helper()
	db := testdb.New(t)
	return db, db.FreezeClock(t, endOfMarch.Add(-time.Hour))
}

// usedBy is a query for what a key has used in each of its periods, such as "7 3".
func usedBy(key string) string {
	return fmt.Sprintf(`SELECT coalesce(string_agg(used::text, ' ' ORDER BY period_start), '') FROM pglimit.quota_usage WHERE key = '%s'`, key)
}

const totalUsed = `SELECT coalesce(sum(used), 0)::bigint FROM pglimit.quota_usage`

// serveDegraded sends a request n times, and requires want degraded admissions.
func serveDegraded(t *testing.T, lim *pglimit.Limiter, req pglimit.Request, n, want int) {
	t.Helper()
	admitted := 0
	for range n {
		d, err := lim.Allow(t.Context(), req)
		if err != nil || !d.Degraded {
			t.Fatalf("got %+v and error %v, want a degraded decision", d, err)
		}
		if d.Allowed {
			admitted++
		}
	}
	if admitted != want {
		t.Fatalf("%s: %d of %d admitted, want %d", req.Key, admitted, n, want)
	}
}

func reserveQuota(t *testing.T, lim *pglimit.Limiter, key string, cost int, degraded bool) *pglimit.Reservation {
	t.Helper()
	req := billed(key)
	req.Cost = cost
	res, err := lim.Reserve(t.Context(), req)
	if err != nil || !res.Allowed || res.Degraded != degraded {
		t.Fatalf("got %+v and error %v, want an admission whose Degraded is %t", res, err, degraded)
	}
	return res
}

func settleQuota(t *testing.T, res *pglimit.Reservation, cost int) {
	t.Helper()
	requireFaultStep(t, res.Settle(t.Context(), map[string]int{"monthly": cost}))
}

// cutOff begins an outage, and returns once the limiter sends no more calls whose fate it cannot know.
func cutOff(t *testing.T, proxy *faultProxy, lim *pglimit.Limiter) {
	t.Helper()
	proxy.Stop()
	awaitCondition(t, faultPatience, "the breaker", func() bool {
		_, _ = lim.Peek(t.Context(), billed("nobody"))
		return lim.Stats().BreakerOpen
	})
}
