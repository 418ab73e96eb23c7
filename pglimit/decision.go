package pglimit

import (
	"cmp"
	"math"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// A Decision is the answer to a [Request]. It describes the limit that binds:
// if the request is admitted, the one with the least remaining, and if it is
// denied, the one with the longest wait.
type Decision struct {
	// Allowed reports whether the request is admitted.
	Allowed bool

	// Policy names the limit that binds. It is empty, and the fields that
	// describe a limit are zero, when no limit was enforced: the caller is blocked,
	// or every policy is a shadow, or admits blindly under [FailAdmit].
	Policy string

	// Limit is the limit in force for this caller, after overrides.
	Limit int

	// Remaining is what is left of Limit after this request, or what a token bucket
	// holds. It is never negative.
	Remaining int

	// Window is the policy's window, or the length of a quota's open period.
	Window time.Duration

	// Reset is when Remaining next rises or, on a denial, when the wait ends.
	// It is in UTC, on the database's clock.
	Reset time.Time

	// ResetAfter is the time left until Reset, free of any difference between
	// the database's clock and this machine's.
	ResetAfter time.Duration

	// RetryAfter is 0 unless the request is denied. Then it is ResetAfter rounded
	// up to whole seconds. It is at most Window, but for a lock-out or a token bucket.
	RetryAfter time.Duration

	// NeverFits marks a denial that waiting cannot cure, because the cost is
	// above the limit, or a bucket's capacity. RetryAfter is then the whole window, or
	// the rest of a quota's period.
	NeverFits bool

	// Blocked marks the denial of a key or workspace that support has blocked. It holds under
	// every policy and failure mode, spends nothing, and has no RetryAfter.
	Blocked bool

	// Burst reports that the workspace's burst paid for the request. Remaining
	// is then 0, and BurstRemaining is what this key may still draw from it.
	Burst          bool
	BurstRemaining int

	// ShadowDenied names a shadow policy that would have denied the request.
	ShadowDenied string

	// Degraded reports that the [FailureMode] decided, not the database.
	Degraded bool
}

// A State describes one of a request's enforced policies. Its fields are as in a [Decision].
type State struct {
	Policy           string
	Limit, Remaining int
	Window           time.Duration
	Reset            time.Time
	ResetAfter       time.Duration
}

// describe writes the fields of a decision that describe one limit.
func (l *Limiter) describe(d *Decision, it *core.Item, result *core.Result, o *core.Outcome) {
	d.Policy, d.Limit, d.Remaining, d.Window = l.policyOf(it).Name, toInt(result.Limit), toInt(result.Remaining), it.Policy.Window
	d.Reset, d.ResetAfter = result.Reset.UTC(), result.Reset.Sub(o.At)
	if it.IsQuota() {
		d.Window = result.State.Span
	}
	if result.Verdict == core.FromBurst && o.Admitted {
		d.Burst, d.BurstRemaining, d.Remaining = true, d.Remaining, 0
	}
}

func (l *Limiter) stateOf(it *core.Item, result *core.Result, o *core.Outcome) State {
	var d Decision
	l.describe(&d, it, result, o)
	return State{Policy: d.Policy, Limit: d.Limit, Remaining: d.Remaining, Window: d.Window, Reset: d.Reset, ResetAfter: d.ResetAfter}
}

// toInt is for amounts, which a caller never sees below 0.
func toInt(n int64) int { return int(min(max(n, 0), math.MaxInt)) }

// conclude turns an outcome into a decision, and fills states unless that is nil. It also
// returns the position of the item that binds, or -1 if none is enforced.
func (l *Limiter) conclude(r *core.Request, o *core.Outcome, d *Decision, states *[]State) (binding int) {
	d.Allowed, binding = o.Admitted, -1
	if states != nil {
		*states = (*states)[:0]
	}
	if d.Blocked = o.Blocked; d.Blocked {
		return 0 // The denial is counted under the first policy.
	}
	for i := range o.Results {
		result := &o.Results[i]
		if result.Shadow {
			if result.Verdict.Denies() && d.ShadowDenied == "" {
				d.ShadowDenied = l.policyOf(&r.Items[i]).Name
			}
			continue
		}
		if states != nil {
			*states = append(*states, l.stateOf(&r.Items[i], result, o))
		}
		if (o.Admitted || result.Verdict != core.Fits) && (binding < 0 || bindsBefore(result, &o.Results[binding], o.Admitted)) {
			binding = i
		}
	}
	if binding < 0 {
		return binding
	}

	result := &o.Results[binding]
	if l.describe(d, &r.Items[binding], result, o); !d.Allowed {
		d.NeverFits = result.Verdict == core.Never
		d.RetryAfter = (d.ResetAfter + time.Second - 1).Truncate(time.Second)
	}
	return binding
}

// bindsBefore reports whether a leaves an admitted caller less than b does, or keeps a
// denied one out for longer. What can never fit waits longest.
func bindsBefore(a, b *core.Result, admitted bool) bool {
	if admitted {
		aOwn, aBurst := left(a)
		bOwn, bBurst := left(b)
		return cmp.Or(cmp.Compare(aOwn, bOwn), cmp.Compare(aBurst, bBurst), cmp.Compare(b.Reset, a.Reset)) < 0
	}
	if never := a.Verdict == core.Never; never != (b.Verdict == core.Never) {
		return never
	}
	return a.Reset > b.Reset
}

func left(r *core.Result) (own, burst int64) {
	if r.Verdict == core.FromBurst {
		return 0, r.Remaining
	}
	return r.Remaining, 0
}
