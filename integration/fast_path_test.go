package integration_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// Their names sort in another order than their algorithms.
var mixedPolicies = []pglimit.Policy{
	{Name: "a", Algorithm: pglimit.TokenBucket, Limit: 1, Capacity: 1000, Window: 24 * time.Hour},
	{Name: "b", Algorithm: pglimit.Rolling, Limit: 1000, Window: time.Hour},
	{Name: "c", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: 300, Per: pglimit.PerWorkspace},
	{Name: "d", Limit: 1000, Window: time.Hour},
}

func mixedRequest(key string) pglimit.Request {
	return pglimit.Request{Key: key, Workspace: "acme", Plan: "pro", Policies: []string{"a", "b", "c", "d"}}
}

// A pathDrill is a limiter whose wiretap counts the calls on the general path.
type pathDrill struct {
	t   *testing.T
	db  *testdb.DB
	tap *wiretap
	lim *pglimit.Limiter
}

func startPathDrill(t *testing.T, env core.Environment) *pathDrill {
	d := &pathDrill{t: t, db: testdb.New(t)}
	d.tap = newWiretap(t, d.db.URL)
	d.tap.word = "decide_v2"
	d.lim = startLimiterIn(t, env, d.tap.pool, pglimit.Config{Policies: mixedPolicies})
	return d
}

// awaitFastPath returns the first decision that has not needed the general path.
func (d *pathDrill) awaitFastPath(r pglimit.Request) (got pglimit.Decision) {
	d.t.Helper()
	awaitCondition(d.t, faultPatience, "a request takes the fast path", func() bool {
		before := d.tap.matches.Load()
		got = awaitExactDecision(d.t, d.lim.Allow, r)
		return d.tap.matches.Load() == before
	})
	return got
}

func (d *pathDrill) expectLimit(want int) {
	d.t.Helper()
	r := pglimit.Request{Key: "k", Plan: "pro", Policies: []string{"d"}}
	if got := d.awaitFastPath(r); got.Limit != want {
		d.t.Errorf("the limit is %d, want %d", got.Limit, want)
	}
}

func TestSeveralPoliciesTakeTheFastPath(t *testing.T) {
	t.Parallel()
	d := startPathDrill(t, core.Environment{})
	d.db.Exec(t, `SELECT pglimit.set_limit(plan => 'pro', policy => 'b', max_requests => 200);
		SELECT pglimit.raise_limit('k', 250, 'b', expires_at => '2099-01-01 00:00+00'); SELECT pglimit.block('another')`)
	if got := d.awaitFastPath(mixedRequest("k")); !got.Allowed || got.Policy != "b" || got.Limit != 250 {
		t.Errorf("got %+v, want it admitted under the raised limit", got)
	}
}

func TestInstancesThatRaceUnderSeveralPoliciesSpendFromAllOrNone(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	var running sync.WaitGroup
	for _, lim := range startPatientLimiters(t, 4, db.Pool, pglimit.Config{Policies: mixedPolicies}) {
		for caller := range 8 {
			running.Go(func() {
				for n := range 15 {
					if got, err := lim.Allow(t.Context(), mixedRequest(fmt.Sprint("k", (caller+n)%5))); err != nil || got.Degraded {
						t.Errorf("got %+v and error %v", got, err)
					}
				}
			})
		}
	}
	running.Wait()

	const used = `SELECT string_agg(used::text, ' ' ORDER BY policy) FROM (SELECT policy, sum(used) AS used FROM pglimit.usage GROUP BY 1) AS u`
	if got := testdb.Value[string](t, db.Pool, used); got != "300 300 300 300" {
		t.Errorf("the policies have used %s, want 300 each", got)
	}
	if got := testdb.Value[int](t, db.Pool, "SELECT sum(used) FROM pglimit.quota_usage"); got != 300 {
		t.Errorf("the quota's record shows %d, want 300", got)
	}
}

func withoutTriggers(table, sql string) string {
	return fmt.Sprintf("ALTER TABLE pglimit.%s DISABLE TRIGGER USER; %s; ALTER TABLE pglimit.%[1]s ENABLE TRIGGER USER", table, sql)
}

// A crash, or a commit that fails, uses up versions that no change has.
func TestTheFastPathResumesAfterAGapInTheVersions(t *testing.T) {
	t.Parallel()
	d := startPathDrill(t, core.Environment{})
	d.db.Exec(t, "SELECT pglimit.set_limit('k', 5000, 'd')")
	d.expectLimit(5000)
	d.db.Exec(t, "SELECT nextval('pglimit.change_versions')")
	d.expectLimit(5000)
}

// A failover can lose the last change, and give later ones higher versions.
func TestTheCopyDropsAChangeThatTheDatabaseHasLost(t *testing.T) {
	t.Parallel()
	d := startPathDrill(t, core.Environment{})
	d.db.Exec(t, "SELECT pglimit.set_limit('k', 5000, 'd')")
	d.expectLimit(5000)
	d.db.Exec(t, withoutTriggers("overrides", "DELETE FROM pglimit.overrides; DELETE FROM pglimit.override_history; DELETE FROM pglimit.changes"))
	d.db.Exec(t, "SELECT pglimit.set_limit('another', 1, 'd')")
	d.expectLimit(1000)
}

func TestRowsLoadedWithTheTriggersOffComeToHold(t *testing.T) {
	t.Parallel()
	d := startPathDrill(t, core.Environment{Speedup: 20})
	d.expectLimit(1000)
	load := func(table, row string, holds func(pglimit.Decision) bool) {
		d.db.Exec(t, withoutTriggers(table, "INSERT INTO pglimit."+table+row))
		inARow := 0
		awaitCondition(t, faultPatience, "every decision follows the "+table, func() bool {
			if inARow++; !holds(awaitExactDecision(t, d.lim.Allow, pglimit.Request{Key: "k", Plan: "pro", Policies: []string{"d"}})) {
				inARow = 0
			}
			return inARow == 10
		})
	}
	load("overrides", "(plan, policy, max_requests) VALUES ('pro', 'd', 5000)", func(got pglimit.Decision) bool { return got.Limit == 5000 })
	d.expectLimit(5000)
	load("blocks", "(key) VALUES ('k')", func(got pglimit.Decision) bool { return got.Blocked })
}
