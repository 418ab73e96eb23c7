package batch

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/fakeclock"
)

func submit(t *testing.T, q *Queue, r core.Request, start core.Instant) *Job {
	t.Helper()
	j := NewJob()
	j.Request, j.Start = r, start
	if err := q.Submit(j); err != nil {
		t.Fatal(err)
	}
	return j
}

// A laneMarker answers each request with its lane's number, in place of a time.
type laneMarker core.Time

func (m laneMarker) Decide(batch []*core.Request, deliver func(int, *core.Outcome)) {
	for n := range batch {
		deliver(n, &core.Outcome{At: core.Time(m)})
	}
}

func TestAHoldersRequestsStayInOneLaneWhenTheSecondOpens(t *testing.T) {
	var lanes laneMarker
	clock := core.SystemClock()
	q := New(Config{Clock: clock, Timeout: time.Minute, NewDecider: func() core.Decider { lanes++; return lanes }})
	defer q.Close()
	laneOf := func(r core.Request) core.Time {
		j := submit(t, q, r, clock.Now())
		if err := j.Wait(t.Context()); err != nil {
			t.Fatal(err)
		}
		return j.Outcome.At
	}

	for holder := int64(1); holder <= 64; holder++ {
		key := strconv.FormatInt(holder, 10)
		q.wide.Store(false)
		reserved := laneOf(core.Request{Op: core.Allow, Key: key, Holder: holder})
		q.wide.Store(true)
		if freed := laneOf(core.Request{Op: core.Settle, Key: key, Holder: holder}); freed != reserved {
			t.Fatalf("a place was taken in lane %d and freed in lane %d, which can come first", reserved, freed)
		}
	}
}

// A gatedLane answers as a laneMarker does, once its gate lets it.
type gatedLane struct {
	laneMarker
	began, gate chan struct{}
}

func (g gatedLane) Decide(batch []*core.Request, deliver func(int, *core.Outcome)) {
	g.began <- struct{}{}
	<-g.gate
	g.laneMarker.Decide(batch, deliver)
}

func TestARequestTakesTheFreeLaneUnlessItsSubjectIsInFlight(t *testing.T) {
	lane := gatedLane{began: make(chan struct{}, 8), gate: make(chan struct{})}
	clock := core.SystemClock()
	q := New(Config{Clock: clock, Timeout: time.Minute, NewDecider: func() core.Decider { lane.laneMarker++; return lane }})
	defer q.Close()
	q.wide.Store(true)
	ask := func(key string) *Job { return submit(t, q, core.Request{Key: key}, clock.Now()) }
	other := "b"
	for q.dispatcher.slotOf(&core.Request{Key: other}) == q.dispatcher.slotOf(&core.Request{Key: "a"}) {
		other += "b"
	}

	first := ask("a")
	<-lane.began
	same, different := ask("a"), ask(other)
	close(lane.gate)
	for j, want := range map[*Job]core.Time{first: 1, same: 1, different: 2} {
		if err := j.Wait(t.Context()); err != nil || j.Outcome.At != want {
			t.Errorf("key %s took lane %d with the error %v, want lane %d", j.Request.Key, j.Outcome.At, err, want)
		}
	}
}

// A request that is asked again keeps its start, so a job can be older than those ahead of it.
func TestAnOlderJobKeepsItsDeadlineBehindNewerOnes(t *testing.T) {
	const timeout = time.Hour
	for name, sent := range map[string]bool{"waiting": false, "sent": true} {
		t.Run(name, func(t *testing.T) {
			lane := gatedLane{began: make(chan struct{}, 8), gate: make(chan struct{})}
			clock := new(fakeclock.Clock)
			clock.Advance(timeout)
			q := New(Config{Clock: clock, Timeout: timeout, NewDecider: func() core.Decider { return lane }})
			defer q.Close()
			defer close(lane.gate)

			submit(t, q, core.Request{}, clock.Now())
			<-lane.began
			submit(t, q, core.Request{}, clock.Now())
			older := submit(t, q, core.Request{}, clock.Now()-timeout+time.Millisecond)
			if sent {
				lane.gate <- struct{}{}
				<-lane.began
			}
			clock.Advance(time.Millisecond)

			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
			defer cancel()
			if err := older.Wait(ctx); err != nil || !errors.Is(older.Outcome.Err, errTimeout) {
				t.Errorf("Wait returned %v and the outcome has %v, want a timeout in the outcome", err, older.Outcome.Err)
			}
		})
	}
}

func TestUnderLingerARequestDoesNotSeekTheEmptierLane(t *testing.T) {
	q := New(Config{Clock: core.SystemClock(), Linger: time.Millisecond, NewDecider: func() core.Decider { return laneMarker(0) }})
	defer q.Close()
	q.lanes[0].progress.waiting.Store(100)
	var chosen [2]int
	for i := range 200 {
		chosen[q.dispatcher.choose(&core.Request{Key: strconv.Itoa(i)}, &q.lanes).number]++
	}
	if min(chosen[0], chosen[1]) < 50 {
		t.Errorf("the lanes got %v requests, want about as many each", chosen)
	}
}
