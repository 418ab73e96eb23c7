package memory

import "github.com/pglimit/pglimit/internal/core"

// A burst is a fixed window of its own. It is open from its first request, and then stays
// closed for one window of its policy.

func burstTerms(p *core.Policy) terms { return terms{policy: p.Burst} }

func burstIsClosed(burst *core.State, p *core.Policy, at core.Time) bool {
	return released(burst.WindowStart, p.BurstFor, at) && !released(burst.WindowStart, burst.Span, at)
}

// burstLeft is what a key under the terms t can draw from the burst.
func burstLeft(burst *core.State, t terms, at core.Time) int64 {
	if burstIsClosed(burst, t.policy, at) {
		return 0
	}
	return int64(t.policy.BurstFactor-1)*t.limit - fixed{}.used(burst, t, at)
}
