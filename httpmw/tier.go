package httpmw

import (
	"net/http"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// The names of the [TierPolicies].
const (
	TierStandard    = "standard"
	TierWrite       = "write"
	TierDestructive = "destructive"
	TierBulk        = "bulk"
)

// TierPolicies returns four policies, each counted per key and app over a
// rolling minute: standard (1,000, with a 2× burst for 10 s), write (300),
// destructive (60) and bulk (10). [MethodTier] chooses among the first three,
// and a [Rule] puts a route in bulk. The slice is the caller's to change.
func TierPolicies() []pglimit.Policy {
	tier := func(name string, limit int) pglimit.Policy {
		return pglimit.Policy{Name: name, Limit: limit, Window: time.Minute, Algorithm: pglimit.Rolling, PerApp: true}
	}
	standard := tier(TierStandard, 1000)
	standard.Burst = pglimit.Burst{Factor: 2, For: 10 * time.Second}
	return []pglimit.Policy{standard, tier(TierWrite, 300), tier(TierDestructive, 60), tier(TierBulk, 10)}
}

// MethodTier is a [Config.Tier] for the [TierPolicies]: write for POST, PUT and
// PATCH, destructive for DELETE, and standard for any other method, which
// includes the safe ones: GET, HEAD, OPTIONS and QUERY.
func MethodTier(r *http.Request) string {
	switch routeMethod(r, routeContext(r)) {
	case http.MethodPost, http.MethodPut, http.MethodPatch:
		return TierWrite
	case http.MethodDelete:
		return TierDestructive
	}
	return TierStandard
}

// OneTier returns a [Config.Tier] that gives every request the same policy.
func OneTier(policy string) func(*http.Request) string {
	return oneTier(policy).of
}

type oneTier string

func (t oneTier) of(*http.Request) string { return string(t) }

// knownTiers lists the policies that one of this package's tier functions can
// name. The application's own function is never called without a real request.
func knownTiers(tier func(*http.Request) string) []string {
	switch {
	case sameCode(tier, MethodTier):
		return []string{TierStandard, TierWrite, TierDestructive}
	case sameCode(tier, OneTier("")):
		return []string{tier(nil)}
	}
	return nil
}
