package httpmw

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/pglimit/pglimit/pglimit"
)

// A Rule changes how one route is limited.
//
// Given to [Middleware.With], it has no Method or Pattern. In [Config.Rules], it
// applies to the requests that chi serves with the route that it names, however
// their paths are spelled, and a rule for the method replaces one for any method.
type Rule struct {
	// Method is the route's method, or empty for all its methods. A HEAD that
	// chi's GetHead serves with a GET route is under the rule for GET.
	Method string

	// Pattern is the route's whole pattern, through every mount, as it is
	// registered: "/v1/{app}/export". A trailing slash makes no difference.
	Pattern string

	// Tier names the policy that replaces the request's tier.
	Tier string

	// Also names policies that the request spends from besides its tier.
	Also []string

	// Cost is what the request spends from each of its policies, 1 unless set. Under
	// a [pglimit.Concurrent] policy it takes one place all the same.
	Cost int

	// Costs holds the cost for single policies, in place of Cost. It adds no policy
	// to the request. Here 0 spends nothing, but is denied when nothing is left.
	Costs map[string]int

	// Exempt lets requests through uncounted, without calling [Config.Identify].
	Exempt bool
}

// An endpoint is what a rule and a route must have in common.
type endpoint struct{ method, pattern string }

// newEndpoint drops the trailing slash, as chi's RoutePattern does, so that the
// route "/" of a router mounted on "/documents" is "/documents".
func newEndpoint(method, pattern string) endpoint {
	return endpoint{method, cmp.Or(strings.TrimSuffix(pattern, "/"), "/")}
}

func (e endpoint) String() string { return strings.TrimSpace(e.method + " " + e.pattern) }

func (r Rule) endpoint() endpoint { return newEndpoint(r.Method, r.Pattern) }

func (r Rule) normalized() Rule {
	r.Method = strings.ToUpper(strings.TrimSpace(r.Method))
	r.Pattern = strings.TrimSpace(r.Pattern)
	r.Also, r.Costs = slices.Clone(r.Also), maps.Clone(r.Costs)
	return r
}

// isZero reports whether the rule changes nothing.
func (r Rule) isZero() bool { return !r.Exempt && !r.setsLimits() }

func (r Rule) setsLimits() bool {
	return r.Tier != "" || len(r.Also) > 0 || r.Cost != 0 || len(r.Costs) > 0
}

// plus returns the rule for a request that meets both r and other. Adding a rule
// twice changes nothing, so a rule may be applied ahead of its place and there too.
func (r Rule) plus(other Rule) Rule {
	switch {
	case r.isZero(), r.Exempt && other.setsLimits():
		return other
	case !other.setsLimits():
		return r
	}
	r.Tier, r.Cost = cmp.Or(r.Tier, other.Tier), max(r.Cost, other.Cost)
	r.addPolicy(other.Tier)
	for _, policy := range other.Also {
		r.addPolicy(policy)
	}
	for policy, cost := range other.Costs {
		r.raiseCost(policy, cost)
	}
	return r
}

func (r *Rule) raiseCost(policy string, cost int) {
	if own, ok := r.Costs[policy]; !ok || own < cost {
		costs := make(map[string]int, len(r.Costs)+1) // Other copies of the rule keep theirs.
		maps.Copy(costs, r.Costs)
		r.Costs, costs[policy] = costs, cost
	}
}

func (r *Rule) addPolicy(name string) {
	if name != "" && name != r.Tier && !slices.Contains(r.Also, name) {
		r.Also = append(slices.Clip(r.Also), name) // Clip keeps other copies of the rule as they are.
	}
}

func (r Rule) validate(policies []pglimit.Policy) error {
	switch {
	case !strings.HasPrefix(r.Pattern, "/"):
		return fmt.Errorf("field Pattern is %q, must begin with '/'", r.Pattern)
	case r.isZero():
		return errors.New("changes nothing, must set Tier, Also, Cost, Costs or Exempt")
	}
	return r.validateLimits(policies)
}

func (r Rule) validateForWith(policies []pglimit.Policy) error {
	if r.Method != "" || r.Pattern != "" {
		return errors.New("fields Method and Pattern must be empty, because the router chooses the route")
	}
	return r.validateLimits(policies)
}

func (r Rule) validateLimits(policies []pglimit.Policy) error {
	switch {
	case r.Cost < 0 || int64(r.Cost) > pglimit.MaxLimit:
		return fmt.Errorf("field Cost is %d, must be from 1 to %d", r.Cost, int64(pglimit.MaxLimit))
	case r.Exempt && r.setsLimits():
		return errors.New("field Exempt is set, so Tier, Also, Cost and Costs must not be")
	}
	if r.Tier != "" {
		if err := checkPolicies(policies, r.Tier); err != nil {
			return fmt.Errorf("field Tier %w", err)
		}
	}
	if err := checkPolicies(policies, r.Also...); err != nil {
		return fmt.Errorf("field Also %w", err)
	}
	if err := checkCosts(policies, r.Costs); err != nil {
		return fmt.Errorf("field Costs %w", err)
	}
	return nil
}

// errorAt names the rule as the one at index in Config.Rules.
func (r Rule) errorAt(index int, err error) error {
	return fmt.Errorf("httpmw: Config.Rules[%d] (%s): %w", index, endpoint{r.Method, r.Pattern}, err)
}
