package pgutil

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

// IdleAfter is how long background work goes on after the last request.
const IdleAfter = 3 * time.Minute

// RestFactor is how many times longer background work rests than it runs.
const RestFactor = 4

const (
	// resumeDelay keeps background work out of the way of the request that woke it.
	resumeDelay = 500 * time.Millisecond
	// samples is how often, in one idleAfter, the time of a request is recorded.
	samples = 100
)

// Activity lets background work stop when there are no requests, so that a
// serverless database can sleep. It is safe for concurrent use.
type Activity struct {
	idleAfter time.Duration

	// sampled is true for a short while after a request's time was recorded.
	// The requests in that while share its record, and read no clock.
	sampled atomic.Bool

	mu      sync.Mutex
	idleAt  time.Time
	touched chan struct{} // closed, and replaced, when idleAt moves
}

// NewActivity returns an Activity that turns idle when it has had no request for
// idleAfter, or up to a hundredth longer. Its start counts as a request.
func NewActivity(idleAfter time.Duration) *Activity {
	return &Activity{idleAfter: idleAfter, idleAt: time.Now().Add(idleAfter), touched: make(chan struct{})}
}

// Touch notes a request. Nearly always it costs one atomic load.
func (a *Activity) Touch() {
	if !a.sampled.Load() {
		a.sample()
	}
}

func (a *Activity) sample() {
	if a.sampled.Swap(true) {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	period := a.idleAfter / samples
	a.idleAt = time.Now().Add(period).Add(a.idleAfter)
	close(a.touched)
	a.touched = make(chan struct{})
	time.AfterFunc(period, func() { a.sampled.Store(false) })
}

// Idle reports whether there has been no request for idleAfter.
func (a *Activity) Idle() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return !time.Now().Before(a.idleAt)
}

// Repeat calls step about every interval, from 3/4 to 5/4 of it, until ctx ends.
//
// While step reports more, it is called again after a rest of four times as long
// as it took, at most the interval, even when there are no requests. Otherwise an
// idle Activity holds the next call back until shortly after the next request.
// Several Repeats may share one Activity.
func (a *Activity) Repeat(ctx context.Context, interval time.Duration, step func(context.Context) (more bool)) {
	for Sleep(ctx, jittered(interval)) && a.awaitRequest(ctx, min(interval, resumeDelay)) {
		for began := time.Now(); step(ctx); began = time.Now() {
			if !Sleep(ctx, min(interval, RestFactor*time.Since(began))) {
				return
			}
		}
	}
}

// awaitRequest returns at once unless a is idle, and then about delay after the
// next request. It reports false if ctx ended.
func (a *Activity) awaitRequest(ctx context.Context, delay time.Duration) bool {
	a.mu.Lock()
	idle, touched := !time.Now().Before(a.idleAt), a.touched
	a.mu.Unlock()
	if !idle {
		return true
	}
	select {
	case <-touched:
		return Sleep(ctx, jittered(delay))
	case <-ctx.Done():
		return false
	}
}

// Sleep waits for d, and reports false if ctx has ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// jittered keeps instances that started together from working together.
func jittered(d time.Duration) time.Duration {
	d = min(d, math.MaxInt64/2)
	return d - d/4 + rand.N(d/2+1) //nolint:gosec // Nothing depends on it being unguessable.
}
