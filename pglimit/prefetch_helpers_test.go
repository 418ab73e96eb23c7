package pglimit_test

import (
	"context"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/fakeclock"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const million = 1_000_000

func prefetched(p pglimit.Policy) pglimit.Policy {
	p.Prefetch = true
	return p
}

// A fleet is a database and its instances, on one clock that the test moves.
type fleet struct {
	t     *testing.T
	db    *testdb.DB
	clock *testdb.Clock

	members []*member
}

// A member is an instance whose timers the test can stop, as a stalled process's would be.
type member struct {
	*pglimit.Limiter
	fleet   *fleet
	timers  fakeclock.Clock
	stalled atomic.Bool
	pending atomic.Int64 // timers that have been set and have not fired
}

func (m *member) Now() core.Instant { return m.fleet.clock.Now().Sub(noon) }

func (m *member) AfterFunc(at core.Instant, f func()) func() bool {
	m.pending.Add(1)
	stop := m.timers.AfterFunc(at, func() {
		m.pending.Add(-1)
		f()
	})
	return func() bool {
		stopped := stop()
		if stopped {
			m.pending.Add(-1)
		}
		return stopped
	}
}

func newFleet(t *testing.T) *fleet {
	db := testdb.New(t)
	return &fleet{t: t, db: db, clock: db.FreezeClock(t, noon)}
}

func (f *fleet) join(policies ...pglimit.Policy) *member {
	f.t.Helper()
	m := &member{fleet: f}
	m.timers.Advance(m.Now())
	var err error
	m.Limiter, err = pglimit.New(core.WithEnvironment(context.Background(), core.Environment{Clock: m}), f.db.Pool,
		pglimit.Config{Policies: policies, Timeout: time.Minute, SweepInterval: -1, Logger: slog.New(slog.DiscardHandler)})
	testdb.Require(f.t, err)
	f.t.Cleanup(m.Close)
	f.members = append(f.members, m)
	return m
}

// advance moves the time, and lets the instances that are not stalled give back what has expired.
func (f *fleet) advance(d time.Duration) {
	f.clock.Advance(d)
	for _, m := range f.members {
		if !m.stalled.Load() {
			m.timers.Advance(m.Now() - m.timers.Now())
			m.AwaitLeases()
		}
	}
}

// counted is what the database holds of the subject under the policy, leases included.
func (f *fleet) counted(subject, policy string) int {
	f.t.Helper()
	return testdb.Value[int](f.t, f.db.Pool,
		"SELECT coalesce(sum(used), 0) FROM pglimit.usage WHERE coalesce(key, workspace) = $1 AND policy = $2", subject, policy)
}

// ask decides a request, and waits for any lease that it has caused.
func (m *member) ask(r pglimit.Request) pglimit.Decision {
	m.fleet.t.Helper()
	defer m.AwaitLeases()
	return allow(m.fleet.t, m.Limiter, r)
}

// admit sends a request n times, and fails the test unless all are admitted.
func (m *member) admit(n int, r pglimit.Request) {
	m.fleet.t.Helper()
	for i := range n {
		if d := m.ask(r); !d.Allowed {
			m.fleet.t.Fatalf("request %d of %d: %+v", i+1, n, d)
		}
	}
}

// asked is the number of decisions that have waited for the database.
func (m *member) asked() uint64 { return m.Stats().Latency.Count }

// warm admits the request until leases serve it, and returns how often that was.
func (m *member) warm(r pglimit.Request) int {
	m.fleet.t.Helper()
	const n = 150
	m.admit(n-1, r)
	before := m.asked()
	if m.admit(1, r); m.asked() != before {
		m.fleet.t.Fatalf("no lease serves %+v", r)
	}
	return n
}
