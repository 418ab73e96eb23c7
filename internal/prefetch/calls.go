package prefetch

import (
	"context"

	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
)

// maxInFlight bounds the prefetcher's own jobs in the queue, which leaves most of it to requests.
const maxInFlight = 4096

func (p *Prefetcher) busy() bool { return len(p.inFlight) == maxInFlight }

// fetch asks for a lease in a request of its own, so a denial of it denies nobody.
func (c *counter) fetch(t terms, size int64) {
	c.call(core.Allow, t, size, nil, func(o *core.Outcome) {
		if o.Err == nil {
			c.hear(o.Results[0].Remaining, o.Sent)
		}
		if o.Err == nil && o.Results[0].Verdict == core.Fits {
			c.hold(newLease(c, t, size, o), o.Results[0].Remaining, c.prefetcher.config.Clock.Now())
		} else {
			c.ended.Add(size)
		}
		c.fetching, c.unwanted = false, false
	})
}

// refund settles a receipt at 0. If that fails, the amount stays spent, which errs on the safe side.
func (c *counter) refund(t terms, receipt core.Receipt, ending int64) {
	c.call(core.Settle, t, 0, &receipt, func(*core.Outcome) { c.ended.Add(ending) })
}

// call sends a request for the counter alone, and passes its outcome to done under the counter's lock.
func (c *counter) call(op core.Op, t terms, cost int64, receipt *core.Receipt, done func(*core.Outcome)) {
	p := c.prefetcher
	j, ok := p.jobs.Get().(*batch.Job)
	if !ok {
		j = batch.NewJob()
		j.Follow()
	}
	r := &j.Request
	*r = core.Request{
		Op: op, Workspace: t.workspace, Plan: t.plan,
		Items: append(r.Items[:0], core.Item{Counter: c.Counter, PlanLimit: t.planLimit, Cost: cost}), Receipts: r.Receipts[:0],
	}
	if c.Policy.Per == core.PerKey {
		r.Key = c.Subject
	}
	if receipt != nil {
		r.Receipts = append(r.Receipts, *receipt)
	}

	p.inFlight <- struct{}{}
	j.Start = p.config.Clock.Now()
	_ = p.config.Send(context.Background(), j) // Its only error is the context's.
	o := &j.Outcome
	if j.Reusable() {
		defer p.jobs.Put(j)
	} else {
		o = j.Late() // A lease that comes after the timeout has been paid for too.
	}
	<-p.inFlight

	c.mu.Lock()
	defer c.mu.Unlock()
	done(o)
	c.callIsOver()
}
