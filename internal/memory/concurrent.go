package memory

import (
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// MaxPlaces is the highest concurrent limit.
const MaxPlaces = 1000

// concurrent has a slot for each place: when its holder last renewed it, and who that
// is. A place that is not renewed ends one Span later.
type concurrent struct{}

func (concurrent) capacity(_ *core.Policy, limit int64) int64 { return min(limit, MaxPlaces) }

func (concurrent) used(s *core.State, _ terms, at core.Time) (places int64) {
	for _, place := range s.Slots {
		if !released(place.At, s.Span, at) {
			places++
		}
	}
	return places
}

// Nobody knows when the work will end, so this is only a hint.
func (concurrent) fallsTo(_ *core.State, _ terms, _ int64, at core.Time) core.Time {
	return at.Add(time.Second)
}

// The holder gets its places as of now, in place of any that it has. So this also renews them.
func (a concurrent) charge(s *core.State, t terms, cost int64, at core.Time) {
	a.refund(s, t, nil, cost, at)
	for range cost {
		s.Slots = append(s.Slots, core.Slot{At: at, Value: t.holder})
	}
	s.WindowStart, s.NewestAt, s.Count, s.Limit = at, at, int64(len(s.Slots)), t.limit
}

func (concurrent) refund(s *core.State, t terms, _ *core.Receipt, _ int64, at core.Time) {
	s.Slots = slices.DeleteFunc(slices.Clone(s.Slots), func(place core.Slot) bool {
		return place.Value == t.holder || released(place.At, s.Span, at)
	})
	s.Count = int64(len(s.Slots))
}
