// Package batch gathers requests into batches, and keeps each one's deadline whatever
// its decider is stuck in. It knows no SQL and no algorithm.
package batch

import (
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// MaxBatch is the most requests that a decider gets at once.
const MaxBatch = 512

// The second lane opens when, within one period, this many requests could have gone to it
// and batches held several requests each. It closes after a long run of quieter periods.
// It also stays closed while other instances want the same subjects, because more calls would only wait more.
const (
	loadPeriod      = 50 * time.Millisecond
	busyRequests    = 125
	busyBatch       = 4
	crowdedFor      = time.Second
	closeSecondLane = 10 * time.Second
)

// Config configures a [Queue].
type Config struct {
	Clock           core.Clock
	Timeout, Linger time.Duration

	// NewDecider is called once for each lane, which has its decider to itself.
	NewDecider func() core.Decider

	// SecondLane hears when the second lane opens and closes. It must not block.
	SecondLane func(open bool)
}

// A Queue sends requests down one lane or, under heavy load, two.
type Queue struct {
	config  Config
	lanes   [2]*lane
	wide    atomic.Bool
	closing chan struct{}
	running sync.WaitGroup

	dispatcher dispatcher
	crowded    atomic.Bool // a call has met another instance's since the load was last measured

	load struct {
		sync.Mutex
		since, busyAt, crowdedUntil core.Instant
		batches, requests, second   int
		stopTimer                   func() bool
	}
}

// New starts a queue.
func New(config Config) *Queue {
	q := &Queue{config: config, dispatcher: dispatcher{seed: maphash.MakeSeed(), lingers: config.Linger > 0}, closing: make(chan struct{})}
	for i := range uint64(len(q.lanes)) {
		q.lanes[i] = newLane(q, i)
		q.running.Go(q.lanes[i].run)
	}
	return q
}

// Submit queues a job whose Request and Start are set. Unless it fails, call [Job.Wait].
func (q *Queue) Submit(j *Job) error {
	if q.wide.Load() {
		return q.dispatcher.choose(j.Asked(), &q.lanes).enqueue(j)
	}
	return q.lanes[0].enqueue(j)
}

// Close finishes the jobs that are waiting, and ends the lanes.
func (q *Queue) Close() {
	close(q.closing)
	q.running.Wait()
	q.load.Lock()
	defer q.load.Unlock()
	if q.load.stopTimer != nil {
		q.load.stopTimer()
	}
}

// measure opens the second lane if the load calls for it.
func (q *Queue) measure(batch []*Job, now core.Instant) {
	// Comparing every request would cost more than the estimate is worth.
	second := 0
	if subjectOf(&batch[0].Request) != subjectOf(&batch[len(batch)-1].Request) {
		second = len(batch) / 2
	}

	load := &q.load
	load.Lock()
	defer load.Unlock()
	if q.crowded.Swap(false) {
		load.crowdedUntil = now + crowdedFor
	}
	if now < load.crowdedUntil || now-load.since > loadPeriod {
		load.since, load.batches, load.requests, load.second = now, 0, 0, 0
	}
	load.batches, load.requests, load.second = load.batches+1, load.requests+len(batch), load.second+second
	if q.wide.Load() {
		if load.requests >= 2*busyRequests {
			load.busyAt = now
		}
	} else if load.second >= busyRequests && load.requests >= 2*busyRequests && load.requests >= busyBatch*load.batches && load.batches >= 4 {
		load.busyAt = now
		q.wide.Store(true)
		q.config.SecondLane(true)
		load.stopTimer = q.config.Clock.AfterFunc(now+closeSecondLane, q.narrow)
	}
}

func (q *Queue) narrow() {
	q.load.Lock()
	defer q.load.Unlock()
	if due := q.load.busyAt + closeSecondLane; q.config.Clock.Now() < due {
		q.load.stopTimer = q.config.Clock.AfterFunc(due, q.narrow)
		return
	}
	q.wide.Store(false)
	q.config.SecondLane(false)
}
