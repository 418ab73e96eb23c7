package pglimit

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
)

func (l *Limiter) postgres() *postgres {
	if b, ok := l.backend.(*Batcher); ok {
		return b.postgres
	}
	return l.backend.(*postgres) //nolint:errcheck // Only such limiters are passed.
}

// A Batcher makes a limiter's calls reach a lane together, and sees in which order they take effect.
type Batcher struct {
	*postgres
	unused *batch.Queue

	// The lane waits at the gate with the plug, while the batch gathers behind it.
	gate    sync.Mutex
	plug    *batch.Job
	plugged chan struct{}

	begun   chan struct{}
	current int
	index   map[*core.Request]int
	effects []Effect
}

// An Effect is the outcome of the call at Index. It is zero if the call had nothing to send.
type Effect struct {
	Index int
	core.Outcome
}

// NewBatcher takes over a new limiter, whose calls must from then on be made through [Batcher.Together].
func NewBatcher(l *Limiter) *Batcher {
	b := &Batcher{postgres: l.postgres(), plug: batch.NewJob(), plugged: make(chan struct{})}
	b.plug.Request.Items = []core.Item{{Counter: core.Counter{Policy: l.policies[0].core}}}
	hasQuota := slices.ContainsFunc(l.policies, func(p *policy) bool { return p.Algorithm == Quota })
	config := l.queueConfig(b.postgres, hasQuota)
	newDecider := config.NewDecider
	config.NewDecider = func() core.Decider { return watchedDecider{b, newDecider()} }
	b.queue.Close()
	b.queue, l.backend = batch.New(config), b
	b.unused, b.durable = b.durable, b.queue // Two queues would leave the order open.
	return b
}

func (b *Batcher) close() {
	b.durable = b.unused
	b.postgres.close()
}

// Together starts the calls in order, lets those that are queued go as one batch, and
// returns their effects in the order in which they took place.
func (b *Batcher) Together(now core.Instant, calls []func()) ([]Effect, error) {
	b.gate.Lock()
	b.effects, b.index, b.plug.Start = nil, map[*core.Request]int{}, now
	if err := b.queue.Submit(b.plug); err != nil {
		b.gate.Unlock()
		return nil, err
	}
	<-b.plugged

	var running sync.WaitGroup
	for i, call := range calls {
		returned := make(chan struct{})
		b.current, b.begun = i, make(chan struct{})
		running.Go(func() {
			defer close(returned)
			call()
		})
		select {
		case <-b.begun:
		case <-returned:
			b.effects = append(b.effects, Effect{Index: i})
		}
	}
	b.gate.Unlock()
	running.Wait()
	return b.effects, b.plug.Wait(context.Background())
}

func (b *Batcher) do(ctx context.Context, j *batch.Job) error {
	b.index[&j.Request] = b.current
	queued := b.begin(j)
	if !queued {
		b.note(&j.Request, &j.Outcome)
	}
	if b.begun <- struct{}{}; !queued {
		return nil
	}
	return j.Wait(ctx)
}

func (b *Batcher) note(r *core.Request, o *core.Outcome) {
	effect := Effect{Index: b.index[r]}
	effect.Set(o)
	b.effects = append(b.effects, effect)
}

type watchedDecider struct {
	batcher *Batcher
	next    core.Decider
}

func (w watchedDecider) Decide(requests []*core.Request, deliver func(int, *core.Outcome)) {
	b := w.batcher
	isPlug := requests[0] == &b.plug.Request
	if isPlug {
		b.plugged <- struct{}{}
	}
	b.gate.Lock()
	defer b.gate.Unlock()
	if isPlug {
		deliver(0, &core.Outcome{})
		return
	}
	w.next.Decide(requests, func(n int, o *core.Outcome) {
		if !errors.Is(o.Err, core.ErrBusy) {
			b.note(requests[n], o)
		}
		deliver(n, o)
	})
}

// Resolve returns a request as the limiter's database would get it.
func (l *Limiter) Resolve(op core.Op, r Request) (*core.Request, error) {
	resolved := new(core.Request)
	return resolved, l.resolve(op, &r, resolved)
}

// Renew renews the reservation's places, as its timer would.
func (res *Reservation) Renew() { res.renewPlaces() }

// SetSuspended does for a limiter with no PostgreSQL what the database's reply would.
func (l *Limiter) SetSuspended(policy string, suspended bool) {
	l.byName[policy].core.Suspended.Store(suspended)
}

// ForgetDenials empties the denial cache, as the passing of real time would.
func (l *Limiter) ForgetDenials() { l.postgres().cache.Clear() }

// RefreshCopy brings the copy of the overrides up to date, which the fast path needs.
func (l *Limiter) RefreshCopy(ctx context.Context) error {
	return l.postgres().upkeep.Refresh(ctx, func(time.Duration) {})
}

// Sweep makes one whole pass.
func (l *Limiter) Sweep(ctx context.Context) error {
	sweeper := l.postgres().upkeep.NewSweeper(0)
	for more := true; more; {
		more = sweeper.Step(ctx)
	}
	return sweeper.Err
}

// FlushDenials writes the denial log now.
func (l *Limiter) FlushDenials(ctx context.Context) error {
	return l.postgres().upkeep.WriteDenials(ctx)
}
