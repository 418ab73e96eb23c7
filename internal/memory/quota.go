package memory

import (
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// quota is a fixed window whose start and span are those of the open period. The record of
// past periods is the database's alone.
type quota struct{ fixed }

func (quota) charge(s *core.State, t terms, cost int64, _ core.Time) {
	s.Count, s.Limit = min(s.Count+cost, core.MaxCount), t.limit
}

// openPeriod gives the counter the period that a request at the given time falls into.
func openPeriod(s *core.State, p *core.Policy, c core.Calendar, at core.Time) {
	if released(s.WindowStart, s.Span, at) {
		start, end := NewPeriod(p, c, s.WindowStart.Add(s.Span), at)
		s.WindowStart, s.NewestAt, s.Span, s.Count = start, start, end.Sub(start), 0
	}
}

// adjustQuota resets a quota, or corrects the period that paid if that is still open. A receipt
// of generation 0 comes from an outage, and suits any.
func adjustQuota(r *core.Request, i int, s *core.State, at core.Time) {
	if r.Op == core.Reset {
		s.Count = 0
		s.Generation++
		return
	}
	receipt := &r.Receipts[i]
	openPeriod(s, r.Items[i].Policy, r.Calendar, receipt.PaidAt)
	if receipt.PaidAt < s.WindowStart || released(s.WindowStart, s.Span, at) {
		return
	}
	if change := r.Items[i].Cost - receipt.Cost; change > 0 || receipt.Generation == 0 || receipt.Generation == s.Generation {
		s.Count = min(max(s.Count+change, 0), core.MaxCount)
	}
}

// NewPeriod returns the period that a request at the given time opens, after one that ended at
// lastEnd. It is new_period in calendar.sql, which gives the reasons.
func NewPeriod(p *core.Policy, c core.Calendar, lastEnd, at core.Time) (start, end core.Time) {
	zone, first := time.UTC, time.Date(2001, time.January, 1, 0, 0, 0, 0, time.UTC) // a Monday
	if c.Zone != nil {
		zone = c.Zone
	}
	if c.Anchor != 0 {
		first = wallClock(c.Anchor, zone)
	}
	boundary := func(n int) core.Time { return momentOf(addPeriods(first, p.Window, n), zone) }

	n := int(wallClock(at, zone).Sub(first) / p.Window)
	for boundary(n) > at {
		n--
	}
	for boundary(n+1) <= at {
		n++
	}
	start, end = boundary(n), boundary(n+1)

	if lastEnd > boundary(n-1) {
		if lastEnd > start && end < lastEnd.Add(min(p.Window, 4*core.Day)) {
			end = boundary(n + 2)
		}
		start = lastEnd
	}
	return start, end
}

// addPeriods lets a day that the month lacks fall back to its last.
func addPeriods(wall time.Time, period time.Duration, n int) time.Time {
	if period != core.Month {
		return wall.AddDate(0, 0, n*int(period/core.Day))
	}
	later := wall.AddDate(0, n, 0)
	if later.Day() != wall.Day() {
		return later.AddDate(0, 0, -later.Day())
	}
	return later
}

// wallClock returns what the zone's clocks show, as if that were UTC.
func wallClock(at core.Time, zone *time.Location) time.Time {
	_, offset := at.UTC().In(zone).Zone()
	return at.UTC().Add(time.Duration(offset) * time.Second)
}

// momentOf returns when the zone's clocks first show wall or, where they skip it, when they
// would have. time.Date promises neither.
func momentOf(wall time.Time, zone *time.Location) core.Time {
	underOffsetAt := func(t time.Time) core.Time {
		_, offset := t.In(zone).Zone()
		return core.TimeOf(wall.Add(-time.Duration(offset) * time.Second))
	}
	before, after := underOffsetAt(wall.Add(-core.Day)), underOffsetAt(wall.Add(core.Day))
	if !wallClock(before, zone).Equal(wall) && wallClock(after, zone).Equal(wall) {
		return after
	}
	return before
}
