package memory

import (
	"slices"

	"github.com/pglimit/pglimit/internal/core"
)

// A Standing is all that a decision needs to know about one item of a request.
type Standing struct {
	Limit  int64
	Shadow bool
	State  *core.State
	Burst  *core.State // nil if there is none to draw on
}

func (st *Standing) terms(it *core.Item, holder int64) terms {
	return terms{policy: it.Policy, limit: st.Limit, capacity: Capacity(it.Policy, st.Limit), holder: holder}
}

// Decide is decide_v2 for one request, whose counters are not from the future, and whose quotas
// have an open period. It changes
// their states only if spend is set and the request is admitted.
func Decide(r *core.Request, standings []Standing, at core.Time, spend bool, o *core.Outcome) {
	o.Err, o.Admitted, o.Blocked, o.At = nil, true, false, at
	o.Results = slices.Grow(o.Results[:0], len(r.Items))[:len(r.Items)]
	for i := range r.Items {
		result := &o.Results[i]
		judge(&r.Items[i], &standings[i], at, result)
		o.Admitted = o.Admitted && (result.Shadow || !result.Verdict.Denies())
	}
	for i := range r.Items {
		it, st, result := &r.Items[i], &standings[i], &o.Results[i]
		t, cost := st.terms(it, r.Holder), it.Cost
		if !spend || !o.Admitted {
			cost = 0
		}
		// A quota counts all that is served, even as a shadow past its limit.
		if cost > 0 && (result.Verdict == core.Fits || it.IsQuota()) {
			algorithmOf(it.Policy).charge(st.State, t, cost, at)
			result.Remaining -= cost
		}
		result.Generation, result.Total = st.State.Generation, st.State.Total
		switch {
		case result.Verdict == core.Fits:
			result.Reset = resetsAt(st.State, t, t.capacity-result.Remaining, at)
		case result.Verdict == core.FromBurst && o.Admitted:
			if cost > 0 {
				fixed{}.charge(st.Burst, burstTerms(it.Policy), cost, at)
			}
			result.Reset = resetsAt(st.State, t, t.capacity-result.Remaining, at)
			result.Remaining, result.Generation = burstLeft(st.Burst, t, at), st.Burst.Generation
		case result.Verdict == core.Never:
			result.Reset = windowAway(st.State, t, at)
		default: // The wait is worked out as if there were no burst.
			result.Reset = algorithmOf(it.Policy).fallsTo(st.State, t, t.capacity-max(it.Cost, 1), at)
		}
	}
}

func judge(it *core.Item, st *Standing, at core.Time, result *core.Result) {
	t, need := st.terms(it, 0), max(it.Cost, 1)
	*result = core.Result{Shadow: st.Shadow, Limit: st.Limit, Remaining: t.capacity - algorithmOf(it.Policy).used(st.State, t, at)}
	switch {
	case need <= result.Remaining:
		result.Verdict = core.Fits
	case need > t.capacity:
		result.Verdict = core.Never
	case st.Burst != nil && need <= burstLeft(st.Burst, t, at):
		result.Verdict = core.FromBurst
	default:
		result.Verdict = core.Over
	}
}

// windowAway is the time that a decision gives when there is nothing to wait for.
func windowAway(s *core.State, t terms, at core.Time) core.Time {
	if t.policy.Algorithm == core.Quota {
		return s.WindowStart.Add(s.Span)
	}
	return at.Add(t.policy.Window)
}

// resetsAt is when what remains next rises.
func resetsAt(s *core.State, t terms, used int64, at core.Time) core.Time {
	if used == 0 {
		return windowAway(s, t, at)
	}
	return algorithmOf(t.policy).fallsTo(s, t, max(min(used, t.capacity)-1, 0), at)
}

// adjust is adjust_v2 for item i of a request. burst is nil unless it paid.
func adjust(r *core.Request, i int, s, burst *core.State, at core.Time) {
	if r.Items[i].IsQuota() {
		adjustQuota(r, i, s, at)
		return
	}
	if r.Op == core.Reset {
		clearState(s)
		return
	}
	it, receipt := &r.Items[i], &r.Receipts[i]
	t := terms{policy: it.Policy, limit: receipt.Limit, capacity: receipt.Capacity, holder: r.Holder}

	// A burst that paid gets the refund, and also takes a higher cost unless it has closed.
	if burst != nil && (it.Cost < receipt.Cost || !burstIsClosed(burst, it.Policy, at)) {
		s, t = burst, burstTerms(it.Policy)
	}
	switch a := algorithmOf(t.policy); {
	case r.Op == core.Renew:
		a.charge(s, t, receipt.Cost, at)
	case it.Cost < receipt.Cost:
		a.refund(s, t, receipt, receipt.Cost-it.Cost, at)
	case a.used(s, t, at) < core.MaxCount:
		a.charge(s, t, it.Cost-receipt.Cost, at)
	}
}
