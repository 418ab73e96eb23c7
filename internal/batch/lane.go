package batch

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

const (
	maxQueue = 1 << 15 // jobs in one lane; more are refused at once

	// busyRetry is the pause before jobs whose counters were locked are sent again.
	busyRetry = 5 * time.Millisecond

	maxGather = 500 * time.Microsecond

	// watchEvery is how late a deadline can be noticed.
	watchEvery = 2 * time.Millisecond
)

// A lane sends whatever is waiting as one batch, and gathers the next while that is in
// flight. The busier it is, the less each request costs.
type lane struct {
	queue   *Queue
	number  uint64
	clock   core.Clock
	decider core.Decider
	wake    chan struct{}

	progress progress

	// The watchdog finishes jobs whose deadline has passed. One timer for each batch
	// costs far less than one for each job.
	watchdog *time.Timer

	mu             sync.Mutex
	waiting, taken []*Job
	oldest         core.Instant // the start from which the watchdog counts, while sending
	sending        bool
	closed         bool

	// Only the lane's goroutine uses these.
	sent, busy []*Job
	requests   []*core.Request
}

func newLane(q *Queue, number uint64) *lane {
	ln := &lane{queue: q, number: number, clock: q.config.Clock, decider: q.config.NewDecider(), wake: make(chan struct{}, 1)}
	ln.watchdog = time.AfterFunc(time.Hour, ln.expire)
	ln.watchdog.Stop()
	return ln
}

func (ln *lane) enqueue(j *Job) error {
	ln.mu.Lock()
	ahead := len(ln.waiting)
	switch {
	case ln.closed:
		ln.mu.Unlock()
		return core.ErrClosed
	case ahead >= maxQueue:
		ln.mu.Unlock()
		return errQueueFull
	}
	j.deadline.Store(int64(j.Start + ln.queue.config.Timeout))
	ln.waiting = append(ln.waiting, j)
	ln.progress.waiting.Add(1)
	if ln.sending && j.Start < ln.oldest {
		ln.watch(j.Start, ln.clock.Now())
	}
	ln.mu.Unlock()

	if ahead == 0 {
		select {
		case ln.wake <- struct{}{}:
		default:
		}
	}
	return nil
}

// run serves the lane until the queue closes, and then serves what is left in it.
func (ln *lane) run() {
	deliver := ln.deliver
	for closing, closed, size := ln.queue.closing, false, 0; !closed || len(ln.busy) > 0; {
		var retry <-chan time.Time
		if len(ln.busy) > 0 {
			retry = time.After(busyRetry)
		}
		select {
		case <-ln.wake:
			ln.linger()
		case <-retry:
		case <-closing:
			closing, closed = nil, true
		}
		if size > 1 {
			ln.gather()
		}

		again := len(ln.busy)
		taken, now := ln.take(closed)
		if fresh := taken[again:]; len(fresh) > 0 {
			ln.queue.measure(fresh, now)
		}
		for part := range slices.Chunk(taken, MaxBatch) {
			ln.send(part, deliver)
		}
		size = len(taken)
		ln.rest()
	}
}

func (ln *lane) send(jobs []*Job, deliver func(int, *core.Outcome)) {
	ln.sent, ln.requests = ln.sent[:0], ln.requests[:0]
	for _, j := range jobs {
		if j.finished() {
			j.finish(&core.Outcome{Err: errNeverSent})
		} else {
			ln.sent, ln.requests = append(ln.sent, j), append(ln.requests, j.Asked())
		}
	}
	if len(ln.requests) > 0 {
		ln.decider.Decide(ln.requests, deliver)
	}
}

func (ln *lane) deliver(n int, o *core.Outcome) {
	// Once the first answer is there, the others are about to follow.
	if ln.progress.inFlight.Load() > 0 {
		ln.progress.inFlight.Store(0)
	}
	if o.Crowded && !ln.queue.crowded.Load() {
		ln.queue.crowded.Store(true)
	}
	if o.Err != nil && errors.Is(o.Err, core.ErrBusy) {
		ln.queue.dispatcher.keep(ln.requests[n], ln)
		ln.busy = append(ln.busy, ln.sent[n])
	} else {
		ln.sent[n].finish(o)
	}
}

// linger holds the oldest job back for Config.Linger, so that later ones can join it.
func (ln *lane) linger() {
	if ln.queue.config.Linger == 0 {
		return
	}
	var wait time.Duration
	ln.mu.Lock()
	if n := len(ln.waiting); n > 0 && n < MaxBatch {
		wait = ln.waiting[0].Start + ln.queue.config.Linger - ln.clock.Now()
	}
	ln.mu.Unlock()
	time.Sleep(wait)
}

// gather yields to other goroutines for as long as they keep adding jobs. That gives a
// busy machine fewer and larger batches, and costs an idle one no time.
func (ln *lane) gather() {
	for began, last := ln.clock.Now(), -1; ln.clock.Now()-began < maxGather; runtime.Gosched() {
		ln.mu.Lock()
		n := len(ln.waiting)
		ln.mu.Unlock()
		if n == last || n >= MaxBatch {
			return
		}
		last = n
	}
}

// take returns the jobs to send again and then those that are waiting, and sets the watchdog.
func (ln *lane) take(closed bool) ([]*Job, core.Instant) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.taken, ln.waiting = ln.waiting, ln.taken[:0]
	ln.sending, ln.closed = true, closed

	now := ln.clock.Now()
	for _, j := range ln.busy {
		j.expire(now)
	}
	ln.taken, ln.busy = slices.Insert(ln.taken, 0, ln.busy...), ln.busy[:0]
	ln.progress.begun.Add(1)
	ln.progress.waiting.Store(0)
	ln.progress.inFlight.Store(int64(len(ln.taken)))

	// The first job need not be the oldest, because a request that is asked again keeps its start.
	oldest := now
	for _, j := range ln.taken {
		oldest = min(oldest, j.Start)
	}
	ln.watch(oldest, now)
	return ln.taken, now
}

// watch sets the watchdog to the deadline of a job that started at oldest. It needs the lane's lock.
func (ln *lane) watch(oldest, now core.Instant) {
	ln.oldest = oldest
	ln.watchdog.Reset(oldest + ln.queue.config.Timeout - now)
}

func (ln *lane) rest() {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.sending = false
	ln.progress.ended.Add(1)
	ln.progress.inFlight.Store(0)
	ln.watchdog.Stop()
	clear(ln.taken)
}

func (ln *lane) expire() {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if !ln.sending {
		return
	}
	now := ln.clock.Now()
	for _, jobs := range [][]*Job{ln.taken, ln.waiting} {
		for _, j := range jobs {
			j.expire(now)
		}
	}
	ln.watchdog.Reset(watchEvery)
}
