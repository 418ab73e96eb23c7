package prefetch

import (
	"strings"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

const (
	// longestLease bounds the time from paying for a lease to giving back its rest.
	longestLease = 500 * time.Millisecond

	// rollingShare keeps a rolling window's leases to a twentieth of it, because they lengthen it.
	rollingShare = 20

	// closed is what is left of a lease that has ended.
	closed = -1
)

// LeaseFor returns the [core.Definition.LeaseFor] of a policy that prefetches.
func LeaseFor(algorithm core.Algorithm, window time.Duration) time.Duration {
	if algorithm == core.Rolling {
		return min(longestLease, window/rollingShare)
	}
	return longestLease
}

// servedFor leaves a tenth of a lease's time for giving it back, and for clocks that run at different speeds.
func servedFor(p *core.Policy) time.Duration { return p.LeaseFor - p.LeaseFor/10 }

// terms are all that the limit in force depends on, apart from the counter itself.
type terms struct {
	workspace, plan string
	planLimit       int64
}

func termsOf(r *core.Request, it *core.Item) terms { return terms{r.Workspace, r.Plan, it.PlanLimit} }

// clone returns terms that hold on to no larger string of the caller's.
func (t terms) clone() terms {
	return terms{strings.Clone(t.workspace), strings.Clone(t.plan), t.planLimit}
}

// A lease is an amount that the database has counted, for requests under the same terms.
type lease struct {
	counter *counter
	terms   terms
	receipt core.Receipt // whose cost is the lease's size
	shadow  bool
	reset   core.Time

	received, until core.Instant

	left   atomic.Int64
	ranLow atomic.Bool
	noted  int64 // how much of its use is in the counter's demand, under the counter's lock
}

// newLease takes the outcome in which the database has admitted a cost of size.
func newLease(c *counter, t terms, size int64, o *core.Outcome) *lease {
	result := &o.Results[0]
	l := &lease{
		counter: c, terms: t, shadow: result.Shadow, reset: result.Reset, received: o.Received,
		receipt: core.Receipt{
			Cost: size, PaidAt: o.At, Generation: result.Generation, Total: result.Total, Limit: result.Limit, Capacity: result.Limit,
		},
	}

	// The database paid no sooner than the request was sent, so a time that counts from there is never late.
	life := servedFor(c.Policy)
	if c.Policy.Algorithm == core.Fixed {
		open := result.Reset.Sub(o.At)
		life = min(life, open-open/100) // The database's clock may run a little faster.
	}
	l.until = o.Sent + life
	l.left.Store(size)
	return l
}

// take reports whether the lease has paid the cost. A cost of 0 needs room for 1, as in the database.
func (l *lease) take(t terms, cost int64, now core.Instant) bool {
	if l == nil || now >= l.until || l.terms != t {
		return false
	}
	for {
		left := l.left.Load()
		if left < max(cost, 1) {
			return false
		}
		if l.left.CompareAndSwap(left, left-cost) {
			return true
		}
	}
}

// putBack undoes take. If the lease has ended meanwhile, the cost goes back to the database.
func (l *lease) putBack(cost int64) {
	for left := l.left.Load(); left != closed; left = l.left.Load() {
		if l.left.CompareAndSwap(left, left+cost) {
			return
		}
	}
	c := l.counter
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fetched.Add(cost)
	c.giveBack(l, cost, cost)
}

func (l *lease) unused() int64 {
	if l == nil {
		return 0
	}
	return max(l.left.Load(), 0)
}

// runsLow reports whether the lease is down to its last eighth, or could not pay the cost.
func (l *lease) runsLow(cost int64) bool {
	left := l.left.Load()
	return left <= l.receipt.Cost/8 || left < cost
}

// served fetches the next lease before this one runs out, so that no request has to wait for it.
func (l *lease) served(cost int64, now core.Instant) {
	if c := l.counter; l.runsLow(cost) && !l.ranLow.Load() && !l.ranLow.Swap(true) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.noteDemand(0, now)
		c.refill(l.terms, cost, now)
	}
}

// timeAt estimates the database's time. It is never ahead of it, so a wait that counts from it is long enough.
func (l *lease) timeAt(now core.Instant) core.Time {
	return l.receipt.PaidAt.Add(max(now-l.received, 0).Truncate(time.Microsecond))
}

// describe writes the result of an item that the lease has paid for.
func (l *lease) describe(result *core.Result, at core.Time) {
	*result = core.Result{
		Shadow: l.shadow, Limit: l.receipt.Limit,
		Remaining:  min(l.counter.available(), l.receipt.Limit),
		Reset:      max(l.reset, at.Add(time.Microsecond)), // A rolling window's oldest slot may have been released since.
		Generation: l.receipt.Generation, Total: l.receipt.Total, PaidAt: l.receipt.PaidAt,
	}
}
