package main

import (
	"context"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// lastingWindow keeps the counters of a database live for all the rounds of a race.
var lastingWindow = pglimit.Policy{Name: pglimit.DefaultPolicy, Limit: roomy, Window: time.Hour}

var plansScenario = scenario{
	name:  "plans",
	title: "Plans, and many overrides",
	note: "Exact decisions. The same requests name no plan, or one that has a limit in the database. The overrides beyond the usual ones " +
		"are for keys that send nothing. An instance keeps a copy of up to 120,000, and has read it before the round.",
	layout: layout{Metrics: rateAndLatency, Ratios: []ratio{{"÷ no plan", rate, []string{"No plan"}}}},
	races: func(b *bench) (races []race) {
		for _, overrides := range []int{1000, 100_000, 250_000} {
			t := usualTrial(256, evenKeys).under(lastingWindow)
			t.overrides = overrides
			onPlan := t
			onPlan.plan = paidPlan
			prepare, round := b.populated(t)
			races = append(races, race{
				name:     t.String() + ", " + countOf(overrides, "override"),
				prepare:  prepare,
				entrants: []entrant{enter("No plan", library, round, t), enter("With a plan", library, round, onPlan)},
			})
		}
		return races
	},
}

var keysScenario = scenario{
	name:   "keys",
	title:  "Many live keys",
	note:   "Exact decisions, spread evenly over the keys, with the same overrides for both. Each page has had its checkpoint image before the rounds.",
	layout: layout{Metrics: rateAndLatency, Ratios: []ratio{{"÷ 10,000 keys", rate, []string{"10,000 keys"}}}},
	races: func(b *bench) []race {
		few := usualTrial(256, evenKeys).under(lastingWindow)
		many := usualTrial(256, keyspace{size: b.manyKeys}).under(lastingWindow)
		prepare, round := b.populated(many)
		return []race{{name: countOf(many.callers, "caller"), prepare: prepare, entrants: []entrant{
			enter(countOf(few.keys.size, "key"), library, b.runTrial, few),
			enter(countOf(many.keys.size, "key"), library, round, many),
		}}}
	},
}

// populated is for a trial that is too slow to prefill for each round. It returns
// a race's step that fills a database once, and a round that runs on that database.
func (b *bench) populated(t trial) (prepare func(context.Context) error, round roundFunc) {
	var db *database
	prepare = func(ctx context.Context) (err error) {
		if db, err = b.newDatabase(ctx); err != nil {
			return err
		}
		if err := db.prefill(ctx, t); err != nil {
			return err
		}
		if err := db.exec(ctx, "CHECKPOINT"); err != nil {
			return err
		}
		// Each page is logged whole on its first change after a checkpoint. A server
		// pays that once in five minutes; a short round would pay nothing else.
		return db.exec(ctx, "UPDATE pglimit.counters SET count = count WHERE key LIKE '%0'")
	}
	return prepare, func(ctx context.Context, contender string, t trial) (sample, error) {
		t.filled = db
		return b.withInstances(ctx, contender, t, func(in []instance) (sample, error) {
			// A new instance reads its copy of the overrides in the background.
			if err := eachKey(ctx, in[0], 1); err != nil {
				return nil, err
			}
			if err := db.awaitIdleLimiters(ctx); err != nil {
				return nil, err
			}
			return b.measure(ctx, t, in)
		})
	}
}

// awaitIdleLimiters returns once no limiter has sent a query for longer than background work rests.
func (db *database) awaitIdleLimiters(ctx context.Context) error {
	for idle := false; !idle; {
		sleep(ctx, 50*time.Millisecond)
		err := db.pool.QueryRow(ctx, `SELECT bool_and(state = 'idle' AND state_change < now() - interval '200 ms')
			FROM pg_stat_activity WHERE application_name = 'pglimit' AND datname = current_database()`).Scan(&idle)
		if err != nil {
			return err
		}
	}
	return nil
}
