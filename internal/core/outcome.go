package core

import (
	"errors"
	"time"
)

// A Decider carries out batches of requests.
type Decider interface {
	// Decide calls deliver exactly once with the number and outcome of each request, in
	// the order in which the requests took effect. The outcome is valid only during that
	// call, and the request must not be read after it.
	Decide(batch []*Request, deliver func(n int, o *Outcome))
}

var (
	// ErrBusy means that a counter was locked or crowded, nothing was done, and the request should be sent again.
	ErrBusy = errors.New("a counter is locked")

	// ErrMaybeDone is wrapped by the error of a durable request whose reply was lost.
	// After any other error, such a request is certain to have changed nothing.
	ErrMaybeDone = errors.New("the database may have counted it")

	// ErrUnknownZone means that the database does not know the request's time zone.
	ErrUnknownZone = errors.New("the database does not know the time zone")

	// ErrClosed means that the limiter is closed.
	ErrClosed = errors.New("the limiter is closed")
)

// An Outcome is the answer to a request.
type Outcome struct {
	Err      error // why there is no answer; the other fields are then undefined
	Admitted bool
	Blocked  bool     // the key or workspace is blocked, so no counter was looked at
	Results  []Result // one for each item
	At       Time     // when it was decided

	// The decision was made between these two readings of the local clock.
	Sent, Received Instant

	// Crowded means that the call has met another that wanted the same subject.
	Crowded bool

	// Cached marks an outcome that needed no call: an admission from leases, or a denial that
	// was worked out from counters as they were at an earlier one.
	Cached bool
}

// Set copies an outcome, and reuses o's memory.
func (o *Outcome) Set(from *Outcome) {
	results := o.Results[:0]
	results = append(results, from.Results...)
	*o = *from
	o.Results = results
}

// Block makes it the outcome of a blocked request, for which every limit is 0.
func (o *Outcome) Block(r *Request, at Time) {
	o.Err, o.Admitted, o.Blocked, o.At, o.Results = nil, false, true, at, o.Results[:0]
	for range r.Items {
		o.Results = append(o.Results, Result{Verdict: Never, Reset: at})
	}
}

// A Verdict is what one policy says of a request.
type Verdict uint8

// The verdicts.
const (
	Fits      Verdict = iota // the counter holds the cost
	FromBurst                // the counter does not, but the workspace's burst does
	Over                     // neither does
	Never                    // the cost is above the capacity
)

// Denies reports whether the verdict would deny the request if its policy were enforced.
func (v Verdict) Denies() bool { return v >= Over }

// A Result is the state of one policy after a request. An operation with no verdict sets only State.
type Result struct {
	Verdict   Verdict
	Shadow    bool  // the policy is a shadow or suspended
	Limit     int64 // in force
	Remaining int64 // of the burst, if that paid; negative past the limit
	Reset     Time  // when Remaining next rises or, if the cost does not fit, when it will

	// These go into the receipt. PaidAt is 0 unless a lease has paid, before the decision.
	Generation, Total int64
	PaidAt            Time

	// State is the counter, if it is a quota's or at least half spent, or the request is denied.
	// BurstState is its burst, if the verdict depended on that. Neither may be changed.
	State, BurstState *State
}

// A State is the content of a counter. Each algorithm's file says what it means there.
type State struct {
	WindowStart, NewestAt Time
	Span                  time.Duration
	Limit                 int64 // that was in force for the last request
	Count, Total, Credit  int64
	Generation            int64
	Slots                 []Slot // in the order in which the database has them
}

// A Slot is one of a rolling window's older slots with the total at its end, or a
// concurrent place with its holder.
type Slot struct {
	At    Time
	Value int64
}
