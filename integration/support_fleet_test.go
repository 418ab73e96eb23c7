package integration_test

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/fakeclock"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const undoLastChange = `SELECT pglimit.undo((SELECT max(change_id) FROM pglimit.override_history))`

func decisionFor(t *testing.T, lim *pglimit.Limiter, r pglimit.Request) pglimit.Decision {
	t.Helper()
	d, err := lim.Allow(t.Context(), r)
	if err != nil {
		t.Fatalf("Allow(%+v): %v", r, err)
	}
	return d
}

func TestSupportMovesAPlanOnAllInstancesAndBack(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	limiters := startPatientLimiters(t, 3, db.Pool, pglimit.Config{Policies: []pglimit.Policy{{Name: "default", Limit: 2, Window: time.Hour}}})
	// Each key is spent, so every instance remembers a denial that the edit must get past.
	everyKeyHas := func(plan string, want int) {
		t.Helper()
		for n := range 5 {
			for i, lim := range limiters {
				r := pglimit.Request{Key: fmt.Sprint(plan, n), Plan: plan}
				for d := (pglimit.Decision{Allowed: true}); d.Allowed; {
					if d = decisionFor(t, lim, r); d.Limit != want {
						t.Fatalf("on instance %d, %s has the limit %d, want %d", i, r.Key, d.Limit, want)
					}
				}
			}
		}
	}
	db.Exec(t, `SELECT pglimit.set_limit(plan => 'pro', max_requests => 4)`)
	everyKeyHas("pro", 4)

	db.Exec(t, `SELECT pglimit.set_limit(plan => 'pro', max_requests => 7)`)
	awaitEdit()
	everyKeyHas("pro", 7)
	everyKeyHas("free", 2)

	db.Exec(t, undoLastChange)
	awaitEdit()
	everyKeyHas("pro", 4)
}

func TestSupportBlockHoldsUnderEveryPolicyAndInAnOutage(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	db.Exec(t, `SELECT pglimit.block('leaked'), pglimit.block(workspace => 'abusive')`)

	// All of these are declared after the blocks.
	policies := []pglimit.Policy{
		{Name: "shared", Per: pglimit.PerWorkspace},
		{Name: "shadow", Shadow: true},
		{Name: "suspended"},
		{Name: "prefetched", Prefetch: true},
		{Name: "admitting", FailureMode: pglimit.FailAdmit},
		{Name: "refusing", FailureMode: pglimit.FailRefuse},
		{Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month},
	}
	for i := range policies {
		if policies[i].Limit = 10; policies[i].Algorithm != pglimit.Quota {
			policies[i].Window = time.Hour
		}
	}
	lim := startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: policies})[0]
	db.Exec(t, `UPDATE pglimit.policies SET suspended = true WHERE name = 'suspended'`)
	allAreBlocked := func() {
		t.Helper()
		for _, p := range policies {
			for key, workspace := range map[string]string{"leaked": "acme", "any": "abusive"} {
				d := decisionFor(t, lim, pglimit.Request{Key: key, Workspace: workspace, Policies: []string{p.Name}})
				if d.Allowed || !d.Blocked || d.RetryAfter != 0 {
					t.Errorf("%s in %s, under %s: got %+v, want a block", key, workspace, p.Name, d)
				}
			}
		}
	}
	allAreBlocked()
	expectValue(t, db, 0, `SELECT (SELECT count(*) FROM pglimit.usage) + (SELECT count(*) FROM pglimit.quota_usage)`)
	for _, p := range lim.Stats().Policies {
		if want := (pglimit.Outcomes{Blocked: 2}); p.Exact != want {
			t.Errorf("%s counts %+v, want %+v", p.Name, p.Exact, want)
		}
	}

	awaitEdit()
	requireFaultStep(t, server.Crash())
	allAreBlocked()
	innocent := pglimit.Request{Key: "innocent", Workspace: "acme", Policies: []string{"shared"}}
	if d := decisionFor(t, lim, innocent); !d.Allowed || !d.Degraded || d.Remaining != 9 {
		t.Errorf("in the outage, a colleague of the blocked key got %+v, want 9 left", d)
	}
}

func TestSupportFindsBlockedRequestsInTheDenialLog(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	lim := startPatientLimiters(t, 1, db.Pool, pglimit.Config{
		Policies: []pglimit.Policy{{Name: "default", Limit: 9, Window: time.Hour, Shadow: true}},
	})[0]
	db.Exec(t, `SELECT pglimit.block('leaked')`)
	for range 3 {
		decisionFor(t, lim, pglimit.Request{Key: "leaked", Workspace: "acme", App: "mail"})
	}
	lim.Close()
	expectValue(t, db, "leaked acme (blocked) mail 0 f 3", `
		SELECT concat_ws(' ', key, workspace, policy, app, max_requests, shadow, sum(denied))
		FROM pglimit.denials GROUP BY key, workspace, policy, app, max_requests, shadow`)
}

func TestSupportSeesTheAppOfADenialUnderAnyPolicy(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	lim := startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: closedPolicy})[0]
	for _, app := range []string{"mail", "", "office", "mail"} {
		decisionFor(t, lim, pglimit.Request{Key: "a", App: app})
	}
	lim.Close()
	expectValue(t, db, "=1 mail=2 office=1", `
		SELECT string_agg(app || '=' || denied, ' ' ORDER BY app)
		FROM (SELECT app, sum(denied) AS denied FROM pglimit.denials GROUP BY app) AS apps`)
}

const (
	suspensionBegins = `level=WARN msg="pglimit: a policy is suspended, and denies nothing" policy=default`
	suspensionEnds   = `level=INFO msg="pglimit: a policy's suspension has ended" policy=default`
	suspendForAnHour = `UPDATE pglimit.policies SET suspended = true, suspended_until = pglimit.clock() + '1 hour'`
)

var closedPolicy = []pglimit.Policy{{Name: "default", Limit: 0, Window: time.Hour}}

func TestSupportSuspensionIsLoggedAndExpires(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	clock := db.FreezeClock(t, time.Now())
	var log stateLog
	lim := startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: closedPolicy, Logger: log.logger()})[0]
	expect := func(suspended bool) {
		t.Helper()
		if d := decisionFor(t, lim, pglimit.Request{Key: "caller_1"}); d.Allowed != suspended || lim.Stats().Policies[0].Suspended != suspended {
			t.Errorf("got %+v and %+v, want suspended to be %t", d, lim.Stats().Policies[0], suspended)
		}
	}

	db.Exec(t, suspendForAnHour)
	expect(true)
	log.require(t, suspensionBegins+" until=")
	clock.Advance(time.Hour)
	expect(false)
	log.require(t, suspensionBegins, suspensionEnds)
}

func TestSupportSuspensionExpiresInAnOutage(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: closedPolicy})[0].Close()
	db.Exec(t, suspendForAnHour)
	var clock fakeclock.Clock
	lim, err := pglimit.New(core.WithEnvironment(t.Context(), core.Environment{Clock: &clock}), db.Pool,
		pglimit.Config{Policies: closedPolicy, Timeout: faultPatience, Logger: slog.New(slog.DiscardHandler)})
	requireFaultStep(t, err)
	defer lim.Close()

	requireFaultStep(t, server.Crash())
	if d := decisionFor(t, lim, pglimit.Request{Key: "a"}); !d.Allowed || !d.Degraded {
		t.Errorf("during the suspension: got %+v, want it admitted", d)
	}
	clock.Advance(time.Hour)
	if d := decisionFor(t, lim, pglimit.Request{Key: "a"}); d.Allowed || lim.Stats().Policies[0].Suspended {
		t.Errorf("after the suspension: got %+v, want it denied", d)
	}
}
