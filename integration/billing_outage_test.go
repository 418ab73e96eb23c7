package integration_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const usageIsLost = `level=ERROR msg="pglimit: quota usage is lost, because the limiter closed before it could be written"`

// A lossyConn breaks when the answer to a late write arrives, for as long as there are some to lose.
type lossyConn struct {
	net.Conn
	toLose *atomic.Int64
	losing atomic.Bool
}

func (c *lossyConn) Write(data []byte) (int, error) {
	if bytes.Contains(data, []byte("adjust_v2")) && bytes.Contains(data, []byte("flush_v2")) && c.toLose.Add(-1) >= 0 {
		c.losing.Store(true)
	}
	return c.Conn.Write(data)
}

func (c *lossyConn) Read(data []byte) (int, error) {
	n, err := c.Conn.Read(data)
	if c.losing.Load() {
		_ = c.Close()
		return 0, net.ErrClosed
	}
	return n, err
}

func TestBillingWritesAnOutageOnce(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		mode        pglimit.FailureMode
		lostReplies int64
		closeAtOnce bool
	}{
		"FailLocal":               {mode: pglimit.FailLocal},
		"FailAdmit":               {mode: pglimit.FailAdmit},
		"FailLocal, replies lost": {mode: pglimit.FailLocal, lostReplies: 2},
		"FailAdmit, replies lost": {mode: pglimit.FailAdmit, lostReplies: 2},
		"at Close":                {mode: pglimit.FailLocal, closeAtOnce: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db, clock := newBillingDB(t)
			proxy := startFaultProxy(t, db)
			var toLose atomic.Int64
			pool := newWiretap(t, proxy.url, func(config *pgxpool.Config) {
				dial := config.ConnConfig.DialFunc
				config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
					conn, err := dial(ctx, network, address)
					return &lossyConn{Conn: conn, toLose: &toLose}, err
				}
			}).pool
			lim := startLimiterIn(t, core.EnvironmentOf(clock.Context(t.Context())), pool, pglimit.Config{Policies: billingPolicies(20), FailureMode: c.mode})

			requireExactRace(t, []*pglimit.Limiter{lim}, billed("known"), 3, 3)
			raised, cancelled := reserveQuota(t, lim, "before", 2, false), reserveQuota(t, lim, "before", 5, false)
			cutOff(t, proxy, lim)

			inMarch := map[pglimit.FailureMode]int{pglimit.FailLocal: 17, pglimit.FailAdmit: 30}[c.mode]
			serveDegraded(t, lim, billed("known"), 30, inMarch)
			requireFaultStep(t, cancelled.Cancel(t.Context()))
			requireFaultStep(t, reserveQuota(t, lim, "during", 9, true).Cancel(t.Context()))
			lowered, outlasting := reserveQuota(t, lim, "during", 6, true), reserveQuota(t, lim, "outlasting", 6, true)

			clock.Set(endOfMarch.Add(time.Minute))
			serveDegraded(t, lim, billed("known"), 4, 4)
			settleQuota(t, raised, 50)
			settleQuota(t, lowered, 4)
			for n := range 250 { // more than one write holds
				serveDegraded(t, lim, billed(fmt.Sprint("key_", n)), 1, 1)
			}

			toLose.Store(c.lostReplies)
			proxy.open(t)
			if !c.closeAtOnce {
				awaitValue(t, db, 3+inMarch+4+50+4+6+250, totalUsed)
			}
			settleQuota(t, outlasting, 1)
			lim.Close()

			for key, want := range map[string]string{"known": fmt.Sprint(3+inMarch, " 4"), "before": "50", "during": "4", "outlasting": "1"} {
				expectValue(t, db, want, usedBy(key))
			}
			expectValue(t, db, 250+4, totalUsed+" WHERE period_start = '2030-04-01 UTC'")
			if toLose.Load() > 0 {
				t.Error("no reply was lost")
			}
			requireExactRace(t, startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: billingPolicies(20)}), billed("known"), 30, 16)
		})
	}
}

func TestBillingReportsWhatCloseLoses(t *testing.T) {
	t.Parallel()
	db, _ := newBillingDB(t)
	proxy := startFaultProxy(t, db)
	var log stateLog
	lim := startPatientLimiters(t, 1, testdb.Connect(t, proxy.url), pglimit.Config{Policies: billingPolicies(20), Logger: log.logger()})[0]
	cutOff(t, proxy, lim)
	res := reserveQuota(t, lim, "caller_1", 5, true)
	lim.Close()
	log.require(t, outageBegins, usageIsLost)
	if err := res.Settle(t.Context(), map[string]int{"monthly": 9}); !errors.Is(err, pglimit.ErrUnavailable) {
		t.Errorf("Settle after Close returned %v, want ErrUnavailable", err)
	}
}

func TestBillingKnowsOfAResetInTheNextOutage(t *testing.T) {
	t.Parallel()
	db, _ := newBillingDB(t)
	proxy := startFaultProxy(t, db)
	lim := startPatientLimiters(t, 1, testdb.Connect(t, proxy.url), pglimit.Config{Policies: billingPolicies(20)})[0]
	awaitExactDecision(t, lim.Allow, billed("key_123"))
	cutOff(t, proxy, lim)
	serveDegraded(t, lim, billed("key_123"), 30, 19)
	proxy.open(t)
	awaitValue(t, db, 20, totalUsed)

	db.Exec(t, "SELECT pglimit.reset_usage('key_123')")
	requireExactRace(t, []*pglimit.Limiter{lim}, billed("key_123"), 2, 2)
	cutOff(t, proxy, lim)
	serveDegraded(t, lim, billed("key_123"), 30, 18)
	proxy.open(t)
	awaitValue(t, db, 40, totalUsed)
}

func TestBillingWithAHeldCounter(t *testing.T) {
	t.Parallel()
	db, _ := newBillingDB(t)
	proxy := startFaultProxy(t, db)
	lim := startFaultLimiter(t, testdb.Connect(t, proxy.url), pglimit.Config{Policies: billingPolicies(20), Timeout: 2 * time.Second})
	awaitExactDecision(t, lim.Allow, billed("held"))
	holder := holdTransaction(t, db.URL, "SELECT FROM pglimit.counters WHERE key = 'held' FOR UPDATE")
	serveDegraded(t, lim, billed("held"), 2, 2)
	requireExactRace(t, []*pglimit.Limiter{lim}, billed("free"), 30, 20)

	// The usage that it holds up does not hold up anyone else's.
	cutOff(t, proxy, lim)
	serveDegraded(t, lim, billed("held"), 2, 2)
	serveDegraded(t, lim, billed("other"), 7, 7)
	proxy.open(t)
	awaitValue(t, db, "7", usedBy("other"))

	requireFaultStep(t, holder.Rollback(t.Context()))
	awaitValue(t, db, "5", usedBy("held"))
}

func TestBillingWithItsTableLocked(t *testing.T) {
	t.Parallel()
	db, _ := newBillingDB(t)
	var log stateLog
	lim := startFaultLimiter(t, db.Pool, pglimit.Config{Policies: billingPolicies(20), Timeout: 2 * time.Second, Logger: log.logger(), SweepInterval: -1})
	awaitExactDecision(t, lim.Allow, billed("key_123"))
	stop := startTrickle(t, 5*time.Millisecond, lim)
	holder := holdTransaction(t, db.URL, "LOCK pglimit.quota_periods")
	serveDegraded(t, lim, billed("key_123"), 5, 5)
	time.Sleep(leastOutage)
	requireFaultStep(t, holder.Rollback(t.Context()))
	awaitValue(t, db, 6, totalUsed)
	requireNoneDegraded(t, stop)
	log.require(t, quotasFail, quotasRecover)
}

// loseStandby makes every commit that waits for a standby hang, until restore is called.
func loseStandby(t *testing.T, db *testdb.DB) (restore func()) {
	t.Helper()
	name := func(standby string) {
		db.ExecAsAdmin(t, "ALTER SYSTEM SET synchronous_standby_names = '"+standby+"'")
		db.ExecAsAdmin(t, "SELECT pg_reload_conf()")
	}
	name("absent")
	awaitCondition(t, faultPatience, "commits to hang", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		_, _ = db.Pool.Exec(ctx, "SELECT pglimit.flush_v2()")
		return ctx.Err() != nil
	})
	t.Cleanup(func() { name("") })
	return func() { name("") }
}

func TestBillingHoldsUpNoOtherRequest(t *testing.T) {
	t.Parallel()
	const waitingCalls = `SELECT count(*)` + limiterSessions + ` AND wait_event IN ('SyncRep', 'PgSleep')`
	for name, stall := range map[string]func(*testing.T, *testdb.DB) (restore func()){
		"an absent standby": loseStandby,
		"a slow disk": func(t *testing.T, db *testdb.DB) func() {
			slowDownFlushes(t, db, time.Hour)
			return func() { slowDownFlushes(t, db, 0) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, db := testdb.NewServer(t, nil)
			db.FreezeClock(t, endOfMarch.Add(-time.Hour))
			var log stateLog
			const timeout = 2 * time.Second
			lim := startFaultLimiter(t, db.Pool, pglimit.Config{Policies: billingPolicies(20), Timeout: timeout, Logger: log.logger()})
			awaitExactDecision(t, lim.Allow, billed("key_123"))
			stop := startTrickle(t, 5*time.Millisecond, lim)
			awaitLimiterSessions(t, db, 2)
			restore := stall(t, db)

			reserved := make(chan *pglimit.Reservation)
			go func() {
				res, _ := lim.Reserve(t.Context(), billed("key_123", "default"))
				reserved <- res
			}()
			// While that call waits, a counter that it has spent from is free.
			awaitValue(t, db, 1, waitingCalls)
			requireExactRace(t, []*pglimit.Limiter{lim}, pglimit.Request{Key: "key_123"}, 5, 5)
			settleQuota(t, <-reserved, 3)
			serveDegraded(t, lim, billed("key_123"), 4, 4)

			most := 0
			for end := time.Now().Add(shortOrLong(2*timeout, 30*time.Second)); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
				// A session that the limiter has dropped lingers for a moment, so the lower of two counts is taken.
				sessions := countLimiterSessions(t, db)
				time.Sleep(50 * time.Millisecond)
				most = max(most, min(sessions, countLimiterSessions(t, db)))
			}
			expectAtMost(t, "sessions", int64(most), 3)
			restore()
			awaitExactDecision(t, lim.Allow, billed("another"))
			requireNoneDegraded(t, stop)
			lim.Close()
			expectValue(t, db, "8", usedBy("key_123"))
			if got := strings.Join(log.read(), ""); !strings.Contains(got, quotasFail) || strings.Contains(got, outageBegins) {
				t.Errorf("the log is\n%swant only quotas to fail", got)
			}
		})
	}
}

func TestBillingClosesWithoutTheStandby(t *testing.T) {
	t.Parallel()
	_, db := testdb.NewServer(t, nil)
	lim := startFaultLimiter(t, db.Pool, pglimit.Config{Policies: billingPolicies(20), Timeout: time.Second})
	awaitExactDecision(t, lim.Allow, billed("warm"))
	loseStandby(t, db)
	serveDegraded(t, lim, billed("key_123"), 10, 10)
	lim.Close()
	expectValue(t, db, 10, totalUsed+" WHERE key = 'key_123'")
}

func TestBillingSurvivesAnErrorInACall(t *testing.T) {
	t.Parallel()
	const refuse = `CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no space left'; END $$;`
	for name, c := range map[string]struct{ fault, cure string }{
		"in the statement": {
			refuse + `CREATE TRIGGER refuse AFTER UPDATE ON pglimit.quota_periods FOR EACH ROW EXECUTE FUNCTION refuse()`,
			`DROP FUNCTION refuse CASCADE`,
		},
		"in the flush": {`ALTER SEQUENCE pglimit.flushed MINVALUE 2 START 2 RESTART`, `ALTER SEQUENCE pglimit.flushed MINVALUE 1`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db, _ := newBillingDB(t)
			tap := newWiretap(t, db.URL)
			limiters := startPatientLimiters(t, 1, tap.pool, pglimit.Config{Policies: billingPolicies(20)})
			requireExactRace(t, limiters, billed("key_123"), 3, 3)
			db.Exec(t, c.fault)
			serveDegraded(t, limiters[0], billed("key_123"), 1, 1)
			db.Exec(t, c.cure)

			requireExactRace(t, limiters, billed("key_456"), 30, 20)
			awaitValue(t, db, "4", usedBy("key_123"))
			awaitValue(t, db, "idle", `SELECT string_agg(state, ', ')`+limiterSessions)
			expectAtMost(t, "logins", tap.logins.Load(), 1)
		})
	}
}

func TestBillingInOtherSurroundings(t *testing.T) {
	t.Parallel()
	for _, route := range []string{"directly", "behind PgBouncer"} {
		for _, isolation := range []string{"read committed", "serializable"} {
			t.Run(route+", "+isolation, func(t *testing.T) {
				t.Parallel()
				db, _ := newBillingDB(t)
				db.Exec(t, fmt.Sprintf("ALTER DATABASE %s SET default_transaction_isolation = '%s'", db.Name, isolation))
				databaseURL := db.URL
				if route != "directly" {
					databaseURL = db.PgBouncer(t)
				}
				limiters := startPatientLimiters(t, 2, testdb.Connect(t, databaseURL), pglimit.Config{Policies: billingPolicies(200)})
				settleQuota(t, reserveQuota(t, limiters[0], "key_123", 1, false), 50)
				requireExactRace(t, limiters, billed("key_123", "default"), 60, faultLimit)
				requireExactRace(t, limiters, billed("key_123"), 300, 150-faultLimit)

				// The caller leaves while its call waits for the counter, so a late write gives it back.
				requireExactRace(t, limiters, billed("leaver"), 2, 2)
				holder := holdTransaction(t, db.URL, "SELECT FROM pglimit.counters WHERE key = 'leaver' FOR UPDATE")
				ctx, leave := context.WithCancel(t.Context())
				left := make(chan struct{})
				go func() {
					defer close(left)
					_, _ = limiters[0].Allow(ctx, billed("leaver"))
				}()
				awaitValue(t, db, 1, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)
				leave()
				<-left
				requireFaultStep(t, holder.Rollback(t.Context()))
				awaitValue(t, db, 1, "SELECT count(*) FROM pglimit.late_writes")
				expectValue(t, db, 202, totalUsed)
			})
		}
	}
}
