package pglimit_test

import (
	"flag"
	"log/slog"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/denials"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// The default run is always the same. For a longer one with a new seed:
//
//	go test ./pglimit -run TestDecisionsMatchTheModel -rapid.seed=0 -rapid.checks=2000
func init() {
	for name, value := range map[string]string{"seed": "1", "checks": "35", "steps": "40", "nofailfile": "true"} {
		if err := flag.Set("rapid."+name, value); err != nil {
			panic(err)
		}
	}
}

// beforeSummerTime is a minute before New York's clocks go forward.
var beforeSummerTime = time.Date(2030, time.March, 10, 6, 59, 0, 0, time.UTC)

// mustMeet lists what a run has to come across, or it has not tested it.
var mustMeet = []string{
	"admitted", "denied", "never fits", "burst", "shadow denied", "peek", "cached", "lock-out", "blocked",
	"fixed refund", "rolling refund", "token_bucket refund", "concurrent refund", "settled higher", "renewed",
	"usage row", "spilled", "moved back",
	"quota refund", "quota overage", "closed period settled", "period after a period", "quota_usage row",
}

// Random scenarios run on PostgreSQL, through the denial cache and the lanes. Each answer has
// to equal that of the same limiter on internal/memory, and to pass the audit of the ledger.
func TestDecisionsMatchTheModel(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	db.Exec(t, "ALTER DATABASE "+db.Name+" SET timezone = 'America/New_York'")
	clock := db.FreezeClock(t, beforeSummerTime)
	// The scenario says when a snapshot is old. A real one takes a thousand transactions to get there.
	db.Exec(t, `CREATE OR REPLACE FUNCTION pglimit.measure_horizon() RETURNS bigint LANGUAGE sql
		RETURN coalesce(pg_sequence_last_value('pglimit.horizon'), 0)`)

	seen := map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		s := newScenario(t, db, clock, seen)
		actions := []func(*rapid.T){
			s.batch, s.batch, s.batch, s.batch, s.batch, s.batch, s.batch, s.batch, s.batch, s.batch,
			s.waitOut, s.waitOut, s.endReservations, s.endReservations, s.endReservations, s.steadyRun,
			s.setOverride, s.setOverride, s.setOverride, s.clearOverride, s.block, s.suspend, s.resetUsage, s.sweep, s.deploy,
			s.changeSnapshot, s.changeSnapshot, s.compareUsage, s.compareUsage,
		}
		t.Repeat(map[string]func(*rapid.T){"step": func(t *rapid.T) {
			s.moveClock(t)
			actions[evenly(t, "action", len(actions))](t)
		}})
		s.compareUsage(t)
	})
	t.Log("compared:", seen)
	for _, kind := range mustMeet {
		if seen[kind] == 0 && !t.Failed() {
			t.Errorf("the run has met no case of %q", kind)
		}
	}
}

// A scenario does the same things to a real limiter and to the model.
type scenario struct {
	db      *testdb.DB
	clock   *testdb.Clock
	local   core.Clock
	limiter *pglimit.Limiter
	batcher *pglimit.Batcher
	model   *model
	rules   *rules
	ledger  *ledger
	seen    map[string]int

	names, keys []string
	sent        []pglimit.Request
	open        []*booking

	// staleUntil is the local time until which a cached denial may differ from the model.
	staleUntil core.Instant

	// floor is how far the clock may step back: what has been deleted as expired cannot count again.
	floor time.Time

	stepsBack, snapshots, oldSnapshot, ranLong, deployed, edited bool

	reshaped string // the policy that a deploy has given new counters
}

// timerless is a clock that never calls back, so that places are renewed only when a scenario says so.
type timerless struct{ core.Clock }

func (timerless) AfterFunc(core.Instant, func()) func() bool { return func() bool { return true } }

func newScenario(t *rapid.T, db *testdb.DB, clock *testdb.Clock, seen map[string]int) *scenario {
	s := &scenario{
		db: db, clock: clock, local: timerless{core.EnvironmentOf(clock.Context(t.Context())).Clock},
		model: newModel(clock), rules: newRules(), seen: seen,
		names:     []string{"a", "b", "c"}[:oneOf(t, "policies", 1, 1, 2, 2, 3, 3)],
		keys:      scenarioKeys[:oneOf(t, "keys", 1, 2, 3, 6)],
		stepsBack: oneIn(t, "steps back", 3), snapshots: oneIn(t, "snapshots", 2),
	}
	s.ledger = newLedger(s.rules, seen)
	for _, name := range s.names {
		s.rules.policies[name] = drawPolicy(t, name)
	}

	s.exec(t, `DELETE FROM pglimit.counters; DELETE FROM pglimit.counter_versions; DELETE FROM pglimit.resets;
		DELETE FROM pglimit.quota_periods; DELETE FROM pglimit.quota_additions;
		DELETE FROM pglimit.overrides; DELETE FROM pglimit.blocks;
		UPDATE pglimit.policies SET suspended = false; SELECT setval('pglimit.horizon', 0)`)
	clock.Set(beforeSummerTime.Add(time.Duration(rapid.IntRange(0, 60e6).Draw(t, "start")) * time.Microsecond))
	s.startLimiters(t)
	return s
}

func (s *scenario) startLimiters(t *rapid.T) {
	config := pglimit.Config{Timeout: time.Minute, SweepInterval: -1, Logger: slog.New(slog.DiscardHandler)}
	for _, name := range s.names {
		p := s.rules.policies[name]
		if p.Algorithm == pglimit.Quota {
			p.Window = 0
		}
		config.Policies = append(config.Policies, p)
	}
	t.Logf("policies %+v", config.Policies)

	// Which instance is the newest is no part of the test, and a clock that leaps would confuse it.
	s.exec(t, "DELETE FROM pglimit.declarations")
	start := func(database core.Database) *pglimit.Limiter {
		limiter, err := pglimit.New(core.WithEnvironment(t.Context(), core.Environment{Clock: s.local, Database: database}), s.db.Pool, config)
		must(t, err)
		t.Cleanup(limiter.Close)
		return limiter
	}
	s.limiter, s.model.limiter = start(nil), start(s.model)
	s.batcher = pglimit.NewBatcher(s.limiter)
	for name, suspended := range s.rules.suspended {
		s.model.limiter.SetSuspended(name, suspended)
	}
}

func must(t *rapid.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s *scenario) exec(t *rapid.T, sql string, args ...any) {
	t.Logf("%s %v", sql, args)
	_, err := s.db.Pool.Exec(t.Context(), sql, args...)
	must(t, err)
}

// outdate marks a change that the limiter has not made itself, and that its cache may be late to follow.
func (s *scenario) outdate() { s.staleUntil, s.edited = s.local.Now()+denials.MaxAge, true }

// mayBeStale also covers overrides that have just expired.
func (s *scenario) mayBeStale() bool {
	return s.local.Now() < s.staleUntil || slices.ContainsFunc(slices.Collect(maps.Values(s.rules.overrides)), func(o override) bool {
		age := s.clock.Now().Sub(o.expires)
		return age >= 0 && age < denials.MaxAge
	})
}

func (s *scenario) setClock(t *rapid.T, now time.Time) {
	back := now.Before(s.clock.Now())
	s.clock.Set(now)
	t.Logf("clock %s", s.clock.Now().Format(time.RFC3339Nano))
	if back {
		s.outdate()
		s.ledger.stepBack()
	}
}

// send makes the calls as one batch, checks their answers in the order in which they took
// effect, and returns the last.
func (s *scenario) send(t *rapid.T, calls ...limiterCall) (last callAnswer) {
	answers, starts := make([]callAnswer, len(calls)), make([]func(), len(calls))
	for i, call := range calls {
		starts[i] = func() {
			answers[i] = call.makeOn(s.limiter, func(b *booking) *pglimit.Reservation { return b.inPostgres })
		}
	}
	// Until the limiter's copy has followed an edit, every request takes the general path.
	if s.edited && !oneIn(t, "copy lags", 4) {
		must(t, s.limiter.RefreshCopy(t.Context()))
		s.edited = false
	}
	effects, err := s.batcher.Together(s.local.Now(), starts)
	must(t, err)
	if len(effects) != len(calls) {
		t.Fatalf("%d calls have %d outcomes", len(calls), len(effects))
	}
	for _, effect := range effects {
		last = answers[effect.Index]
		last.Results, last.cached = effect.Results, effect.Cached
		t.Logf("%v: %+v, cached %t", calls[effect.Index], last.Decision, last.cached)
		must(t, effect.Err)
		s.check(t, calls[effect.Index], last)
	}
	return last
}

// Generations and totals are each side's own, and states are compared through the cache's answers.
var comparedFields = cmp.Options{
	cmpopts.IgnoreUnexported(callAnswer{}), cmpopts.EquateEmpty(),
	cmpopts.IgnoreFields(core.Result{}, "Generation", "Total", "State", "BurstState"),
}

func (s *scenario) check(t *rapid.T, call limiterCall, got callAnswer) {
	must(t, got.err)
	if got.cached {
		if got.Decision.Allowed {
			t.Fatal("the cache has admitted a request")
		}
		if s.mayBeStale() {
			s.seen["cached, and possibly stale"]++
			return
		}
		call.kind = peekCall // The database has not met it, so it must not touch the model either.
	}
	want := s.model.answer(call)
	must(t, want.err)
	for i, result := range got.Results {
		// The cache takes a burst that it has not seen to be unused. A denial reads the same either way.
		if got.cached && !result.Shadow && result.Verdict == core.FromBurst && want.Results[i].Verdict == core.Over {
			got.Results[i].Verdict = core.Over
		}
	}
	if err := s.ledger.audit(call, got, s.clock.Now()); err != nil {
		t.Fatalf("broken promise: %v", err)
	}
	if !call.decides() {
		return
	}
	if diff := cmp.Diff(want, got, comparedFields); diff != "" {
		t.Fatalf("the answer differs (-memory +PostgreSQL):\n%s", diff)
	}

	d := got.Decision
	if call.kind == reserveCall && d.Allowed {
		call.of.inPostgres, call.of.inMemory = got.reservation, want.reservation
		s.open = append(s.open, call.of)
	}
	for kind, is := range map[string]bool{
		"admitted": d.Allowed, "denied": !d.Allowed, "never fits": d.NeverFits, "burst": d.Burst, "blocked": d.Blocked,
		"shadow denied": d.ShadowDenied != "", "peek": call.kind == peekCall && !got.cached, "cached": got.cached,
	} {
		if is {
			s.seen[kind]++
		}
	}
}
