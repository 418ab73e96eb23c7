package integration_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const shownLimit = `SELECT max_requests FROM pglimit.policies WHERE name = 'default'`

// A deployment runs builds that differ in their limit, under the database's frozen clock.
type deployment struct {
	t     *testing.T
	db    *testdb.DB
	clock *testdb.Clock
	log   stateLog
}

func newDeployment(t *testing.T) *deployment {
	db := testdb.New(t)
	return &deployment{t: t, db: db, clock: db.FreezeClock(t, time.Now())}
}

// start runs an instance with traffic, which declares its policy many times a second.
func (d *deployment) start(limit int) (stop func()) {
	lim := startLimiterIn(d.t, core.Environment{Speedup: 1000}, d.db.Pool, pglimit.Config{
		Logger: d.log.logger(), Policies: []pglimit.Policy{{Name: "default", Limit: limit, Window: time.Hour}},
	})
	stopTraffic := startTrickle(d.t, 20*time.Millisecond, lim)
	return func() {
		stopTraffic()
		lim.Close()
	}
}

// pass lets minutes go by, in each of which so many definitions are declared.
func (d *deployment) pass(minutes, definitions int) {
	d.t.Helper()
	for range minutes {
		d.clock.Advance(time.Minute)
		awaitValue(d.t, d.db, definitions, `SELECT count(*) FROM pglimit.declarations WHERE last_seen_at = pglimit.clock()`)
	}
}

func TestPoliciesFollowADeployAndARollback(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	stopOld := d.start(1000)
	stopNew := d.start(2000)
	expectValue(t, d.db, 2000, shownLimit)

	// The old instance reconnects in mid-deploy.
	endLimiterSessions(t, d.db)
	d.pass(2, 2)
	expectValue(t, d.db, 2000, shownLimit)
	stopOld()

	// Another old instance starts late, and is stopped.
	d.start(1000)()
	d.pass(4, 1)
	expectValue(t, d.db, 2000, shownLimit)
	expectValue(t, d.db, 2000, `SELECT max_requests FROM pglimit.usage`)

	d.db.Exec(t, `UPDATE pglimit.policies SET suspended = true`)
	d.start(1000)
	expectValue(t, d.db, 1000, shownLimit)
	d.pass(2, 2)
	expectValue(t, d.db, 1000, shownLimit)
	stopNew()
	d.pass(4, 1)
	expectValue(t, d.db, true, `SELECT max_requests = 1000 AND suspended AND conflicts_with IS NULL FROM pglimit.policies`)
	expectValue(t, d.db, 1, `SELECT count(*) FROM pglimit.declarations`)
}

func TestPoliciesShowALastingConflict(t *testing.T) {
	t.Parallel()
	const line = `level=WARN msg="pglimit: instances disagree on the definition of a policy"`
	const other = `SELECT coalesce((conflicts_with ->> 'max_requests')::integer, 0) FROM pglimit.policies`
	d := newDeployment(t)
	stopFirst := d.start(1000)
	d.start(2000)
	d.pass(14, 2)
	expectValue(t, d.db, 0, other)
	d.log.require(t)

	d.pass(3, 2)
	expectValue(t, d.db, 1000, other)
	d.log.require(t, line, line)

	stopFirst()
	d.pass(4, 1)
	expectValue(t, d.db, 0, other)
}

func TestPoliciesRefuseTheOwnersEdits(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	startQuietFleet(t, 1, db.Pool, pglimit.Config{})
	for _, edit := range []string{"max_requests = 5", "window_seconds = 5", "shadow = true", "algorithm = 'token_bucket'", "name = 'other'"} {
		_, err := db.Pool.Exec(t.Context(), "UPDATE pglimit.policies SET "+edit+" WHERE name = 'default'")
		if refusal, ok := errors.AsType[*pgconn.PgError](err); !ok || !strings.Contains(refusal.Hint, "pglimit.set_limit") {
			t.Errorf("SET %s: got %v, want a refusal with a hint", edit, err)
		}
	}
	db.Exec(t, "UPDATE pglimit.policies SET suspended = true, max_requests = max_requests")
	db.Exec(t, "DELETE FROM pglimit.policies WHERE name = 'ample'")
}

func TestPoliciesFollowEveryField(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	for want, p := range map[string]pglimit.Policy{
		"5 60 fixed key f f":                {Limit: 5, Window: time.Minute},
		"5 60 fixed key f f 3600":           {Limit: 5, Window: time.Minute, Lockout: time.Hour},
		"5 60 fixed key t 2 10 t":           {Limit: 5, Window: time.Minute, PerApp: true, Shadow: true, Burst: pglimit.Burst{Factor: 2, For: 10 * time.Second}},
		"6 1 token_bucket key f f 2 tokens": {Limit: 6, Window: time.Second, Algorithm: pglimit.TokenBucket, Capacity: 2, Unit: "tokens"},
		"3 30 concurrent workspace f f":     {Limit: 3, Window: 30 * time.Second, Algorithm: pglimit.Concurrent, Per: pglimit.PerWorkspace},
	} {
		p.Name = "default"
		startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: []pglimit.Policy{p}})[0].Close()
		expectValue(t, db, want, `SELECT concat_ws(' ', max_requests, window_seconds, algorithm, per, per_app,
			burst_factor, burst_seconds, shadow, capacity, lockout_seconds, unit) FROM pglimit.policies`)
	}
}

func TestNamespacesKeepServicesApart(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	proxy := startFaultProxy(t, db)
	service := func(namespace string, limit int) []*pglimit.Limiter {
		return startPatientLimiters(t, 1, testdb.Connect(t, proxy.url), pglimit.Config{
			Namespace: namespace, Policies: []pglimit.Policy{{Name: "default", Limit: limit, Window: time.Hour}},
		})
	}
	plain, billing, search := service("", 3), service("billing", 5), service("search", 7)
	expectValue(t, db, "billing.default 5, default 3, search.default 7",
		`SELECT string_agg(name || ' ' || max_requests, ', ' ORDER BY name) FROM pglimit.policies`)

	req := pglimit.Request{Key: "key_123"}
	db.Exec(t, `SELECT pglimit.set_limit('key_123', 9, 'billing.default'), pglimit.set_limit('key_456', 1, 'billing.default')`)
	requireExactRace(t, plain, req, 10, 3)
	requireExactRace(t, billing, req, 10, 9)
	requireExactRace(t, search, req, 10, 7)
	if d := awaitExactDecision(t, billing[0].Peek, req); d.Policy != "default" {
		t.Errorf("the decision names the policy %q", d.Policy)
	}
	requireExactRace(t, billing, pglimit.Request{Key: "key_789", Limits: map[string]int{"default": 2}}, 2, 2)

	db.Exec(t, `SELECT pglimit.reset_usage('key_123', 'search.default'); UPDATE pglimit.policies SET suspended = true WHERE name = 'default'`)
	expectValue(t, db, "billing.default default", `SELECT string_agg(policy, ' ' ORDER BY policy) FROM pglimit.usage WHERE key = 'key_123'`)
	billing[0].Close()
	expectValue(t, db, "billing.default 1", `SELECT policy || ' ' || denied FROM pglimit.denials WHERE policy LIKE 'billing%'`)

	billing = service("billing", 5)
	proxy.Stop()
	expectLocalAdmissions(t, billing[0], pglimit.Request{Key: "key_456"}, 1)
	expectLocalAdmissions(t, search[0], pglimit.Request{Key: "key_456"}, 7)
}
