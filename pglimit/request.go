package pglimit

import (
	"fmt"
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// A Request asks to spend from one or more limits.
type Request struct {
	// Key is the API key's ID, never its secret. IDs are unique across
	// workspaces. Only a request whose policies are all [PerWorkspace] needs none.
	Key string

	// Workspace is the key's tenant. [PerWorkspace] policies need it, and without
	// it there is no burst and no workspace override.
	Workspace string

	// App picks the counter of a [Policy.PerApp] policy. The denial log shows it under any policy.
	App string

	// Policies names the limits to spend from, all or nothing. None means
	// [DefaultPolicy], and one named twice counts once.
	Policies []string

	// Cost is how much to spend from each. 0 means 1. A [Concurrent] policy ignores it,
	// and gives the request one place.
	Cost int

	// Costs holds the cost for some of the Policies, in place of Cost. Here 0 spends
	// nothing, but is denied when nothing is left.
	Costs map[string]int

	// Plan names the caller's plan, whose limits support keeps in the database. The overrides of
	// a key or workspace beat them. Under a policy for which the plan has no limit, it changes nothing.
	Plan string

	// Limits holds the caller's own limit for some policies. Overrides and the Plan's limits
	// beat it. An entry for a policy that this limiter lacks changes nothing.
	Limits map[string]int

	// Zone is the IANA time zone of a [Quota]'s periods, such as "Europe/Berlin". It is UTC unless set.
	Zone string

	// Anchor, if set, makes a [Quota]'s periods start on its day and time in Zone, as a
	// subscription does. It is from 1971 to 2199. An open period keeps its end, and a new
	// Zone or Anchor shapes the next.
	Anchor time.Time

	// States, if not nil, is set to the state of each enforced policy, in the order of
	// Policies. The slice's memory is reused.
	States *[]State
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalidRequest, fmt.Sprintf(format, args...))
}

var defaultPolicies = []string{DefaultPolicy}

func (r *Request) policyNames() []string {
	if len(r.Policies) == 0 {
		return defaultPolicies
	}
	return r.Policies
}

// validate checks the numbers. resolve checks the rest.
func (l *Limiter) validate(r *Request) error {
	if r.Cost < 0 {
		return invalid("Cost is %d, must not be negative", r.Cost)
	}
	for name, cost := range r.Costs {
		if !slices.Contains(r.policyNames(), name) {
			return invalid("Costs names the policy %q, which is not among the request's Policies", name)
		}
		if cost < 0 {
			return invalid("Costs[%q] is %d, must not be negative", name, cost)
		}
	}
	for name, limit := range r.Limits {
		if p := l.byName[name]; p != nil && (limit < 0 || limit > p.highestLimit()) {
			return invalid("Limits[%q] is %d, must be from 0 to %d", name, limit, p.highestLimit())
		}
	}
	return nil
}

// resolve checks r and writes it to c, whose memory it reuses.
func (l *Limiter) resolve(op core.Op, r *Request, c *core.Request) error {
	if r.Cost < 0 || r.Costs != nil || r.Limits != nil {
		if err := l.validate(r); err != nil {
			return err
		}
	}
	c.Op, c.Key, c.Workspace, c.Plan = op, storedName(r.Key), storedName(r.Workspace), storedName(r.Plan)
	c.App, c.Items, c.Receipts, c.Holder, c.Calendar = storedName(r.App), c.Items[:0], c.Receipts[:0], 0, core.Calendar{}

	for _, name := range r.policyNames() {
		p := l.policyNamed(name)
		if p == nil {
			return invalid("unknown policy %q", name)
		}
		if slices.ContainsFunc(c.Items, func(it core.Item) bool { return it.Policy == p.core }) {
			continue
		}
		c.Items = append(c.Items, core.Item{})
		it, field := &c.Items[len(c.Items)-1], "Key"
		it.Subject, it.Policy, it.PlanLimit, it.Cost = c.Key, p.core, core.NoPlan, r.costFor(p)
		if p.Per == PerWorkspace {
			it.Subject, field = c.Workspace, "Workspace"
		}
		if it.Subject == "" {
			return invalid("%s is empty, and policy %q counts by it", field, name)
		}
		if p.PerApp {
			it.App = c.App
		}
		if limit, ok := r.Limits[name]; ok {
			it.PlanLimit = int64(limit)
		}
		if p.Algorithm == Quota {
			if err := r.readCalendar(&c.Calendar); err != nil {
				return err
			}
		}
	}
	return nil
}

// policyNamed returns nil for an unknown name. Comparing a few names is quicker than hashing one.
func (l *Limiter) policyNamed(name string) *policy {
	for _, p := range l.policies[:min(len(l.policies), 4)] {
		if p.Name == name {
			return p
		}
	}
	return l.byName[name]
}

func (r *Request) costFor(p *policy) int64 {
	cost, ok := r.Costs[p.Name]
	if !ok && p.Algorithm != Concurrent {
		cost = r.Cost
	}
	if !ok {
		cost = max(cost, 1)
	}
	// Any cost above every limit gets the same answer, and sums cannot overflow.
	return min(int64(cost), core.MaxLimit+1)
}

// refusePlaces is for the calls that could never free a place.
func (l *Limiter) refusePlaces(c *core.Request) error {
	for i := range c.Items {
		if c.Items[i].TakesPlaces() {
			return invalid("policy %q is Concurrent, so it needs Reserve, whose reservation frees its place", l.policyOf(&c.Items[i]).Name)
		}
	}
	return nil
}
