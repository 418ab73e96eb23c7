package main

import (
	"context"
	"slices"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

var (
	rateAndLatency = []metric{rate, p50, p99}

	besideRedis = []string{library, ulule, pipelined}
	overRedis   = []ratio{{"pglimit ÷ the faster ulule", rate, []string{ulule, pipelined}}}
)

// compare is a race of the contenders under one trial.
func compare(round roundFunc, t trial, contenders ...string) race {
	return race{name: t.String(), entrants: entrants(round, t, contenders...)}
}

var mainScenario = scenario{
	name:  "main",
	title: "Exact decisions",
	note: "Admitted requests a second. With a key's and a workspace's policy, pglimit decides both at once and the peers make two calls in turn. " +
		"The peers count fixed windows in the rolling row too. Instances are limiters in one process, each with its own connections.",
	layout: layout{Metrics: rateAndLatency, Ratios: overRedis, Wide: true},
	races: func(b *bench) []race {
		everyone := slices.Concat(besideRedis, []string{redisRate, upsert})
		return []race{
			compare(b.runTrial, usualTrial(1, evenKeys), everyone...),
			compare(b.runTrial, usualTrial(32, evenKeys), everyone...),
			compare(b.runTrial, usualTrial(256, evenKeys), everyone...),
			compare(b.runTrial, usualTrial(256, evenKeys).under(rollingWindow), besideRedis...),
			compare(b.runTrial, usualTrial(256, evenKeys).under(fixedWindow, workspaceWindow), besideRedis...),
			compare(b.runTrial, usualTrial(256, hotKeys).among(4), besideRedis...),
			compare(b.runTrial, usualTrial(256, oneKey), everyone...),
		}
	},
}

var sqlScenario = scenario{
	name:   "sql",
	title:  "Deciding in SQL",
	note:   "Requests a second. Each caller has a session, and sends one prepared statement a request. Both commit as the server's defaults have it, so they wait for the disk.",
	layout: layout{Metrics: rateAndLatency, Ratios: []ratio{{"pglimit.allow ÷ upsert", rate, []string{upsert}}}, Wide: true},
	races: func(b *bench) []race {
		return []race{
			compare(b.runTrial, usualTrial(1, evenKeys), inSQL, upsert),
			compare(b.runTrial, usualTrial(8, evenKeys), inSQL, upsert),
		}
	},
}

var distanceScenario = scenario{
	name:  "rtt",
	title: "1 ms added to the round trip",
	note: "Exact decisions a second. Every write to PostgreSQL or Redis is delivered a millisecond late, by a delay line in this process. " +
		"`AutoPipeline` runs in full duplex, as its documentation advises for such a link.",
	layout: layout{Metrics: rateAndLatency, Ratios: overRedis, Wide: true},
	races: func(b *bench) []race {
		round := func(ctx context.Context, contender string, t trial) (sample, error) {
			line := newDelayLine(time.Millisecond)
			defer line.close()
			t.dial, t.distant = dialThrough(line.write), true
			return b.runTrial(ctx, contender, t)
		}
		return []race{
			compare(round, usualTrial(1, evenKeys), besideRedis...),
			compare(round, usualTrial(256, evenKeys), besideRedis...),
		}
	},
}

var floodScenario = scenario{
	name:   "flood",
	title:  "A flood from one denied key",
	note:   "Database calls are the writes to the limiter's connections.",
	layout: layout{Metrics: []metric{rate, dbCalls}},
	races: func(b *bench) []race {
		t := usualTrial(256, oneKey)
		// The request that fills the counter is the only one admitted.
		t.policies, t.denied = []pglimit.Policy{{Name: pglimit.DefaultPolicy, Limit: 1, Window: time.Hour}}, true
		return []race{compare(countingCalls(b.runTrial), t, library, pipelined)}
	},
}
