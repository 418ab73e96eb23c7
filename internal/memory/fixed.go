package memory

import "github.com/pglimit/pglimit/internal/core"

// fixed is a window that opens on the first admitted request, at WindowStart, and holds
// Count until it closes one Span later. A lock-out lengthens that span.
type fixed struct{}

func (fixed) capacity(_ *core.Policy, limit int64) int64 { return limit }

func (fixed) used(s *core.State, _ terms, at core.Time) int64 {
	if released(s.WindowStart, s.Span, at) {
		return 0
	}
	return s.Count
}

func (fixed) fallsTo(s *core.State, _ terms, _ int64, _ core.Time) core.Time {
	return s.WindowStart.Add(s.Span)
}

func (fixed) charge(s *core.State, t terms, cost int64, at core.Time) {
	if released(s.WindowStart, s.Span, at) {
		s.WindowStart, s.NewestAt, s.Span, s.Count = at, at, t.policy.Window, 0
	}
	if spendsLast := s.Count < t.limit && s.Count+cost >= t.limit; spendsLast && t.policy.Lockout > 0 {
		s.Span = max(s.Span, at.Add(t.policy.Lockout).Sub(s.WindowStart))
	}
	s.Count += cost
	s.Limit = t.limit
}

// A refund that takes the count back below the limit also lifts the lock-out.
func (fixed) refund(s *core.State, t terms, r *core.Receipt, amount int64, at core.Time) {
	if s.Generation != r.Generation || s.WindowStart > r.PaidAt || released(s.WindowStart, s.Span, at) {
		return
	}
	s.Count -= amount
	if s.Span > t.policy.Window && s.Count < t.limit {
		s.Span = t.policy.Window
		if released(s.WindowStart, s.Span, at) {
			clearState(s)
		}
	}
}
