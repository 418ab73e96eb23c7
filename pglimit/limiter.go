package pglimit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/backlog"
	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/denials"
	"github.com/pglimit/pglimit/internal/memory"
)

var (
	// ErrInvalidRequest is wrapped by the error for a [Request] that makes no sense, such as
	// one with an unknown policy, a negative cost, or no key. It has changed no count.
	ErrInvalidRequest = errors.New("pglimit: invalid request")

	// ErrUnavailable is wrapped by the error for a request that cannot be served:
	// under [FailRefuse] while the database fails, or after [Limiter.Close].
	ErrUnavailable = errors.New("pglimit: unavailable")

	// ErrNeverFits is wrapped by the error of [Limiter.Wait] for a cost above the limit.
	ErrNeverFits = errors.New("pglimit: the request never fits")

	// ErrBlocked is the error of [Limiter.Wait] for a key or workspace that support has blocked.
	ErrBlocked = errors.New("pglimit: the caller is blocked")
)

// A Limiter decides requests. It is safe for concurrent use.
//
// All limiters on one database together admit what a single serial limiter
// would, by the database's clock. That holds for every decision not marked
// [Decision.Degraded], with two exceptions: a denial may outlive a reset, a raised
// limit or another instance's refund by 500 ms, and a crash or failover of the
// database may forget the last moment's counts, apart from a [Quota]'s.
//
// With [Policy.Prefetch], no more than the limit is admitted, but
// [Decision.Remaining] is approximate and a denial can come early.
type Limiter struct {
	config   Config
	policies []*policy
	byName   map[string]*policy

	clock    core.Clock
	backend  backend
	fallback *memory.Store
	jobs     sync.Pool
	waiters  waiters
	billing  billing

	denials            denials.Log
	latency, batchSize *histogram

	closed    atomic.Bool
	closing   chan struct{}
	closeOnce sync.Once
}

// New returns a limiter on the pool's database. It logs in as the pool does, but on a
// connection of its own, so an exhausted pool does not stop it. Call [Limiter.Close] to
// release that. ctx bounds only the start.
//
// New fails if the configuration is wrong, or if the database refuses the login
// or lacks the schema or a grant. If the database cannot be reached, the limiter
// starts in its [FailureMode] and counts exactly as soon as it can.
func New(ctx context.Context, pool *pgxpool.Pool, config Config) (*Limiter, error) {
	env := core.EnvironmentOf(ctx)
	if pool == nil && env.Database == nil {
		return nil, errors.New("pglimit: the pool is nil")
	}
	config = config.withDefaults()
	if err := config.validate(); err != nil {
		return nil, err
	}

	l := &Limiter{
		config:    config,
		byName:    make(map[string]*policy, len(config.Policies)),
		clock:     env.Clock,
		latency:   newHistogram(latencyBounds),
		batchSize: newHistogram(batchBounds),
		billing:   billing{backlog: backlog.New()},
		closing:   make(chan struct{}),
	}
	l.fallback = memory.NewStore(maxFallbackCounters, func() core.Time { return l.backend.now() })
	for i, p := range config.Policies {
		l.policies = append(l.policies, newPolicy(i, p, config.Namespace))
		l.byName[p.Name] = l.policies[i]
	}

	if env.Database != nil {
		l.backend = &inProcess{database: env.Database, learn: l.learn, backlog: l.billing.backlog}
		if env.Editor != nil {
			*env.Editor = l.takeEdit
		}
		return l, nil
	}
	backend, err := l.openPostgres(ctx, pool.Config(), env)
	if err != nil {
		return nil, fmt.Errorf("pglimit: %w", err)
	}
	l.backend = backend
	return l, nil
}

// Allow decides a request, and spends its cost if it is admitted. It returns
// within [Config.Timeout]. A denial is no error.
//
// The error wraps [ErrInvalidRequest] or [ErrUnavailable], or is ctx's own. A
// request whose context ends after it was sent may still be counted, but a [Quota] gives it back.
func (l *Limiter) Allow(ctx context.Context, r Request) (d Decision, err error) {
	j, err := l.newJob(core.Allow, &r)
	if err != nil {
		return d, err
	}
	defer l.recycle(j)
	if err := l.refusePlaces(&j.Request); err != nil {
		return d, err
	}
	binding, _, err := l.decide(ctx, j, &r, &d)
	l.report(ctx, j, &r, &d, binding, err)
	return d, err
}

// Peek answers as [Limiter.Allow] would, but spends nothing and opens no window,
// so Remaining is what is left now. It also takes [Concurrent] policies.
func (l *Limiter) Peek(ctx context.Context, r Request) (d Decision, err error) {
	j, err := l.newJob(core.Peek, &r)
	if err != nil {
		return d, err
	}
	defer l.recycle(j)
	_, _, err = l.decide(ctx, j, &r, &d)
	return d, err
}

// Reset clears the counters that the request would spend from, as after a
// successful login. While the database fails, it clears only this instance's
// memory of them, and returns [ErrUnavailable].
func (l *Limiter) Reset(ctx context.Context, r Request) error {
	j, err := l.newJob(core.Reset, &r)
	if err != nil {
		return err
	}
	defer l.recycle(j)
	if err := l.send(ctx, j); err != nil {
		return err
	}
	if cause := j.Outcome.Err; cause != nil {
		l.inMemory(&j.Request, &j.Outcome)
		return unavailable(cause)
	}
	return nil
}

// Policies returns the limiter's policies, with defaults applied.
func (l *Limiter) Policies() []Policy { return slices.Clone(l.config.Policies) }

// Close answers the requests that are in flight, ends those in [Limiter.Wait], writes any quota
// usage and the denial log, and releases the limiter's connections and goroutines. It leaves the
// pool open. End reservations first: a place that is still held lasts until its window is over.
//
// If the database does not answer, those writes make Close take several seconds.
func (l *Limiter) Close() {
	l.closeOnce.Do(func() {
		l.closed.Store(true)
		close(l.closing)
		l.backend.close()
	})
}

func unavailable(cause error) error { return fmt.Errorf("%w: %w", ErrUnavailable, cause) }

func (l *Limiter) policyOf(it *core.Item) *policy { return l.policies[it.Policy.Index] }

func (l *Limiter) emptyJob() *batch.Job {
	if j, ok := l.jobs.Get().(*batch.Job); ok {
		return j
	}
	return batch.NewJob()
}

func (l *Limiter) newJob(op core.Op, r *Request) (*batch.Job, error) {
	j := l.emptyJob()
	return j, l.resolve(op, r, &j.Request)
}

func (l *Limiter) recycle(j *batch.Job) {
	if j.Reusable() {
		l.jobs.Put(j)
	}
}

// send asks the backend. Unless ctx has ended, the job then has an outcome, which may be an error.
func (l *Limiter) send(ctx context.Context, j *batch.Job) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if l.closed.Load() {
		return unavailable(core.ErrClosed)
	}
	j.Start = l.clock.Now()
	if err := l.backend.do(ctx, j); err != nil {
		return err
	}
	switch cause := j.Outcome.Err; {
	case cause == nil:
	case errors.Is(cause, core.ErrClosed):
		return unavailable(cause)
	case errors.Is(cause, core.ErrUnknownZone):
		return invalid("Zone is %q, which the database server does not know", j.Request.Calendar.Zone)
	}
	return nil
}

// decide sees a job to its decision, from the database or else by the failure modes. It
// returns the position of the item that binds or refuses, and any doubt about a quota.
func (l *Limiter) decide(ctx context.Context, j *batch.Job, r *Request, d *Decision) (binding int, _ *doubt, err error) {
	if j.Request.Durable() {
		return l.decideAndBill(ctx, j, r, d)
	}
	if err := l.send(ctx, j); err != nil {
		return -1, nil, err
	}
	binding, err = l.decideFrom(j, r, d)
	return binding, nil, err
}

// decideFrom is decide for a job that has its outcome.
func (l *Limiter) decideFrom(j *batch.Job, r *Request, d *Decision) (binding int, err error) {
	if cause := j.Outcome.Err; cause != nil {
		d.Degraded = true
		if refusing := l.refusing(&j.Request); refusing >= 0 && !l.fallback.Overrides.Blocked(&j.Request, l.backend.now()) {
			return refusing, unavailable(cause)
		}
		l.inMemory(&j.Request, &j.Outcome)
	}
	return l.conclude(&j.Request, &j.Outcome, d, r.States), nil
}

// report tells the statistics, the denial log and the hook of what decide has returned.
func (l *Limiter) report(ctx context.Context, j *batch.Job, r *Request, d *Decision, binding int, err error) {
	switch {
	case err == nil:
		l.record(j, binding, d.Degraded)
	case d.Degraded:
		l.latency.observe(int64(l.clock.Now() - j.Start))
		l.policyOf(&j.Request.Items[binding]).tally.degraded.refused.Add(1)
	default:
		return
	}
	if l.config.OnDecision != nil {
		l.config.OnDecision(ctx, *r, *d)
	}
}
