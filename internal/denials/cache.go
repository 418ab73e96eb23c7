// Package denials keeps what an instance knows of the requests that it has denied: a cache
// that spares the database a flood, and the log that support reads. It knows no SQL.
package denials

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
)

const (
	// MaxAge bounds how long a denial can outlive a reset, a raised limit or another instance's refund.
	MaxAge = 500 * time.Millisecond

	// maxAgeOfPlaces is shorter, because any other instance may free a place at any moment.
	maxAgeOfPlaces = 50 * time.Millisecond

	maxSubjects  = 8192
	maxOfSubject = 8
)

// A Cache keeps the counters of denied requests for a moment, and runs their algorithms on
// them. Other instances can only have added to a counter, so what the copy denies, at any
// cost, the database would deny too. It is safe for concurrent use.
type Cache struct {
	subjects *lru.Cache[string, []*entry] // whose slices never change
	writing  sync.Mutex
	until    atomic.Int64 // the instant at which the newest entry ends

	// newest spares a flood the look-up and its lock.
	newest atomic.Pointer[entry]

	blocks    blocks
	overrides *memory.Overrides
}

type entry struct {
	core.Counter
	memory.Standing

	// The limit is known only for the same workspace and plan.
	workspace, plan string
	planLimit       int64

	// A quota's period may not have opened, and then holds only for the same calendar.
	calendar core.Calendar

	at                    core.Time
	sent, received, until core.Instant
}

// NewCache returns an empty cache. It gives no counter's denial to a caller whom the overrides show to be blocked.
func NewCache(overrides *memory.Overrides) *Cache {
	subjects, _ := lru.New[string, []*entry](maxSubjects) // It fails only for a size below 1.
	return &Cache{subjects: subjects, blocks: blocks{callers: newCallers()}, overrides: overrides}
}

func (c *Cache) empty(now core.Instant) bool { return core.Instant(c.until.Load()) <= now }

// Deny sets the outcome and reports true if the request is sure to be denied.
func (c *Cache) Deny(r *core.Request, now core.Instant, o *core.Outcome) bool {
	if c.blocks.deny(r, now, o) {
		return true
	}
	if c.empty(now) {
		return false
	}
	var room [4]memory.Standing
	standings := room[:0]
	var earliest, latest core.Time
	for i := range r.Items {
		e := c.find(r, &r.Items[i])
		if e == nil || e.until <= now {
			return false
		}
		standings = append(standings, e.Standing)
		earliest, latest = max(earliest, e.at.Add(max(now-e.received, 0))), max(latest, e.at.Add(max(now-e.sent, 0)))
	}

	// The database's time lies between the two. Judging at the later one denies nothing
	// that would fit by now, and counting the wait from the earlier one keeps it long enough.
	const microsecond = core.Time(time.Microsecond)
	if memory.Decide(r, standings, latest-latest%microsecond, false, o); o.Admitted || c.overrides.Blocked(r, latest) {
		return false
	}
	ahead := o.At - (earliest - earliest%microsecond)
	o.At, o.Sent, o.Received, o.Cached = o.At-ahead, now, now, true
	for i := range o.Results {
		// Other keys may have used up the burst since, and then the shadow would have denied.
		if o.Results[i].Shadow && o.Results[i].Verdict == core.FromBurst {
			return false
		}
		if result := &o.Results[i]; r.Items[i].IsQuota() {
			result.State = standings[i].State
		} else if result.Verdict == core.Never || r.Items[i].TakesPlaces() {
			result.Reset -= ahead // These waits are a length of time rather than a moment.
		}
	}
	return true
}

func (c *Cache) find(r *core.Request, it *core.Item) *entry {
	if e := c.newest.Load(); e != nil && e.Subject == it.Subject && e.matches(r, it) {
		return e
	}
	entries, _ := c.subjects.Peek(it.Subject)
	for _, e := range entries {
		if e.matches(r, it) {
			return e
		}
	}
	return nil
}

func (e *entry) matches(r *core.Request, it *core.Item) bool {
	return e.Policy == it.Policy && e.App == it.App && e.planLimit == it.PlanLimit && e.workspace == r.Workspace &&
		e.plan == r.Plan && (!it.IsQuota() || e.calendar == r.Calendar)
}

// Learn keeps the counters of a denied request, and forgets those that a request has changed.
func (c *Cache) Learn(r *core.Request, o *core.Outcome) {
	switch {
	case r.Op == core.Peek:
	case o.Blocked:
		c.blocks.add(r, o)
	case r.Op == core.Allow && !o.Admitted:
		for i := range r.Items {
			c.add(r, &r.Items[i], &o.Results[i], o)
		}
	case !c.empty(o.Sent):
		c.Forget(r)
	}
}

func (c *Cache) add(r *core.Request, it *core.Item, result *core.Result, o *core.Outcome) {
	e := &entry{
		Counter:   it.Clone(),
		Standing:  memory.Standing{Limit: result.Limit, Shadow: result.Shadow, State: result.State, Burst: result.BurstState},
		workspace: strings.Clone(r.Workspace), plan: strings.Clone(r.Plan), planLimit: it.PlanLimit, calendar: r.Calendar,
		at: o.At, sent: o.Sent, received: o.Received, until: o.Sent + MaxAge,
	}
	if it.TakesPlaces() {
		e.until = o.Sent + maxAgeOfPlaces
	}
	if it.IsQuota() {
		// The next period depends on the request.
		e.until = min(e.until, o.Sent+e.State.WindowStart.Add(e.State.Span).Sub(o.At))
	}
	if burst, ok := r.BurstOf(it); ok && e.Burst == nil {
		// The database did not read the burst, so it may be unused.
		e.Burst = &core.State{Span: burst.Policy.Window}
	}

	c.writing.Lock()
	defer c.writing.Unlock()
	entries := []*entry{e}
	others, _ := c.subjects.Peek(it.Subject)
	for _, other := range others {
		if len(entries) < maxOfSubject && !other.matches(r, it) && other.until > o.Received {
			entries = append(entries, other)
		}
	}
	c.subjects.Add(e.Subject, entries)
	c.newest.Store(e)
	c.until.Store(max(c.until.Load(), int64(e.until)))
}

// Forget drops the request's counters.
func (c *Cache) Forget(r *core.Request) {
	for i := range r.Items {
		if r.Op == core.Settle && r.Receipts[i].Burst && r.Items[i].Cost < r.Receipts[i].Cost {
			c.Clear() // The denial of any key in the workspace may rest on the burst that gets this refund.
		}
		counter := r.Items[i].Counter
		outdated := func(e *entry) bool { return e.Counter == counter }
		if entries, _ := c.subjects.Peek(counter.Subject); !slices.ContainsFunc(entries, outdated) {
			continue
		}
		c.writing.Lock()
		c.newest.Store(nil)
		entries, _ := c.subjects.Peek(counter.Subject)
		if entries = slices.DeleteFunc(slices.Clone(entries), outdated); len(entries) > 0 {
			c.subjects.Add(entries[0].Subject, entries)
		} else {
			c.subjects.Remove(counter.Subject)
		}
		c.writing.Unlock()
	}
}

// Clear drops everything.
func (c *Cache) Clear() {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.newest.Store(nil)
	c.subjects.Purge()
	c.blocks.callers.Purge()
}
