package pglimit

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
)

// DefaultPolicy names the policy of a [Request] that names none.
const DefaultPolicy = "default"

// MaxLimit is the highest limit: 10^15, or where an int has 32 bits, the most that it holds.
const MaxLimit = min(core.MaxLimit, math.MaxInt)

const (
	maxWindow      = 24 * time.Hour
	maxLockout     = 30 * 24 * time.Hour
	maxBurstFactor = 100
	maxUnitBytes   = 32
)

// A Policy is a named limit: so many requests in a window, or at a time.
type Policy struct {
	// Name is how requests and overrides refer to the policy: up to 63
	// lower-case letters, digits, '.', '_' and '-'.
	Name string

	// Limit is the cost admitted in one window, from 0 (nothing) to [MaxLimit].
	// For [Concurrent] it is the work in progress, up to 1,000.
	// [Request.Limits] and overrides replace it.
	Limit int

	// Window is a whole number of seconds, from 1 s to 24 h. A [Quota] has none.
	Window time.Duration

	// Period is what a [Quota] has in place of a window.
	Period Period

	// Algorithm is [Fixed] unless set.
	Algorithm Algorithm

	// Capacity is what a [TokenBucket] holds, up to [MaxLimit]. It is Limit unless set, and 1
	// spaces requests evenly. Under another limit it changes in proportion, but not to below 1.
	Capacity int

	// Lockout keeps out a caller who has spent the whole limit of a [Fixed] window: that
	// window then ends no sooner than Lockout later. It is whole seconds, up to 30 days.
	Lockout time.Duration

	// Unit names what the limit counts, such as "tokens", for messages. It is up to 32 bytes
	// of printable text. Empty means requests.
	Unit string

	// Per says whose requests are counted together. It is [PerKey] unless set.
	Per Scope

	// PerApp gives each [Request.App] a counter of its own.
	PerApp bool

	// Burst lets a key that has run out draw on its workspace for a short while.
	Burst Burst

	// Shadow makes the policy count and report as if enforced, but deny nothing.
	Shadow bool

	// Prefetch lets each instance spend up to 1% of what remains of a busy counter ahead of
	// need, serve it from memory for up to 500 ms, and give back the rest. It is for large
	// [Fixed] and [Rolling] limits with no Lockout or Burst. No more than the limit is ever
	// admitted, but Remaining is approximate, what other instances hold can make a denial
	// come early, and a Rolling window frees up later by a twentieth, at most by 500 ms.
	Prefetch bool

	// FailureMode replaces [Config.FailureMode] for this policy.
	FailureMode FailureMode
}

// An Algorithm is the way in which a limit frees up again.
type Algorithm uint8

const (
	// Fixed opens a window on a key's first admitted request and closes it one
	// window later.
	Fixed Algorithm = iota

	// Rolling admits no more than the limit in any span of one window's length.
	// Requests are grouped in slots of 1/60 window, and a slot is released one
	// window after its last request: never early, at most one slot late.
	Rolling

	// TokenBucket refills the limit evenly over each window, up to [Policy.Capacity].
	TokenBucket

	// Concurrent limits work in progress, through [Limiter.Reserve]. Each reservation holds
	// a place until it ends. The places of an instance that dies end within one window.
	Concurrent

	// Quota counts by the calendar: each [Policy.Period], in [Request.Zone] or from
	// [Request.Anchor]. A request that it admits is on disk before it is served, and each
	// period's total is kept in the view pglimit.quota_usage.
	Quota
)

// A Period is the length of a [Quota].
type Period uint8

// Without an anchor, a period starts at midnight: of each day, of a Monday, or of a month's first day.
const (
	Day Period = iota + 1
	Week
	Month
)

var periods = [...]time.Duration{Day: core.Day, Week: core.Week, Month: core.Month}

var algorithms = [...]core.Algorithm{
	Fixed: core.Fixed, Rolling: core.Rolling, TokenBucket: core.TokenBucket, Concurrent: core.Concurrent, Quota: core.Quota,
}

// A Scope says whose requests share a counter.
type Scope uint8

const (
	// PerKey counts each [Request.Key] by itself.
	PerKey Scope = iota

	// PerWorkspace counts all requests of one [Request.Workspace] together.
	PerWorkspace
)

var scopes = [...]core.Scope{PerKey: core.PerKey, PerWorkspace: core.PerWorkspace}

// A Burst is an allowance that the keys of a workspace share. The first request
// that its key's limit cannot hold opens it, it closes after For, and the next
// can open one window after that. The zero Burst allows nothing.
type Burst struct {
	// Factor, from 2 to 100, bounds the burst: a request is admitted while the
	// burst's total stays within (Factor − 1) × its key's own limit.
	Factor int

	// For is how long the burst stays open: whole seconds, at most the window.
	For time.Duration
}

// A FailureMode says what happens to a request that the database cannot decide.
type FailureMode uint8

const (
	// FailLocal limits in each instance's memory, with the policy's own algorithm and
	// the overrides, starting from the last known counts. It is the default.
	FailLocal FailureMode = iota + 1

	// FailAdmit admits the request without counting it: it fails open.
	FailAdmit

	// FailRefuse makes [Limiter.Allow] return [ErrUnavailable]: it fails closed.
	FailRefuse
)

var policyName = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,62}$`)

const nameRule = "1 to 63 lower-case letters, digits, '.', '_' or '-', starting with a letter or digit"

func (p Policy) validate() error {
	switch {
	case !policyName.MatchString(p.Name):
		return fmt.Errorf("field Name is %q, must be %s", p.Name, nameRule)
	case int(p.Algorithm) >= len(algorithms):
		return fmt.Errorf("field Algorithm is %d, must be Fixed, Rolling, TokenBucket, Concurrent or Quota", p.Algorithm)
	case p.Limit < 0 || p.Limit > p.highestLimit():
		return fmt.Errorf("field Limit is %d, must be from 0 to %d", p.Limit, p.highestLimit())
	case p.Per > PerWorkspace:
		return fmt.Errorf("field Per is %d, must be PerKey or PerWorkspace", p.Per)
	case p.FailureMode > FailRefuse:
		return fmt.Errorf("field FailureMode is %d, must be FailLocal, FailAdmit or FailRefuse", p.FailureMode)
	case len(p.Unit) > maxUnitBytes || !cleanText(p.Unit):
		return fmt.Errorf("field Unit is %.40q, must be up to %d bytes of printable text, with no space at either end", p.Unit, maxUnitBytes)
	}
	return cmp.Or(p.validateLength(), p.validateCapacity(), p.validateLockout(), p.validateBurst(), p.validatePrefetch())
}

func (p Policy) highestLimit() int {
	if p.Algorithm == Concurrent {
		return memory.MaxPlaces
	}
	return MaxLimit
}

func (p Policy) validateLength() error {
	switch isQuota := p.Algorithm == Quota; {
	case isQuota && p.Window != 0:
		return fmt.Errorf("field Window is %v, but a Quota has a Period instead", p.Window)
	case isQuota && (p.Period < Day || p.Period > Month):
		return fmt.Errorf("field Period is %d, must be Day, Week or Month", p.Period)
	case !isQuota && p.Period != 0:
		return errors.New("field Period is set, but only a Quota has one")
	case !isQuota && !wholeSeconds(p.Window, maxWindow):
		return fmt.Errorf("field Window is %v, must be whole seconds from 1s to 24h", p.Window)
	}
	return nil
}

func (p Policy) validateCapacity() error {
	switch {
	case p.Capacity == 0:
	case p.Algorithm != TokenBucket:
		return errors.New("field Capacity is set, but only a TokenBucket has one")
	case p.Capacity < 0 || p.Capacity > MaxLimit:
		return fmt.Errorf("field Capacity is %d, must be from 1 to %d", p.Capacity, MaxLimit)
	case p.Limit == 0:
		return errors.New("field Capacity is set, but it changes in proportion to Limit, which is 0")
	}
	return nil
}

func (p Policy) validateLockout() error {
	switch {
	case p.Lockout == 0:
	case p.Algorithm != Fixed:
		return errors.New("field Lockout is set, but only a Fixed window can have one")
	case !wholeSeconds(p.Lockout, maxLockout):
		return fmt.Errorf("field Lockout is %v, must be whole seconds from 1s to %v", p.Lockout, maxLockout)
	case p.Burst != Burst{}:
		return errors.New("fields Lockout and Burst are both set, but the burst would let a locked-out key in")
	}
	return nil
}

func (p Policy) validateBurst() error {
	switch {
	case p.Burst == Burst{}:
	case p.Algorithm != Fixed && p.Algorithm != Rolling:
		return errors.New("field Burst is set, but only a Fixed or Rolling window can have one")
	case p.Per == PerWorkspace:
		return errors.New("field Burst is set, but a PerWorkspace policy has no workspace allowance to draw on")
	case p.Burst.Factor < 2 || p.Burst.Factor > maxBurstFactor:
		return fmt.Errorf("field Burst.Factor is %d, must be from 2 to %d", p.Burst.Factor, maxBurstFactor)
	case !wholeSeconds(p.Burst.For, p.Window):
		return fmt.Errorf("field Burst.For is %v, must be whole seconds from 1s to the window, %v", p.Burst.For, p.Window)
	}
	return nil
}

func (p Policy) validatePrefetch() error {
	switch {
	case !p.Prefetch:
	case p.Algorithm != Fixed && p.Algorithm != Rolling:
		return errors.New("field Prefetch is set, but only a Fixed or Rolling window can prefetch")
	case p.Lockout != 0:
		return errors.New("fields Prefetch and Lockout are both set, but what is prefetched and never used could lock a key out")
	case p.Burst != Burst{}:
		return errors.New("fields Prefetch and Burst are both set, but what is prefetched and never used could open the burst")
	}
	return nil
}

func wholeSeconds(d, most time.Duration) bool {
	return d >= time.Second && d <= most && d%time.Second == 0
}

// A policy is a Policy in use by a limiter.
type policy struct {
	Policy
	core  *core.Policy
	tally tally
}

func newPolicy(index int, p Policy, namespace string) *policy {
	name := p.Name
	if namespace != "" {
		name = namespace + "." + name
	}
	return &policy{Policy: p, core: core.NewPolicy(index, core.Definition{
		Name: name, Algorithm: algorithms[p.Algorithm], Per: scopes[p.Per], PerApp: p.PerApp,
		Limit: int64(p.Limit), Capacity: int64(p.Capacity), Window: cmp.Or(p.Window, periods[p.Period]), Lockout: p.Lockout,
		BurstFactor: p.Burst.Factor, BurstFor: p.Burst.For, Shadow: p.Shadow, Unit: p.Unit, LeaseFor: p.leaseFor(),
	})}
}
