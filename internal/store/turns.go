package store

import (
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// A turn also makes a large call wait for another with which it shares only a few counters. So
// after some quick calls in a row, which show that there is no crowd, such a call does without.
const (
	largeCall        = 16 // counters
	enoughQuickCalls = 8
)

// turns decides whether a call waits for its turn.
type turns struct {
	quickCalls int // in a row
}

// timeCall takes the time from sending a call to its end.
func (ts *turns) timeCall(took time.Duration) {
	if ts.quickCalls++; took > shortestLongWait {
		ts.quickCalls = 0
	}
}

// needsTurn is true for any algorithm but the fixed window, whose fast path alone
// does not mind that a call with a later time has reached a row first.
func (ts *turns) needsTurn(c *callArrays) bool {
	return ts.quickCalls < enoughQuickCalls || len(c.keys) < largeCall ||
		slices.ContainsFunc(c.meters.policies, func(p *core.Policy) bool { return p.Algorithm != core.Fixed })
}
