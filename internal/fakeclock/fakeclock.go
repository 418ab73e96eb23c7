// Package fakeclock is a [core.Clock] that tests move.
package fakeclock

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// A Clock stands still until it is advanced. Its zero value is ready, and it is safe for concurrent use.
type Clock struct {
	mu     sync.Mutex
	now    core.Instant
	timers map[*timer]struct{}
}

type timer struct {
	at core.Instant
	f  func()
}

// Now implements [core.Clock].
func (c *Clock) Now() core.Instant {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.now
}

// AfterFunc implements [core.Clock].
func (c *Clock) AfterFunc(at core.Instant, f func()) (stop func() bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := &timer{at, f}
	if c.timers == nil {
		c.timers = make(map[*timer]struct{})
	}
	if at <= c.now {
		go f()
	} else {
		c.timers[t] = struct{}{}
	}
	return func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		_, pending := c.timers[t]
		delete(c.timers, t)
		return pending
	}
}

// Advance moves the clock forwards in one step. It returns when the functions that have become due have run.
func (c *Clock) Advance(d time.Duration) {
	c.mu.Lock()
	c.now += d
	var due []*timer
	for t := range c.timers {
		if t.at <= c.now {
			due = append(due, t)
			delete(c.timers, t)
		}
	}
	c.mu.Unlock()

	slices.SortFunc(due, func(a, b *timer) int { return cmp.Compare(a.at, b.at) })
	for _, t := range due {
		t.f()
	}
}
