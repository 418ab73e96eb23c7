package prefetch

import (
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

const (
	// maxCounters bounds the counters that are tracked. The database decides for any others.
	maxCounters = 50_000

	// forgetAfter is how long a counter is tracked after its last use, at least and at most twice.
	forgetAfter = 2 * time.Second

	// expireEvery groups the ends of leases, so that they share a timer and a call.
	expireEvery = longestLease / 10
)

// find returns nil for an item whose counter is not tracked.
func (p *Prefetcher) find(it *core.Item) *counter {
	if it.Policy.LeaseFor == 0 {
		return nil
	}
	found, _ := p.counters.Load(it.Counter)
	c, _ := found.(*counter)
	return c
}

func (p *Prefetcher) all(yield func(*counter) bool) {
	p.counters.Range(func(_, found any) bool {
		c, _ := found.(*counter)
		return yield(c)
	})
}

// track is find that adds the counter if there is room.
func (p *Prefetcher) track(it *core.Item, now core.Instant) *counter {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.find(it); c != nil || p.tracked >= maxCounters {
		return c
	}
	c := &counter{Counter: it.Clone(), prefetcher: p, demandAt: now, heardAt: -1}
	p.counters.Store(c.Counter, c)
	p.tracked++
	p.sweepLater()
	return c
}

// sweepLater needs p.mu. With nothing tracked it sets no timer, so an idle instance does nothing.
func (p *Prefetcher) sweepLater() {
	if !p.sweeping && p.tracked > 0 && !p.closed.Load() {
		p.sweeping = true
		p.config.Clock.AfterFunc(p.config.Clock.Now()+forgetAfter, p.sweep)
	}
}

// sweep forgets the counters that are no longer in use.
func (p *Prefetcher) sweep() {
	now, forgotten := p.config.Clock.Now(), 0
	for c := range p.all {
		c.mu.Lock()
		if now-c.demandAt >= forgetAfter && c.calls == 0 && c.older.Load() == nil && c.newer.Load() == nil {
			c.forgotten = true
			p.counters.Delete(c.Counter)
			forgotten++
		}
		c.mu.Unlock()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tracked, p.sweeping = p.tracked-forgotten, false
	p.sweepLater()
}

// expireLater sees to it that the lease is given back. Serving it stops on time even if the timer is late.
func (p *Prefetcher) expireLater(l *lease) {
	at := (l.until + expireEvery - 1).Truncate(expireEvery)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.expiring[at] = append(p.expiring[at], l); len(p.expiring[at]) == 1 {
		p.config.Clock.AfterFunc(at, func() { p.expire(at) })
	}
}

func (p *Prefetcher) expire(at core.Instant) {
	p.mu.Lock()
	leases := p.expiring[at]
	delete(p.expiring, at)
	p.mu.Unlock()

	now := p.config.Clock.Now()
	for _, l := range leases {
		if l.left.Load() != closed {
			c := l.counter
			c.mu.Lock()
			c.noteDemand(0, now)
			c.end(l)
			c.mu.Unlock()
		}
	}
}
