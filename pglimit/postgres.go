package pglimit

import (
	"context"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/denials"
	"github.com/pglimit/pglimit/internal/pgutil"
	"github.com/pglimit/pglimit/internal/prefetch"
	"github.com/pglimit/pglimit/internal/store"
	"github.com/pglimit/pglimit/internal/upkeep"
)

// postgres is the backend in production. A request takes what it can from leases. The rest of
// it meets the denial cache, waits in the queue, and is decided by the store.
type postgres struct {
	leases   *prefetch.Prefetcher // nil if no policy prefetches
	cache    *denials.Cache
	queue    *batch.Queue
	store    *store.Store
	upkeep   *upkeep.Upkeep
	activity *pgutil.Activity

	// Requests with a quota wait for the disk in a queue of their own. Once both queues are in
	// use, that gets a connection of its own too.
	durable *batch.Queue
	billing *billing
	used    atomic.Uint32 // a bit for each queue
}

func (l *Limiter) openPostgres(ctx context.Context, pool *pgxpool.Config, env core.Environment) (*postgres, error) {
	var policies []*core.Policy
	for _, p := range l.policies {
		policies = append(policies, p.core)
	}
	activity := pgutil.NewActivity(env.Scale(pgutil.IdleAfter))
	db, err := store.Open(ctx, store.Config{
		Pool: pool, Policies: policies, Timeout: l.config.Timeout, Clock: l.clock, Scale: env.Scale, Logger: l.config.Logger,
		Idle:      activity.Idle,
		Overrides: &l.fallback.Overrides,
		Decided:   func(requests int) { l.batchSize.observe(int64(requests)) },
	})
	if err != nil {
		return nil, err
	}

	b := &postgres{cache: denials.NewCache(&l.fallback.Overrides), store: db, billing: &l.billing, activity: activity}
	b.upkeep = upkeep.Start(ctx, upkeep.Config{
		Store: db, Clock: l.clock, Scale: env.Scale, Logger: l.config.Logger, Activity: b.activity, Denials: &l.denials,
		Backlog: l.billing.backlog, Overrides: &l.fallback.Overrides, SweepInterval: l.config.SweepInterval,
	})
	b.queue, b.durable = batch.New(l.queueConfig(b, false)), batch.New(l.queueConfig(b, true))
	if l.config.prefetches() {
		b.leases = prefetch.New(l.prefetchConfig(b))
	}
	return b, nil
}

func (l *Limiter) queueConfig(b *postgres, durable bool) batch.Config {
	return batch.Config{
		Clock: l.clock, Timeout: l.config.Timeout, Linger: l.config.Linger,
		NewDecider: func() core.Decider {
			return &laneDecider{clock: l.clock, cache: b.cache, next: b.store.NewDecider(durable), learn: l.learn}
		},
		SecondLane: func(open bool) { b.store.SecondLane(durable, open) },
	}
}

func (b *postgres) do(ctx context.Context, j *batch.Job) error {
	if b.leases != nil {
		return b.leases.Do(ctx, j)
	}
	return b.ask(ctx, j)
}

func (b *postgres) ask(ctx context.Context, j *batch.Job) error {
	if queued := b.begin(j); !queued {
		return nil
	}
	return j.Wait(ctx)
}

// begin sets the job's outcome, or else queues it.
func (b *postgres) begin(j *batch.Job) (queued bool) {
	b.activity.Touch()
	if j.Request.Op == core.Allow && b.cache.Deny(j.Asked(), j.Start, &j.Outcome) {
		return false
	}
	err := store.ErrFailing
	if queue := b.queueFor(&j.Request); queue != nil {
		if err = queue.Submit(j); err == nil {
			return true
		}
	}
	if !j.Request.Op.Decides() {
		b.cache.Forget(&j.Request)
	}
	j.Outcome.Err = err
	return false
}

// queueFor returns nil while the request's breaker is open.
func (b *postgres) queueFor(r *core.Request) *batch.Queue {
	queue, failing, bit := b.queue, b.store.Failing(), uint32(1)
	if r.Durable() {
		queue, failing, bit = b.durable, b.store.FailingDurably(), 2
	}
	if b.used.Load()&bit == 0 && b.used.Or(bit) == 3^bit {
		b.store.Grow(1)
	}
	if failing {
		return nil
	}
	return queue
}

func (b *postgres) now() core.Time   { return b.store.Now() }
func (b *postgres) failing() bool    { return b.store.FailingDurably() }
func (b *postgres) failures() uint64 { return b.store.Failures() }

func (b *postgres) close() {
	if b.leases != nil {
		b.leases.Close()
	}
	b.queue.Close()
	b.durable.Close()
	b.billing.wait()
	b.upkeep.Stop()
	b.store.Close()
	b.cache.Clear()
}

// A laneDecider stands between a lane and the store. It answers the requests whose denial
// has been cached while they waited, and learns from the others' outcomes in their order.
type laneDecider struct {
	clock core.Clock
	cache *denials.Cache
	next  core.Decider
	learn func(*core.Request, *core.Outcome)

	cached  core.Outcome
	rest    []*core.Request
	numbers []int // of rest, in the batch
}

func (d *laneDecider) Decide(requests []*core.Request, deliver func(int, *core.Outcome)) {
	d.rest, d.numbers = d.rest[:0], d.numbers[:0]
	now := d.clock.Now()
	for n, r := range requests {
		if r.Op == core.Allow && d.cache.Deny(r, now, &d.cached) {
			deliver(n, &d.cached)
		} else {
			d.rest, d.numbers = append(d.rest, r), append(d.numbers, n)
		}
	}
	d.next.Decide(d.rest, func(n int, o *core.Outcome) {
		if o.Err == nil {
			d.cache.Learn(d.rest[n], o)
			d.learn(d.rest[n], o)
		}
		deliver(d.numbers[n], o)
	})
}
