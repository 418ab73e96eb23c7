package main

import (
	"context"
	"math"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// reserveAndSettle reserves an estimate, and settles at once.
func reserveAndSettle(estimate int, costs map[string]int) decideFunc {
	return func(lim *pglimit.Limiter, ctx context.Context, r pglimit.Request) (pglimit.Decision, error) {
		r.Cost = estimate
		res, err := lim.Reserve(ctx, r)
		if err != nil {
			return pglimit.Decision{}, err
		}
		return res.Decision, res.Settle(ctx, costs)
	}
}

var shapesScenario = scenario{
	name:  "shapes",
	title: "Other algorithms, quotas and reservations",
	note: "The bucket refills 10 tokens a second and never runs dry. A quota's calls wait for the disk. A reservation counts once, " +
		"with its settling: it reserves 100 and settles at 50, or takes a concurrent place and frees it.",
	layout: layout{Metrics: rateAndLatency, Ratios: []ratio{{"÷ fixed window", rate, []string{"Fixed window"}}}},
	races: func(b *bench) (races []race) {
		var (
			bucket     = pglimit.Policy{Name: "bucket", Algorithm: pglimit.TokenBucket, Limit: 600, Window: time.Minute, Capacity: math.MaxInt32}
			lockout    = pglimit.Policy{Name: "login", Limit: roomy, Window: time.Minute, Lockout: time.Hour}
			concurrent = pglimit.Policy{Name: "exports", Algorithm: pglimit.Concurrent, Limit: 1000, Window: time.Minute}
			quota      = pglimit.Policy{Name: "monthly", Algorithm: pglimit.Quota, Limit: roomy, Period: pglimit.Month}
			shared     = pglimit.Policy{Name: "monthly", Algorithm: pglimit.Quota, Limit: roomy, Period: pglimit.Month, Per: pglimit.PerWorkspace}
			settleLess = reserveAndSettle(100, map[string]int{pglimit.DefaultPolicy: 50})
		)
		for _, callers := range []int{1, 256} {
			load := usualTrial(callers, evenKeys)
			shape := func(name string, decide decideFunc, policies ...pglimit.Policy) entrant {
				t := load.under(policies...)
				t.decide = decide
				return enter(name, library, b.runTrial, t)
			}
			races = append(races, race{name: load.String(), entrants: []entrant{
				shape("Fixed window", nil, fixedWindow),
				shape("Token bucket", nil, bucket),
				shape("Fixed window with a lock-out", nil, lockout),
				shape("A key's quota", nil, quota),
				shape("A key's limit a minute and a workspace's quota", nil, fixedWindow, shared),
				shape("Fixed window: reserve, then settle", settleLess, fixedWindow),
				shape("Concurrent: take a place, then free it", reserveAndSettle(1, nil), concurrent),
			}})
		}
		return races
	},
}
