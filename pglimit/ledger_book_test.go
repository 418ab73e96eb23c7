package pglimit_test

import (
	"fmt"
	"math"
	"math/big"
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/pglimit"
)

// An account is what an admission is counted against. A deploy that changes any
// part of it starts a new one.
type account struct {
	policy, subject, app string
	per                  pglimit.Scope
	algorithm            pglimit.Algorithm
	window               time.Duration
	openFor              time.Duration // 0 unless it is a burst
}

func accountOf(p pglimit.Policy, r pglimit.Request) account {
	a := account{policy: p.Name, subject: r.Key, per: p.Per, algorithm: p.Algorithm, window: p.Window}
	if p.Per == pglimit.PerWorkspace {
		a.subject = r.Workspace
	}
	if p.PerApp {
		a.app = r.App
	}
	return a
}

// A burst counts until the next one can open.
func burstAccountOf(p pglimit.Policy, r pglimit.Request) account {
	return account{policy: p.Name, subject: r.Workspace, app: accountOf(p, r).app, window: p.Burst.For + p.Window, openFor: p.Burst.For}
}

// A book lists what one account has admitted.
type book struct {
	account
	entries []*bookEntry
	inDoubt bool

	// A fixed window lists only what it has admitted since it opened.
	opened, closes time.Time
	longestLockout time.Duration
}

type bookEntry struct {
	at             time.Time
	estimate, cost int64 // before and after any refund
	limit          int64
}

func (b *book) isClosedBurst(now time.Time) bool {
	return b.openFor > 0 && !now.Before(b.opened.Add(b.openFor)) && now.Before(b.closes)
}

func (b *book) add(p pglimit.Policy, cost, limit int64, now time.Time) *bookEntry {
	e := &bookEntry{at: now, estimate: cost, cost: cost, limit: limit}
	if cost == 0 {
		return e
	}
	if b.algorithm == pglimit.Fixed {
		if !now.Before(b.closes) {
			b.entries, b.opened, b.closes = nil, now, now.Add(b.window)
		}
		if held := b.within(math.MaxInt64, now); held < limit && held+cost >= limit && now.Add(p.Lockout).After(b.closes) {
			b.closes = now.Add(p.Lockout)
		}
		b.longestLockout = max(b.longestLockout, p.Lockout)
	}
	b.entries = append(b.entries, e)
	return e
}

func (b *book) refund(e *bookEntry, cost int64, now time.Time) {
	e.cost = cost
	switch {
	case b.algorithm == pglimit.TokenBucket: // The bucket may have refilled until now at the reservation's limit.
		b.entries = append(b.entries, &bookEntry{at: now, limit: e.limit})
	case b.algorithm == pglimit.Fixed && slices.Contains(b.entries, e) && now.Before(b.closes) && b.within(math.MaxInt64, now) < e.limit:
		b.closes = b.opened.Add(b.window)
	}
}

// renew also brings back a place that has lapsed or was reset, because its work is still in progress.
func (b *book) renew(e *bookEntry, now time.Time) {
	if e.at = now; !slices.Contains(b.entries, e) {
		b.entries = append(b.entries, e)
	}
}

// within is what was admitted less than a span before t.
func (b *book) within(span time.Duration, t time.Time) (total int64) {
	for _, e := range b.entries {
		if t.Sub(e.at) < span {
			total += e.cost
		}
	}
	return total
}

// holds returns the least and the most that the account can rightly hold at t.
func (b *book) holds(limit int64, t time.Time) (least, most int64) {
	switch {
	case b.inDoubt:
		return 0, math.MaxInt64 / 2
	case b.algorithm == pglimit.Rolling:
		return b.within(b.window, t), b.within(b.window+slotOf(b.window), t)
	case b.algorithm == pglimit.TokenBucket:
		return b.beyondRefill(limit, t)
	case b.algorithm == pglimit.Concurrent:
		least = b.within(b.window, t)
	case t.Before(b.closes):
		least = b.within(math.MaxInt64, t)
	}
	return least, least
}

// beyondRefill is the most by which any span that ends at t holds more than its refill. The
// lower figure counts every refund and the span's highest limit, and the upper one neither.
func (b *book) beyondRefill(limit int64, t time.Time) (least, most int64) {
	var costs, estimates int64
	highest, lowest := limit, limit
	for _, e := range slices.Backward(b.entries) {
		costs, estimates, highest, lowest = costs+e.cost, estimates+e.estimate, max(highest, e.limit), min(lowest, e.limit)
		least = max(least, costs-scaled(highest, int64(t.Sub(e.at)), int64(b.window)))
		most = max(most, estimates-scaled(lowest, int64(t.Sub(e.at)), int64(b.window)))
	}
	return least, most
}

// scaled is n × by / over, rounded down, and kept within an int64.
func scaled(n, by, over int64) int64 {
	result := big.NewInt(n)
	if result.Mul(result, big.NewInt(by)).Quo(result, big.NewInt(over)); !result.IsInt64() {
		return math.MaxInt64
	}
	return result.Int64()
}

func capacityOf(p pglimit.Policy, limit int64) int64 {
	switch {
	case p.Algorithm == pglimit.Concurrent:
		return min(limit, 1000)
	case p.Capacity == 0 || limit == 0:
		return limit
	}
	return min(max(scaled(int64(p.Capacity), limit, int64(p.Limit)), 1), core.MaxLimit)
}

// longestWait has no bound for a bucket's debt. Nor has it for a lock-out once the clock has
// stepped back, because a step that stays within a fixed window leaves its end where it was.
func (b *book) longestWait(p pglimit.Policy) time.Duration {
	lockout := max(b.longestLockout, p.Lockout)
	if b.algorithm == pglimit.TokenBucket || b.inDoubt && lockout > 0 {
		return math.MaxInt64
	}
	return max(b.window, lockout)
}

// auditWait checks that the account falls to a level at the given time, and no sooner.
func (b *book) auditWait(limit, level int64, at time.Time) error {
	if after, _ := b.holds(limit, at); after > level {
		return fmt.Errorf("the wait is too short: at its end the counter holds %d, above %d", after, level)
	}
	if _, before := b.holds(limit, at.Add(-time.Microsecond)); before <= level {
		return fmt.Errorf("the wait is too long: before its end the counter holds %d, and %d would do", before, level)
	}
	return nil
}
