package main

import (
	"context"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// lastingWindow keeps the counters of a database live for all the rounds of a race.
var lastingWindow = pglimit.Policy{Name: pglimit.DefaultPolicy, Limit: roomy, Window: time.Hour}

var keysScenario = scenario{
	name:   "keys",
	title:  "Many live keys",
	note:   "Exact decisions, spread evenly over the keys. Each page has had its checkpoint image before the rounds.",
	layout: layout{Metrics: rateAndLatency, Ratios: []ratio{{"÷ 10,000 keys", rate, []string{"10,000 keys"}}}},
	races: func(b *bench) []race {
		few := usualTrial(256, evenKeys).under(lastingWindow)
		many := usualTrial(256, keyspace{size: b.manyKeys}).under(lastingWindow)
		return []race{{
			name: countOf(many.callers, "caller"),
			prepare: func(ctx context.Context) (err error) {
				many.filled, err = b.populate(ctx, many)
				return err
			},
			entrants: []entrant{
				enter(countOf(few.keys.size, "key"), library, b.runTrial, few),
				{countOf(many.keys.size, "key"), library, func(ctx context.Context) (sample, error) { return b.runTrial(ctx, library, many) }},
			},
		}}
	},
}

// populate returns a database that holds the trial's counters and overrides for the current race.
func (b *bench) populate(ctx context.Context, t trial) (*database, error) {
	db, err := b.newDatabase(ctx)
	if err != nil {
		return nil, err
	}
	if err := db.prefill(ctx, t); err != nil {
		return nil, err
	}
	if err := db.exec(ctx, "CHECKPOINT"); err != nil {
		return nil, err
	}
	// Each page is logged whole on its first change after a checkpoint. A server
	// pays that once in five minutes; a short round would pay nothing else.
	return db, db.exec(ctx, "UPDATE pglimit.counters SET count = count WHERE key LIKE '%0'")
}
