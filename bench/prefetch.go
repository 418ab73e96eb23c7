package main

import "slices"

// prefetchWarmups is how many warm-ups a limiter gets under Prefetch. It sizes each
// lease to what the key has lately used, so it must first see every key a few times.
const prefetchWarmups = 5

// prefetching returns t with Prefetch set on each policy. The peers ignore it.
func (t trial) prefetching() trial {
	t.policies = slices.Clone(t.policies)
	for i := range t.policies {
		t.policies[i].Prefetch = true
	}
	return t
}

var prefetchScenario = scenario{
	name:  "prefetch",
	title: "With `Prefetch`",
	note: "Admitted requests a second. pglimit serves most of them from memory, out of leases that it has spent ahead, while the peers " +
		"ask Redis for each. The limits are far above the load. pglimit's warm-up is five times as long, so that its leases have their size.",
	layout: layout{Metrics: []metric{rate}, Ratios: overRedis, Wide: true},
	races: func(b *bench) (races []race) {
		for _, t := range []trial{
			usualTrial(1, oneKey),
			usualTrial(32, hotKeys),
			usualTrial(256, evenKeys),
			usualTrial(256, hotKeys).under(rollingWindow),
			usualTrial(256, hotKeys).under(fixedWindow, workspaceWindow),
			usualTrial(256, hotKeys).among(4),
		} {
			races = append(races, compare(b.runTrial, t.prefetching(), besideRedis...))
		}
		return races
	},
}

var crowdScenario = scenario{
	name:  "crowd",
	title: "Many instances on one counter",
	note: "The rate is that of all instances together, and requests arrive at random times. " +
		"Database calls are the writes to the limiters' connections, so they include giving back what is left of a lease.",
	layout: layout{Metrics: []metric{dbCalls, rate, p50, p99}},
	races: func(b *bench) []race {
		t, round := steadyTrial(5000, oneKey).among(20), countingCalls(b.runTrial)
		return []race{{name: t.String(), entrants: []entrant{
			enter("Exact", library, round, t),
			enter("With `Prefetch`", library, round, t.prefetching()),
		}}}
	},
}
