package core

import (
	"slices"
	"time"
)

// An Op is what a request does to its counters.
type Op uint8

// The operations. The last three are never refused.
const (
	Allow  Op = iota // spend from all counters, or from none
	Peek             // answer as Allow would, and change nothing
	Settle           // replace what each receipt paid with the item's cost
	Renew            // keep the holder's concurrent places for another window
	Reset            // clear the counters
)

// Decides reports whether the operation has a verdict.
func (op Op) Decides() bool { return op == Allow || op == Peek }

// A Request is checked, and has its names as the database stores them.
type Request struct {
	Op             Op
	Key, Workspace string
	App, Plan      string
	Items          []Item    // one for each policy, none twice
	Receipts       []Receipt // one for each item, to Settle or Renew
	Holder         int64     // identifies a reservation with concurrent places, or is 0
	Calendar       Calendar  // zero unless there is a quota among the items
}

// A Calendar shapes a quota's next period.
type Calendar struct {
	Zone   *time.Location // nil for UTC
	Anchor Time           // 0 for none
}

// IsQuota reports whether the item is of a quota.
func (it *Item) IsQuota() bool { return it.Policy.Algorithm == Quota }

// TakesPlaces reports whether the item is of a concurrent policy.
func (it *Item) TakesPlaces() bool { return it.Policy.Algorithm == Concurrent }

// Durable reports whether the request may change a quota, and so has to reach the disk.
func (r *Request) Durable() bool {
	return r.Op != Peek && slices.ContainsFunc(r.Items, func(it Item) bool { return it.IsQuota() })
}

// NoPlan is the PlanLimit of a caller that has none.
const NoPlan = -1

// An Item is what a request asks of one policy.
type Item struct {
	Counter
	PlanLimit int64
	Cost      int64 // 0 spends nothing, but needs room for 1
}

// BurstOf returns the burst that an item of the request can draw on, if there is one.
func (r *Request) BurstOf(it *Item) (Counter, bool) {
	return Counter{r.Workspace, it.Policy.Burst, it.App}, it.Policy.Burst != nil && r.Workspace != ""
}

// A Receipt says what an admitted item paid and where, so that a refund goes back only there.
type Receipt struct {
	Cost              int64
	PaidAt            Time
	Generation, Total int64 // of the counter, just afterwards
	Limit, Capacity   int64 // that were in force
	Burst             bool  // whether the burst paid
	Period            Time  // the start of the quota's period that paid
}

// An Override is a limit that support has set for a key, a workspace or a plan, or else a block.
type Override struct {
	OverrideID
	Limit     int64
	AtLeast   bool // it only raises the limit that the caller would have without it
	ExpiresAt Time // of a temporary one
	Deleted   bool
}

// An OverrideID holds just one of a key, a workspace and a plan.
type OverrideID struct {
	Key, Workspace, Plan string
	Policy               string // empty for a block
	Temporary            bool
}

// IsBlock reports whether it denies its subject under every policy.
func (id OverrideID) IsBlock() bool { return id.Policy == "" }

// A Time is on the database's clock, in nanoseconds since 1970. It is a whole number of microseconds.
type Time int64

// TimeOf converts t, and drops what is below a microsecond.
func TimeOf(t time.Time) Time { return Time(t.UnixMicro() * int64(time.Microsecond)) }

// Add returns t + d.
func (t Time) Add(d time.Duration) Time { return t + Time(d) }

// Sub returns t - u.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t - u) }

// UTC converts t back.
func (t Time) UTC() time.Time { return time.Unix(0, int64(t)).UTC() }
