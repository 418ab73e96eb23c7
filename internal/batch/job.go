package batch

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/pglimit/pglimit/internal/core"
)

var (
	errTimeout   = errors.New("the database did not answer in time")
	errNeverSent = errors.New("the request was given up before it was sent")
	errQueueFull = errors.New("too many requests are waiting for the database")
)

// A Job carries one request through a queue. Its lane, the lane's watchdog and the
// caller's context race to finish it, and only one of them does.
type Job struct {
	Request core.Request
	Outcome core.Outcome
	Start   core.Instant // the timeout counts from here

	deadline  atomic.Int64 // an instant, or 0 once the job is finished
	done      chan struct{}
	abandoned bool
	late      chan *core.Outcome // nil unless it is followed
	part      core.Request       // has no items unless only those are asked for
}

// NewJob returns a job that can be used for one request after another, while it is [Job.Reusable].
func NewJob() *Job { return &Job{done: make(chan struct{}, 1)} }

// Reusable is false once the job has timed out or was cancelled, because a lane may still read its request.
func (j *Job) Reusable() bool { return !j.abandoned }

// Asked returns the request that is sent, and that the database's outcome is about.
func (j *Job) Asked() *core.Request {
	if len(j.part.Items) > 0 {
		return &j.part
	}
	return &j.Request
}

// AskOnly narrows what is sent of a request that decides to some of its items, at least one.
func (j *Job) AskOnly(keep func(item int) bool) {
	items := j.part.Items[:0]
	for i := range j.Request.Items {
		if keep(i) {
			items = append(items, j.Request.Items[i])
		}
	}
	j.part = j.Request
	j.part.Items = items
}

// AskAll undoes [Job.AskOnly], unless the job is no longer reusable.
func (j *Job) AskAll() {
	if j.Reusable() {
		j.part.Items = j.part.Items[:0]
	}
}

// Follow lets [Job.Late] tell what became of the job. Call it before the job is submitted.
func (j *Job) Follow() {
	if j.late == nil {
		j.late = make(chan *core.Outcome, 1)
	}
}

// Late waits for the outcome of a followed job that is no longer reusable.
func (j *Job) Late() *core.Outcome { return <-j.late }

// Wait returns nil when the outcome is set, or else the context's error.
func (j *Job) Wait(ctx context.Context) error {
	select {
	case <-j.done:
	case <-ctx.Done():
		if j.claim() {
			j.abandoned = true
			return ctx.Err()
		}
		<-j.done
	}
	return nil
}

func (j *Job) finished() bool { return j.deadline.Load() == 0 }

// claim reports whether the job was still open. If so, the caller must finish it.
func (j *Job) claim() bool { return j.deadline.Swap(0) != 0 }

// finish hands the job back to its caller, unless that has gone. The lane must not touch it again.
func (j *Job) finish(o *core.Outcome) {
	if j.claim() {
		j.Outcome.Set(o)
		j.done <- struct{}{}
	} else if j.late != nil {
		late := new(core.Outcome)
		late.Set(o)
		j.late <- late
	}
}

// expire finishes the job if its deadline has passed. That is right even for a job that
// has since been finished and reused.
func (j *Job) expire(now core.Instant) {
	if deadline := j.deadline.Load(); deadline != 0 && core.Instant(deadline) <= now && j.deadline.CompareAndSwap(deadline, 0) {
		j.Outcome.Err, j.abandoned = errTimeout, true
		j.done <- struct{}{}
	}
}
