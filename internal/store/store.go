// Package store makes the limiter's calls to PostgreSQL: their encoding, the locks that
// they meet, the connections that carry them, and the recovery from an outage. It knows
// no algorithm, and nothing of how requests are queued.
package store

import (
	"context"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
	"github.com/pglimit/pglimit/internal/pgutil"
)

// Config configures a [Store].
type Config struct {
	Pool     *pgxpool.Config // a copy, which the store may change
	Policies []*core.Policy
	Timeout  time.Duration // of a decision
	Clock    core.Clock
	Scale    func(time.Duration) time.Duration // shortens the fixed periods in tests
	Logger   *slog.Logger

	// Idle reports that the instance has long had no request. The store then sends nothing of its own accord.
	Idle func() bool

	// Overrides is the instance's copy. Calls rely on it as far as [Store.LabelCopy] allows.
	Overrides *memory.Overrides

	// Decided hears how many requests a call has decided.
	Decided func(requests int)
}

// A Store is the limiter's database. It is safe for concurrent use.
type Store struct {
	config  Config
	pool    *pool
	breaker *breaker

	// durable opens alone while only quotas fail, as when a synchronous standby is gone.
	durable   *breaker
	diskTurns diskTurns

	held    heldLog
	prepare bool

	// The lock timeouts, in milliseconds: see locks.go.
	briefWait, longWait string

	// setIsolation is set once the server's default isolation level has failed a call.
	setIsolation atomic.Bool

	origin       atomic.Int64 // the database's time at the local instant 0
	version      atomic.Int64 // of the last change that a reply has told of
	cleanVersion atomic.Int64 // the last version at which no reset was pending and no policy suspended
	changed      chan struct{}

	label       atomic.Pointer[CopyLabel]
	copyIsWrong atomic.Bool

	stop    context.CancelFunc
	running sync.WaitGroup
}

// Open connects, and checks that the database can decide. It fails only if ctx ends or the
// setup is wrong. If the database is merely out of reach, the store starts in an outage.
func Open(ctx context.Context, config Config) (*Store, error) {
	milliseconds := func(d time.Duration) string { return strconv.FormatInt(max(d.Milliseconds(), 1), 10) }
	login := newLogin(config.Pool, config.Timeout)
	s := &Store{
		config: config,
		pool:   newPool(login, config.Clock, config.Timeout, config.Idle),
		breaker: newBreaker(config.Logger,
			"pglimit: the database is failing; requests are decided by their failure mode", "pglimit: counting exactly again"),
		durable: newBreaker(config.Logger,
			"pglimit: quotas are failing; requests with one are decided by their failure mode", "pglimit: counting quotas exactly again"),
		diskTurns: diskTurns{first: make(chan struct{}, 1), second: make(chan struct{}, 1)},
		held:      newHeldLog(config.Logger),
		prepare:   config.Pool.ConnConfig.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement,
		briefWait: milliseconds(config.Timeout / 10),
		longWait:  milliseconds(config.Timeout / 2),
		changed:   make(chan struct{}, 1),
	}
	s.origin.Store(time.Now().UnixNano() - int64(config.Clock.Now()))
	s.cleanVersion.Store(-1)

	if err := s.probe(ctx, login.timeout()); err != nil {
		fault := pgutil.SetupError(err, config.Pool.ConnConfig.User)
		if ctx.Err() != nil {
			fault = context.Cause(ctx)
		}
		if fault != nil {
			s.pool.close()
			return nil, fault
		}
		s.breaker.trip(err)
	}

	background, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.running.Go(func() {
		s.breaker.watch(background, config.Idle, func() error {
			// A server that is new to these statements plans them, which a short timeout need not cover.
			return s.probe(background, max(config.Timeout, time.Second))
		}, func() { signal(s.changed) })
	})
	s.running.Go(func() {
		s.durable.watch(background, config.Idle, func() error { return s.probeDurably(background) }, func() {})
	})
	return s, nil
}

// probe shows that the database can decide, and sets the estimate of its time.
func (s *Store) probe(ctx context.Context, timeout time.Duration) error {
	var algorithms []string
	for _, p := range s.config.Policies {
		algorithms = append(algorithms, string(p.Algorithm))
	}
	slices.Sort(algorithms)
	var at time.Time
	err := s.call(ctx, timeout, s.newProbe(&at, slices.Compact(algorithms)))
	if IsLockTimeout(err) {
		return tableIsLocked(err)
	}
	if err == nil {
		s.origin.Store(at.UnixNano() - int64(s.config.Clock.Now()))
	}
	return err
}

func (s *Store) newProbe(at *time.Time, algorithms []string) *statement {
	args := []arg{s.lockTimeoutArg(), {"algorithms", pgtype.TextArrayOID, algorithms}}
	return newStatement("probe_v2", args, nil, []column{{"decided_at", at}}, nil)
}

// Close releases the connections. No call may be in progress.
func (s *Store) Close() {
	s.stop()
	s.running.Wait()
	s.pool.close()
}

// Grow asks for n more connections, or fewer. There is one to begin with, and never more than three.
func (s *Store) Grow(n int) { s.pool.grow(n) }

// Failing reports whether the breaker is open.
func (s *Store) Failing() bool { return s.breaker.open.Load() }

// FailingDurably reports whether durable requests are turned away.
func (s *Store) FailingDurably() bool { return s.Failing() || s.durable.open.Load() }

// Failures counts the calls to decide or to probe that have failed.
func (s *Store) Failures() uint64 { return s.breaker.failures.Load() + s.durable.failures.Load() }

// Now estimates the database's time, for use while it cannot be asked.
func (s *Store) Now() core.Time {
	return core.TimeOf(time.Unix(0, s.origin.Load()+int64(s.config.Clock.Now())))
}

// Changed signals that a change has been committed, or that an outage has ended.
func (s *Store) Changed() <-chan struct{} { return s.changed }
