package integration_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestSQLIsExactThroughPgBouncer(t *testing.T) {
	t.Parallel()
	const limit, callers, callsEach = 40, 8, 10
	db := testdb.New(t)
	startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: sqlPolicies(limit)})[0].Close()
	pool := testdb.Connect(t, db.PgBouncer(t))

	const settings = `SELECT concat_ws(' ', current_setting('synchronous_commit'), current_setting('lock_timeout'), current_setting('enable_seqscan'))`
	before := testdb.Value[string](t, pool, settings)
	var admitted atomic.Int64
	var group sync.WaitGroup
	for range callers {
		group.Go(func() {
			for range callsEach {
				var allowed bool
				var after string
				err := pool.QueryRow(t.Context(), `SELECT allowed FROM pglimit.allow($1, policies => $2, workspace => $3)`,
					"a", []string{"shared", "login"}, "acme").Scan(&allowed)
				if err == nil {
					err = pool.QueryRow(t.Context(), settings).Scan(&after)
				}
				if err != nil || after != before {
					t.Errorf("the pooled session has the settings %q, want %q: %v", after, before, err)
				}
				if allowed {
					admitted.Add(1)
				}
			}
		})
	}
	group.Wait()
	if got := admitted.Load(); got != limit {
		t.Errorf("%d requests were admitted, want %d", got, limit)
	}
	expectValue(t, db, callers*callsEach-limit, `SELECT sum(denied) FROM pglimit.denials`)
}

func TestSQLPeeksOnAStandby(t *testing.T) {
	t.Parallel()
	primary, db := testdb.NewServer(t, nil)
	db.FreezeClock(t, time.Date(2030, time.March, 30, 12, 0, 0, 0, time.UTC))
	startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: sqlPolicies(10)})[0].Close()
	_, standby := startStandby(t, primary, db)

	const policies = `unnest('{default,rolling,bucket,login,monthly,weekly,shared,write}'::text[]) AS name`
	db.Exec(t, `
		SELECT FROM `+policies+`, unnest('{a,fresh}'::text[]) AS key, pglimit.allow(key, ARRAY[name], key, cost => 3);
		SELECT pglimit.reset_usage(workspace => 'fresh'), pglimit.block('leaked')`)
	awaitCondition(t, 30*time.Second, "the standby has the block", func() bool {
		return testdb.Value[bool](t, standby.Pool, `SELECT EXISTS (TABLE pglimit.blocks)`)
	})

	// One call in a hundred also measures the oldest snapshot, so there are many.
	expectValue(t, standby, "a 7, fresh 10, leaked blocked", `
		SELECT string_agg(DISTINCT key || ' ' || CASE WHEN blocked THEN 'blocked' ELSE remaining::text END, ', ')
		FROM `+policies+`, unnest('{a,fresh,leaked}'::text[]) AS key, generate_series(1, 30) AS n,
		     pglimit.peek(key, ARRAY[name], key, cost => n - n)`)
	(&sqlSite{t: t}).refuses(standby.Pool, `pglimit.allow('a')`, "25006", "read-only")
}
