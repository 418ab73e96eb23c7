package pglimit

import (
	"container/list"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
)

// waiters are the calls to Wait that have been denied, in one line for each set of counters.
type waiters struct {
	arrivals atomic.Uint64

	mu      sync.Mutex
	lines   map[string]*line
	waiting int
}

type line struct {
	list.List                        // of *waiter, by arrival
	costs     map[*core.Policy]int64 // of all in it
	last      *denial
}

type waiter struct {
	line    string
	arrival uint64
	items   []core.Item
	first   chan struct{} // closed when it is first in line
	place   *list.Element // nil while it is in no line
}

// A denial is the last that the first in a line has got. It does not change.
type denial struct {
	binding         *core.Policy
	results         map[*core.Policy]core.Result
	degraded        bool
	at              core.Time
	received, until core.Instant
}

// arrive numbers a request, which is in no line yet.
func (ws *waiters) arrive(r *core.Request) *waiter {
	w := &waiter{arrival: ws.arrivals.Add(1), items: slices.Clone(r.Items), first: make(chan struct{})}
	slices.SortFunc(w.items, func(a, b core.Item) int { return a.Policy.Index - b.Policy.Index })
	var name strings.Builder
	for _, it := range w.items {
		// Stored names hold no control character.
		fmt.Fprintf(&name, "%d\x00%s\x00%s\x00", it.Policy.Index, it.Subject, it.App)
	}
	w.line = name.String()
	return w
}

// peek returns the last denial of the waiter's line, if there is such a line.
func (ws *waiters) peek(w *waiter) (*denial, bool) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ln := ws.lines[w.line]; ln != nil {
		return ln.last, true
	}
	return nil, false
}

// join puts the waiter in its line, and returns what the others there ask of the policy that binds.
func (ws *waiters) join(w *waiter, last *denial) (ahead int64, first bool) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ln := ws.lines[w.line]
	if ln == nil {
		if ws.lines == nil {
			ws.lines = make(map[string]*line)
		}
		ln = &line{costs: make(map[*core.Policy]int64), last: last}
		ws.lines[w.line] = ln
		w.place = ln.PushBack(w)
		close(w.first)
	} else {
		// Requests that were denied in one batch can get here in any order. The first keeps its place.
		before := ln.Back()
		for before.Prev() != nil && waiterAt(before).arrival > w.arrival {
			before = before.Prev()
		}
		w.place = ln.InsertAfter(w, before)
	}
	ahead = ln.costs[last.binding]
	for _, it := range w.items {
		ln.costs[it.Policy] += it.Cost
	}
	ws.waiting++
	return ahead, ln.Len() == 1
}

func waiterAt(e *list.Element) *waiter { return e.Value.(*waiter) } //nolint:errcheck,forcetypeassert // A line holds only waiters.

func (ws *waiters) update(w *waiter, last *denial) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.lines[w.line].last = last
}

func (ws *waiters) leave(w *waiter) {
	if w.place == nil {
		return
	}
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ln := ws.lines[w.line]
	wasFirst := ln.Front() == w.place
	ln.Remove(w.place)
	w.place = nil
	for _, it := range w.items {
		ln.costs[it.Policy] -= it.Cost
	}
	ws.waiting--
	if ln.Len() == 0 {
		delete(ws.lines, w.line)
	} else if wasFirst {
		close(waiterAt(ln.Front()).first)
	}
}

func (ws *waiters) count() int {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	return ws.waiting
}

// mayNeverFit reports whether the waiter should ask the database before it joins the line,
// because its cost is above the limit that the line has met, or its plan may give it another.
func (d *denial) mayNeverFit(w *waiter) bool {
	return slices.ContainsFunc(w.items, func(it core.Item) bool {
		result, limit := d.results[it.Policy], d.results[it.Policy].Limit
		if it.PlanLimit != core.NoPlan {
			limit = min(limit, it.PlanLimit)
		}
		return !result.Shadow && max(it.Cost, 1) > memory.Capacity(it.Policy, limit)
	})
}

// leastWait is how long the waiter has to wait at least, behind others who ask for so much.
func (d *denial) leastWait(w *waiter, ahead int64, now core.Instant) time.Duration {
	for _, it := range w.items {
		if it.Policy == d.binding {
			ahead += it.Cost
		}
	}
	return max(d.until-now, 0) + memory.LeastTime(d.binding, d.results[d.binding].Limit, ahead)
}
