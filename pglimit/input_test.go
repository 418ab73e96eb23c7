package pglimit_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("error = %v, want one with %q", err, part)
	}
}

func TestAWrongConfigNamesTheFieldAndItsBound(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	policy := func(change func(*pglimit.Policy)) pglimit.Config {
		p := perMinute(1)
		change(&p)
		return pglimit.Config{Policies: []pglimit.Policy{p}}
	}
	burst := pglimit.Burst{Factor: 2, For: time.Second}

	for want, config := range map[string]pglimit.Config{
		"Timeout is -1s, must be from 10ms to 1m0s":       {Timeout: -time.Second},
		"Linger is 1s, must be from 0 to half":            {Linger: time.Second},
		"SweepInterval is 30ns, must be at least 10ms":    {SweepInterval: 30},
		"Config.FailureMode is 9":                         {FailureMode: 9},
		`Policies[1]: field Name is "default", must`:      {Policies: []pglimit.Policy{perMinute(1), perMinute(2)}},
		`Name is "A/b", must be 1 to 63 lower-case`:       policy(func(p *pglimit.Policy) { p.Name = "A/b" }),
		"Limit is -1, must be from 0 to 1000000000000000": policy(func(p *pglimit.Policy) { p.Limit = -1 }),
		"Window is 60ns, must be whole seconds":           policy(func(p *pglimit.Policy) { p.Window = 60 }),
		"Window is 1.5s":                                  policy(func(p *pglimit.Policy) { p.Window = 1500 * time.Millisecond }),
		"Window is 25h0m0s":                               policy(func(p *pglimit.Policy) { p.Window = 25 * time.Hour }),
		"Algorithm is 7":                                  policy(func(p *pglimit.Policy) { p.Algorithm = 7 }),
		"Burst.Factor is 1, must be from 2":               policy(func(p *pglimit.Policy) { p.Burst.Factor = 1 }),
		"Burst.For is 0s":                                 policy(func(p *pglimit.Policy) { p.Burst.Factor = 2 }),
		`("default"): field Burst is set, but a PerWork`:  policy(func(p *pglimit.Policy) { p.Burst, p.Per = burst, pglimit.PerWorkspace }),

		`Namespace is "Billing", must be empty or`:  {Namespace: "Billing"},
		"Lockout is set, but only a Fixed window":   policy(func(p *pglimit.Policy) { p.Algorithm, p.Lockout = pglimit.TokenBucket, time.Hour }),
		"Lockout is -1s, must be whole seconds":     policy(func(p *pglimit.Policy) { p.Lockout = -time.Second }),
		"Lockout and Burst are both set":            policy(func(p *pglimit.Policy) { p.Lockout, p.Burst = time.Hour, burst }),
		"Capacity is set, but only a TokenBucket":   policy(func(p *pglimit.Policy) { p.Capacity = 1 }),
		"Capacity is -1, must be from 1":            policy(func(p *pglimit.Policy) { *p = bucket(1, -1) }),
		"in proportion to Limit, which is 0":        policy(func(p *pglimit.Policy) { *p = bucket(0, 1) }),
		"Burst is set, but only a Fixed or Rolling": policy(func(p *pglimit.Policy) { p.Algorithm, p.Burst = pglimit.Concurrent, burst }),
		"Limit is 1001, must be from 0 to 1000":     policy(func(p *pglimit.Policy) { *p = atATime("exports", 1001) }),
		`Unit is "a\nb", must be up to 32 bytes`:    policy(func(p *pglimit.Policy) { p.Unit = "a\nb" }),
	} {
		_, err := pglimit.New(t.Context(), db.Pool, config)
		wantError(t, err, want)
	}
}

func TestNewNamesTheRemedy(t *testing.T) {
	t.Parallel()
	_, err := pglimit.New(t.Context(), testdb.Empty(t).Pool, pglimit.Config{})
	wantError(t, err, "migrations.Up")

	role := testdb.New(t).NewRole(t)
	_, err = pglimit.New(t.Context(), testdb.Connect(t, role.URL), pglimit.Config{})
	wantError(t, err, "SELECT pglimit.grant_app('"+role.Name+"')")
}

func TestTheZeroConfigAdmits600AMinute(t *testing.T) {
	t.Parallel()
	limiter := startWith(t, testdb.New(t), pglimit.Config{})
	equal(t, "policy", limiter.Policies()[0],
		pglimit.Policy{Name: "default", Limit: 600, Window: time.Minute, FailureMode: pglimit.FailLocal})
}

func TestAWrongRequestIsAnError(t *testing.T) {
	t.Parallel()
	limiter := start(t, testdb.New(t), perMinute(1),
		pglimit.Policy{Name: "team", Limit: 1, Window: time.Minute, Per: pglimit.PerWorkspace})

	for want, r := range map[string]pglimit.Request{
		`unknown policy "typo"`:   {Key: "k", Policies: []string{"default", "typo"}},
		"Cost is -1":              {Key: "k", Cost: -1},
		"Key is empty":            {Workspace: "w"},
		"Workspace is empty":      {Key: "k", Policies: []string{"default", "team"}},
		`Limits["default"] is -5`: {Key: "k", Limits: map[string]int{"default": -5}},
	} {
		_, err := limiter.Allow(t.Context(), r)
		wantError(t, err, want)
		equal(t, "is ErrInvalidRequest", errors.Is(err, pglimit.ErrInvalidRequest), true)
	}
	equal(t, "admitted afterwards", admitted(t, limiter, 2, pglimit.Request{Key: "k"}), 1)
}

func TestAWrongCostOrCallIsNamedAndChangesNoCount(t *testing.T) {
	t.Parallel()
	f := freeze(t, perMinute(9), named("tokens", perMinute(9)), atATime("exports", 9))
	ctx, both := t.Context(), pglimit.Request{Key: "k", Policies: []string{"default", "exports"}}
	res := f.reserve(both)
	reserve := func(r pglimit.Request) error {
		_, err := f.Reserve(ctx, r)
		return err
	}
	_, allowErr := f.Allow(ctx, both)
	_, waitErr := f.Wait(ctx, both)

	for want, err := range map[string]error{
		`"exports" is Concurrent, so it needs Reserve`: allowErr,
		"needs Reserve":          waitErr,
		"Cost is -1":             reserve(costing(-1)),
		`Costs["default"] is -1`: reserve(pglimit.Request{Key: "k", Costs: costs{"default": -1}}),
		`"tokens", which is not among the request's`:     reserve(pglimit.Request{Key: "k", Costs: costs{"tokens": 1}}),
		`Limits["exports"] is 1001`:                      reserve(pglimit.Request{Key: "k", Limits: costs{"exports": 1001}}),
		`"tokens", which was not reserved`:               res.Settle(ctx, costs{"default": 5, "tokens": 5}),
		`"exports", which is Concurrent and has no cost`: res.Settle(ctx, costs{"exports": 0}),
		`cost for "default" is -1`:                       res.Settle(ctx, costs{"default": -1}),
	} {
		wantError(t, err, want)
		equal(t, "is ErrInvalidRequest", errors.Is(err, pglimit.ErrInvalidRequest), true)
	}
	equal(t, "used", f.used(), "default=1 exports=1")
	f.settle(res, 4)
	equal(t, "after a Settle that is right", f.used(), "default=4")
}

func TestAnyNameWorksAndFailsNobodyElse(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	policy := perMinute(1)
	policy.PerApp = true
	limiter := start(t, db, policy)
	verbatim := []string{"k", "K", "a b", "מפתח", `'); DROP TABLE x; --`, `{"a\",b}`, "NULL", "a/b/c/d/e", strings.Repeat("x", 256)}
	hashed := []string{"k ", "\u00a0k", "k\x00", "\xff\xfe", "a\nb", "\ufeffk", strings.Repeat("x", 257), strings.Repeat("long", 1<<18)}
	names := slices.Concat(verbatim, hashed)

	for _, want := range []bool{true, false} {
		for i, d := range race(t, []*pglimit.Limiter{limiter}, len(names), func(i int) pglimit.Request {
			return pglimit.Request{Key: names[i], Workspace: names[i], App: names[i]}
		}) {
			if d.Allowed != want {
				t.Errorf("Allowed = %v for %.20q", d.Allowed, names[i])
			}
		}
	}
	testdb.Require(t, limiter.FlushDenials(t.Context()))

	for i, name := range names {
		if i >= len(verbatim) {
			name = pglimit.Fingerprint(name)
		}
		equal(t, "rows of "+name, testdb.Value[int](t, db.Pool, `
			SELECT count(*) FROM pglimit.counters c JOIN pglimit.denials USING (key, workspace), pglimit.parse_meter(c.meter) m
			WHERE key = $1 AND workspace = $1 AND m.app = $1`, name), 1)
	}
	equal(t, "Fingerprint", pglimit.Fingerprint("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad")
}
