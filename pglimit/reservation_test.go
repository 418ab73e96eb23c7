package pglimit_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

type costs = map[string]int

func bucket(limit, capacity int) pglimit.Policy {
	p := perMinute(limit)
	p.Algorithm, p.Capacity = pglimit.TokenBucket, capacity
	return p
}

func named(name string, p pglimit.Policy) pglimit.Policy {
	p.Name = name
	return p
}

// A frozen is a limiter on a database whose clock stands at noon.
type frozen struct {
	*pglimit.Limiter
	t     *testing.T
	db    *testdb.DB
	clock *testdb.Clock
}

func freeze(t *testing.T, policies ...pglimit.Policy) *frozen {
	t.Helper()
	db := testdb.New(t)
	clock := db.FreezeClock(t, noon)
	return &frozen{start(t, db, policies...), t, db, clock}
}

func (f *frozen) advance(d time.Duration) {
	f.clock.Advance(d)
	f.ForgetDenials()
}

// ask is allow with no cached denial, whose wait would count real time.
func (f *frozen) ask(r pglimit.Request) pglimit.Decision {
	f.t.Helper()
	f.ForgetDenials()
	return allow(f.t, f.Limiter, r)
}

// reserve fails the test unless the request is admitted.
func (f *frozen) reserve(r pglimit.Request) *pglimit.Reservation {
	f.t.Helper()
	return mustReserve(f.t, f.Limiter, r)
}

func (f *frozen) settle(res *pglimit.Reservation, cost int) {
	f.t.Helper()
	testdb.Require(f.t, res.Settle(f.t.Context(), costs{"default": cost}))
}

// used is what pglimit.usage shows, as in "default=3 tokens=100".
func (f *frozen) used() string {
	f.t.Helper()
	return testdb.Value[string](f.t, f.db.Pool,
		"SELECT coalesce(string_agg(policy || '=' || used, ' ' ORDER BY policy, key), '') FROM pglimit.usage WHERE used > 0")
}

func mustReserve(t *testing.T, limiter *pglimit.Limiter, r pglimit.Request) *pglimit.Reservation {
	t.Helper()
	res, err := limiter.Reserve(t.Context(), r)
	if err != nil || !res.Allowed {
		t.Fatalf("Reserve(%+v) = %+v, %v", r, res, err)
	}
	return res
}

func costing(cost int) pglimit.Request { return pglimit.Request{Key: "k", Workspace: "w", Cost: cost} }

// eachRate runs a test under each algorithm that has costs.
func eachRate(t *testing.T, limit int, test func(*testing.T, *frozen)) {
	t.Helper()
	for name, p := range map[string]pglimit.Policy{"fixed": perMinute(limit), "rolling": rolling(perMinute(limit)), "bucket": bucket(limit, 0)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, freeze(t, p))
		})
	}
}

func TestSettling6000Under10000AdmitsTwoAndThenGivesATruthfulWait(t *testing.T) {
	t.Parallel()
	eachRate(t, 10_000, func(t *testing.T, f *frozen) {
		r := pglimit.Request{Key: "k", Costs: costs{"default": 100}}
		for range 2 {
			f.settle(f.reserve(r), 6000)
			f.advance(time.Second)
		}
		d := f.ask(r)
		equal(t, "the third", d.Allowed || d.Remaining != 0, false)
		f.advance(d.ResetAfter - time.Microsecond)
		equal(t, "admitted just before the wait ends", f.ask(r).Allowed, false)
		f.advance(time.Microsecond)
		equal(t, "admitted when it ends", f.ask(r).Allowed, true)
	})
}

func TestSettleAndCancelCorrectTheCount(t *testing.T) {
	t.Parallel()
	eachRate(t, 100, func(t *testing.T, f *frozen) {
		f.settle(f.reserve(costing(30)), 10)
		equal(t, "after a lower cost", f.used(), "default=10")
		testdb.Require(t, f.reserve(costing(30)).Cancel(t.Context()))
		equal(t, "after Cancel", f.used(), "default=10")
		testdb.Require(t, f.reserve(costing(5)).Settle(t.Context(), nil))
		f.reserve(costing(5))
		equal(t, "after estimates that stand", f.used(), "default=20")

		// A refund ends a cached denial at once.
		res := f.reserve(costing(80))
		equal(t, "admitted while it is spent", f.ask(costing(1)).Allowed, false)
		f.settle(res, 0)
		f.settle(f.reserve(costing(1)), 500)
		equal(t, "past the limit", f.used(), "default=520")

		stats := f.Stats().Policies[0]
		equal(t, "settled and cancelled", [2]uint64{stats.Settled, stats.Cancelled}, [2]uint64{4, 1})
	})
}

func TestOnlyTheFirstEndOfAnAdmittedReservationCounts(t *testing.T) {
	t.Parallel()
	f := freeze(t, perMinute(100))
	res := f.reserve(costing(10))
	var wg sync.WaitGroup
	for range 20 {
		wg.Go(func() { f.settle(res, 50) })
	}
	wg.Wait()
	testdb.Require(t, res.Cancel(t.Context()))

	denied, err := f.Reserve(t.Context(), costing(60))
	testdb.Require(t, err)
	equal(t, "admitted", denied.Allowed, false)
	f.settle(denied, 99)
	testdb.Require(t, denied.Cancel(t.Context()))
	equal(t, "used", f.used(), "default=50")
}

func TestARefundMakesNoRoomInALaterWindow(t *testing.T) {
	t.Parallel()
	eachRate(t, 100, func(t *testing.T, f *frozen) {
		early, dear := f.reserve(costing(50)), f.reserve(costing(10))
		f.advance(time.Minute + time.Second)
		f.reserve(costing(100))
		testdb.Require(t, early.Cancel(t.Context()))
		equal(t, "after a late refund", f.used(), "default=100")
		f.settle(dear, 15)
		equal(t, "after a late higher cost", f.used(), "default=105")
	})
}

func TestARefundMakesNoRoomAfterAReset(t *testing.T) {
	t.Parallel()
	eachRate(t, 100, func(t *testing.T, f *frozen) {
		for _, reset := range []func(){
			func() { f.db.Exec(t, "SELECT pglimit.reset_usage('k')") },
			func() { testdb.Require(t, f.Reset(t.Context(), costing(1))) },
		} {
			res := f.reserve(costing(50))
			reset()
			equal(t, "after the reset", f.used(), "")
			f.reserve(costing(20))
			testdb.Require(t, res.Cancel(t.Context()))
			equal(t, "after the refund", f.used(), "default=20")
		}
	})
}

func TestCostsAreForSinglePolicies(t *testing.T) {
	t.Parallel()
	f := freeze(t, perMinute(100), named("tokens", bucket(1000, 0)), atATime("exports", 3))
	r := pglimit.Request{Key: "k", Policies: []string{"default", "tokens", "exports"}, Cost: 2, Costs: costs{"tokens": 100}}
	res := f.reserve(r)
	equal(t, "used", f.used(), "default=2 exports=1 tokens=100")
	testdb.Require(t, res.Settle(t.Context(), costs{"tokens": 950}))
	equal(t, "a policy that is left out keeps its estimate", f.used(), "default=2 tokens=950")

	denied, err := f.Reserve(t.Context(), r)
	testdb.Require(t, err)
	equal(t, "the policy that denies", denied.Policy, "tokens")
	equal(t, "after the denial", f.used(), "default=2 tokens=950")
}

func TestACostOfZeroSpendsNothingButNeedsRoom(t *testing.T) {
	t.Parallel()
	eachRate(t, 10, func(t *testing.T, f *frozen) {
		free := pglimit.Request{Key: "k", Costs: costs{"default": 0}}
		res := f.reserve(free)
		equal(t, "Remaining", res.Remaining, 10)
		equal(t, "used", f.used(), "")
		f.settle(res, 10)
		d := f.ask(free)
		equal(t, "admitted, or never fitting, with nothing left", d.Allowed || d.NeverFits, false)
	})
}

func TestSettlingGoesToTheBurstThatPaid(t *testing.T) {
	t.Parallel()
	p := perMinute(10)
	p.Burst = pglimit.Burst{Factor: 2, For: 10 * time.Second}
	f := freeze(t, p)
	burstLeft := func() int { return testdb.Value[int](t, f.db.Pool, "SELECT burst_remaining FROM pglimit.usage") }
	f.reserve(costing(10))
	cheap, dear, late := f.reserve(costing(4)), f.reserve(costing(1)), f.reserve(costing(1))
	equal(t, "the burst paid", cheap.Burst, true)
	f.settle(cheap, 1)
	f.settle(dear, 3)
	equal(t, "left of the burst", burstLeft(), 5)
	equal(t, "the key's own count", f.used(), "default=10")

	f.advance(10 * time.Second)
	f.settle(late, 8)
	equal(t, "once the burst has closed", f.used(), "default=17")
}

func TestAShadowSettlesOnlyWhatItCounted(t *testing.T) {
	t.Parallel()
	p := perMinute(10)
	p.Shadow = true
	f := freeze(t, p)
	counted, over := f.reserve(costing(8)), f.reserve(costing(8))
	equal(t, "ShadowDenied", over.ShadowDenied, "default")
	testdb.Require(t, over.Cancel(t.Context()))
	f.settle(counted, 9)
	equal(t, "used", f.used(), "default=9")
}

func TestSettlingOutlivesItsContext(t *testing.T) {
	t.Parallel()
	f := freeze(t, perMinute(100))
	ctx, cancel := context.WithCancel(t.Context())
	res, err := f.Reserve(ctx, costing(1))
	testdb.Require(t, err)
	cancel()
	testdb.Require(t, res.Settle(ctx, costs{"default": 40}))
	_, err = f.Reserve(ctx, costing(1))
	equal(t, "Reserve's error", err, context.Canceled)
	equal(t, "used", f.used(), "default=40")

	res = f.reserve(costing(1))
	f.Close()
	equal(t, "Cancel after Close", errors.Is(res.Cancel(t.Context()), pglimit.ErrUnavailable), true)
}

func TestTheHighestCostsDoNotOverflow(t *testing.T) {
	t.Parallel()
	eachRate(t, pglimit.MaxLimit, func(t *testing.T, f *frozen) {
		first, second := f.reserve(costing(1)), f.reserve(costing(pglimit.MaxLimit-1))
		f.settle(first, pglimit.MaxLimit)
		f.settle(second, int(^uint(0)>>1))
		equal(t, "used", f.used(), fmt.Sprint("default=", 2*int64(pglimit.MaxLimit)))
		d := f.ask(costing(1))
		equal(t, "denied for a minute or so", !d.Allowed && d.RetryAfter >= time.Minute && d.RetryAfter <= 61*time.Second, true)
	})
}

func TestABucketRefillsEvenlyWithoutDrift(t *testing.T) {
	t.Parallel()
	f := freeze(t, bucket(7, 3)) // 60 s / 7 is no whole number of microseconds.
	equal(t, "admitted at once", admitted(t, f.Limiter, 5, costing(1)), 3)
	equal(t, "a cost above the capacity never fits", f.ask(costing(4)).NeverFits, true)
	for range 14 {
		f.advance(f.ask(costing(1)).ResetAfter)
		equal(t, "admitted after the wait", admitted(t, f.Limiter, 2, costing(1)), 1)
	}
	equal(t, "the time for 14 tokens", f.clock.Now().Sub(noon), 2*time.Minute)
	f.advance(time.Hour)
	equal(t, "admitted after a rest", admitted(t, f.Limiter, 5, costing(1)), 3)
}

func TestABucketsCapacityFollowsItsLimit(t *testing.T) {
	t.Parallel()
	f := freeze(t, bucket(100, 4))
	f.db.Exec(t, "INSERT INTO pglimit.overrides (key, policy, max_requests) VALUES ('300', 'default', 300), ('1', 'default', 1), ('0', 'default', 0)")
	for key, want := range map[string]int{"plain": 4, "300": 12, "1": 1, "0": 0} {
		equal(t, "admitted of "+key, admitted(t, f.Limiter, 15, pglimit.Request{Key: key}), want)
	}
	equal(t, "admitted of a plan", admitted(t, f.Limiter, 15, pglimit.Request{Key: "plan", Limits: costs{"default": 50}}), 2)
	f.advance(time.Second)
	equal(t, "what the raised bucket holds a second later",
		testdb.Value[int](t, f.db.Pool, "SELECT remaining FROM pglimit.usage WHERE key = '300'"), 5)
}

func lockingOut(limit int, lockout time.Duration) pglimit.Policy {
	p := perMinute(limit)
	p.Lockout = lockout
	return p
}

func TestALockoutBeginsWithTheLastAdmission(t *testing.T) {
	t.Parallel()
	f := freeze(t, lockingOut(2, time.Hour))
	equal(t, "the first's reset", f.ask(costing(1)).ResetAfter, time.Minute)
	equal(t, "a denial with room left", f.ask(costing(2)).ResetAfter, time.Minute)
	f.advance(10 * time.Second)
	equal(t, "the last's reset", f.ask(costing(1)).ResetAfter, time.Hour)
	f.advance(30 * time.Minute)
	for range 2 {
		equal(t, "the wait, which no denial extends", f.ask(costing(1)).RetryAfter, 30*time.Minute)
	}
	testdb.Require(t, f.Sweep(t.Context()))
	equal(t, "resets_at", testdb.Value[time.Time](t, f.db.Pool, "SELECT resets_at FROM pglimit.usage").Sub(noon), time.Hour+10*time.Second)
	f.advance(30 * time.Minute)
	equal(t, "the next window", f.ask(costing(1)).ResetAfter, time.Minute)
}

func TestWhatEndsALockout(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*frozen, *pglimit.Reservation){
		"Reset":       func(f *frozen, _ *pglimit.Reservation) { testdb.Require(f.t, f.Reset(f.t.Context(), costing(1))) },
		"reset_usage": func(f *frozen, _ *pglimit.Reservation) { f.db.Exec(f.t, "SELECT pglimit.reset_usage('k')") },
		"a refund":    func(f *frozen, res *pglimit.Reservation) { f.settle(res, 2) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := freeze(t, lockingOut(3, time.Hour))
			res := f.reserve(costing(3))
			f.advance(5 * time.Minute)
			equal(t, "admitted before", f.ask(costing(1)).Allowed, false)
			end(f, res)
			d := f.ask(costing(1))
			equal(t, "a fresh window", d.Allowed && d.Remaining == 2 && d.ResetAfter == time.Minute, true)
		})
	}
}

func TestALockoutNeverShortensTheWindowAndCanFollowASettle(t *testing.T) {
	t.Parallel()
	equal(t, "a short lock-out", freeze(t, lockingOut(1, time.Second)).ask(costing(1)).ResetAfter, time.Minute)
	f := freeze(t, lockingOut(5, time.Hour))
	f.settle(f.reserve(costing(1)), 9)
	equal(t, "the wait after a high cost", f.ask(costing(1)).RetryAfter, time.Hour)
}

func TestStatesDescribeEachEnforcedPolicy(t *testing.T) {
	t.Parallel()
	shadow := named("trial", perMinute(1))
	shadow.Shadow = true
	f := freeze(t, perMinute(9), named("tokens", bucket(6, 0)), shadow)
	var states []pglimit.State
	f.reserve(pglimit.Request{Key: "k", Policies: []string{"tokens", "trial", "default"}, Cost: 2, States: &states})
	equal(t, "states", fmt.Sprint(states), fmt.Sprint([]pglimit.State{
		{Policy: "tokens", Limit: 6, Remaining: 4, Window: time.Minute, Reset: noon.Add(10 * time.Second), ResetAfter: 10 * time.Second},
		{Policy: "default", Limit: 9, Remaining: 7, Window: time.Minute, Reset: noon.Add(time.Minute), ResetAfter: time.Minute},
	}))
}

func TestNamespacesKeepCountsAndOverridesApart(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	in := func(namespace string) *pglimit.Limiter {
		return startWith(t, db, pglimit.Config{Namespace: namespace, Policies: []pglimit.Policy{perMinute(2)}, Timeout: 30 * time.Second})
	}
	billing, plain := in("billing"), in("")
	db.Exec(t, "SELECT pglimit.set_limit('k', 5, 'billing.default')")
	equal(t, "without a namespace", admitted(t, plain, 9, costing(1)), 2)
	res := mustReserve(t, billing, costing(4))
	equal(t, "the policy's name in Go", res.Policy, "default")
	testdb.Require(t, res.Settle(t.Context(), costs{"default": 1}))
	equal(t, "in the namespace", admitted(t, billing, 9, costing(1)), 4)
}
