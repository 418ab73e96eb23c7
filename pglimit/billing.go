package pglimit

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/pglimit/pglimit/internal/backlog"
	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
)

// billing keeps a quota's record equal to what was served when a caller's answer is not the
// database's: in an outage, after a timeout, or when the caller has left. It puts the
// difference in the backlog. Where it cannot know what the database did, it adds nothing,
// so nothing is ever counted twice.
type billing struct {
	backlog *backlog.Backlog

	// Each request holds a read lock until it is accounted for, so that Close can wait for all.
	open sync.RWMutex
}

func (b *billing) wait() {
	b.open.Lock()
	defer b.open.Unlock()
}

// follow sends a job, and reports whether there is nothing to account for, because the
// database answered in time or was never asked. Otherwise [billing.account] must be called.
func (l *Limiter) follow(ctx context.Context, j *batch.Job) (done bool, err error) {
	l.billing.open.RLock()
	j.Follow()
	err = l.send(ctx, j)
	if done = j.Reusable() && (err != nil || j.Outcome.Err == nil); done {
		l.billing.open.RUnlock()
	}
	return done, err
}

// account calls f with the database's outcome of a job that failed with cause: at once, or in the
// background if the job is still in flight. Such a job's request must not be changed.
func (b *billing) account(j *batch.Job, cause error, f func(*core.Outcome)) {
	if j.Reusable() {
		defer b.open.RUnlock()
		f(&core.Outcome{Err: cause})
		return
	}
	go func() {
		defer b.open.RUnlock()
		f(j.Late())
	}()
}

// A doubt tells whether it is unknown if the database has counted a degraded admission.
// That is clear only when the database's part is over, which may be after the caller has settled.
type doubt struct {
	clear chan struct{}

	mu      sync.Mutex
	inDoubt bool
	waiting func(inDoubt bool)
}

func (d *doubt) resolve(inDoubt bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	close(d.clear)
	if d.inDoubt = inDoubt; d.waiting != nil {
		d.waiting(inDoubt)
	}
}

// whenClear calls f now, or else leaves it to resolve. It takes one function in all.
func (d *doubt) whenClear(f func(inDoubt bool)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	select {
	case <-d.clear:
		f(d.inDoubt)
	default:
		d.waiting = f
	}
}

func (d *doubt) await(timeout time.Duration) {
	select {
	case <-d.clear:
	case <-time.After(timeout):
	}
}

// decideAndBill is decide for a request with a quota. It returns a doubt for a degraded
// admission, and for a request that is still in flight.
func (l *Limiter) decideAndBill(ctx context.Context, j *batch.Job, r *Request, d *Decision) (binding int, _ *doubt, err error) {
	done, err := l.follow(ctx, j)
	cause := j.Outcome.Err
	if binding = -1; err == nil {
		binding, err = l.decideFrom(j, r, d)
	}
	if done {
		return binding, nil, err
	}
	return binding, l.billUnanswered(j, cause, d.Allowed), err
}

// billUnanswered is for a request whose caller has left, or whose failure mode has decided it.
func (l *Limiter) billUnanswered(j *batch.Job, cause error, admitted bool) (fate *doubt) {
	var served *core.Outcome
	if admitted {
		served = new(core.Outcome)
		served.Set(&j.Outcome)
	}
	if admitted || !j.Reusable() {
		fate = &doubt{clear: make(chan struct{})}
	}
	l.billing.account(j, cause, func(o *core.Outcome) {
		counted, inDoubt := o.Err == nil && o.Admitted, errors.Is(o.Err, core.ErrMaybeDone)
		switch {
		case served == nil && counted:
			l.billing.oweAll(j.Asked(), o, -1)
		case served != nil && !counted && !inDoubt:
			l.billing.oweAll(&j.Request, served, 1)
		}
		if fate != nil {
			fate.resolve(inDoubt)
		}
	})
	return fate
}

// oweAll adds the costs of an admitted request's quotas to the backlog, or with a sign of -1 gives them back.
func (b *billing) oweAll(r *core.Request, o *core.Outcome, sign int64) {
	for i := range r.Items {
		if it := &r.Items[i]; it.IsQuota() {
			receipt := receiptOf(r, i, o)
			if sign > 0 {
				receipt.Generation = 0
			}
			b.backlog.Add(r, i, receipt, sign*it.Cost)
		}
	}
}

// settleAndBill is send for a settlement with a quota.
func (l *Limiter) settleAndBill(ctx context.Context, j *batch.Job) error {
	done, err := l.follow(ctx, j)
	if done {
		return err
	}
	l.billing.account(j, j.Outcome.Err, func(o *core.Outcome) {
		if o.Err == nil || errors.Is(o.Err, core.ErrMaybeDone) {
			return
		}
		for i, receipt := range j.Request.Receipts {
			if it := &j.Request.Items[i]; it.IsQuota() {
				l.billing.backlog.Add(&j.Request, i, receipt, it.Cost-receipt.Cost)
			}
		}
	})
	return err
}

// settleLocalQuotas is for a reservation that was admitted in memory. If the estimate may be
// missing from the record, nothing is taken off it.
func (l *Limiter) settleLocalQuotas(r *core.Request, estimate *doubt) error {
	l.billing.open.RLock()
	defer l.billing.open.RUnlock()
	if l.closed.Load() {
		return unavailable(core.ErrClosed)
	}
	quotas := only(r, (*core.Item).IsQuota)
	estimate.whenClear(func(inDoubt bool) {
		for i, receipt := range quotas.Receipts {
			if change := quotas.Items[i].Cost - receipt.Cost; change > 0 || !inDoubt {
				receipt.Generation = 0
				l.billing.backlog.Add(quotas, i, receipt, change)
			}
		}
	})
	return nil
}
