package integration_test

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/migrations"
	"github.com/pglimit/pglimit/pglimit"
)

// requireExactInEveryWay races requests of each shape through two limiters, and
// has them peek, reset, sweep and log their denials.
func requireExactInEveryWay(t *testing.T, db *testdb.DB, limiters []*pglimit.Limiter) {
	t.Helper()
	requireExactRace(t, limiters, pglimit.Request{Key: "busy", Policies: []string{"ample"}}, 1000, 1000)
	for _, policies := range [][]string{{"default"}, {"rolling"}, {"rolling", "default"}} {
		req := pglimit.Request{Key: fmt.Sprint(policies), Policies: policies}
		requireExactRace(t, limiters, req, 3*faultLimit, faultLimit)
	}

	req := pglimit.Request{Key: "forgiven"}
	requireExactRace(t, limiters, req, 5, 5)
	requireFaultStep(t, limiters[0].Reset(t.Context(), req))
	awaitCondition(t, faultPatience, "the reset", func() bool {
		return awaitExactDecision(t, limiters[1].Peek, req).Remaining == faultLimit
	})

	db.Exec(t, `INSERT INTO pglimit.counters SELECT * FROM pglimit.blank_counter('dead', 'default/key/fixed/60/', '1 minute')`)
	awaitCondition(t, faultPatience, "the sweep", func() bool {
		return testdb.Value[bool](t, db.Pool, `SELECT NOT EXISTS (SELECT FROM pglimit.counters WHERE key = 'dead')`)
	})

	for _, lim := range limiters {
		lim.Close()
	}
	if got, want := testdb.Value[int](t, db.Pool, `SELECT coalesce(sum(denied), 0) FROM pglimit.denials`), 6*faultLimit; got != want {
		t.Errorf("pglimit.denials holds %d denials, want %d", got, want)
	}
}

func startSweepingPair(t *testing.T, databaseURL string) []*pglimit.Limiter {
	t.Helper()
	return startPatientLimiters(t, 2, testdb.Connect(t, databaseURL), pglimit.Config{SweepInterval: 50 * time.Millisecond})
}

func TestExactBehindPgBouncer(t *testing.T) {
	t.Parallel()
	db := testdb.Empty(t)
	bouncer := db.PgBouncer(t)
	requireFaultStep(t, migrations.Up(t.Context(), testdb.Connect(t, bouncer)))
	requireExactInEveryWay(t, db, startSweepingPair(t, bouncer))

	// The application gets these server connections next.
	pool := testdb.Connect(t, bouncer)
	for range 8 {
		const changed = `SELECT coalesce(string_agg(name, ', '), '') FROM pg_settings
			WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding', 'DateStyle', 'TimeZone', 'standard_conforming_strings')`
		if names := testdb.Value[string](t, pool, changed); names != "" {
			t.Fatalf("the limiter left settings on a pooled connection: %s", names)
		}
	}
}

func TestExactDemosBehindPgBouncer(t *testing.T) {
	t.Parallel()
	options := demotest.Options{DatabaseURL: testdb.Empty(t).PgBouncer(t), Timeout: faultPatience}
	fleet := demotest.StartFleet(t, options, options)
	list := demotest.Request{Path: "/v1/office/documents", Secret: fleet[0].NewKey(t, "key_123", "acme")}
	responses := fleet.Flood(t, 700, list)
	if ok, denied := responses.Count(http.StatusOK), responses.Count(http.StatusTooManyRequests); ok != 600 || denied != 100 {
		t.Errorf("%d requests got a 200 and %d a 429, want 600 and 100", ok, denied)
	}
}

func TestExactUnderASerializableDefault(t *testing.T) {
	t.Parallel()
	for name, route := range map[string]func(*testing.T, *testdb.DB) string{
		"directly":         func(_ *testing.T, db *testdb.DB) string { return db.URL },
		"behind PgBouncer": func(t *testing.T, db *testdb.DB) string { return db.PgBouncer(t) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testdb.New(t)
			db.Exec(t, "ALTER DATABASE "+db.Name+" SET default_transaction_isolation = serializable")
			databaseURL := route(t, db)
			requireExactInEveryWay(t, db, startSweepingPair(t, databaseURL))
			if level := testdb.Value[string](t, testdb.Connect(t, databaseURL), "SHOW transaction_isolation"); level != "serializable" {
				t.Errorf("the application's isolation level is %s", level)
			}
		})
	}
}

func TestExactWithTheApplicationsPoolExhausted(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	pool := testdb.Connect(t, db.URL)
	for range pool.Config().MaxConns {
		conn, err := pool.Acquire(t.Context())
		requireFaultStep(t, err)
		t.Cleanup(conn.Release)
	}
	requireExactInEveryWay(t, db, startPatientLimiters(t, 2, pool, pglimit.Config{SweepInterval: 50 * time.Millisecond}))
}

func TestExactUnderAPublicationOfAllTables(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	db.ExecAsAdmin(t, "CREATE PUBLICATION everything FOR ALL TABLES")
	requireExactInEveryWay(t, db, startSweepingPair(t, db.URL))

	// Such a table would refuse updates and deletes.
	const withoutIdentity = `SELECT coalesce(string_agg(tablename, ', '), '') FROM pg_publication_tables
		WHERE (schemaname, tablename) NOT IN (
			SELECT table_schema, table_name FROM information_schema.table_constraints WHERE constraint_type = 'PRIMARY KEY')`
	if names := testdb.Value[string](t, db.Pool, withoutIdentity); names != "" {
		t.Errorf("published tables have no primary key: %s", names)
	}
}

// Every ordinary commit waits for the standby, and the limiter's must not.
func TestExactWithoutTheSynchronousStandby(t *testing.T) {
	t.Parallel()
	_, db := testdb.NewServer(t, nil)
	limiters := startPatientLimiters(t, 1, db.Pool, pglimit.Config{})
	db.ExecAsAdmin(t, "ALTER SYSTEM SET synchronous_standby_names = absent")
	db.ExecAsAdmin(t, "SELECT pg_reload_conf()")
	awaitCondition(t, faultPatience, "commits to hang", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		_, _ = db.Pool.Exec(ctx, "COMMENT ON SCHEMA pglimit IS 'a write'")
		return ctx.Err() != nil
	})

	// A commit that is still waiting would hold up Close.
	defer db.ExecAsAdmin(t, "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")

	req := pglimit.Request{Key: "key_123", Policies: []string{"default", "rolling"}}
	requireExactRace(t, limiters, pglimit.Request{Key: "key_456"}, 10, 10)
	requireExactRace(t, limiters, req, 10, 10)
	ctx, cancel := context.WithTimeout(t.Context(), recoverySlack)
	defer cancel()
	if err := limiters[0].Reset(ctx, req); err != nil {
		t.Fatalf("Reset, which holds up the requests behind it: %v", err)
	}
	requireExactRace(t, limiters, req, faultLimit, faultLimit)
}

func TestExactOverASlowNetwork(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	proxy := startFaultProxy(t, db)
	limiters := startPatientLimiters(t, 2, testdb.Connect(t, proxy.url), pglimit.Config{})
	proxy.replies.delay.Store(int64(50 * time.Millisecond))
	requireExactRace(t, limiters, pglimit.Request{Key: "key_123"}, 3*faultLimit, faultLimit)
}

func TestExactWithTwoVersionsOfAPolicy(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	version := func(p pglimit.Policy) []*pglimit.Limiter {
		p.Name = pglimit.DefaultPolicy
		return startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: []pglimit.Policy{p}})
	}
	old := version(pglimit.Policy{Limit: 20, Window: time.Hour})

	t.Run("a new limit applies to the live count", func(t *testing.T) {
		raised := version(pglimit.Policy{Limit: 50, Window: time.Hour})
		req := pglimit.Request{Key: "raised"}
		requireExactRace(t, old, req, 15, 15)

		var mu sync.Mutex
		var wg sync.WaitGroup
		counts := map[int]int{} // the admissions that left the counter at each count
		for i := range 120 {
			lim, limit := old[0], 20
			if i%2 == 1 {
				lim, limit = raised[0], 50
			}
			wg.Go(func() {
				d, err := lim.Allow(t.Context(), req)
				if err != nil || d.Degraded || d.Limit != limit {
					t.Errorf("got %+v and error %v, want an exact decision with the limit %d", d, err, limit)
				}
				if d.Allowed {
					mu.Lock()
					defer mu.Unlock()
					counts[d.Limit-d.Remaining]++
				}
			})
		}
		wg.Wait()
		for count := 16; count <= 50; count++ {
			if counts[count] != 1 || len(counts) != 35 {
				t.Fatalf("admissions by count are %v, want one for each from 16 to 50", counts)
			}
		}
	})

	for name, changed := range map[string]pglimit.Policy{
		"a new window starts a new counter":    {Limit: 30, Window: 2 * time.Hour},
		"a new algorithm starts a new counter": {Limit: 30, Window: time.Hour, Algorithm: pglimit.Rolling},
	} {
		t.Run(name, func(t *testing.T) {
			next, req := version(changed), pglimit.Request{Key: name}
			requireExactRace(t, old, req, 10, 10)
			requireExactRace(t, next, req, 10, 10)
			requireExactRace(t, old, req, 60, 10)
			requireExactRace(t, next, req, 60, 20)
		})
	}
}

func TestExactUnderUnusualSessionSettings(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"cache_statement", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			db := testdb.New(t)
			pool := newWiretap(t, db.URL+"&default_query_exec_mode="+mode, func(config *pgxpool.Config) {
				maps.Copy(config.ConnConfig.RuntimeParams, map[string]string{
					"DateStyle": "SQL, DMY", "IntervalStyle": "sql_standard", "TimeZone": "Asia/Kolkata", "array_nulls": "off",
					"standard_conforming_strings": "off", "extra_float_digits": "-15", "search_path": "", "client_encoding": "LATIN1",
				})
			}).pool
			var log stateLog
			config := pglimit.Config{Logger: log.logger(), SweepInterval: 50 * time.Millisecond, Policies: append(faultPolicies(),
				pglimit.Policy{Name: "bucket", Limit: faultLimit, Window: 24 * time.Hour, Algorithm: pglimit.TokenBucket},
				pglimit.Policy{Name: "places", Limit: faultLimit, Window: time.Hour, Algorithm: pglimit.Concurrent})}
			startPatientLimiters(t, 1, pool, config)[0].Close()
			const key = `NULL,"{é}'\`
			db.Exec(t, `SELECT pglimit.set_limit($1, 9, name, '2099-03-04 18:00 UTC') FROM pglimit.policies`, key)

			limiters := startPatientLimiters(t, 2, pool, config)
			for _, p := range config.Policies {
				req := pglimit.Request{Key: key, Policies: []string{p.Name}, Costs: map[string]int{p.Name: 4}}
				res, err := limiters[0].Reserve(t.Context(), req)
				if err != nil || res.Degraded || res.Remaining != 5 {
					t.Fatalf("%s: got %+v and error %v, want 5 remaining", p.Name, res, err)
				}
				requireFaultStep(t, res.Cancel(t.Context()))
				if d := awaitExactDecision(t, limiters[1].Peek, req); d.Remaining != 9 {
					t.Errorf("%s: %d remain after a cancellation, want 9", p.Name, d.Remaining)
				}
			}
			requireExactInEveryWay(t, db, limiters)
			log.require(t)
		})
	}
}
