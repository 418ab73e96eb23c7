package integration_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/tracelog"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/fakeclock"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// calmTimeout is the default under -long, and otherwise one that a busy machine keeps.
func calmTimeout() time.Duration { return shortOrLong(4*time.Second, 0) }

func startQuietFleet(t *testing.T, n int, pool *pgxpool.Pool, cfg pglimit.Config) []*pglimit.Limiter {
	t.Helper()
	cfg.Logger = slog.New(slog.DiscardHandler)
	limiters := make([]*pglimit.Limiter, n)
	for i := range limiters {
		limiters[i] = startFaultLimiter(t, pool, cfg)
	}
	return limiters
}

func TestConnectionsAreOneAnInstance(t *testing.T) {
	t.Parallel()
	instances := shortOrLong(12, 60)
	_, db := testdb.NewServer(t, map[string]string{"max_connections": shortOrLong("20", "100")})
	tap := newWiretap(t, db.URL)
	limiters := startQuietFleet(t, instances, tap.pool, pglimit.Config{
		Timeout: calmTimeout(), SweepInterval: shortOrLong(200*time.Millisecond, 5*time.Second),
	})
	stop := startTrickle(t, 20*time.Millisecond, limiters...)
	time.Sleep(shortOrLong(time.Second, 10*time.Second))
	requireExactRace(t, limiters, pglimit.Request{Key: "shared"}, 5*faultLimit, faultLimit)
	requireNoneDegraded(t, stop)
	expectAtMost(t, "connections", int64(countLimiterSessions(t, db)), int64(instances))
	expectAtMost(t, "logins", tap.logins.Load(), int64(instances))
}

// The limiter's clock stands still, so any number of requests is a heavy load.
func TestConnectionsGrowForLoadAndALongSweepAndShrinkAgain(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	tap, clock := newWiretap(t, db.URL), new(fakeclock.Clock)
	lim := startLimiterIn(t, core.Environment{Clock: clock}, tap.pool, pglimit.Config{SweepInterval: 100 * time.Millisecond})
	awaitCondition(t, faultPatience, "the second lane", func() bool {
		var callers sync.WaitGroup
		for i := range 200 {
			callers.Go(func() {
				if d, err := lim.Allow(t.Context(), pglimit.Request{Key: fmt.Sprint(i)}); err != nil || d.Degraded {
					t.Errorf("got %+v and error %v", d, err)
				}
			})
		}
		callers.Wait()
		return countLimiterSessions(t, db) == 2
	})

	insertCounters(t, db, "large", 50_000)
	awaitLimiterSessions(t, db, 3)
	db.Exec(t, "TRUNCATE pglimit.counters")
	awaitLimiterSessions(t, db, 2)
	clock.Advance(time.Minute)
	awaitLimiterSessions(t, db, 1)
}

func TestConnectionsAreSharedWhenNoMoreCanBeHad(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	role := db.NewRole(t)
	db.Exec(t, "SELECT pglimit.grant_app($1)", role.Name)
	db.ExecAsAdmin(t, "ALTER ROLE "+role.Name+" CONNECTION LIMIT 1")
	insertCounters(t, db, "large", 50_000)
	db.Exec(t, `INSERT INTO pglimit.counters SELECT * FROM pglimit.blank_counter('dead', 'default/key/fixed/60/', '1 minute')`)

	tap := newWiretap(t, role.URL)
	stop := startTrickle(t, time.Millisecond, startPatientLimiters(t, 1, tap.pool, pglimit.Config{SweepInterval: 50 * time.Millisecond})...)
	awaitValue(t, db, 0, `SELECT count(*) FROM pglimit.counters WHERE key = 'dead'`)
	requireNoneDegraded(t, stop)
	if tap.logins.Load() < 2 {
		t.Error("the sweep did not ask for a connection")
	}
}

func TestLoginsAreFewWhileTheDatabaseCannotDecide(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		begin func(*testing.T, *testdb.DB)
		most  func(outage time.Duration) int64 // logins of one instance
	}{
		"a locked table": {
			func(t *testing.T, db *testdb.DB) { holdTransaction(t, db.URL, "LOCK TABLE pglimit.counters") },
			func(time.Duration) int64 { return 1 },
		},
		"a read-only server": {
			func(t *testing.T, db *testdb.DB) {
				db.Exec(t, "ALTER DATABASE "+db.Name+" SET default_transaction_read_only = on")
				endLimiterSessions(t, db)
			},
			func(outage time.Duration) int64 { return 4 + int64(outage/(1500*time.Millisecond)) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testdb.New(t)
			tap, instances := newWiretap(t, db.URL), shortOrLong(4, 40)
			limiters := startQuietFleet(t, instances, tap.pool, pglimit.Config{Timeout: calmTimeout()})
			startTrickle(t, 50*time.Millisecond, limiters...)
			before, began := tap.logins.Load(), time.Now()
			c.begin(t, db)
			time.Sleep(shortOrLong(3*time.Second, 5*time.Second))
			for _, lim := range limiters {
				awaitCondition(t, faultPatience, "the outage", func() bool { return lim.Stats().BreakerOpen })
			}
			expectAtMost(t, fmt.Sprint("logins of ", instances, " instances"), tap.logins.Load()-before, int64(instances)*c.most(time.Since(began)))
		})
	}
}

func TestLoginsBackOffAfterThePasswordHasChanged(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	role := db.NewRole(t)
	db.Exec(t, "SELECT pglimit.grant_app($1)", role.Name)
	var password atomic.Pointer[string]
	tap := newWiretap(t, role.URL, func(config *pgxpool.Config) {
		config.MaxConnLifetime = 100 * time.Millisecond
		count := config.BeforeConnect
		config.BeforeConnect = func(ctx context.Context, conn *pgx.ConnConfig) error {
			if p := password.Load(); p != nil {
				conn.Password = *p
			}
			return count(ctx, conn)
		}
	})
	lim := startPatientLimiters(t, 1, tap.pool, pglimit.Config{})[0]
	db.ExecAsAdmin(t, "ALTER ROLE "+role.Name+" PASSWORD 'changed'")

	// The connection that works is kept past its lifetime.
	stop := startTrickle(t, 5*time.Millisecond, lim)
	awaitCondition(t, faultPatience, "refused renewals", func() bool { return tap.logins.Load() >= 4 })
	requireNoneDegraded(t, stop)

	before, began := tap.logins.Load(), time.Now()
	endLimiterSessions(t, db)
	stop = startTrickle(t, 5*time.Millisecond, lim)
	time.Sleep(shortOrLong(2*time.Second, 30*time.Second))
	outage := time.Since(began)
	expectAtMost(t, fmt.Sprint("logins in ", outage.Round(time.Second)), tap.logins.Load()-before, 6+int64(outage/(6*time.Second)))
	if _, degraded := stop(); degraded == 0 {
		t.Error("no decision was degraded")
	}

	password.Store(new("changed"))
	awaitCondition(t, faultPatience, "a login with the new password", func() bool { return !lim.Stats().BreakerOpen })
}

func TestIdleConnectionsAreReplacedUnnoticed(t *testing.T) {
	t.Parallel()
	const idle = 1100 * time.Millisecond
	for name, lose := range map[string]func(*testing.T, *testdb.DB, *wiretap){
		"ended a moment ago": func(t *testing.T, db *testdb.DB, _ *wiretap) { endLimiterSessions(t, db) },
		"ended a while ago": func(t *testing.T, db *testdb.DB, _ *wiretap) {
			endLimiterSessions(t, db)
			time.Sleep(idle)
		},
		"idle_session_timeout": func(t *testing.T, db *testdb.DB, _ *wiretap) { awaitLimiterSessions(t, db, 0) },
		"forgotten by a NAT": func(_ *testing.T, _ *testdb.DB, tap *wiretap) {
			tap.generation.Add(1)
			time.Sleep(idle)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testdb.New(t)
			tap := newWiretap(t, db.URL, func(config *pgxpool.Config) {
				if name == "idle_session_timeout" {
					config.ConnConfig.RuntimeParams[name] = "500ms"
				}
			})
			limiters := startQuietFleet(t, 1, tap.pool, pglimit.Config{Timeout: calmTimeout()})
			rounds := [][]string{{"default"}, {"default", "rolling"}, {"default"}}
			for _, policies := range rounds {
				lose(t, db, tap)
				requireExactRace(t, limiters, pglimit.Request{Key: "key_123", Policies: policies}, 5, 5)
			}
			if count, failures := storedCount(t, db.Pool, "key_123"), limiters[0].Stats().Failures; count != 5*len(rounds) || failures > 0 {
				t.Errorf("the count is %d after %d failures, want %d after none", count, failures, 5*len(rounds))
			}
		})
	}
}

func TestConnectionsAreRenewedOffTheRequestsPath(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	var closed atomic.Int64
	tap := newWiretap(t, db.URL, func(config *pgxpool.Config) {
		config.MaxConnLifetime = shortOrLong(200*time.Millisecond, 4*time.Second)
		config.BeforeClose = func(*pgx.Conn) { closed.Add(1) }
		config.AfterConnect = func(context.Context, *pgx.Conn) error {
			time.Sleep(shortOrLong(2100*time.Millisecond, 600*time.Millisecond)) // This is longer than the timeout.
			return nil
		}
	})
	stop := startTrickle(t, 5*time.Millisecond, startQuietFleet(t, 1, tap.pool, pglimit.Config{Timeout: shortOrLong(2*time.Second, 0)})...)
	awaitCondition(t, faultPatience, "renewals", func() bool { return closed.Load() >= shortOrLong[int64](1, 4) })
	requireNoneDegraded(t, stop)
}

// Background work shares the connection, and has a far longer timeout.
func TestConnectionsThatBackgroundWorkHoldsUpAreReplaced(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	lim := startLimiterIn(t, core.Environment{Speedup: 100}, db.Pool, pglimit.Config{Timeout: 3 * time.Second})
	db.Exec(t, `
		CREATE FUNCTION public.stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(20); RETURN NULL; END';
		CREATE TRIGGER stall BEFORE INSERT ON pglimit.declarations EXECUTE FUNCTION public.stall()`)
	stop := startTrickle(t, 5*time.Millisecond, lim)
	awaitValue(t, db, true, `SELECT count(*) > 0`+limiterSessions+` AND wait_event = 'PgSleep'`)
	requireExactRace(t, []*pglimit.Limiter{lim}, pglimit.Request{Key: "key_123"}, 10, 10)
	requireNoneDegraded(t, stop)
	db.Exec(t, `CREATE OR REPLACE FUNCTION public.stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
		SELECT pg_cancel_backend(pid)`+limiterSessions)
}

func TestHooksOfRequestsAreNotRun(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	var connected atomic.Int64
	tracer := &tracelog.TraceLog{
		LogLevel: tracelog.LogLevelTrace,
		Logger: tracelog.LoggerFunc(func(_ context.Context, _ tracelog.LogLevel, message string, data map[string]any) {
			t.Errorf("the tracer saw %s %v", message, data)
		}),
	}
	tap := newWiretap(t, db.URL, func(config *pgxpool.Config) {
		config.ConnConfig.Tracer = tracer
		config.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) error {
			conn.Tracer = tracer
			return nil
		}
		config.AfterConnect = func(context.Context, *pgx.Conn) error {
			connected.Add(1)
			return nil
		}
		config.PrepareConn = func(context.Context, *pgx.Conn) (bool, error) { panic("no tenant in the context") }
		config.AfterRelease = func(*pgx.Conn) bool { panic("no tenant to clear") }
	})
	requireExactInEveryWay(t, db, startPatientLimiters(t, 2, tap.pool, pglimit.Config{SweepInterval: 50 * time.Millisecond}))
	if connected.Load() < 2 {
		t.Errorf("AfterConnect ran %d times for two limiters", connected.Load())
	}
}

func TestNewNamesARefusedLogin(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	changed := func(databaseURL string, change func(*url.URL)) string {
		u, err := url.Parse(databaseURL)
		requireFaultStep(t, err)
		change(u)
		return u.String()
	}
	wrongPassword := func(u *url.URL) { u.User = url.UserPassword(u.User.Username(), "mistyped") }
	wrongDatabase := func(u *url.URL) { u.Path += "_missing" }
	expect := func(databaseURL, want string) {
		t.Helper()
		lim, err := pglimit.New(t.Context(), testdb.Connect(t, databaseURL), pglimit.Config{})
		if err == nil {
			lim.Close()
		}
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "mistyped") {
			t.Errorf("got the error %v, want one with %q and no password", err, want)
		}
	}

	db.Exec(t, "REVOKE CONNECT ON DATABASE "+db.Name+" FROM PUBLIC")
	expect(db.NewRole(t).URL, "GRANT CONNECT")
	expect(changed(db.URL, wrongPassword), "check the user name and password")
	expect(changed(db.URL, wrongDatabase), "check the database's name")
	expect(changed(db.URL, func(u *url.URL) { u.RawQuery = "sslmode=verify-full" }), "check that sslmode")
	bouncer := db.PgBouncer(t)
	expect(changed(bouncer, wrongPassword), "check the user name and password")
	expect(changed(bouncer, wrongDatabase), "check the database's name")
}

func TestNoQueryWhenIdle(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	tap := newWiretap(t, db.URL)

	// Here a minute takes 200 ms.
	env := core.Environment{Speedup: 300}
	lim := startLimiterIn(t, env, tap.pool, pglimit.Config{Policies: faultPolicies(), SweepInterval: env.Scale(30 * time.Second)})
	for round := range 2 {
		db.Exec(t, `INSERT INTO pglimit.counters SELECT * FROM pglimit.blank_counter('dead', 'default/key/fixed/60/', '1 minute')`)
		awaitCondition(t, faultPatience, "requests to wake the background work", func() bool {
			awaitExactDecision(t, lim.Allow, pglimit.Request{Key: fmt.Sprint(round)})
			return testdb.Value[bool](t, db.Pool, `SELECT NOT EXISTS (SELECT FROM pglimit.counters WHERE key = 'dead')
				AND EXISTS (SELECT FROM pglimit.denials WHERE key = $1)`, fmt.Sprint(round))
		})
		writes, since := tap.writes.Load(), time.Now()
		awaitCondition(t, faultPatience, "ten minutes of silence", func() bool {
			if now := tap.writes.Load(); now != writes {
				writes, since = now, time.Now()
			}
			return time.Since(since) > env.Scale(10*time.Minute)
		})
	}
	expectAtMost(t, "logins", tap.logins.Load(), 1)
}
