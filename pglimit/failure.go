package pglimit

import (
	"slices"

	"github.com/pglimit/pglimit/internal/core"
)

// maxFallbackCounters bounds the counters that an instance keeps for an outage.
const maxFallbackCounters = 50_000

// refusing returns the position of the first enforced item under [FailRefuse], or -1.
func (l *Limiter) refusing(r *core.Request) int {
	return slices.IndexFunc(r.Items, func(it core.Item) bool {
		return l.policyOf(&it).FailureMode == FailRefuse && !it.Policy.Shadow && !it.Policy.SuspendedAt(l.backend.now())
	})
}

func (l *Limiter) failsLocally(it *core.Item) bool { return l.policyOf(it).FailureMode == FailLocal }

// only returns the request with those of its items that are to be kept.
func only(r *core.Request, keep func(*core.Item) bool) *core.Request {
	part := &core.Request{Op: r.Op, Key: r.Key, Workspace: r.Workspace, Plan: r.Plan, Holder: r.Holder, Calendar: r.Calendar}
	for i := range r.Items {
		if keep(&r.Items[i]) {
			part.Items = append(part.Items, r.Items[i])
			if len(r.Receipts) > 0 {
				part.Receipts = append(part.Receipts, r.Receipts[i])
			}
		}
	}
	return part
}

// inMemory carries out a request that the database has not. An item that is not under
// [FailLocal] fits, and is hidden as a shadow is.
func (l *Limiter) inMemory(r *core.Request, o *core.Outcome) {
	var local core.Outcome
	l.fallback.Do(only(r, l.failsLocally), &local)

	now := l.clock.Now()
	if o.Set(&core.Outcome{Admitted: local.Admitted, At: local.At, Sent: now, Received: now}); local.Blocked {
		o.Block(r, local.At)
		return
	}
	for i := range r.Items {
		result := core.Result{Shadow: true, Limit: r.Items[i].Policy.Limit}
		if l.failsLocally(&r.Items[i]) {
			result, local.Results = local.Results[0], local.Results[1:]
		}
		o.Results = append(o.Results, result)
	}
}

// learn keeps what the database has said of a request's counters, to start from in an outage.
func (l *Limiter) learn(r *core.Request, o *core.Outcome) {
	for i := range r.Items {
		if l.failsLocally(&r.Items[i]) && !o.Blocked {
			l.fallback.Learn(r, i, &o.Results[i], o.At)
		}
	}
}
