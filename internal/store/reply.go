package store

import (
	"errors"
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// A header is what every row of a reply repeats.
type header struct {
	decidedAt time.Time
	version   int64
	suspended []string
}

func (h *header) columns() []column {
	return []column{{"decided_at", &h.decidedAt}, {"version", &h.version}, {"suspended", &h.suspended}}
}

// isShadow goes by the call's own report, which another lane cannot change.
func (h *header) isShadow(p *core.Policy) bool {
	return p.Shadow || slices.Contains(h.suspended, p.Name)
}

// note keeps what a reply says about the database as a whole.
func (s *Store) note(h *header, sent, received core.Instant, policies []*core.Policy) {
	// A late reply tells the time poorly, and usage from an outage is dated by that estimate.
	if received-sent <= s.config.Timeout {
		s.origin.Store(h.decidedAt.UnixNano() - int64(received))
	}
	markSuspended(policies, h.suspended)
	if s.version.Load() != h.version {
		s.version.Store(h.version)
		signal(s.changed)
	}
}

func markSuspended(policies []*core.Policy, names []string) {
	for _, p := range policies {
		if suspended := slices.Contains(names, p.Name); suspended != p.Suspended.Load() {
			p.Suspended.Store(suspended)
		}
	}
}

// numbered keeps the rows of a reply by their item, so that nothing depends on their order.
type numbered[T any] struct {
	rows []T
	seen []bool
}

var errIncomplete = errors.New("the database's reply lacks a row")

func (n *numbered[T]) expect(items int) {
	n.rows, n.seen = slices.Grow(n.rows[:0], items)[:items], zeroed(n.seen, items)
}

// put takes an item's number from 1.
func (n *numbered[T]) put(item int32, row T) {
	if item >= 1 && int(item) <= len(n.rows) {
		n.rows[item-1], n.seen[item-1] = row, true
	}
}

func (n *numbered[T]) complete() error {
	if slices.Contains(n.seen, false) {
		return errIncomplete
	}
	return nil
}

// unpack reads what pglimit.packed has written, or nil.
func unpack(packed []int64) *core.State {
	const fixedPart = 8
	if len(packed) < fixedPart {
		return nil
	}
	at := func(micros int64) core.Time { return core.TimeOf(time.UnixMicro(micros)) }
	s := &core.State{
		WindowStart: at(packed[0]), NewestAt: at(packed[1]), Span: time.Duration(packed[2]) * time.Microsecond,
		Limit: packed[3], Count: packed[4], Total: packed[5], Credit: packed[6], Generation: packed[7],
		Slots: make([]core.Slot, (len(packed)-fixedPart)/2),
	}
	for i := range s.Slots {
		s.Slots[i] = core.Slot{At: at(packed[fixedPart+2*i]), Value: packed[fixedPart+2*i+1]}
	}
	return s
}
