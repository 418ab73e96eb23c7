package pglimit_test

import (
	"math"
	"slices"
	"time"

	"pgregory.net/rapid"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/denials"
	"github.com/pglimit/pglimit/pglimit"
)

// One key has a workspace's name, and must share nothing with it. Another has a workspace
// only when a policy needs one.
var (
	scenarioKeys = []string{"k1", "w1", "k3", "k4", "k5", "k6"}
	workspaceOf  = map[string]string{"k1": "w1", "w1": "w1", "k3": "w2", "k5": "w2", "k6": "w1"}
	scenarioApps = []string{"x", "y/z", ""}
)

// evenly draws a number below n. Unlike rapid's ranges it does not favour small
// ones, but like them it shrinks towards 0.
func evenly(t *rapid.T, label string, n int) int {
	return rapid.Custom(func(t *rapid.T) (drawn int) {
		for range 8 {
			if drawn *= 2; rapid.Bool().Draw(t, "bit") {
				drawn++
			}
		}
		return drawn * n / 256
	}).Draw(t, label)
}

func oneOf[T any](t *rapid.T, label string, choices ...T) T {
	return choices[evenly(t, label, len(choices))]
}

func oneIn(t *rapid.T, label string, n int) bool { return evenly(t, label, n) == n-1 }

func drawLimit(t *rapid.T, p pglimit.Policy) int {
	limit := oneOf(t, "limit", 1, 2, 2, 3, 3, 4, 5, 5, 6, 7, 8, 12, 20, 70, 0, pglimit.MaxLimit, pglimit.MaxLimit-1)
	if p.Algorithm == pglimit.Concurrent {
		return min(limit, 1000)
	}
	return limit
}

func drawCost(t *rapid.T) int {
	return oneOf(t, "cost", 0, 0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 5, pglimit.MaxLimit/3, pglimit.MaxLimit, math.MaxInt/2)
}

func drawPolicy(t *rapid.T, name string) pglimit.Policy {
	p := pglimit.Policy{
		Name:   name,
		Window: time.Duration(oneOf(t, "window", 60, 60, 1, 2, 7, 10, 61, 3600, 86399, 86400)) * time.Second,
		PerApp: oneIn(t, "per app", 4),
		Shadow: oneIn(t, "shadow", 8),
	}
	if oneIn(t, "per workspace", 5) {
		p.Per = pglimit.PerWorkspace
	}
	return drawAlgorithm(t, p)
}

// drawAlgorithm gives the policy an algorithm, a limit, and the options that suit them.
func drawAlgorithm(t *rapid.T, p pglimit.Policy) pglimit.Policy {
	p.Algorithm = oneOf(t, "algorithm", pglimit.Fixed, pglimit.Fixed, pglimit.Fixed, pglimit.Rolling, pglimit.Rolling, pglimit.Rolling,
		pglimit.TokenBucket, pglimit.TokenBucket, pglimit.TokenBucket, pglimit.Concurrent, pglimit.Quota, pglimit.Quota, pglimit.Quota)
	p.Limit, p.Capacity, p.Lockout, p.Burst = drawLimit(t, p), 0, 0, pglimit.Burst{}
	p.Window, p.Period = min(p.Window, core.Day), 0
	partOfWindow := max(p.Window/6, time.Second).Truncate(time.Second)
	switch {
	case p.Algorithm == pglimit.Concurrent:
	case p.Algorithm == pglimit.Quota:
		p = withPeriod(p, oneOf(t, "period", pglimit.Day, pglimit.Day, pglimit.Week, pglimit.Month))
	case p.Algorithm == pglimit.TokenBucket:
		if p.Limit > 0 {
			p.Capacity = oneOf(t, "capacity", 0, 0, 1, 2, 3, 5, 10, pglimit.MaxLimit)
		}
	case p.Algorithm == pglimit.Fixed && oneIn(t, "lock-out", 2):
		p.Lockout = oneOf(t, "lock-out", 2*p.Window, p.Window, partOfWindow, 30*24*time.Hour)
	case p.Per == pglimit.PerKey && oneIn(t, "burst", 2):
		p.Burst = pglimit.Burst{Factor: oneOf(t, "factor", 2, 2, 3, 100), For: oneOf(t, "for", time.Second, partOfWindow, p.Window)}
	}
	return p
}

// withPeriod also gives the quota a window, by which the scenario moves its clock. The limiters do not see it.
func withPeriod(p pglimit.Policy, period pglimit.Period) pglimit.Policy {
	p.Period, p.Window = period, []time.Duration{pglimit.Day: core.Day, pglimit.Week: core.Week, pglimit.Month: core.Month}[period]
	return p
}

func (s *scenario) drawPolicy(t *rapid.T) pglimit.Policy {
	return s.rules.policies[oneOf(t, "policy", s.names...)]
}

// drawRequest often repeats an earlier request, so that limits are reached.
func (s *scenario) drawRequest(t *rapid.T) pglimit.Request {
	if len(s.sent) > 0 && !oneIn(t, "new request", 3) {
		return oneOf(t, "earlier request", s.sent[max(len(s.sent)-4, 0):]...)
	}
	key := oneOf(t, "key", s.keys...)
	r := pglimit.Request{Key: key, Workspace: workspaceOf[key], App: scenarioApps[oneOf(t, "app", 0, 0, 0, 1, 2)], Cost: drawCost(t)}
	for range oneOf(t, "policies", 1, 1, 1, 2, 2, 4) {
		p := s.drawPolicy(t)
		r.Policies = append(r.Policies, p.Name)
		if p.Per == pglimit.PerWorkspace && r.Workspace == "" {
			r.Workspace = "w2"
		}
	}
	if oneIn(t, "own cost", 4) {
		r.Costs = map[string]int{oneOf(t, "policy", r.Policies...): drawCost(t)}
	}
	if oneIn(t, "plan", 6) {
		p := s.drawPolicy(t)
		r.Limits = map[string]int{p.Name: drawLimit(t, p)}
	}
	r.Plan = oneOf(t, "plan", "", "", "pro", "pro", "free")
	r.Zone = oneOf(t, "zone", "", "", "America/New_York", "Asia/Kathmandu")
	r.Anchor = oneOf(t, "anchor", time.Time{}, time.Time{}, beforeSummerTime.Add(time.Minute+time.Microsecond), utc("2030-01-31 07:30"))
	s.sent = append(s.sent, r)
	return r
}

// spending returns a call that spends from the request's limits.
func (s *scenario) spending(r pglimit.Request, reserve bool) limiterCall {
	if reserve || slices.ContainsFunc(s.rules.policiesOf(r), func(p pglimit.Policy) bool { return p.Algorithm == pglimit.Concurrent }) {
		return limiterCall{kind: reserveCall, request: r, of: &booking{request: r}}
	}
	return limiterCall{kind: allowCall, request: r}
}

// drawEnding takes an open reservation, mostly a recent one, to settle, cancel or renew it.
func (s *scenario) drawEnding(t *rapid.T) limiterCall {
	i := len(s.open) - 1 - evenly(t, "reservation", min(len(s.open), oneOf(t, "among", 3, 8, 256)))
	call := limiterCall{kind: oneOf(t, "ending", settleCall, settleCall, settleCall, cancelCall, cancelCall), of: s.open[i], trueCosts: map[string]int{}}
	s.open = slices.Delete(s.open, i, i+1)
	for _, p := range s.rules.policiesOf(call.of.request) {
		estimate := int(costOf(p, call.of.request))
		switch {
		case p.Algorithm == pglimit.Concurrent:
			call.kind = oneOf(t, "places", call.kind, renewCall)
		case !oneIn(t, "left out", 6):
			call.trueCosts[p.Name] = oneOf(t, "true cost",
				0, estimate/2, max(estimate-1, 0), estimate, estimate+1, estimate+1, estimate+2, estimate+9, drawCost(t))
		}
	}
	return call
}

func (s *scenario) drawOverrideID(t *rapid.T) core.OverrideID {
	p, key := s.drawPolicy(t), oneOf(t, "key", s.keys[:min(len(s.keys), 3)]...)
	id := core.OverrideID{Policy: p.Name, Temporary: rapid.Bool().Draw(t, "temporary")}
	switch {
	case oneIn(t, "of a plan", 4):
		id.Plan = "pro"
	case p.Per == pglimit.PerWorkspace || rapid.Bool().Draw(t, "of a workspace"):
		id.Workspace = workspaceOf[key]
	default:
		id.Key = key
	}
	return id
}

func slotOf(window time.Duration) time.Duration { return (window / 60).Round(time.Microsecond) }

// moveClock often lands on, or a microsecond beside, a moment at which some answer changes.
func (s *scenario) moveClock(t *rapid.T) {
	now, p := s.clock.Now(), s.drawPolicy(t)
	beside := oneOf(t, "beside", 0, 0, -time.Microsecond, time.Microsecond)
	to := now
	switch oneOf(t, "clock", "still", "still", "moment", "slot", "drift", "drift", "drift", "edge", "edge", "edge", "edge", "windows", "back") {
	case "still":
		return
	case "moment":
		to = now.Add(oneOf(t, "moment", time.Millisecond, 49*time.Millisecond, denials.MaxAge/2, denials.MaxAge) + beside)
	case "slot":
		to = now.Add(slotOf(p.Window) - time.Duration(now.UnixNano())%slotOf(p.Window) + beside)
	case "drift":
		to = now.Add(p.Window * time.Duration(evenly(t, "thousandths", 250)) / 1000)
	case "windows":
		to = now.Add(p.Window*time.Duration(oneOf(t, "windows", 1, 1, 3)) + beside)
	case "edge":
		if edges := s.ledger.edges(now); len(edges) > 0 {
			to = edges[min(oneOf(t, "edge", 0, 0, 0, 1, 2), len(edges)-1)].Add(beside)
		}
	case "back":
		to = now.Add(-oneOf(t, "step", time.Microsecond, slotOf(p.Window), p.Window/3, 2*p.Window))
		if !s.stepsBack || to.Before(s.floor) {
			return
		}
		for _, o := range s.rules.overrides { // An instance's copy may have dropped what has expired.
			if to.Before(o.expires) && !now.Before(o.expires) {
				return
			}
		}
	}
	s.setClock(t, to)
}
