package pglimit_test

import (
	"fmt"
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/pglimit"
)

// A billedPeriod is what a quota has served between the times that its callers were told.
type billedPeriod struct {
	start, end    time.Time
	used, counted int64
	entries       []*bookEntry // since the last reset
}

func (l *ledger) lastPeriod(a account) *billedPeriod {
	if periods := l.periods[a]; len(periods) > 0 {
		return periods[len(periods)-1]
	}
	return nil
}

// auditQuota leaves the calendar to other tests. It checks that periods keep their ends and
// follow each other, and that each admits its limit.
func (l *ledger) auditQuota(call limiterCall, p pglimit.Policy, result core.Result, allowed bool, now time.Time) error {
	a, cost := accountOf(p, call.request), min(costOf(p, call.request), core.MaxLimit+1)
	last, end := l.lastPeriod(a), result.Reset.UTC()
	period := &billedPeriod{start: end.Add(-result.State.Span), end: end}
	switch {
	case last != nil && now.Before(last.end):
		if !period.start.Equal(last.start) || !end.Equal(last.end) {
			return fmt.Errorf("the open period has moved from %+v to %+v", last, period)
		}
		period = last
	case period.start.After(now) || !end.After(now):
		return fmt.Errorf("the new period %+v does not hold the request", period)
	case last != nil && !period.start.Equal(last.end) && period.start.Sub(last.end) < p.Window*9/10:
		return fmt.Errorf("the new period %+v overlaps %+v, or leaves a gap of less than a period", period, last)
	}

	verdict := core.Fits
	if need := max(cost, 1); need > result.Limit {
		verdict = core.Never
	} else if period.counted+need > result.Limit {
		verdict = core.Over
	}
	if allowed && call.kind != peekCall {
		entry := &bookEntry{cost: cost}
		period.used, period.counted, period.entries = period.used+cost, period.counted+cost, append(period.entries, entry)
		if call.kind == reserveCall {
			call.of.payments = append(call.of.payments, payment{policy: p, entry: entry, period: period})
		}
		if period != last {
			l.periods[a] = append(l.periods[a], period)
		}
		if period != last && last != nil {
			l.seen["period after a period"]++
		}
		if verdict != core.Fits {
			l.seen["quota overage"]++
		}
	}
	if result.Verdict != verdict || result.Remaining != result.Limit-period.counted {
		return fmt.Errorf("the result is %+v, for a cost of %d in a period that now counts %d", result, cost, period.counted)
	}
	return nil
}

// settleQuota always corrects the bill. It corrects the room while the period is open, but
// gives back none that a reset has given.
func (l *ledger) settleQuota(paid payment, cost int64, now time.Time) {
	period, change := paid.period, cost-paid.entry.cost
	period.used += change
	switch {
	case change == 0:
	case !now.Before(period.end):
		l.seen["closed period settled"]++
	case change > 0:
		period.counted += change
	case slices.Contains(period.entries, paid.entry):
		period.counted += change
		l.seen["quota refund"]++
	}
}
