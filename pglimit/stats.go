package pglimit

import (
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/denials"
)

// Stats is a snapshot of what one limiter has done since it started. It names no key.
type Stats struct {
	// Policies has the outcomes of all decisions but peeks, in the order of [Config.Policies].
	Policies []PolicyStats

	// Latency is the time that a decision took, in seconds. It leaves out cached denials,
	// admissions that were wholly prefetched, and the waiting in [Limiter.Wait].
	Latency Histogram

	// BatchSize is the number of requests in each database call that decided some.
	BatchSize Histogram

	// BreakerOpen reports that requests go straight to their [FailureMode].
	BreakerOpen bool

	// Failures counts the calls to the database that failed.
	Failures uint64

	// Waiting is the number of calls to [Limiter.Wait] that are waiting now.
	Waiting int
}

// PolicyStats holds one policy's outcomes, by who decided them.
type PolicyStats struct {
	Name     string
	Exact    Outcomes
	Degraded Outcomes

	// Settled and Cancelled count the admitted reservations that have ended in each way.
	Settled, Cancelled uint64

	// InProgress is the number of places that this instance holds now under a [Concurrent] policy.
	InProgress int

	// Suspended reports that support has switched the policy off, as far as this instance has heard.
	Suspended bool
}

// Outcomes counts requests. An admitted one counts under each of its policies,
// and a denied one under the policy that its decision names.
type Outcomes struct {
	Admitted     uint64 // within the limit
	Burst        uint64 // admitted from the workspace's burst
	Denied       uint64
	Blocked      uint64 // denied by a block, and counted under the request's first policy
	ShadowDenied uint64 // this policy would have denied it
	Refused      uint64 // by [FailRefuse]
}

// A Histogram counts observations, in the form that Prometheus uses.
type Histogram struct {
	Count   uint64
	Sum     float64
	Buckets []Bucket
}

// A Bucket counts the observations that were no greater than UpTo.
type Bucket struct {
	UpTo  float64
	Count uint64
}

// Stats returns a snapshot of the limiter's statistics.
func (l *Limiter) Stats() Stats {
	s := Stats{
		Latency:     l.latency.snapshot(float64(time.Second)),
		BatchSize:   l.batchSize.snapshot(1),
		BreakerOpen: l.backend.failing(),
		Failures:    l.backend.failures(),
		Waiting:     l.waiters.count(),
	}
	for _, p := range l.policies {
		t := &p.tally
		s.Policies = append(s.Policies, PolicyStats{
			Name: p.Name, Exact: t.exact.snapshot(), Degraded: t.degraded.snapshot(),
			Settled: t.settled.Load(), Cancelled: t.cancelled.Load(), InProgress: int(t.places.Load()),
			Suspended: p.core.SuspendedAt(l.backend.now()),
		})
	}
	return s
}

// A tally is one policy's statistics.
type tally struct {
	exact, degraded    outcomes
	settled, cancelled atomic.Uint64
	places             atomic.Int64
}

type outcomes struct{ admitted, burst, denied, blocked, shadowDenied, refused atomic.Uint64 }

func (o *outcomes) snapshot() Outcomes {
	return Outcomes{
		Admitted: o.admitted.Load(), Burst: o.burst.Load(), Denied: o.denied.Load(),
		Blocked: o.blocked.Load(), ShadowDenied: o.shadowDenied.Load(), Refused: o.refused.Load(),
	}
}

// yieldEvery is how many answers from memory a policy gives before their caller yields. They
// never block, so callers who loop on them would keep the lanes off the processors.
const yieldEvery = 1024

// record counts a decision in the statistics and the denial log.
func (l *Limiter) record(j *batch.Job, binding int, degraded bool) {
	r, o := &j.Request, &j.Outcome
	if !o.Cached {
		l.latency.observe(int64(o.Received - j.Start))
	}
	for i := range o.Results {
		it, result := &r.Items[i], &o.Results[i]
		counts := &l.policyOf(it).tally.exact
		if degraded {
			counts = &l.policyOf(it).tally.degraded
		}
		switch {
		case result.Shadow && result.Verdict.Denies():
			counts.shadowDenied.Add(1)
			l.logDenial(r, i, o)
		case !o.Admitted && i == binding:
			l.logDenial(r, i, o)
			denied := &counts.denied
			if o.Blocked {
				denied = &counts.blocked
			}
			if denied.Add(1)%yieldEvery == 0 && o.Cached {
				runtime.Gosched()
			}
		case !o.Admitted:
		case result.Verdict == core.FromBurst:
			counts.burst.Add(1)
		default:
			if counts.admitted.Add(1)%yieldEvery == 0 && o.Cached {
				runtime.Gosched()
			}
		}
	}
}

func (l *Limiter) logDenial(r *core.Request, i int, o *core.Outcome) {
	it, result := &r.Items[i], &o.Results[i]
	var row denials.Row
	row.Minute, row.Policy, row.Shadow = denials.MinuteOf(o.At), it.Policy, result.Shadow
	row.Key, row.Workspace, row.App = r.Key, r.Workspace, r.App
	if o.Blocked {
		row.Policy = denials.Blocked
	}
	l.denials.Add(&row, result.Limit, 1)
}

var (
	batchBounds   = []int64{1, 2, 4, 8, 16, 32, 64, 128, 256, batch.MaxBatch}
	latencyBounds = []int64{1e5, 2.5e5, 5e5, 1e6, 2.5e6, 5e6, 1e7, 2.5e7, 5e7, 1e8, 2.5e8, 5e8, 1e9} // nanoseconds
)

type histogram struct {
	bounds []int64
	counts []atomic.Uint64 // one more than bounds
	sum    atomic.Int64
}

func newHistogram(bounds []int64) *histogram {
	return &histogram{bounds: bounds, counts: make([]atomic.Uint64, len(bounds)+1)}
}

func (h *histogram) observe(v int64) {
	i, _ := slices.BinarySearch(h.bounds, v)
	h.counts[i].Add(1)
	h.sum.Add(v)
}

func (h *histogram) snapshot(unit float64) Histogram {
	s := Histogram{Sum: float64(h.sum.Load()) / unit}
	for i := range h.counts {
		s.Count += h.counts[i].Load()
		if i < len(h.bounds) {
			s.Buckets = append(s.Buckets, Bucket{UpTo: float64(h.bounds[i]) / unit, Count: s.Count})
		}
	}
	return s
}
