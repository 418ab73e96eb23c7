package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// roomy is a policy that no load here can exhaust. Its limit is one that every contender can take.
func roomy(name string, window time.Duration) pglimit.Policy {
	return pglimit.Policy{Name: name, Limit: math.MaxInt32, Window: window}
}

var onePolicy = []pglimit.Policy{roomy(pglimit.DefaultPolicy, time.Minute)}

// A trial is a load for limiters. Scenarios differ in a few of its fields.
type trial struct {
	spec
	keys      keyspace
	perSecond int  // an open loop at this rate, in place of the callers
	instances int  // the callers are split among so many; 1 unless set
	denied    bool // the key has run out, and every answer must be a denial
	gauges    []gauge

	// filled already holds the counters. Unless it is set, each round gets new ones.
	filled *database
}

func usualTrial(callers int, keys keyspace) trial {
	return trial{spec: spec{policies: onePolicy, callers: callers}, keys: keys}
}

func (t trial) String() string {
	callers, keys := countCallers(t.callers), english.Sprintf("%d keys", t.keys.size)
	if t.perSecond > 0 {
		callers = english.Sprintf("%d requests/s", t.perSecond)
	}
	switch {
	case t.keys.zipf > 0:
		keys = fmt.Sprintf("Zipf %g", t.keys.zipf)
	case t.keys.size == 1:
		keys = "one key"
	}
	return callers + ", " + keys
}

func countCallers(n int) string {
	if n == 1 {
		return "1 caller"
	}
	return fmt.Sprintf("%d callers", n)
}

// under returns t with the contender's algorithm.
func (t trial) under(contender string) trial {
	if contender == rolling {
		t.policies = slices.Clone(t.policies)
		for i := range t.policies {
			t.policies[i].Algorithm = pglimit.Rolling
		}
	}
	return t
}

// A roundFunc measures one round of a trial.
type roundFunc func(ctx context.Context, contender string, t trial) (sample, error)

func enter(name, contender string, round roundFunc, t trial) entrant {
	return entrant{name, contender, func(ctx context.Context) (sample, error) { return round(ctx, contender, t.under(contender)) }}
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
	return b.withInstances(ctx, contender, t, func(instances []instance) (sample, error) {
		return window{b.warmup, b.duration, t.gauges}.closedLoop(ctx, t.callers, t.call(instances))
	})
}

func (t trial) call(instances []instance) callFunc {
	keys := t.keys.draw()
	return func(ctx context.Context, caller, n int) error {
		allowed, err := instances[caller%len(instances)].allow(ctx, keys.at(n))
		if err == nil && allowed == t.denied {
			return fmt.Errorf("wrong answer for %s: allowed is %t", keys.at(n), allowed)
		}
		return err
	}
}

// withInstances fills the contender's store and opens its instances for measure.
func (b *bench) withInstances(ctx context.Context, contender string, t trial, measure func([]instance) (sample, error)) (_ sample, err error) {
	db := t.filled
	if db == nil {
		db = b.db
		if err := b.fill(ctx, contender, t); err != nil {
			return nil, err
		}
		if contender == fixed || contender == rolling {
			defer func() { err = errors.Join(err, db.checkPrefill(ctx, t.keys.size*len(t.policies))) }()
		}
	}
	instances := make([]instance, max(t.instances, 1))
	each := t.spec
	each.callers /= len(instances)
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
	case fixed, rolling:
		return b.db.prefill(ctx, t.policies, t.keys.size)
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
