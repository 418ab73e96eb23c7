package batch

import (
	"strconv"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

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
		j := NewJob()
		j.Request, j.Start = r, clock.Now()
		if err := q.Submit(j); err != nil {
			t.Fatal(err)
		}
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
