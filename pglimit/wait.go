package pglimit

import (
	"context"
	"fmt"
	"time"

	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
)

// askEvery bounds how long the first waiter sleeps, so that it feels an edit within a second.
const askEvery = 500 * time.Millisecond

// Wait blocks until the request is admitted, and returns that decision. Within one instance,
// requests for the same counters are admitted first come, first served, and only the first
// in line asks the database.
//
// It fails at once with [ErrBlocked], with an error that wraps [ErrNeverFits], or, if the wait
// would pass ctx's deadline, with one that wraps [context.DeadlineExceeded]. The decision is
// then the denial that shows it. Its other errors are those of [Limiter.Allow].
// Only the outcome counts in the statistics and the denial log.
func (l *Limiter) Wait(ctx context.Context, r Request) (Decision, error) {
	a, err := l.newAttempt(&r)
	if err != nil {
		return Decision{}, err
	}
	w := a.waiter
	defer l.waiters.leave(w)

	// A request with no line ahead of it is decided like any other, and may share a batch.
	last, waiting := l.waiters.peek(w)
	if !waiting || last.mayNeverFit(w) || l.fallback.Overrides.Blocked(&a.job.Request, l.backend.now()) {
		if done, err := a.try(ctx, &r); done {
			return a.Decision, err
		}
		last = a.denial()
	}
	if ahead, first := l.waiters.join(w, last); !first {
		if wait := last.leastWait(w, ahead, l.clock.Now()); passesDeadline(ctx, wait) {
			return a.giveUp(ctx, &r, last, wait)
		}
	}

	select {
	case <-w.first:
	case <-ctx.Done():
		return Decision{}, ctx.Err()
	case <-l.closing:
		return Decision{}, unavailable(core.ErrClosed)
	}
	for {
		if done, err := a.try(ctx, &r); done {
			return a.Decision, err
		}
		last = a.denial()
		l.waiters.update(w, last)
		if err := l.sleep(ctx, min(last.until, a.job.Outcome.Received+askEvery)); err != nil {
			return Decision{}, err
		}
	}
}

func (l *Limiter) sleep(ctx context.Context, until core.Instant) error {
	due := make(chan struct{})
	defer l.clock.AfterFunc(until, func() { close(due) })()
	select {
	case <-due:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-l.closing:
		return unavailable(core.ErrClosed)
	}
}

func passesDeadline(ctx context.Context, wait time.Duration) bool {
	deadline, ok := ctx.Deadline()
	return ok && wait > time.Until(deadline)
}

// An attempt is a waiting request with its latest decision.
type attempt struct {
	Decision
	limiter *Limiter
	waiter  *waiter
	job     *batch.Job
	binding int
}

func (l *Limiter) newAttempt(r *Request) (*attempt, error) {
	j, err := l.newJob(core.Allow, r)
	if err != nil {
		return nil, err
	}
	return &attempt{limiter: l, waiter: l.waiters.arrive(&j.Request), job: j}, l.refusePlaces(&j.Request)
}

// try decides the request once more, and reports whether that ends the wait.
func (a *attempt) try(ctx context.Context, r *Request) (done bool, err error) {
	l := a.limiter
	if !a.job.Reusable() {
		if a.job, err = l.newJob(core.Allow, r); err != nil {
			return true, err
		}
	}
	a.Decision = Decision{}
	a.binding, _, err = l.decide(ctx, a.job, r, &a.Decision)
	if err == nil && !a.Allowed && !a.NeverFits && !a.Blocked && !passesDeadline(ctx, a.ResetAfter) {
		return false, nil
	}
	a.report(ctx, r, err)
	switch {
	case err != nil || a.Allowed:
		return true, err
	case a.Blocked:
		return true, ErrBlocked
	case a.NeverFits:
		return true, fmt.Errorf("%w: its cost is above what policy %q ever admits", ErrNeverFits, a.Policy)
	}
	return true, a.tooLate()
}

// report leaves the line first, so that a slow Config.OnDecision holds up nobody in it.
func (a *attempt) report(ctx context.Context, r *Request, err error) {
	a.limiter.waiters.leave(a.waiter)
	a.limiter.report(ctx, a.job, r, &a.Decision, a.binding, err)
}

func (a *attempt) tooLate() error {
	return fmt.Errorf("pglimit: policy %q needs a wait of %v, which would pass the deadline: %w", a.Policy, a.ResetAfter, context.DeadlineExceeded)
}

// giveUp denies a request because of those ahead of it, as the last denial of its line did.
func (a *attempt) giveUp(ctx context.Context, r *Request, last *denial, wait time.Duration) (Decision, error) {
	l, o := a.limiter, &a.job.Outcome
	o.Set(&core.Outcome{At: last.at.Add(l.clock.Now() - last.received), Cached: true})
	for i, it := range a.job.Request.Items {
		result := last.results[it.Policy]
		if result.Verdict = core.Fits; it.Policy == last.binding {
			result.Verdict, result.Reset, a.binding = core.Over, o.At.Add(wait), i
		}
		o.Results = append(o.Results, result)
	}
	a.Decision = Decision{Degraded: last.degraded}
	l.conclude(&a.job.Request, o, &a.Decision, r.States)
	a.report(ctx, r, nil)
	return a.Decision, a.tooLate()
}

func (a *attempt) denial() *denial {
	r, o := &a.job.Request, &a.job.Outcome
	d := &denial{
		binding: r.Items[a.binding].Policy, results: make(map[*core.Policy]core.Result, len(r.Items)), degraded: a.Degraded,
		at: o.At, received: o.Received, until: o.Received + a.ResetAfter,
	}
	for i, it := range r.Items {
		d.results[it.Policy] = o.Results[i]
	}
	return d
}
