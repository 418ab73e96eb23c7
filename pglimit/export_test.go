package pglimit

import (
	"context"
	"sync"

	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
)

func (l *Limiter) postgres() *postgres { return l.backend.(*postgres) } //nolint:errcheck // Only such limiters are passed.

// A Call is one request of a batch.
type Call struct {
	Request
	Peek bool
}

// An Answer is the decision for the call at Index. Its reservation is nil for a peek.
type Answer struct {
	Index       int
	Decision    Decision
	States      []State
	Reservation *Reservation
	Cached      bool
}

// A Batcher makes a limiter's calls reach a lane together, and sees in which order they are decided.
type Batcher struct {
	limiter *Limiter
	gate    sync.Mutex // held while the lane has to wait
	mu      sync.Mutex
	order   []*core.Request
	holders int64
}

// NewBatcher replaces the limiter's queue with one whose deciders it watches.
func NewBatcher(l *Limiter) *Batcher {
	b, backend := &Batcher{limiter: l}, l.postgres()
	config := l.queueConfig(backend)
	newDecider := config.NewDecider
	config.NewDecider = func() core.Decider { return watched{b, newDecider()} }
	backend.queue.Close()
	backend.queue = batch.New(config)
	return b
}

type watched struct {
	*Batcher
	next core.Decider
}

func (w watched) Decide(requests []*core.Request, deliver func(int, *core.Outcome)) {
	w.gate.Lock()
	defer w.gate.Unlock()
	w.next.Decide(requests, func(n int, o *core.Outcome) {
		w.decided(requests[n])
		deliver(n, o)
	})
}

func (b *Batcher) decided(r *core.Request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.order = append(b.order, r)
}

// Send takes the calls through the denial cache and the lanes, and returns their answers in the
// order in which they were decided. A reservation that it returns does not renew its places.
func (b *Batcher) Send(ctx context.Context, calls []Call) ([]Answer, error) {
	l := b.limiter
	jobs, index := make([]*batch.Job, len(calls)), map[*core.Request]int{}
	for i := range calls {
		op := core.Allow
		if calls[i].Peek {
			op = core.Peek
		}
		j, err := l.newJob(op, &calls[i].Request)
		if err != nil {
			return nil, err
		}
		b.holders++
		j.Start, j.Request.Holder = l.clock.Now(), b.holders
		jobs[i], index[&j.Request] = j, i
	}

	var queued []*batch.Job
	b.gate.Lock()
	b.order = nil
	for _, j := range jobs {
		if l.postgres().begin(j) {
			queued = append(queued, j)
		} else {
			b.decided(&j.Request)
		}
	}
	b.gate.Unlock()
	for _, j := range queued {
		if err := j.Wait(ctx); err != nil {
			return nil, err
		}
	}

	var answers []Answer
	for _, r := range b.order {
		j := jobs[index[r]]
		if j.Outcome.Err != nil {
			return nil, j.Outcome.Err
		}
		answers = append(answers, l.answer(index[r], j))
	}
	return answers, nil
}

func (l *Limiter) answer(index int, j *batch.Job) Answer {
	a := Answer{Index: index, Cached: j.Outcome.Cached}
	l.conclude(&j.Request, &j.Outcome, &a.Decision, &a.States)
	if j.Request.Op == core.Allow {
		a.Reservation = &Reservation{Decision: a.Decision, limiter: l}
		a.Reservation.keep(j)
		never := func() bool { return false }
		a.Reservation.places = &places{stopRenewal: never, stopWatch: never}
	}
	return a
}

// Repeat sends one call to a limiter with no lanes, under the given holder.
func (l *Limiter) Repeat(ctx context.Context, call Call, like Answer) (Answer, error) {
	op := core.Allow
	if call.Peek {
		op = core.Peek
	}
	j, err := l.newJob(op, &call.Request)
	if err != nil {
		return Answer{}, err
	}
	if like.Reservation != nil {
		j.Request.Holder = like.Reservation.request.Holder
	}
	if err := l.send(ctx, j); err != nil {
		return Answer{}, err
	}
	return l.answer(like.Index, j), j.Outcome.Err
}

// Renew renews the reservation's places once.
func (res *Reservation) Renew() { res.adjustPlaces(core.Renew) }

// SetSuspended does for a limiter with no PostgreSQL what the database's reply would.
func (l *Limiter) SetSuspended(policy string, suspended bool) {
	l.byName[policy].core.Suspended.Store(suspended)
}

// ForgetDenials empties the denial cache, as the passing of real time would.
func (l *Limiter) ForgetDenials() { l.postgres().cache.Clear() }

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
