package pglimit_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const leaseTime = 500 * time.Millisecond

var (
	large   = prefetched(perMinute(million))
	shared  = pglimit.Policy{Name: "shared", Limit: million, Window: time.Minute, Per: pglimit.PerWorkspace, Prefetch: true}
	busyKey = pglimit.Request{Key: "k", Workspace: "w", Plan: "pro"}
)

func under(policies ...string) pglimit.Request {
	r := busyKey
	r.Policies = policies
	return r
}

func busyKeyAt(cost int) pglimit.Request {
	r := busyKey
	r.Costs = map[string]int{pglimit.DefaultPolicy: cost}
	return r
}

func eachWindow(t *testing.T, test func(t *testing.T, f *fleet, p pglimit.Policy)) {
	for name, p := range map[string]pglimit.Policy{"fixed": large, "rolling": rolling(large)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newFleet(t), p)
		})
	}
}

func TestPrefetchIsRefusedWhereItCouldDoHarm(t *testing.T) {
	db := testdb.New(t)
	for want, change := range map[string]func(*pglimit.Policy){
		"only a Fixed or Rolling window can prefetch": func(p *pglimit.Policy) { p.Algorithm = pglimit.TokenBucket },
		"Prefetch and Lockout":                        func(p *pglimit.Policy) { p.Lockout = time.Hour },
		"Prefetch and Burst":                          func(p *pglimit.Policy) { p.Burst = pglimit.Burst{Factor: 2, For: time.Second} },
	} {
		p := large
		change(&p)
		if _, err := pglimit.New(t.Context(), db.Pool, pglimit.Config{Policies: []pglimit.Policy{p}}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("New = %v, want an error with %q", err, want)
		}
	}
}

func TestPrefetchGivesBackAndGoesQuiet(t *testing.T) {
	eachWindow(t, func(t *testing.T, f *fleet, p pglimit.Policy) {
		m := f.join(p)
		const n = 300
		for i := range n {
			d := m.ask(busyKey)
			equal(t, "the decision", d, pglimit.Decision{
				Allowed: true, Policy: p.Name, Limit: million, Remaining: million - i - 1, Window: time.Minute, Reset: d.Reset, ResetAfter: d.Reset.Sub(noon),
			})
		}
		if asked, counted := m.asked(), f.counted("k", p.Name); asked > 10 || counted <= n || counted > 5*n {
			t.Errorf("%d of %d requests asked the database, which has counted %d", asked, n, counted)
		}
		equal(t, "admissions in the statistics", m.Stats().Policies[0].Exact.Admitted, n)

		f.advance(leaseTime)
		equal(t, "the count after the lease", f.counted("k", p.Name), n)
		f.advance(2 * time.Second)
		f.advance(2 * time.Second)
		equal(t, "timers of an idle instance", m.pending.Load(), 0)
	})
}

func TestPrefetchGivesBackOnClose(t *testing.T) {
	eachWindow(t, func(t *testing.T, f *fleet, p pglimit.Policy) {
		m := f.join(p)
		n := m.warm(busyKey)
		m.Close()
		equal(t, "the count", f.counted("k", p.Name), n)
		if _, err := m.Allow(t.Context(), busyKey); !errors.Is(err, pglimit.ErrUnavailable) {
			t.Errorf("Allow after Close = %v", err)
		}
	})
}

func TestPrefetchLengthensARollingWindow(t *testing.T) {
	f := newFleet(t)
	for window, want := range map[time.Duration]time.Duration{time.Second: 1050 * time.Millisecond, time.Hour: time.Hour + leaseTime} {
		p := rolling(large)
		p.Window = window
		equal(t, "the time until a cost is released", f.join(p).ask(busyKey).ResetAfter, want)
	}
}

func TestPrefetchLeavesQuietAndNearlySpentKeysExact(t *testing.T) {
	f := newFleet(t)
	m := f.join(large)
	for i := range 20 {
		m.admit(1, busyKey)
		equal(t, "a quiet key's count", f.counted("k", large.Name), i+1)
		f.advance(200 * time.Millisecond)
	}
	m.admit(1, busyKeyAt(million-320))
	for i := range 300 {
		m.admit(1, busyKey)
		equal(t, "a nearly spent key's count", f.counted("k", large.Name), million-299+i)
	}
	equal(t, "a request past the limit is allowed", m.ask(busyKey).Allowed, false)
}

func TestPrefetchKeepsAHundredthOfWhatRemains(t *testing.T) {
	f := newFleet(t)
	m, other := f.join(large), f.join(perMinute(million))
	var fetches atomic.Int64
	m.WatchLeases(func(fetch bool) {
		if fetch {
			fetches.Add(1)
		}
	})
	n := m.warm(busyKey)
	held := f.counted("k", large.Name) - n

	// The next lease is sized by what remained before this.
	const left = 5000
	other.admit(1, busyKeyAt(million-left-held-n))
	for before := fetches.Load(); fetches.Load() == before; held-- {
		m.admit(1, busyKey)
	}
	equal(t, "the new lease", f.counted("k", large.Name)-(million-left), left/100)
}

func TestPrefetchFollowsEditsWithinASecond(t *testing.T) {
	for name, c := range map[string]struct {
		edit  string
		holds func(pglimit.Decision) bool
	}{
		"a key's limit": {
			"SELECT pglimit.set_limit('k', 10, 'default')",
			func(d pglimit.Decision) bool { return !d.Allowed && d.Limit == 10 },
		},
		"a workspace's limit": {
			"SELECT pglimit.set_limit(workspace => 'w', policy => 'default', max_requests => 0)",
			func(d pglimit.Decision) bool { return !d.Allowed && d.Limit == 0 },
		},
		"a plan's limit": {
			"SELECT pglimit.set_limit(plan => 'pro', policy => 'default', max_requests => 10)",
			func(d pglimit.Decision) bool { return !d.Allowed && d.Limit == 10 },
		},
		"a key's block":       {"SELECT pglimit.block('k')", func(d pglimit.Decision) bool { return d.Blocked }},
		"a workspace's block": {"SELECT pglimit.block(workspace => 'w')", func(d pglimit.Decision) bool { return d.Blocked }},
		"a suspension": {
			"UPDATE pglimit.policies SET suspended = true",
			func(d pglimit.Decision) bool { return d.Allowed && d.Policy == "" },
		},
		"a reset": {
			"SELECT pglimit.reset_usage('k')",
			func(d pglimit.Decision) bool { return d.Remaining > million-150 },
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t)
			m := f.join(large)
			m.warm(busyKey)
			f.db.Exec(t, c.edit)
			for range 10 {
				m.ask(busyKey)
				f.advance(leaseTime / 10)
			}
			for range 50 {
				if d := m.ask(busyKey); !c.holds(d) {
					t.Fatalf("half a second after the edit: %+v", d)
				}
			}
		})
	}
}

func TestPrefetchServesOnlyTheSameTerms(t *testing.T) {
	f := newFleet(t)
	m := f.join(large)
	f.db.Exec(t, "SELECT pglimit.set_limit(workspace => 'small', policy => 'default', max_requests => 10)")
	f.db.Exec(t, "SELECT pglimit.set_limit(plan => 'free', policy => 'default', max_requests => 10)")
	m.warm(busyKey)
	for _, r := range []pglimit.Request{
		{Key: "k", Workspace: "small", Plan: "pro"},
		{Key: "k", Workspace: "w", Plan: "free"},
		{Key: "k", Workspace: "w", Plan: "pro", Limits: map[string]int{pglimit.DefaultPolicy: 10}},
	} {
		if d := m.ask(r); d.Allowed || d.Limit != 10 {
			t.Errorf("Allow(%+v) = %+v, want a denial under a limit of 10", r, d)
		}
	}
}

func TestPrefetchKeepsABlockedKeyFromItsWorkspacesLease(t *testing.T) {
	for name, copyIsStuck := range map[string]bool{"by the copy": false, "while the copy cannot be refreshed": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t)
			m := f.join(shared, perMinute(million))
			colleague := under(shared.Name)
			colleague.Key = "colleague"
			n := m.warm(colleague)
			if copyIsStuck {
				m.StopUpkeep()
			}

			f.db.Exec(t, "SELECT pglimit.block('k')")
			f.advance(leaseTime)
			if copyIsStuck {
				m.admit(50, colleague)
				n += 50
			} else {
				testdb.Require(t, m.RefreshCopy(t.Context()))
				n += m.warm(colleague)
			}
			if f.counted("w", shared.Name) == n {
				t.Fatal("the workspace has no lease")
			}
			for _, r := range []pglimit.Request{under(shared.Name), under(shared.Name, pglimit.DefaultPolicy)} {
				equal(t, "the blocked key's decision", m.ask(r), pglimit.Decision{Blocked: true})
			}
			f.advance(leaseTime)
			equal(t, "the workspace's count", f.counted("w", shared.Name), n)
		})
	}
}

func TestPrefetchAsksOnlyForTheRestAndPutsBackOnADenial(t *testing.T) {
	f := newFleet(t)
	small := pglimit.Policy{Name: "small", Limit: 2, Window: time.Minute, Burst: pglimit.Burst{Factor: 2, For: time.Minute}}
	m := f.join(large, small, shared)
	n := m.warm(under(large.Name, shared.Name))
	held := f.counted("w", shared.Name)

	var states []pglimit.State
	r := under(shared.Name, small.Name, large.Name)
	r.States = &states
	for i := range 20 {
		d, spent := m.ask(r), min(i+1, 4)
		if d.Allowed != (i < 4) || d.Burst != (i == 2 || i == 3) || d.Policy != small.Name {
			t.Fatalf("request %d: %+v", i+1, d)
		}
		for k, want := range []int{million - n - spent, max(2-spent, 0), million - n - spent} {
			if states[k].Policy != r.Policies[k] || states[k].Remaining != want {
				t.Fatalf("request %d: state %d is %+v, want %d of %s remaining", i+1, k, states[k], want, r.Policies[k])
			}
		}
	}
	equal(t, "the workspace's count while its lease pays", f.counted("w", shared.Name), held)
	f.advance(leaseTime)
	equal(t, "the workspace's count", f.counted("w", shared.Name), n+4)
	equal(t, "the key's count", f.counted("k", large.Name), n+4)
}

func TestPrefetchGivesBackForACallerWhoLeavesLate(t *testing.T) {
	f := newFleet(t)
	quota := pglimit.Policy{Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: 100}
	m := f.join(large, quota)
	n := m.warm(busyKey)
	r := under(large.Name, quota.Name)
	m.admit(1, r)

	lock, err := f.db.Pool.Begin(t.Context())
	testdb.Require(t, err)
	defer lock.Rollback(t.Context())
	testdb.Value[bool](t, lock, "SELECT true FROM pglimit.counters WHERE meter LIKE 'monthly/%' FOR UPDATE")
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	left := make(chan error)
	go func() {
		_, err := m.Allow(ctx, r)
		left <- err
	}()
	eventually(t, "the request waits for the lock", func() bool {
		return testdb.Value[bool](t, f.db.Pool, "SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
	})
	// The lease that has paid for it ends meanwhile.
	f.clock.Advance(leaseTime)
	m.timers.Advance(leaseTime)
	leave()
	equal(t, "the error", <-left, context.Canceled)
	testdb.Require(t, lock.Rollback(t.Context()))

	m.Close()
	equal(t, "the prefetched count", f.counted("k", large.Name), n+1)
	equal(t, "the quota's record", testdb.Value[int](t, f.db.Pool, "SELECT used FROM pglimit.quota_usage"), 1)
}

func TestPrefetchInAShadow(t *testing.T) {
	f := newFleet(t)
	p := large
	p.Shadow = true
	m := f.join(p)
	n := m.warm(busyKey)
	equal(t, "a decision from a lease", m.ask(busyKey), pglimit.Decision{Allowed: true})
	f.advance(leaseTime)
	equal(t, "the count", f.counted("k", p.Name), n+1)
	m.admit(1, busyKeyAt(million-n-1))
	equal(t, "a decision past the limit", m.ask(busyKey), pglimit.Decision{Allowed: true, ShadowDenied: p.Name})
}

func TestPrefetchSettlesWhereTheLeasePaid(t *testing.T) {
	eachWindow(t, func(t *testing.T, f *fleet, p pglimit.Policy) {
		m := f.join(p)
		n, asked := m.warm(busyKey), m.asked()
		f.advance(leaseTime / 2)
		var reserved [3]*pglimit.Reservation
		for i := range reserved {
			var err error
			reserved[i], err = m.Reserve(t.Context(), busyKeyAt(3))
			testdb.Require(t, err)
			m.AwaitLeases()
		}
		equal(t, "requests that asked the database", m.asked(), asked)

		f.advance(5 * time.Second)
		equal(t, "the count with the estimates", f.counted("k", p.Name), n+9)
		testdb.Require(t, reserved[0].Cancel(t.Context()))
		testdb.Require(t, reserved[1].Settle(t.Context(), map[string]int{p.Name: 1}))
		testdb.Require(t, reserved[2].Settle(t.Context(), map[string]int{p.Name: 100}))
		equal(t, "the count with the true costs", f.counted("k", p.Name), n+101)
	})
}

func TestPrefetchWithPeekResetWaitAndACostOfZero(t *testing.T) {
	eachWindow(t, func(t *testing.T, f *fleet, p pglimit.Policy) {
		m := f.join(p)
		n, asked := m.warm(busyKey), m.asked()
		equal(t, "remaining after a cost of 0", m.ask(busyKeyAt(0)).Remaining, million-n)
		d, err := m.Wait(t.Context(), busyKey)
		testdb.Require(t, err)
		equal(t, "remaining after Wait", d.Remaining, million-n-1)
		equal(t, "requests that asked the database", m.asked(), asked)

		// The instance's own lease is not in the way of all that is left.
		d, err = m.Peek(t.Context(), busyKeyAt(million-n-1))
		testdb.Require(t, err)
		equal(t, "a peek at the rest is allowed", d.Allowed, true)
		equal(t, "the count after the peek", f.counted("k", p.Name), n+1)

		m.warm(busyKey)
		testdb.Require(t, m.Reset(t.Context(), busyKey))
		equal(t, "remaining after Reset", m.ask(busyKey).Remaining, million-1)
		equal(t, "the count after Reset", f.counted("k", p.Name), 1)

		m.admit(1, busyKeyAt(million-1))
		equal(t, "a cost of 0 with nothing left is allowed", m.ask(busyKeyAt(0)).Allowed, false)
	})
}

func TestPrefetchInAnOutage(t *testing.T) {
	f := newFleet(t)
	p := large
	p.FailureMode = pglimit.FailRefuse
	m := f.join(p)
	n := m.warm(busyKey)
	held := f.counted("k", p.Name) - n

	f.db.Exec(t, "ALTER SCHEMA pglimit RENAME TO away")
	m.admit(held, busyKey)
	if _, err := m.Allow(t.Context(), busyKey); !errors.Is(err, pglimit.ErrUnavailable) {
		t.Errorf("Allow when the lease is used up = %v", err)
	}

	f.db.Exec(t, "ALTER SCHEMA away RENAME TO pglimit")
	eventually(t, "the breaker closes", func() bool { return !m.Stats().BreakerOpen })
	n += held + m.warm(busyKey)
	f.advance(leaseTime)
	equal(t, "the count", f.counted("k", p.Name), n)
}

func TestPrefetchSparesTheDatabaseACrowdsCalls(t *testing.T) {
	eachWindow(t, func(t *testing.T, f *fleet, p pglimit.Policy) {
		var leaseCalls atomic.Uint64
		for range 20 {
			f.join(p).WatchLeases(func(bool) { leaseCalls.Add(1) })
		}
		calls := func() uint64 {
			sum := leaseCalls.Load()
			for _, m := range f.members {
				sum += m.asked()
			}
			return sum
		}

		// Each instance gets 250 requests a second.
		var warming uint64
		for step := range 150 {
			if step == 50 {
				warming = calls()
			}
			for _, m := range f.members {
				m.admit(5, busyKey)
			}
			f.advance(20 * time.Millisecond)
		}
		perSecond := (calls() - warming) / 2
		if t.Logf("%d calls a second", perSecond); perSecond > 250 {
			t.Error("that is more than 250")
		}
	})
}

func TestPrefetchAdmitsTheLimitToCallersWhoRace(t *testing.T) {
	db := testdb.New(t)
	const limit = 20_000
	key, workspace := large, rolling(shared)
	key.Window, workspace.Window, workspace.Limit = time.Hour, time.Hour, limit
	limiters := []*pglimit.Limiter{start(t, db, key, workspace), start(t, db, key, workspace)}
	r := under(key.Name, workspace.Name)

	var total atomic.Int64
	var callers sync.WaitGroup
	for i := range 16 {
		callers.Go(func() {
			for allow(t, limiters[i%2], r).Allowed {
				total.Add(1)
			}
		})
	}
	callers.Wait()
	for _, l := range limiters {
		l.Close()
	}

	// What a lease still held at the first denials has been given back.
	total.Add(int64(admitted(t, start(t, db, key, workspace), limit/10, r)))
	equal(t, "admitted", total.Load(), limit)
}

func BenchmarkPrefetched(b *testing.B) {
	limiter := start(b, testdb.New(b), prefetched(perMinute(pglimit.MaxLimit)))
	ctx := b.Context()
	b.ReportAllocs()
	for b.Loop() {
		if d, err := limiter.Allow(ctx, busyKey); err != nil || !d.Allowed {
			b.Fatal(d, err)
		}
	}
}
