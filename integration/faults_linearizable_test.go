package integration_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// The database's clock stands still during a round and moves between rounds, so
// that windows are met empty, partly spent, partly released and expired.
var historyRounds = [...]time.Duration{0, 25 * time.Second, 50 * time.Second, 65 * time.Second, 90 * time.Second}

var (
	historyStart    = time.Date(2030, 1, 1, 12, 0, 40, 0, time.UTC)
	historyKeys     = [...]string{"a", "b"}
	historyPolicies = [...]pglimit.Policy{
		{Name: "fixed", Limit: 100, Window: time.Minute},
		{Name: "rolling", Limit: 110, Window: time.Minute, Algorithm: pglimit.Rolling},
		{Name: "team", Limit: 130, Window: time.Minute, Per: pglimit.PerWorkspace},
	}
)

// A historyCall is a request, with its key and policies as indexes.
type historyCall struct {
	round, key, cost int
	policies         []int
}

func (c historyCall) request(workspace string) pglimit.Request {
	req := pglimit.Request{Key: workspace + "/" + historyKeys[c.key], Workspace: workspace, Cost: c.cost}
	for _, p := range c.policies {
		req.Policies = append(req.Policies, historyPolicies[p].Name)
	}
	return req
}

// A serialLimiter is the model: for each policy and key, the cost that counts
// from the start of each round.
type serialLimiter [len(historyPolicies)][len(historyKeys)][len(historyRounds)]int

// decide returns the decisions that an admission may carry, of which there are
// several when limits tie, or none for a denial.
func (s *serialLimiter) decide(call historyCall) (binding []pglimit.Decision) {
	now, next := historyRounds[call.round], *s
	for _, p := range call.policies {
		policy, spent := historyPolicies[p], &next[p][call.key]
		if policy.Per == pglimit.PerWorkspace {
			spent = &next[p][0]
		}
		used, oldest := 0, call.round
		for round, cost := range spent {
			if cost > 0 && now-historyRounds[round] < policy.Window {
				used, oldest = used+cost, min(oldest, round)
			}
		}
		if used+call.cost > policy.Limit {
			return nil
		}
		if policy.Algorithm == pglimit.Fixed {
			spent[oldest] += call.cost
		} else {
			spent[call.round] += call.cost
		}
		binding = append(binding, pglimit.Decision{
			Policy: policy.Name, Remaining: policy.Limit - used - call.cost,
			Reset: historyStart.Add(historyRounds[oldest] + policy.Window),
		})
	}
	*s = next
	least := slices.MinFunc(binding, func(a, b pglimit.Decision) int { return a.Remaining - b.Remaining })
	return slices.DeleteFunc(binding, func(d pglimit.Decision) bool { return d.Remaining > least.Remaining })
}

// Of a denial, only the verdict is compared: an instance repeats a known one,
// with its numbers, while others spend.
var serialLimiterModel = porcupine.Model{
	Init: func() any { return serialLimiter{} },
	Step: func(state, input, output any) (bool, any) {
		s, _ := state.(serialLimiter)
		call, _ := input.(historyCall)
		got, _ := output.(pglimit.Decision)
		binding := s.decide(call)
		if !got.Allowed {
			return binding == nil, s
		}
		return slices.ContainsFunc(binding, func(want pglimit.Decision) bool {
			return got.Policy == want.Policy && got.Remaining == want.Remaining && got.Reset.Equal(want.Reset)
		}), s
	},
}

func TestHistoriesOfThreeLimitersAreLinearizable(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	clock := db.FreezeClock(t, historyStart)
	limiters := make([]*pglimit.Limiter, 3)
	for i := range limiters {
		limiters[i] = startLimiterIn(t, core.EnvironmentOf(clock.Context(t.Context())), db.Pool,
			pglimit.Config{Policies: historyPolicies[:], SweepInterval: 20 * time.Millisecond})
	}

	// Each kind of history has a workspace of its own, and they share batches.
	kinds := map[string]func(*rand.Rand) []int{
		"fixed":   func(*rand.Rand) []int { return []int{0} },
		"rolling": func(*rand.Rand) []int { return []int{1} },
		"several": func(r *rand.Rand) []int { return r.Perm(3)[:1+r.IntN(3)] },
	}
	var mu sync.Mutex
	histories := map[string][]porcupine.Operation{}
	began := time.Now()
	record := func(kind string, caller int, call historyCall) {
		op := porcupine.Operation{ClientId: caller, Input: call, Call: int64(time.Since(began))}
		d, err := limiters[caller%len(limiters)].Allow(t.Context(), call.request(kind))
		op.Output, op.Return = d, int64(time.Since(began))
		if err != nil || d.Degraded {
			t.Errorf("%s: got %+v and error %v, want an exact decision", kind, d, err)
		}
		mu.Lock()
		defer mu.Unlock()
		histories[kind] = append(histories[kind], op)
	}

	var closeSnapshot func()
	for round, offset := range historyRounds {
		clock.Set(historyStart.Add(offset))
		switch round {
		case 1, 3:
			closeSnapshot = spillUnderASnapshot(t, db)
		case 2, 4:
			closeSnapshot()
		}
		var wg sync.WaitGroup
		for kind, pick := range kinds {
			for caller := range 9 {
				r := rand.New(rand.NewPCG(uint64(round), uint64(caller)))
				wg.Go(func() {
					for range 8 {
						record(kind, caller, historyCall{round: round, key: r.IntN(2), cost: 1 + r.IntN(3), policies: pick(r)})
					}
				})
			}
		}
		wg.Wait()
	}

	if !testdb.Value[bool](t, db.Pool, "SELECT last_value > 110 FROM pglimit.counter_revisions") {
		t.Error("hardly any state has spilled")
	}
	for kind, history := range histories {
		t.Run(kind, func(t *testing.T) { requireLinearizable(t, history) })
	}
}

// spillUnderASnapshot opens a snapshot, makes it old, and leaves each counter's row no more updates.
func spillUnderASnapshot(t *testing.T, db *testdb.DB) (closeSnapshot func()) {
	tx, err := db.Pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	testdb.Require(t, err)
	t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	testdb.Value[int](t, tx, "SELECT 1")
	db.Exec(t, `DO $$ BEGIN
		FOR n IN 1 .. 1100 LOOP
			PERFORM set_config('synchronous_commit', 'off', true), pg_current_xact_id();
			COMMIT;
		END LOOP;
	END $$`)
	db.Exec(t, "SELECT pglimit.measure_horizon(); UPDATE pglimit.counters SET revision = 100 WHERE revision < 100")
	return func() {
		testdb.Require(t, tx.Rollback(t.Context()))
		db.Exec(t, "SELECT pglimit.measure_horizon()")
	}
}

func requireLinearizable(t *testing.T, history []porcupine.Operation) {
	admitted := 0
	for _, op := range history {
		if d, _ := op.Output.(pglimit.Decision); d.Allowed {
			admitted++
		}
	}
	t.Logf("%d of %d requests admitted", admitted, len(history))
	if admitted < len(history)/10 || admitted > len(history)*9/10 {
		t.Error("the history needs more of both admissions and denials")
	}
	if result := porcupine.CheckOperationsTimeout(serialLimiterModel, history, faultPatience); result != porcupine.Ok {
		t.Fatalf("Porcupine's verdict is %s", result)
	}

	// Two callers with the same answer are what a lost update looks like.
	lostUpdate := append(slices.Clone(history), history[0])
	if result := porcupine.CheckOperationsTimeout(serialLimiterModel, lostUpdate, faultPatience); result != porcupine.Illegal {
		t.Errorf("Porcupine's verdict on the history with a lost update is %s", result)
	}
}
