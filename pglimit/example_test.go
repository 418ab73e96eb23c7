package pglimit_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestPoliciesPageShowsTestedCode(t *testing.T) {
	doctest.GoBlocksAreTested(t, "docs/policies.md", "pglimit")
	doctest.GoBlocksAreTested(t, "docs/reservations.md", "pglimit")
}

// newLimiter stands for the application's call to pglimit.New.
func newLimiter(pool *pgxpool.Pool, policies ...pglimit.Policy) *pglimit.Limiter {
	lim, err := pglimit.New(context.Background(), pool, pglimit.Config{
		Policies: policies, Timeout: time.Minute, Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		panic(err)
	}
	return lim
}

func mustAllow(lim *pglimit.Limiter, r pglimit.Request) pglimit.Decision {
	d, err := lim.Allow(context.Background(), r)
	if err != nil {
		panic(err)
	}
	return d
}

func Example() {
	ctx, pool := context.Background(), testdb.ForExample().Pool // a migrated database

	lim, err := pglimit.New(ctx, pool, pglimit.Config{Policies: []pglimit.Policy{
		{Name: "default", Limit: 600, Window: time.Minute},
	}})
	if err != nil {
		panic(err)
	}
	defer lim.Close()

	d, err := lim.Allow(ctx, pglimit.Request{Key: "key_123"})
	if err != nil {
		panic(err)
	}
	fmt.Println(d.Allowed, d.Remaining, d.ResetAfter)
	// Output: true 599 1m0s
}

// A request under several policies spends from all of them or from none.
func ExampleLimiter_Allow() {
	policies := []pglimit.Policy{
		{Name: "write", Limit: 300, Window: time.Minute, Algorithm: pglimit.Rolling, PerApp: true},
		{Name: "events", Limit: 120, Window: time.Minute, Per: pglimit.PerWorkspace},
	}
	request := pglimit.Request{
		Key: "key_123", Workspace: "acme", App: "office",
		Policies: []string{"write", "events"},
		Cost:     100,
	}
	lim := newLimiter(testdb.ForExample().Pool, policies...)
	defer lim.Close()

	for range 2 {
		d := mustAllow(lim, request)
		fmt.Println(d.Allowed, d.Policy, d.Remaining)
	}
	request.Policies = []string{"write"}
	d := mustAllow(lim, request)
	fmt.Println(d.Allowed, d.Policy, d.Remaining)
	// Output:
	// true events 20
	// false events 20
	// true write 100
}

func ExampleBurst() {
	standard := pglimit.Policy{
		Name: "standard", Limit: 1000, Window: time.Minute, Algorithm: pglimit.Rolling,
		Burst: pglimit.Burst{Factor: 2, For: 10 * time.Second},
	}
	lim := newLimiter(testdb.ForExample().Pool, standard)
	defer lim.Close()

	for _, key := range []string{"key_1", "key_1", "key_2", "key_2"} {
		d := mustAllow(lim, pglimit.Request{Key: key, Workspace: "acme", Policies: []string{"standard"}, Cost: 1000})
		fmt.Printf("%s allowed=%t burst=%t\n", key, d.Allowed, d.Burst)
	}
	// Output:
	// key_1 allowed=true burst=false
	// key_1 allowed=true burst=true
	// key_2 allowed=true burst=false
	// key_2 allowed=false burst=false
}

// A shadow shows whom a stricter limit would deny, and denies nobody.
func ExamplePolicy_shadow() {
	policies := []pglimit.Policy{
		{Name: "default", Limit: 600, Window: time.Minute},
		{Name: "stricter", Limit: 100, Window: time.Minute, Shadow: true},
	}
	request := pglimit.Request{Key: "key_123", Policies: []string{"default", "stricter"}}
	lim := newLimiter(testdb.ForExample().Pool, policies...)
	defer lim.Close()

	var d pglimit.Decision
	for range 101 {
		d = mustAllow(lim, request)
	}
	fmt.Println(d.Allowed, d.Policy, d.Remaining, d.ShadowDenied)
	// Output: true default 499 stricter
}

// Support keeps each plan's limits in the database.
func ExampleRequest_plan() {
	pool := testdb.ForExample().Pool
	lim := newLimiter(pool)
	defer lim.Close()
	if _, err := pool.Exec(context.Background(), "SELECT pglimit.set_limit(plan => 'pro', max_requests => 3000)"); err != nil {
		panic(err)
	}

	request := pglimit.Request{Key: "key_123", Plan: "pro"}
	fmt.Println(mustAllow(lim, request).Limit)
	// Output: 3000
}

// The caller's own limit replaces the policy's, and an override beats both.
func ExampleRequest_limits() {
	pool := testdb.ForExample().Pool
	lim := newLimiter(pool)
	defer lim.Close()

	request := pglimit.Request{Key: "key_123", Limits: map[string]int{"default": 5000}}
	fmt.Println(mustAllow(lim, request).Limit)

	const override = "INSERT INTO pglimit.overrides (key, policy, max_requests) VALUES ('key_123', 'default', 50)"
	if _, err := pool.Exec(context.Background(), override); err != nil {
		panic(err)
	}
	fmt.Println(mustAllow(lim, request).Limit)
	// Output:
	// 5000
	// 50
}

func ExampleLimiter_Peek() {
	ctx, lim := context.Background(), newLimiter(testdb.ForExample().Pool)
	defer lim.Close()
	mustAllow(lim, pglimit.Request{Key: "key_123", Cost: 550})

	d, err := lim.Peek(ctx, pglimit.Request{Key: "key_123", Cost: 100})
	if err != nil {
		panic(err)
	}
	fmt.Println(d.Allowed, d.Remaining)
	// Output: false 50
}

// Each attempt to log in is counted, and one that succeeds clears the count.
func ExampleLimiter_Reset() {
	ctx := context.Background()
	lim := newLimiter(testdb.ForExample().Pool, pglimit.Policy{Name: "login", Limit: 5, Window: 15 * time.Minute})
	defer lim.Close()

	logIn := func(account string, passwordIsRight bool) {
		attempt := pglimit.Request{Key: pglimit.Fingerprint(account), Policies: []string{"login"}}
		d, err := lim.Allow(ctx, attempt)
		if err == nil && d.Allowed && passwordIsRight {
			err = lim.Reset(ctx, attempt)
		}
		fmt.Println(d.Remaining, err)
	}
	logIn("user@example.com", false)
	logIn("user@example.com", true)
	logIn("user@example.com", false)
	// Output:
	// 4 <nil>
	// 3 <nil>
	// 4 <nil>
}

func ExampleFingerprint() {
	fmt.Println(pglimit.Fingerprint("abc")) // as from: printf %s abc | sha256sum
	// Output: ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad
}

func ExampleFailureMode() {
	ctx := context.Background()
	pool := testdb.ForExample().Pool
	config := pool.Config()
	config.ConnConfig.DialFunc = func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("the database is down")
	}
	unreachable, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		panic(err)
	}
	defer unreachable.Close()

	policies := []pglimit.Policy{
		{Name: "default", Limit: 600, Window: time.Minute},
		{Name: "sms", Limit: 5, Window: time.Hour, FailureMode: pglimit.FailRefuse},
	}
	lim := newLimiter(unreachable, policies...)
	defer lim.Close()

	d := mustAllow(lim, pglimit.Request{Key: "key_123"})
	fmt.Println(d.Allowed, d.Remaining, d.Degraded)
	_, err = lim.Allow(ctx, pglimit.Request{Key: "key_123", Policies: []string{"sms"}})
	fmt.Println(errors.Is(err, pglimit.ErrUnavailable))
	// Output:
	// true 599 true
	// true
}

// Versions of a policy run side by side. A new limit applies to the live count,
// and a new window starts a new one.
func Example_deploy() {
	pool := testdb.ForExample().Pool
	for _, version := range []pglimit.Policy{
		{Name: "default", Limit: 600, Window: time.Minute},
		{Name: "default", Limit: 900, Window: time.Minute},
		{Name: "default", Limit: 900, Window: time.Hour},
	} {
		lim := newLimiter(pool, version)
		fmt.Println(mustAllow(lim, pglimit.Request{Key: "key_123", Cost: 100}).Remaining)
		lim.Close()
	}
	// Output:
	// 500
	// 700
	// 800
}

// A request reserves an estimate, and settles its true cost when that is known.
func ExampleLimiter_Reserve() {
	ctx := context.Background()
	policies := []pglimit.Policy{
		{Name: "default", Limit: 600, Window: time.Minute},
		{Name: "tokens", Algorithm: pglimit.Rolling, Limit: 10_000, Window: time.Minute, Unit: "tokens"},
	}
	lim := newLimiter(testdb.ForExample().Pool, policies...)
	defer lim.Close()
	errDenied := errors.New("denied")
	generate := func(context.Context) (tokens int, err error) { return 6000, nil }

	complete := func() error {
		res, err := lim.Reserve(ctx, pglimit.Request{
			Key: "key_123", Policies: []string{"default", "tokens"}, Costs: map[string]int{"tokens": 100},
		})
		if err != nil {
			return err
		}
		if !res.Allowed {
			return errDenied
		}
		defer func() { _ = res.Cancel(ctx) }() // It does nothing after Settle.

		tokens, err := generate(ctx)
		if err != nil {
			return err
		}
		return res.Settle(ctx, map[string]int{"tokens": tokens})
	}
	fmt.Println(complete(), complete(), complete())
	// Output: <nil> <nil> denied
}

func ExampleAlgorithm_concurrent() {
	ctx := context.Background()
	exports := pglimit.Policy{
		Name: "exports", Algorithm: pglimit.Concurrent, Limit: 3, Window: 30 * time.Second, Per: pglimit.PerWorkspace,
	}
	lim := newLimiter(testdb.ForExample().Pool, exports)
	defer lim.Close()

	// Here each export starts the next before it ends.
	var export func()
	started := 0
	try := func() error {
		res, err := lim.Reserve(ctx, pglimit.Request{Workspace: "acme", Policies: []string{"exports"}})
		if err == nil && res.Allowed {
			defer res.Release()
			export()
		}
		return err
	}
	export = func() {
		if started++; try() != nil {
			panic("the limiter failed")
		}
	}
	for range 2 {
		started = 0
		fmt.Println(try(), started)
	}
	// Output:
	// <nil> 3
	// <nil> 3
}

// A bucket with a capacity of 1 spaces calls evenly.
func ExampleLimiter_Wait() {
	ctx := context.Background()
	outbound := pglimit.Policy{Name: "outbound", Algorithm: pglimit.TokenBucket, Limit: 10, Window: time.Second, Capacity: 1}
	lim := newLimiter(testdb.ForExample().Pool, outbound)
	defer lim.Close()
	orders, send := []int{1, 2, 3}, func(order int) { fmt.Println("sent", order) }

	began := time.Now()
	for _, order := range orders {
		if _, err := lim.Wait(ctx, pglimit.Request{Key: "partner", Policies: []string{"outbound"}}); err != nil {
			panic(err)
		}
		send(order)
	}
	fmt.Println(time.Since(began) >= 200*time.Millisecond)
	// Output:
	// sent 1
	// sent 2
	// sent 3
	// true
}

func ExamplePolicy_lockout() {
	login := pglimit.Policy{Name: "login", Limit: 5, Window: 15 * time.Minute, Lockout: time.Hour}
	lim := newLimiter(testdb.ForExample().Pool, login)
	defer lim.Close()

	var d pglimit.Decision
	for range 6 {
		d = mustAllow(lim, pglimit.Request{Key: "account_1", Policies: []string{"login"}})
	}
	fmt.Println(d.Allowed, d.RetryAfter.Round(time.Minute))
	// Output: false 1h0m0s
}

func ExampleState() {
	ctx, lim := context.Background(), newLimiter(testdb.ForExample().Pool,
		pglimit.Policy{Name: "minute", Limit: 60, Window: time.Minute}, pglimit.Policy{Name: "day", Limit: 5000, Window: 24 * time.Hour})
	defer lim.Close()

	var states []pglimit.State
	d, err := lim.Allow(ctx, pglimit.Request{Key: "key_123", Policies: []string{"minute", "day"}, States: &states})
	fmt.Println(d.Policy, err)
	for _, s := range states {
		fmt.Println(s.Policy, s.Remaining)
	}
	// Output:
	// minute <nil>
	// minute 59
	// day 4999
}
