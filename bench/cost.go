package main

import (
	"context"
	"fmt"
)

// costRound measures what a trial costs the database. It starts with a checkpoint, so
// the pages that it then fills are newer and none of them is logged whole. After one
// request for each key, updates prune their pages as they do in steady use.
func (b *bench) costRound(ctx context.Context, contender string, t trial) (sample, error) {
	if err := b.db.exec(ctx, "CHECKPOINT"); err != nil {
		return nil, err
	}
	t.gauges = []gauge{b.db.cpuGauge(), b.db.commitGauge(), b.db.walGauge()}
	return b.withInstances(ctx, contender, t, func(in []instance) (sample, error) {
		if err := eachKey(ctx, in[0], t.keys.size); err != nil {
			return nil, err
		}
		return b.measure(ctx, t, in)
	})
}

func (b *bench) lingering(t trial) entrant {
	t.linger = b.linger
	return enter(fmt.Sprintf("pglimit, `Linger` %g ms", b.linger.Seconds()*1e3), library, b.costRound, t)
}

func (b *bench) unlogged(t trial) entrant {
	t.unlogged = true
	return enter("pglimit, unlogged", library, b.costRound, t)
}

var costScenario = scenario{
	name:  "cost",
	title: "What a steady load costs the database",
	note: "Requests arrive at random times, whether or not earlier ones are answered, and rounds are twice as long. " +
		"The latency is what the limiter adds to a request. WAL is all that the server wrote, with commits and pruning, but without checkpoint images.",
	layout: layout{
		Metrics: []metric{dbCPU, commits, walEach, walRate, p50, p99},
		Ratios:  []ratio{{"CPU ÷ upsert", dbCPU, []string{upsert}}, {"WAL ÷ upsert", walEach, []string{upsert}}},
	},
	races: func(b *bench) []race {
		light, heavy := steadyTrial(500, evenKeys), steadyTrial(5000, evenKeys)
		return []race{
			{name: light.String(), entrants: []entrant{
				enter(library, library, b.costRound, light),
				b.lingering(light),
				b.unlogged(light),
				enter("pglimit, rolling window", library, b.costRound, light.under(rollingWindow)),
				enter(upsert, upsert, b.costRound, light),
			}},
			{name: heavy.String(), entrants: []entrant{
				enter(library, library, b.costRound, heavy),
				b.lingering(heavy),
				enter(upsert, upsert, b.costRound, heavy),
			}},
		}
	},
}

var coreScenario = scenario{
	name:  "core",
	title: "What one database core carries",
	note: "Exact decisions for callers who never pause. The database's CPU is that of all its processes, and " +
		"a core's decisions are the requests divided by that CPU time. Under `Linger` the callers mostly wait, so they send fewer requests.",
	layout: layout{Metrics: []metric{coreRate, cpuEach, rate, dbCPU, walEach}},
	races: func(b *bench) (races []race) {
		busy := usualTrial(256, evenKeys)
		for _, t := range []trial{usualTrial(32, evenKeys), busy, busy.under(fixedWindow, workspaceWindow)} {
			races = append(races, race{name: t.String(), entrants: []entrant{enter(library, library, b.costRound, t), b.lingering(t)}})
		}
		races[1].entrants = append(races[1].entrants, b.unlogged(busy))
		return races
	},
}
