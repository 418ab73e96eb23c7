package denials

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

const (
	// An instance logs this many rows a minute by name, and the rest together.
	maxRows   = 1000
	otherKeys = "(others)"

	// While the log cannot be written, it keeps this many minutes.
	maxMinutes = 15
)

// Blocked stands for the policy in the row of a blocked request, which no policy has denied.
var Blocked = &core.Policy{Definition: core.Definition{Name: "(blocked)"}}

// A Row names a row of pglimit.denials.
type Row struct {
	Minute              core.Time
	Policy              *core.Policy
	Shadow              bool
	Key, Workspace, App string
}

// is compares field by field, which takes half the time of ==.
func (r *Row) is(o *Row) bool {
	return r.Minute == o.Minute && r.Policy == o.Policy && r.Shadow == o.Shadow && r.Key == o.Key && r.Workspace == o.Workspace && r.App == o.App
}

// A Count is what an instance has to add to a row.
type Count struct {
	Row
	Limit, Denied int64
}

type tally struct {
	Row
	limit, denied atomic.Int64
}

// A Log gathers denials in memory. Its zero value is empty, and it is safe for concurrent use.
type Log struct {
	mu      sync.Mutex
	minutes map[core.Time]map[Row]*tally
	newest  core.Time

	// last spares a flood the lock and the look-up.
	last atomic.Pointer[tally]
}

// MinuteOf returns the start of the minute that a time is in.
func MinuteOf(at core.Time) core.Time { return at - at%core.Time(time.Minute) }

// Add counts denials under the given limit.
func (g *Log) Add(row *Row, limit, denied int64) {
	t := g.last.Load()
	if t == nil || !t.is(row) {
		t = g.tally(*row)
	}
	if t.limit.Load() != limit {
		t.limit.Store(limit)
	}
	t.denied.Add(denied)
}

func (g *Log) tally(row Row) *tally {
	g.mu.Lock()
	defer g.mu.Unlock()
	rows, ok := g.minutes[row.Minute]
	if !ok {
		if g.minutes == nil {
			g.minutes = make(map[core.Time]map[Row]*tally)
		}
		if len(g.minutes) >= maxMinutes {
			delete(g.minutes, slices.Min(slices.Collect(maps.Keys(g.minutes))))
		}
		rows, g.newest = make(map[Row]*tally), row.Minute
		g.minutes[row.Minute] = rows
	}
	if rows[row] == nil && len(rows) >= maxRows {
		row.Key, row.Workspace, row.App = otherKeys, "", ""
	}
	t := rows[row]
	if t == nil {
		row.Key, row.Workspace, row.App = strings.Clone(row.Key), strings.Clone(row.Workspace), strings.Clone(row.App)
		t = &tally{Row: row}
		rows[row] = t
	}
	g.last.Store(t)
	return t
}

// Drain returns what has been counted since the last call.
func (g *Log) Drain() (counts []Count) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for minute, rows := range g.minutes {
		for _, t := range rows {
			if n := t.denied.Swap(0); n > 0 {
				counts = append(counts, Count{t.Row, t.limit.Load(), n})
			}
		}
		// A decision that is in flight may still count in the minute before the newest.
		if g.newest.Sub(minute).Abs() > time.Minute {
			delete(g.minutes, minute)
			g.last.Store(nil)
		}
	}
	return counts
}
