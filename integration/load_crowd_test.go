package integration_test

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func teamPolicy(limit int) pglimit.Policy {
	return pglimit.Policy{Name: "team", Limit: limit, Window: time.Hour, Per: pglimit.PerWorkspace}
}

var keyPolicy = pglimit.Policy{Name: "default", Limit: pglimit.MaxLimit, Window: time.Hour}

// fromAcme is a request from one of a hundred keys of one workspace.
func fromAcme(policies ...string) func(int) pglimit.Request {
	return func(i int) pglimit.Request {
		return pglimit.Request{Key: fmt.Sprint("acme_", i%101), Workspace: "acme", Policies: policies}
	}
}

// With a key's own limit as well, a call holds the shared counter for longer, and may have to roll back.
var crowdLoads = map[string][]string{"one policy": {"team"}, "two policies": {"default", "team"}}

func TestLoadFromDistantInstancesOnOneCounter(t *testing.T) {
	for name, policies := range crowdLoads {
		t.Run(name, func(t *testing.T) {
			n := sized(1000, 60_000)
			_, db := testdb.NewServer(t, map[string]string{"max_connections": "300"})
			f := startFleet(t, db, sized(10, 200), 5*time.Millisecond, keyPolicy, teamPolicy(n*11/12))
			f.atRate(t, n, 3000, fromAcme(policies...)).require(t, "the crowd", n*11/12)
			f.requireSilence(t)
		})
	}
}

func TestLoadFromManyCallersOnOneCounter(t *testing.T) {
	for name, policies := range crowdLoads {
		t.Run(name, func(t *testing.T) {
			limit := sized(2000, 100_000)
			_, db := testdb.NewServer(t, map[string]string{"max_connections": "300"})
			f := startFleet(t, db, sized(10, 100), 0, keyPolicy, teamPolicy(limit))
			f.fromCallers(t, limit*6/5, sized(200, 2000), fromAcme(policies...)).require(t, "the crowd", limit)
			f.requireSilence(t)
		})
	}
}

func TestLoadOnTheHighestConcurrentLimit(t *testing.T) {
	if !*long {
		t.Skip("needs -long")
	}
	const limit = 1000
	lim := startFaultLimiter(t, testdb.New(t).Pool, pglimit.Config{Policies: []pglimit.Policy{
		{Name: pglimit.DefaultPolicy, Algorithm: pglimit.Concurrent, Limit: limit, Window: time.Minute},
	}})
	began := time.Now()
	var callers errgroup.Group
	for range limit + 200 {
		callers.Go(func() error {
			_, err := lim.Reserve(t.Context(), pglimit.Request{Key: "k"})
			return err
		})
	}
	requireFaultStep(t, callers.Wait())
	t.Logf("all were decided in %v", time.Since(began))
	if stats := lim.Stats().Policies[0]; stats.Exact.Admitted != limit || stats.Degraded != (pglimit.Outcomes{}) {
		t.Errorf("got %+v, want %d admitted and none degraded", stats, limit)
	}
}
