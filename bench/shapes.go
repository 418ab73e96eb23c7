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
	title: "Other algorithms, and reservations",
	note: "The bucket refills 10 tokens a second and never runs dry. A reservation counts once, with its settling: " +
		"it reserves 100 and settles at 150 or 50, or takes a concurrent place and frees it. A quota's calls wait for the disk.",
	metrics: rateAndLatency,
	races: func(b *bench) (races []race) {
		window := roomy(pglimit.DefaultPolicy, time.Minute)
		with := func(change func(*pglimit.Policy)) pglimit.Policy {
			p := window
			change(&p)
			return p
		}
		settleAt := func(cost int) decideFunc { return reserveAndSettle(100, map[string]int{window.Name: cost}) }
		shapes := []struct {
			name   string
			policy pglimit.Policy
			decide decideFunc
			share  float64 // of the fixed window's rate, at 256 callers
		}{
			{"fixed window", window, nil, 0},
			{"token bucket", with(func(p *pglimit.Policy) { p.Algorithm, p.Limit, p.Capacity = pglimit.TokenBucket, 600, math.MaxInt32 }), nil, 0.9},
			{"quota", with(func(p *pglimit.Policy) { p.Algorithm, p.Window, p.Period = pglimit.Quota, 0, pglimit.Month }), nil, 0.5},
			{"Wait", window, (*pglimit.Limiter).Wait, 0},
			{"lock-out", with(func(p *pglimit.Policy) { p.Lockout = time.Hour }), nil, 0},
			{"reserve, settle more", window, settleAt(150), 0.4},
			{"reserve, settle less", window, settleAt(50), 0.4},
			{"rolling: reserve, settle less", with(func(p *pglimit.Policy) { p.Algorithm = pglimit.Rolling }), settleAt(50), 0},
			{"concurrent", with(func(p *pglimit.Policy) { p.Algorithm, p.Limit = pglimit.Concurrent, 1000 }), reserveAndSettle(1, nil), 0},
		}
		for _, callers := range []int{1, 256} {
			r := race{name: usualTrial(callers, evenKeys).String()}
			for _, s := range shapes {
				t := usualTrial(callers, evenKeys)
				t.policies, t.decide = []pglimit.Policy{s.policy}, s.decide
				r.entrants = append(r.entrants, enter(s.name, fixed, b.runTrial, t))
				if callers == 256 && s.share > 0 {
					r.targets = append(r.targets, faster(s.name, s.share, shapes[0].name))
				}
			}
			races = append(races, r)
		}
		return races
	},
}
