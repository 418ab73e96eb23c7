package memory

import (
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// rolling groups requests in slots of 1/60 Span, and releases a slot one Span after its
// last request. NewestAt and Total describe the newest slot, and Slots holds the others,
// newest first. Count is what the window held from WindowStart on.
type rolling struct{}

func (rolling) capacity(_ *core.Policy, limit int64) int64 { return limit }

// liveSlots returns how many of the older slots are not released.
func liveSlots(s *core.State, at core.Time) int {
	n := len(s.Slots)
	for n > 0 && released(s.Slots[n-1].At, s.Span, at) {
		n--
	}
	return n
}

func inSameSlot(earlier, at core.Time, span time.Duration) bool {
	width := core.Time((span / 60).Round(time.Microsecond))
	return at-at%width <= earlier
}

func (rolling) used(s *core.State, _ terms, at core.Time) int64 {
	switch {
	case !released(s.WindowStart, s.Span, at):
		return s.Count
	case released(s.NewestAt, s.Span, at):
		return 0
	}
	return wrapped(s.Total - s.Slots[liveSlots(s, at)].Value)
}

func (rolling) fallsTo(s *core.State, _ terms, keep int64, at core.Time) core.Time {
	for _, slot := range slices.Backward(s.Slots[:liveSlots(s, at)]) {
		if wrapped(s.Total-slot.Value) <= keep {
			return slot.At.Add(s.Span)
		}
	}
	return s.NewestAt.Add(s.Span)
}

func (a rolling) charge(s *core.State, t terms, cost int64, at core.Time) {
	s.Count = a.used(s, t, at) + cost
	s.Slots = s.Slots[:liveSlots(s, at)]
	if !released(s.NewestAt, s.Span, at) && !inSameSlot(s.NewestAt, at, s.Span) {
		s.Slots = slices.Concat([]core.Slot{{At: s.NewestAt, Value: s.Total}}, s.Slots)
	}
	s.WindowStart, s.NewestAt, s.Total, s.Limit = at, at, wrapped(s.Total+cost), t.limit
	if n := len(s.Slots); n > 0 {
		s.WindowStart = s.Slots[n-1].At
	}
}

// The refund comes off the slot that paid. If that empties the slot, the slot goes.
func (rolling) refund(s *core.State, _ terms, r *core.Receipt, amount int64, at core.Time) {
	slots := slices.Concat([]core.Slot{{At: s.NewestAt, Value: s.Total}}, s.Slots)
	slots = slices.DeleteFunc(slots, func(slot core.Slot) bool { return slot.At < s.WindowStart })
	paid := -1
	for paid+1 < len(slots) && slots[paid+1].At >= r.PaidAt {
		paid++
		slots[paid].Value = wrapped(slots[paid].Value - amount)
	}
	if s.Generation != r.Generation || paid < 0 || !inSameSlot(r.PaidAt, slots[paid].At, s.Span) || released(slots[paid].At, s.Span, at) {
		return
	}
	if s.Count == amount {
		clearState(s)
		return
	}

	before := wrapped(s.Total - s.Count)
	if paid+1 < len(slots) {
		before = slots[paid+1].Value
	}
	if slots[paid].Value == before {
		slots = slices.Delete(slots, paid, paid+1)
	}
	s.Count -= amount
	s.WindowStart, s.NewestAt, s.Total, s.Slots = slots[len(slots)-1].At, slots[0].At, slots[0].Value, slots[1:]
}
