package batch

import (
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// A crowdedLane serves a batch in several calls, of which all but the first meet a crowd.
type crowdedLane struct{}

func (crowdedLane) Decide(batch []*core.Request, deliver func(int, *core.Outcome)) {
	for n := range batch {
		deliver(n, &core.Outcome{Crowded: n > 0})
	}
}

func TestACrowdIsNoticedInAnyCallOfABatch(t *testing.T) {
	clock := core.SystemClock()
	q := &Queue{config: Config{Clock: clock, Timeout: time.Minute, NewDecider: func() core.Decider { return crowdedLane{} }}}
	ln := newLane(q, 0)
	q.lanes[0] = ln
	submit(t, q, core.Request{}, clock.Now())
	submit(t, q, core.Request{}, clock.Now())

	jobs, _ := ln.take(false)
	ln.send(jobs, ln.deliver)
	ln.rest()
	if !q.crowded.Load() {
		t.Error("the queue has not heard of the crowd, and may open its second lane")
	}
}
