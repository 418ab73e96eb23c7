// Package memory makes the database's decisions in memory. It serves outages, cached
// denials and users' unit tests, and a property test holds it equal to the SQL.
// It knows nothing of PostgreSQL or of batching, and reads no clock.
//
// Each algorithm has a file here and one of the same name in schema/, which gives the
// reasons for its arithmetic.
package memory

import (
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// terms are the policy and the limit under which one request meets a counter.
type terms struct {
	policy          *core.Policy
	limit, capacity int64
	holder          int64
}

// An algorithm is a set of functions on a counter's state. They never write to the
// array behind s.Slots, so states may share it.
type algorithm interface {
	// capacity is the most that a counter may hold under a limit.
	capacity(p *core.Policy, limit int64) int64

	// used is what the counter holds.
	used(s *core.State, t terms, at core.Time) int64

	// fallsTo is when the counter, which holds more than keep now, will hold no more than that.
	fallsTo(s *core.State, t terms, keep int64, at core.Time) core.Time

	// charge adds a cost above 0, whether or not it fits.
	charge(s *core.State, t terms, cost int64, at core.Time)

	// refund gives back an amount of a payment, as far as that still counts.
	refund(s *core.State, t terms, r *core.Receipt, amount int64, at core.Time)
}

func algorithmOf(p *core.Policy) algorithm {
	switch p.Algorithm {
	case core.Rolling:
		return rolling{}
	case core.TokenBucket:
		return tokenBucket{}
	case core.Concurrent:
		return concurrent{}
	case core.Quota:
		return quota{}
	default:
		return fixed{}
	}
}

// Capacity is the most that a counter of the policy may hold under a limit.
func Capacity(p *core.Policy, limit int64) int64 { return algorithmOf(p).capacity(p, limit) }

// LeastTime is the shortest time in which a counter can admit a total cost under a limit above 0.
func LeastTime(p *core.Policy, limit, total int64) time.Duration {
	windows := float64((total - 1) / (limit * int64(max(p.BurstFactor, 1))))
	if p.Algorithm == core.TokenBucket {
		windows = float64(total-Capacity(p, limit)) / float64(limit)
	}
	return time.Duration(min(max(windows*float64(p.Window), 0), float64(maxWait)))
}

func released(countedAt core.Time, span time.Duration, at core.Time) bool {
	return countedAt.Add(span) <= at
}

// wrapped keeps a total that grows for ever, and the difference of two, within 62 bits.
func wrapped(total int64) int64 { return total & (1<<62 - 1) }

// clearState makes the counter one that has admitted nothing.
func clearState(s *core.State) { *s = core.State{Span: s.Span, Generation: s.Generation + 1} }

// rewind moves all times of a counter from the future back, after the clock has stepped back.
func rewind(s *core.State, at core.Time) {
	step := s.NewestAt - at
	if step <= 0 {
		return
	}
	s.Slots = slices.Clone(s.Slots)
	for i := range s.Slots {
		s.Slots[i].At -= step
	}
	s.WindowStart, s.NewestAt = s.WindowStart-step, at
	s.Generation++
}
