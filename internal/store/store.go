// Package store makes the limiter's calls to PostgreSQL: their encoding, the locks that
// they meet, the connections that carry them, and the recovery from an outage. It knows
// no algorithm, and nothing of how requests are queued.
package store

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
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
		pool:   newPool(login, config.Clock, config.Timeout),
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
		s.breaker.watch(background, func() error {
			// A server that is new to these statements plans them, which a short timeout need not cover.
			return s.probe(background, max(config.Timeout, time.Second))
		}, func() { signal(s.changed) })
	})
	s.running.Go(func() {
		s.durable.watch(background, func() error { return s.probeDurably(background) }, func() {})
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

// call runs a statement. It sends it again only if it is certain to have done nothing.
func (s *Store) call(ctx context.Context, timeout time.Duration, st *statement) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for resent := 0; ; resent++ {
		c, err := s.pool.acquire(ctx)
		if err != nil {
			return err
		}
		setIsolation := s.setIsolation.Load()
		var fault error
		switch {
		case st.background:
			// It may take far longer than the requests that need the connection can wait.
			overdue := s.pool.retireAfter(max(s.config.Timeout/2, leastUpkeepTime), c)
			err = st.run(ctx, c, s.prepare, setIsolation)
			overdue.Stop()
		case st.durable:
			stop := s.watchCommit(ctx, c)
			err = st.run(ctx, c, s.prepare, setIsolation)
			fault = stop()
		default:
			err = st.run(ctx, c, s.prepare, setIsolation)
		}

		code := pgutil.Code(err)
		if err == nil {
			s.pool.prove(c)
		} else if c.IsClosed() || slices.Contains(curedByReconnecting, code) {
			fault = err
		}
		s.pool.release(c, fault)

		switch {
		case code == pgerrcode.SerializationFailure && !setIsolation:
			s.setIsolation.Store(true)
		case fault != nil && resent < maxConns && ctx.Err() == nil && neverRan(err, st):
		case err != nil && st.durable && st.sent && !neverRan(err, st) && !rolledBack(err, st):
			return fmt.Errorf("%w: %w", core.ErrMaybeDone, err)
		default:
			return err
		}
	}
}

// curedByReconnecting are errors of the session rather than the server. A session stays
// read-only after its server's default has changed, or after another server took over.
var curedByReconnecting = []string{
	pgerrcode.ReadOnlySQLTransaction, pgerrcode.InvalidSQLStatementName,
	pgerrcode.DuplicatePreparedStatement, pgerrcode.FeatureNotSupported,
}

// neverRan reports whether a statement whose connection has closed is certain to have changed
// nothing. The server sends a statement's rows before it commits, and before any farewell.
func neverRan(err error, st *statement) bool {
	code := pgutil.Code(err)
	return pgconn.SafeToRetry(err) || st.rows == 0 && (code == pgerrcode.AdminShutdown || code == pgerrcode.IdleSessionTimeout)
}

// rolledBack reports whether the server itself has refused a statement before its commit.
func rolledBack(err error, st *statement) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && st.rows == 0 && pgErr.SeverityUnlocalized == "ERROR" && !pgerrcode.IsConnectionException(pgErr.Code)
}

// IsLockTimeout reports whether a call gave up waiting for a lock, and rolled back.
func IsLockTimeout(err error) bool {
	code := pgutil.Code(err)
	return code == pgerrcode.LockNotAvailable || code == pgerrcode.DeadlockDetected
}

// ErrFailing is the outcome of a request that is not sent because the breaker is open.
var ErrFailing = errors.New("the database is failing")

// send makes a call for requests, and counts its result towards the breaker.
func (s *Store) send(st *statement) error {
	if s.Failing() {
		return ErrFailing
	}
	err := s.call(context.Background(), s.config.Timeout, st)
	if !IsLockTimeout(err) {
		s.breaker.record(err)
	}
	return err
}

// A header is what every row of a reply repeats.
type header struct {
	decidedAt time.Time
	version   int64
	suspended []string
}

func (h *header) columns() []column {
	return []column{{"decided_at", &h.decidedAt}, {"version", &h.version}, {"suspended", &h.suspended}}
}

// isShadow goes by the call's own report, which another lane cannot change.
func (h *header) isShadow(p *core.Policy) bool {
	return p.Shadow || slices.Contains(h.suspended, p.Name)
}

// note keeps what a reply says about the database as a whole.
func (s *Store) note(h *header, sent, received core.Instant, policies []*core.Policy) {
	// A late reply tells the time poorly, and usage from an outage is dated by that estimate.
	if received-sent <= s.config.Timeout {
		s.origin.Store(h.decidedAt.UnixNano() - int64(received))
	}
	markSuspended(policies, h.suspended)
	if s.version.Load() != h.version {
		s.version.Store(h.version)
		signal(s.changed)
	}
}

func markSuspended(policies []*core.Policy, names []string) {
	for _, p := range policies {
		if suspended := slices.Contains(names, p.Name); suspended != p.Suspended.Load() {
			p.Suspended.Store(suspended)
		}
	}
}
