package main

import (
	"context"
	"net/http"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/pglimit/pglimit/pglimit"
)

// An overview is all that the live page shows of a key.
type overview struct {
	Profile  string   `json:"profile"`
	Key      string   `json:"key"`
	Plan     string   `json:"plan,omitempty"`
	Plans    []string `json:"plans,omitempty"`
	Degraded bool     `json:"degraded"`
	Budgets  []budget `json:"budgets"`
	Routes   []route  `json:"routes"`

	Blocked     bool   `json:"blocked"`
	ByWorkspace bool   `json:"by_workspace"` // the block is the workspace's, and the key has none
	BlockSQL    string `json:"block_sql"`    // blocks the key, or lifts the block
}

// A budget is what a key has left under one policy.
type budget struct {
	Policy        string `json:"policy"`
	Algorithm     string `json:"algorithm"`
	WindowSeconds int    `json:"window_seconds,omitempty"`
	Period        string `json:"period,omitempty"`
	Unit          string `json:"unit,omitempty"`
	PerWorkspace  bool   `json:"per_workspace"`
	PerApp        bool   `json:"per_app"`

	Enforced     bool   `json:"enforced"`
	Allowed      bool   `json:"allowed"`
	Limit        int    `json:"limit"`
	Remaining    int    `json:"remaining"`
	ResetAfterMS int64  `json:"reset_after_ms"`
	Burst        *burst `json:"burst,omitempty"`

	// SQL raises the limit, or resumes the policy if it is not enforced. A blocked key has none.
	SQL string `json:"sql"`

	decision pglimit.Decision
	flood    int
}

// A route is an example with the number of requests that takes it past its tightest limit.
type route struct {
	example
	Flood   int   `json:"flood"`
	FloodMS int64 `json:"flood_ms"`
}

var (
	algorithmNames = map[pglimit.Algorithm]string{
		pglimit.Fixed: "fixed", pglimit.Rolling: "rolling", pglimit.TokenBucket: "bucket",
		pglimit.Concurrent: "concurrent", pglimit.Quota: "quota",
	}
	periodNames = map[pglimit.Period]string{pglimit.Day: "day", pglimit.Week: "week", pglimit.Month: "month"}
)

// budgets tells the live page what the caller has left, and spends nothing.
func (s service) budgets(w http.ResponseWriter, r *http.Request) error {
	acct := accountOf(r)
	if acct.session {
		return badRequest("A session has no budgets. Send X-API-Key alone.")
	}

	// The policies are read together, so a database that stalls costs one timeout.
	policies := s.limiter.Policies()
	budgets := make([]budget, len(policies))
	var group errgroup.Group
	for i, policy := range policies {
		group.Go(func() (err error) {
			budgets[i], err = s.budgetOf(r.Context(), acct, policy)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}

	o := overview{Profile: s.profile.name, Key: acct.key, Budgets: budgets, Routes: routesOf(s.profile.examples, budgets)}
	for _, b := range budgets {
		o.Degraded, o.Blocked = o.Degraded || b.decision.Degraded, o.Blocked || b.decision.Blocked
	}
	if o.Blocked {
		own, err := s.hasOwnBlock(r.Context(), acct.key)
		if err != nil {
			return err
		}
		o.ByWorkspace = !own
	}
	o.BlockSQL = blockSQL(acct, o.Blocked, o.ByWorkspace)
	if s.profile.hasPlans() {
		o.Plan, o.Plans = acct.plan, plans
	}
	writeJSON(w, http.StatusOK, o)
	return nil
}

// hasOwnBlock asks about a key without its workspace, because a decision does not say which of them is blocked.
func (s service) hasOwnBlock(ctx context.Context, key string) (bool, error) {
	policies := s.limiter.Policies()
	perKey := policies[slices.IndexFunc(policies, func(p pglimit.Policy) bool { return p.Per == pglimit.PerKey })]
	d, err := s.limiter.Peek(ctx, pglimit.Request{Key: key, Policies: []string{perKey.Name}})
	return d.Blocked, err
}

func (s service) budgetOf(ctx context.Context, acct account, p pglimit.Policy) (budget, error) {
	d, err := s.limiter.Peek(ctx,
		pglimit.Request{Key: acct.key, Workspace: acct.workspace, Plan: acct.plan, App: exampleApp, Policies: []string{p.Name}})
	if err != nil {
		return budget{}, err
	}
	b := budget{
		Policy: p.Name, Algorithm: algorithmNames[p.Algorithm], WindowSeconds: int(p.Window.Seconds()),
		Period: periodNames[p.Period], Unit: p.Unit, PerWorkspace: p.Per == pglimit.PerWorkspace, PerApp: p.PerApp,
		Enforced: d.Policy != "", Allowed: d.Allowed, Limit: d.Limit, Remaining: d.Remaining,
		ResetAfterMS: d.ResetAfter.Milliseconds(), decision: d, flood: floodSize(p, d.Limit),
	}
	switch {
	case d.Blocked:
	case !b.Enforced:
		b.SQL, b.flood = resumeSQL(p), floodSize(p, p.Limit)
	default:
		b.SQL = raiseSQL(s.subjectSQL(acct, p), p, d.Limit)
	}
	if p.Burst.Factor > 0 && d.Limit > 0 {
		b.Burst = s.burstOf(ctx, acct, p, d)
	}
	return b, nil
}

func routesOf(examples []example, budgets []budget) []route {
	routes := make([]route, len(examples))
	for i, e := range examples {
		routes[i] = route{e, maxFlood, floodTime.Milliseconds()}
		for _, b := range budgets {
			if slices.Contains(e.Policies, b.Policy) {
				routes[i].Flood = min(routes[i].Flood, b.flood)
			}
		}
	}
	return routes
}
