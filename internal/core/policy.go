// Package core is the boundary inside the limiter: checked requests go in, and one
// complete outcome for each comes out. The packages store and memory both implement
// it. It holds types only, and knows neither SQL nor any algorithm.
package core

import (
	"cmp"
	"fmt"
	"strings"
	"sync/atomic"
	"time"
)

// MaxLimit is the highest limit, capacity and cost.
const MaxLimit = 1_000_000_000_000_000

// MaxCount is where adding to a count stops, so that it cannot overflow.
const MaxCount = 1000 * MaxLimit

// An Algorithm is named as in the database.
type Algorithm string

// The algorithms.
const (
	Fixed       Algorithm = "fixed"
	Rolling     Algorithm = "rolling"
	TokenBucket Algorithm = "token_bucket"
	Concurrent  Algorithm = "concurrent"
	Quota       Algorithm = "quota"
)

// The windows that stand for a quota's periods, whose true lengths vary.
const (
	Day   = 24 * time.Hour
	Week  = 7 * Day
	Month = 30 * Day
)

// A Scope says whose requests share a counter. It is named as in the database.
type Scope string

// The scopes. A burst is counted for a workspace, apart from that workspace's own counters.
const (
	PerKey       Scope = "key"
	PerWorkspace Scope = "workspace"
	PerBurst     Scope = "burst"
)

// A Definition is a checked policy.
type Definition struct {
	Name        string // as the database has it, with the namespace
	Algorithm   Algorithm
	Per         Scope
	PerApp      bool
	Limit       int64
	Capacity    int64         // 0 unless it is a token bucket with a capacity of its own
	Window      time.Duration // for a quota, Day, Week or Month
	Lockout     time.Duration
	BurstFactor int
	BurstFor    time.Duration
	Shadow      bool
	Unit        string
	LeaseFor    time.Duration // the longest that a lease lasts, or 0 if the policy does not prefetch
}

// Span is how long a counter holds a cost. A lease is served for up to LeaseFor after it was
// paid for, so a rolling window that has leases must hold all costs for that much longer.
func (d *Definition) Span() time.Duration {
	if d.Algorithm == Rolling {
		return d.Window + d.LeaseFor
	}
	return d.Window
}

// A Policy is a definition in use by one limiter.
type Policy struct {
	Definition
	Index int     // in the limiter's list
	Burst *Policy // the fixed window that counts its burst, or nil

	// Suspended is what the database last reported, for use while it cannot be asked.
	Suspended      atomic.Bool
	SuspendedUntil atomic.Int64 // a Time, or 0 for no end

	// meter names all that shapes a counter. So a new window or algorithm starts a
	// new counter, while a new limit applies to the live count.
	meter string
}

// NewPolicy puts a definition to use.
func NewPolicy(index int, d Definition) *Policy {
	p := &Policy{Definition: d, Index: index}
	p.meter = fmt.Sprintf("%s/%s/%s/%d/", d.Name, d.Per, d.Algorithm, d.Window/time.Second)
	if d.BurstFactor > 0 {
		p.Burst = NewPolicy(index, Definition{Name: d.Name, Algorithm: Fixed, Per: PerBurst, Window: d.BurstFor + d.Window})
	}
	return p
}

// SuspendedAt reports whether the last known suspension lasts at that time.
func (p *Policy) SuspendedAt(at Time) bool {
	until := Time(p.SuspendedUntil.Load())
	return p.Suspended.Load() && (until == 0 || at < until)
}

// A Counter names one row of pglimit.counters.
type Counter struct {
	Subject string // the key, or the workspace
	Policy  *Policy
	App     string
}

// Meter is the row's meter column.
func (c Counter) Meter() string { return c.Policy.meter + c.App }

// Compare gives the order in which every instance locks counters: by algorithm, by key, and then by meter.
func (c Counter) Compare(d Counter) int {
	if c.Policy != d.Policy && c.Policy.Algorithm != d.Policy.Algorithm {
		return cmp.Compare(c.Policy.Algorithm, d.Policy.Algorithm)
	}
	if order := strings.Compare(c.Subject, d.Subject); order != 0 {
		return order
	}
	return cmp.Or(strings.Compare(c.Policy.meter, d.Policy.meter), strings.Compare(c.App, d.App))
}

// Clone returns a counter that is safe to keep: its names hold on to no larger string of the caller's.
func (c Counter) Clone() Counter {
	return Counter{strings.Clone(c.Subject), c.Policy, strings.Clone(c.App)}
}
