package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// roomy is a limit that no load here can exhaust, and that every contender can take.
const roomy = math.MaxInt32

var (
	fixedWindow     = pglimit.Policy{Name: pglimit.DefaultPolicy, Limit: roomy, Window: time.Minute}
	rollingWindow   = pglimit.Policy{Name: pglimit.DefaultPolicy, Limit: roomy, Window: time.Minute, Algorithm: pglimit.Rolling}
	workspaceWindow = pglimit.Policy{Name: "workspace", Limit: roomy, Window: time.Minute, Per: pglimit.PerWorkspace}
)

// A trial is a load for limiters. Scenarios differ in a few of its fields.
type trial struct {
	spec
	keys      keyspace
	perSecond int  // an open loop at this rate, for which callers is only the number of connections
	instances int  // the callers are split among so many
	denied    bool // the key has run out, and every answer must be a denial
	unlogged  bool // pglimit's counters write no WAL
	overrides int  // if set, the database holds so many, with those of some plans
	gauges    []gauge

	// filled already holds the counters. Unless it is set, each round gets new ones.
	filled *database
}

func usualTrial(callers int, keys keyspace) trial {
	return trial{spec: spec{callers: callers}, keys: keys, instances: 1}.under(fixedWindow)
}

func steadyTrial(perSecond int, keys keyspace) trial {
	t := usualTrial(32, keys)
	t.perSecond = perSecond
	return t
}

func (t trial) under(policies ...pglimit.Policy) trial {
	t.policies = policies
	return t
}

func (t trial) among(instances int) trial {
	t.instances = instances
	return t
}

func (t trial) String() string {
	parts := []string{countOf(t.callers, "caller"), countOf(t.keys.size, "key")}
	if t.perSecond > 0 {
		parts[0] = countOf(t.perSecond, "request") + " a second"
	}
	if t.keys.zipf > 0 {
		parts[1] = fmt.Sprintf("Zipf %g", t.keys.zipf)
	}
	if t.policies[0].Algorithm == pglimit.Rolling {
		parts = append(parts, "rolling")
	}
	if len(t.policies) > 1 {
		parts = append(parts, "a key's and a workspace's policy")
	}
	if t.instances > 1 {
		parts = append(parts, countOf(t.instances, "instance"))
	}
	return strings.Join(parts, ", ")
}

func countOf(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return english.Sprintf("%d %ss", n, noun)
}

// A roundFunc measures one round of a trial.
type roundFunc func(ctx context.Context, contender string, t trial) (sample, error)

func enter(name, contender string, round roundFunc, t trial) entrant {
	return entrant{name, contender, func(ctx context.Context) (sample, error) { return round(ctx, contender, t) }}
}

// entrants enters each contender under its own name.
func entrants(round roundFunc, t trial, contenders ...string) []entrant {
	all := make([]entrant, len(contenders))
	for i, c := range contenders {
		all[i] = enter(c, c, round, t)
	}
	return all
}

// runTrial measures one round, with a counter already there for each key.
func (b *bench) runTrial(ctx context.Context, contender string, t trial) (sample, error) {
	return b.withInstances(ctx, contender, t, func(in []instance) (sample, error) { return b.measure(ctx, t, in) })
}

// measure sends the trial's requests to the instances, and checks each answer.
func (b *bench) measure(ctx context.Context, t trial, instances []instance) (sample, error) {
	subjects := t.keys.draw()
	call := func(ctx context.Context, caller, n int) error {
		who := subjects.at(n)
		allowed, err := instances[caller%len(instances)].allow(ctx, who)
		if err == nil && allowed == t.denied {
			return fmt.Errorf("wrong answer for %s: allowed is %t", who.key, allowed)
		}
		return err
	}
	w := window{b.warmup, b.duration, t.gauges}
	if t.policies[0].Prefetch && instances[0].pglimit != nil {
		w.warmup *= prefetchWarmups
	}
	if t.perSecond > 0 {
		w.duration *= 2 // A steady load has few requests in a second.
		return w.openLoop(ctx, t.perSecond, call)
	}
	return w.closedLoop(ctx, t.callers, call)
}

// withInstances fills the contender's store and opens its instances for measure.
func (b *bench) withInstances(ctx context.Context, contender string, t trial, measure func([]instance) (sample, error)) (_ sample, err error) {
	db := t.filled
	if db == nil {
		db = b.db
		if err := b.fill(ctx, contender, t); err != nil {
			return nil, err
		}
	}
	if contender == library || contender == inSQL {
		defer func() { err = errors.Join(err, db.checkPrefill(ctx, t)) }()
	}
	instances := make([]instance, t.instances)
	each := t.spec
	each.callers /= t.instances
	if contender == upsert && t.keys == oneKey {
		each.callers = min(each.callers, 4) // More connections would only fight over the row's lock.
	}
	for i := range instances {
		if instances[i], err = b.open(ctx, contender, db, each); err != nil {
			return nil, err
		}
		defer instances[i].close()
	}
	return measure(instances)
}

// fill makes sure that every contender updates counters, and none creates them.
func (b *bench) fill(ctx context.Context, contender string, t trial) error {
	switch contender {
	case library, inSQL:
		return b.db.prefill(ctx, t)
	case upsert:
		return b.db.exec(ctx, "INSERT INTO plain_counters SELECT "+keySQL+", now(), 1 FROM generate_series(0, $1::integer - 1) AS i", t.keys.size)
	case ulule:
		contender = pipelined // It writes the same keys, sooner.
	}
	in, err := b.open(ctx, contender, b.db, spec{policies: t.policies, callers: 32})
	if err != nil {
		return err
	}
	defer in.close()
	return eachKey(ctx, in, t.keys.size)
}
