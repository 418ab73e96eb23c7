package prefetch

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

const (
	// A lease is at most one part in largestShare of what remains. It is sized from an earlier
	// answer, so it asks for a little less, and only seldom has to be cut down.
	largestShare = 100
	askedShare   = 128

	// leastRequests is how many requests a lease must hold to be worth fetching and giving back.
	leastRequests = 3

	// demandDecay is the time in which past use loses all but 1/e of its weight.
	demandDecay = 500 * time.Millisecond

	// expectedUse is the part of its time in which a lease is expected to be used up.
	// Most leases then leave nothing to give back.
	expectedUse = 0.75

	// fastestGrowth is how many times larger than the last one a surge can make a lease.
	fastestGrowth = 4
)

func worthLeasing(size, cost int64) bool { return size >= leastRequests*max(cost, 1) }

// A counter is what the instance knows of one that it has lately spent from.
type counter struct {
	core.Counter
	prefetcher *Prefetcher

	// The newer lease is fetched while the older one is still served.
	older, newer atomic.Pointer[lease]

	remaining atomic.Int64 // in the database, at its latest answer

	// Both are running totals of lease sizes. fetched grows when a lease is asked for, and ended
	// once it has been refused or its rest given back. So fetched after a call, less ended before
	// it, is the most that this instance's leases can have held during that call.
	fetched, ended atomic.Int64

	paused atomic.Int32 // no lease is fetched while it is above 0

	mu        sync.Mutex
	demand    float64 // about what was used in the last demandDecay
	demandAt  core.Instant
	heardAt   core.Instant // when the call that told remaining was sent
	fetching  bool
	unwanted  bool // the lease that is being fetched has been recalled
	forgotten bool
	calls     int           // that fetch or give back, and are not over
	callsOver chan struct{} // nil unless someone waits for that
}

// take returns the lease that has paid the cost, or nil.
func (c *counter) take(t terms, cost int64, now core.Instant) *lease {
	// A lease moves from newer to older, so reading in this order cannot miss one.
	newer, older := c.newer.Load(), c.older.Load()
	switch {
	case older.take(t, cost, now):
		return older
	case newer.take(t, cost, now):
		return newer
	}
	return nil
}

// available is what remained at the database's latest answer, and what this instance holds.
func (c *counter) available() int64 {
	older, newer := c.older.Load(), c.newer.Load()
	if older == newer {
		older = nil
	}
	return c.remaining.Load() + older.unused() + newer.unused()
}

// missed notes a cost that no lease could pay, and that the database has admitted instead.
func (c *counter) missed(t terms, cost, remaining int64, sent, now core.Instant) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.hear(remaining, sent)
	if l := c.newer.Load(); l != nil && now < l.until && l.terms != t && l.unused() > 0 {
		return // A counter has leases under one set of terms at a time.
	}
	c.noteDemand(cost, now)

	// While calls take this long, a lease would be nearly over when it came.
	if now-sent < servedFor(c.Policy)/2 {
		c.refill(t, cost, now)
	}
}

// recall gives back the leases, and the one that is being fetched when it comes.
func (c *counter) recall() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.end(c.older.Load())
	c.end(c.newer.Load())
	c.demand, c.unwanted, c.heardAt = 0, c.fetching, -1
}

// quiet returns a channel that is closed when no call for the counter is in flight.
func (c *counter) quiet() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	over := c.callsOver
	if over == nil {
		over = make(chan struct{})
	}
	if c.calls == 0 {
		close(over)
	} else {
		c.callsOver = over
	}
	return over
}

// The methods below need the counter's lock.

// hear keeps the latest word on what remains. Answers can be handled out of their order.
func (c *counter) hear(remaining int64, sent core.Instant) {
	if sent > c.heardAt || sent == c.heardAt && remaining < c.remaining.Load() {
		c.heardAt = sent
		c.remaining.Store(remaining)
	}
}

// noteDemand adds a cost to the demand, and also what the leases have served since the last time.
// That is taken to have been spread evenly, which spares the served path a write.
func (c *counter) noteDemand(cost int64, now core.Instant) {
	served := 0.0
	for _, l := range [...]*lease{c.older.Load(), c.newer.Load()} {
		if l != nil {
			used := l.receipt.Cost - l.unused()
			served, l.noted = served+float64(used-l.noted), used
		}
	}
	if age := float64(now-c.demandAt) / float64(demandDecay); age > 0 {
		lost := -math.Expm1(-age)
		c.demand, served, c.demandAt = c.demand*(1-lost), served*lost/age, now
	}
	c.demand = max(c.demand+served+float64(cost), 0)
}

// expectedNeed is what the next lease should hold. The demand is slow to follow a surge, so
// a lease that has gone in half the expected time sets the pace instead.
func (c *counter) expectedNeed(now core.Instant) float64 {
	horizon := expectedUse * float64(servedFor(c.Policy))
	need := c.demand * horizon / float64(demandDecay)
	if l := c.newer.Load(); l != nil {
		if growth := horizon / float64(max(now-l.received, 1)); growth >= 2 {
			need = max(need, float64(l.noted)*min(growth, fastestGrowth))
		}
	}
	return need
}

// refill fetches a lease, if one is needed and would serve several requests of this cost.
func (c *counter) refill(t terms, cost int64, now core.Instant) {
	if l := c.newer.Load(); l != nil && now < l.until && !l.runsLow(cost) {
		return
	}
	size := int64(min(c.expectedNeed(now), float64(c.remaining.Load()/askedShare)))
	if p := c.prefetcher; worthLeasing(size, cost) && !c.fetching && !c.forgotten && c.paused.Load() == 0 && !p.closed.Load() && !p.busy() {
		c.fetching = true
		c.fetched.Add(size)
		c.calls++
		go c.fetch(t.clone(), size)
	}
}

// hold starts to serve a lease that has come, or as much of it as may be kept.
func (c *counter) hold(l *lease, remaining int64, now core.Instant) {
	size := l.receipt.Cost
	keep := min(size, (remaining+size)/largestShare)
	if c.unwanted || now >= l.until {
		keep = 0
	}
	if keep < size {
		c.giveBack(l, size-keep, size-keep)
	}
	if keep == 0 {
		return
	}
	l.receipt.Cost = keep
	l.left.Store(keep)
	c.noteDemand(0, now)
	c.end(c.older.Load())
	c.older.Store(c.newer.Load())
	c.newer.Store(l)
	c.prefetcher.expireLater(l)
}

// end stops serving a lease, and gives back what is left of it.
func (c *counter) end(l *lease) {
	if l == nil {
		return
	}
	left := l.left.Swap(closed)
	if left == closed {
		return
	}
	c.older.CompareAndSwap(l, nil)
	c.newer.CompareAndSwap(l, nil)
	c.giveBack(l, left, l.receipt.Cost)
}

// giveBack refunds an amount of a lease in the background, and then adds ending to c.ended.
func (c *counter) giveBack(l *lease, amount, ending int64) {
	windowIsOver := c.Policy.Algorithm == core.Fixed && l.timeAt(c.prefetcher.config.Clock.Now()) >= l.reset
	if amount == 0 || windowIsOver {
		c.ended.Add(ending)
		return
	}
	receipt := l.receipt
	receipt.Cost = amount
	c.calls++
	go c.refund(l.terms, receipt, ending)
}

func (c *counter) callIsOver() {
	if c.calls--; c.calls == 0 && c.callsOver != nil {
		close(c.callsOver)
		c.callsOver = nil
	}
}
