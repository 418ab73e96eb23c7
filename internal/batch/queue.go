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

// The second lane opens when, within one period, this many requests would have gone to
// it and batches held several requests each. It closes after a long run of quieter periods.
const (
	loadPeriod      = 50 * time.Millisecond
	busyRequests    = 125
	busyBatch       = 4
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
	seed    maphash.Seed
	wide    atomic.Bool
	closing chan struct{}
	running sync.WaitGroup

	load struct {
		sync.Mutex
		since, busyAt             core.Instant
		batches, requests, second int
		stopTimer                 func() bool
	}
}

// New starts a queue.
func New(config Config) *Queue {
	q := &Queue{config: config, seed: maphash.MakeSeed(), closing: make(chan struct{})}
	for i := range q.lanes {
		q.lanes[i] = newLane(q)
		q.running.Go(q.lanes[i].run)
	}
	return q
}

// Submit queues a job whose Request and Start are set. Unless it fails, call [Job.Wait].
func (q *Queue) Submit(j *Job) error {
	if q.wide.Load() {
		return q.lanes[q.laneOf(&j.Request)].enqueue(j)
	}
	return q.lanes[0].enqueue(j)
}

// laneOf keeps requests that share a counter in one lane, mostly, so that they merge
// rather than wait for each other's locks.
func (q *Queue) laneOf(r *core.Request) uint64 {
	// What frees a holder's places must not overtake the request that takes them, whose
	// caller may have left. Only the first lane is always open.
	if r.Holder != 0 {
		return 0
	}
	subject := r.Key
	for i := range r.Items {
		if r.Items[i].Policy.Per == core.PerWorkspace {
			subject = r.Workspace
		}
	}
	return maphash.String(q.seed, subject) % uint64(len(q.lanes))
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
	// Hashing every request would cost more than the estimate is worth.
	second := 0
	if q.laneOf(&batch[0].Request) != q.laneOf(&batch[len(batch)-1].Request) {
		second = len(batch)
	}

	load := &q.load
	load.Lock()
	defer load.Unlock()
	if now-load.since > loadPeriod {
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
