package pglimit_test

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/pglimit"
)

// A ledger checks the promises from the limiter's own admissions alone. It shares no code
// with the model, so a mistake that the SQL and internal/memory have in common shows here.
type ledger struct {
	rules   *rules
	books   map[account]*book
	periods map[account][]*billedPeriod // of quotas, oldest first
	seen    map[string]int
	told    []time.Time // the latest resets that callers were told of
}

// A payment is what one policy of a reservation has put into a book.
type payment struct {
	policy    pglimit.Policy
	own, book *book // the same, unless a burst has paid
	entry     *bookEntry
	period    *billedPeriod // for a quota, in place of the books
}

// longestTestedWait keeps a scenario within the years that a core.Time holds.
const longestTestedWait = 40 * 24 * time.Hour

func newLedger(r *rules, seen map[string]int) *ledger {
	return &ledger{rules: r, books: map[account]*book{}, periods: map[account][]*billedPeriod{}, seen: seen}
}

func (l *ledger) book(a account) *book {
	if l.books[a] == nil {
		l.books[a] = &book{account: a}
	}
	return l.books[a]
}

func (l *ledger) clear(a account) {
	*l.book(a) = book{account: a}
	if period := l.lastPeriod(a); period != nil {
		period.counted, period.entries = 0, nil
	}
}

// stepBack ends the audit of the books in use, because no span of time can be measured across the step.
func (l *ledger) stepBack() {
	for _, b := range l.books {
		b.inDoubt = b.inDoubt || len(b.entries) > 0
	}
}

// edges lists the coming moments at which an answer may change.
func (l *ledger) edges(now time.Time) []time.Time {
	edges := slices.Clone(l.told)
	for b := range maps.Values(l.books) {
		edges = append(edges, b.closes, b.opened.Add(b.window), b.opened.Add(b.openFor))
		for _, e := range b.entries {
			edges = append(edges, e.at.Add(b.window))
		}
	}
	for _, o := range l.rules.overrides {
		edges = append(edges, o.expires)
	}
	edges = slices.DeleteFunc(edges, func(edge time.Time) bool { return !edge.After(now) || edge.Sub(now) > longestTestedWait })
	slices.SortFunc(edges, time.Time.Compare)
	return slices.CompactFunc(edges, time.Time.Equal)
}

func (l *ledger) audit(call limiterCall, got callAnswer, now time.Time) error {
	switch call.kind {
	case resetCall:
		for _, p := range l.rules.policiesOf(call.request) {
			l.clear(accountOf(p, call.request))
		}
	case settleCall, cancelCall, renewCall:
		for _, paid := range call.of.payments {
			l.adjust(call, paid, now)
		}
	default:
		if l.rules.blocks(call.request, now) {
			if got.Decision != (pglimit.Decision{Blocked: true}) {
				return fmt.Errorf("a blocked caller gets %+v", got.Decision)
			}
			return nil
		}
		policies := l.rules.policiesOf(call.request)
		for i, p := range policies {
			if err := l.auditResult(call, p, got.Results[i], got.Decision.Allowed, now); err != nil {
				return fmt.Errorf("policy %s: %w", p.Name, err)
			}
		}
		if want := l.rules.decision(policies, got.Results, now); got.Decision != want {
			return fmt.Errorf("the decision is %+v, but its policies' results make it %+v", got.Decision, want)
		}
	}
	return nil
}

// adjust takes a refund off the entry that paid, so that it can make room nowhere else. A
// higher cost is a new entry.
func (l *ledger) adjust(call limiterCall, paid payment, now time.Time) {
	p, e := paid.policy, paid.entry
	cost := e.cost
	if trueCost, ok := call.trueCosts[p.Name]; ok {
		cost = min(int64(trueCost), core.MaxLimit)
	}
	if call.kind == cancelCall || p.Algorithm == pglimit.Concurrent {
		cost = 0
	}
	switch {
	case call.kind == renewCall:
		if p.Algorithm == pglimit.Concurrent && e.cost > 0 {
			paid.book.renew(e, now)
			l.seen["renewed"]++
		}
	case p.Algorithm == pglimit.Quota:
		l.settleQuota(paid, cost, now)
	case cost < e.cost:
		paid.book.refund(e, cost, now)
		l.seen[[]string{"fixed", "rolling", "token_bucket", "concurrent"}[p.Algorithm]+" refund"]++
	case cost > e.cost:
		b := paid.book
		if b.isClosedBurst(now) {
			b = paid.own
		}
		b.add(p, cost-e.cost, e.limit, now)
		l.seen["settled higher"]++
	}
}

func (l *ledger) auditResult(call limiterCall, p pglimit.Policy, result core.Result, allowed bool, now time.Time) error {
	r, reset := call.request, result.Reset.UTC()
	limit, cost := l.rules.limit(p, r, now), costOf(p, r)
	capacity, need, own := capacityOf(p, limit), max(cost, 1), l.book(accountOf(p, r))
	l.told = append(l.told[max(len(l.told)-8, 0):], reset)

	switch wait := reset.Sub(now); {
	case result.Limit != limit || result.Shadow == l.rules.enforces(p):
		return fmt.Errorf("the result is %+v, under a limit of %d", result, limit)
	case p.Algorithm == pglimit.Quota:
		return l.auditQuota(call, p, result, allowed, now)
	case (result.Verdict == core.Never) != (need > capacity) || result.Verdict == core.Never && wait != p.Window:
		return fmt.Errorf("the result is %+v, for a cost of %d under a capacity of %d", result, need, capacity)
	case wait <= 0 || wait > own.longestWait(p):
		return fmt.Errorf("the wait is %v", wait)
	case result.Verdict == core.Never:
		return nil
	case wait > p.Window && p.Lockout > 0:
		l.seen["lock-out"]++
	}

	fits := result.Verdict == core.Fits
	if least, most := own.holds(limit, now); fits && least+need > capacity {
		return fmt.Errorf("a cost of %d fits beside %d, above the capacity of %d", need, least, capacity)
	} else if !fits && most+need <= capacity {
		return fmt.Errorf("a cost of %d does not fit beside %d, within the capacity of %d", need, most, capacity)
	}
	payer := own
	if result.Verdict == core.FromBurst {
		payer = l.book(burstAccountOf(p, r))
		if least, _ := payer.holds(limit, now); !payer.inDoubt && payer.isClosedBurst(now) || least+need > int64(p.Burst.Factor-1)*limit {
			return fmt.Errorf("a burst that opened at %v and holds %d takes %d more", payer.opened, least, need)
		}
	}
	if allowed && call.kind != peekCall && !result.Verdict.Denies() {
		entry := payer.add(p, cost, limit, now)
		if call.kind == reserveCall {
			call.of.payments = append(call.of.payments, payment{policy: p, own: own, book: payer, entry: entry})
		}
	}

	if result.Verdict == core.FromBurst && allowed {
		return nil
	}
	used := capacity - result.Remaining
	if least, most := own.holds(limit, now); used < least || used > most {
		return fmt.Errorf("the counter is said to hold %d, but was given from %d to %d", used, least, most)
	}
	switch {
	case p.Algorithm == pglimit.Concurrent || used == 0 || reset.Sub(now) > longestTestedWait:
		return nil
	case fits:
		return own.auditWait(limit, used-1, reset)
	}
	return own.auditWait(limit, capacity-need, reset)
}

// rules are the policies and what support has changed about them.
type rules struct {
	policies  map[string]pglimit.Policy
	suspended map[string]bool
	overrides map[core.OverrideID]override // and blocks
}

type override struct {
	limit   int
	atLeast bool
	expires time.Time
}

func newRules() *rules {
	return &rules{policies: map[string]pglimit.Policy{}, suspended: map[string]bool{}, overrides: map[core.OverrideID]override{}}
}

// policiesOf lists each of the request's policies once.
func (rs *rules) policiesOf(r pglimit.Request) (policies []pglimit.Policy) {
	for _, name := range r.Policies {
		if p := rs.policies[name]; !slices.Contains(policies, p) {
			policies = append(policies, p)
		}
	}
	return policies
}

func (rs *rules) enforces(p pglimit.Policy) bool { return !p.Shadow && !rs.suspended[p.Name] }

func (rs *rules) limit(p pglimit.Policy, r pglimit.Request, now time.Time) int64 {
	if p.Per == pglimit.PerWorkspace {
		r.Key = "" // A key's override can be left from before a deploy.
	}
	floor := 0
	for _, id := range []core.OverrideID{
		{Key: r.Key, Policy: p.Name, Temporary: true},
		{Key: r.Key, Policy: p.Name},
		{Workspace: r.Workspace, Policy: p.Name, Temporary: true},
		{Workspace: r.Workspace, Policy: p.Name},
		{Plan: r.Plan, Policy: p.Name, Temporary: true},
		{Plan: r.Plan, Policy: p.Name},
	} {
		if o, ok := rs.live(id, now); ok && o.atLeast {
			floor = max(floor, o.limit)
		} else if ok {
			return int64(max(floor, o.limit))
		}
	}
	if limit, ok := r.Limits[p.Name]; ok {
		return int64(max(floor, limit))
	}
	return int64(max(floor, p.Limit))
}

func (rs *rules) live(id core.OverrideID, now time.Time) (override, bool) {
	o, ok := rs.overrides[id]
	return o, ok && (!id.Temporary || now.Before(o.expires))
}

func (rs *rules) blocks(r pglimit.Request, now time.Time) bool {
	ids := []core.OverrideID{{Key: r.Key}, {Key: r.Key, Temporary: true}, {Workspace: r.Workspace}, {Workspace: r.Workspace, Temporary: true}}
	return slices.ContainsFunc(ids, func(id core.OverrideID) bool {
		_, ok := rs.live(id, now)
		return ok
	})
}

func costOf(p pglimit.Policy, r pglimit.Request) int64 {
	if cost, ok := r.Costs[p.Name]; ok {
		return int64(cost)
	}
	if p.Algorithm == pglimit.Concurrent {
		return 1
	}
	return int64(max(r.Cost, 1))
}

// decision is what the policies' results amount to. Both limiters of the test work that out
// with the same code, so comparing them cannot check it.
func (rs *rules) decision(policies []pglimit.Policy, results []core.Result, now time.Time) pglimit.Decision {
	allowed := !slices.ContainsFunc(results, func(r core.Result) bool { return !r.Shadow && r.Verdict.Denies() })
	var candidates []pglimit.Decision
	shadowDenied := ""
	for i, p := range policies {
		result := results[i]
		d := pglimit.Decision{
			Allowed: allowed, Policy: p.Name, Limit: int(result.Limit), Remaining: int(max(result.Remaining, 0)), Window: p.Window,
			Reset: result.Reset.UTC(), ResetAfter: result.Reset.UTC().Sub(now), NeverFits: result.Verdict == core.Never,
		}
		if p.Algorithm == pglimit.Quota {
			d.Window = result.State.Span
		}
		if !allowed {
			d.RetryAfter = (d.ResetAfter - 1).Truncate(time.Second) + time.Second
		} else if result.Verdict == core.FromBurst {
			d.Burst, d.Remaining, d.BurstRemaining = true, 0, d.Remaining
		}
		if !rs.enforces(p) && result.Verdict.Denies() {
			shadowDenied = cmp.Or(shadowDenied, p.Name)
		} else if rs.enforces(p) && (allowed || result.Verdict != core.Fits) {
			candidates = append(candidates, d)
		}
	}
	d := pglimit.Decision{Allowed: true}
	if len(candidates) > 0 {
		d = slices.MinFunc(candidates, bindsBefore)
	}
	d.ShadowDenied = shadowDenied
	return d
}

// bindsBefore puts first the admission with the least left, or the denial that
// never fits, and then the later reset. Among equals, the one named first binds.
func bindsBefore(a, b pglimit.Decision) int {
	later := b.Reset.Compare(a.Reset)
	switch {
	case a.Allowed:
		return cmp.Or(cmp.Compare(a.Remaining, b.Remaining), cmp.Compare(a.BurstRemaining, b.BurstRemaining), later)
	case a.NeverFits == b.NeverFits:
		return later
	case a.NeverFits:
		return -1
	}
	return 1
}
