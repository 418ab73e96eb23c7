package integration_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"testing"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/devdb"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func requireFaultStep(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func endOwnerSessions(t *testing.T, db *testdb.DB) {
	t.Helper()
	db.ExecAsAdmin(t, `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1 AND usename = $2`, db.Name, db.Owner)
	db.Pool.Reset()
}

// ageCounts lets the counts made so far become a second old. By then the WAL
// position that durable selects from q must have passed them.
func ageCounts(t *testing.T, primary, q testdb.Querier, durable string) {
	t.Helper()
	counted := testdb.Value[string](t, primary, `SELECT pg_current_wal_insert_lsn()::text`)
	took := awaitCondition(t, time.Second+recoverySlack, "the counts to be safe", func() bool {
		return testdb.Value[bool](t, q, `SELECT coalesce(`+durable+` >= $1::text::pg_lsn, false)`, counted)
	})
	t.Logf("counts were safe after %v", took.Round(time.Millisecond))
	time.Sleep(time.Second - took)
}

func TestOutageFrozen(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	drill := startOutageDrill(t, db, db.URL)
	requireFaultStep(t, server.Freeze())
	drill.endure()
	requireFaultStep(t, server.Thaw())
	drill.recover(db.Pool)
}

func TestOutageKilled(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	drill := startOutageDrill(t, db, db.URL)
	ageCounts(t, db.Pool, db.Pool, "pg_current_wal_flush_lsn()")
	requireFaultStep(t, server.Crash())
	db.Pool.Reset()
	drill.endure()
	requireFaultStep(t, server.Restart(t.Context()))
	drill.recover(db.Pool)
}

func TestOutageRestarted(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	drill := startOutageDrill(t, db, db.URL)
	db.Pool.Reset()

	restarted := make(chan error, 1)
	go func() { restarted <- server.Restart(context.Background()) }()
	for len(restarted) == 0 {
		drill.requireStatuses("spent", 2, 0)
		time.Sleep(10 * time.Millisecond)
	}
	requireFaultStep(t, <-restarted)
	drill.recover(db.Pool)
}

// A frozen primary is the harder case: it comes first in the URL, and takes
// connections without answering them.
func TestOutageStandbyPromoted(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func(*devdb.Server) error{
		"primary killed": (*devdb.Server).Crash,
		"primary frozen": (*devdb.Server).Freeze,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			primary, db := testdb.NewServer(t, nil)
			standby, copied := startStandby(t, primary, db)

			drill := startOutageDrill(t, db, db.URLAt(primary.Addr()+","+standby.Addr())+"&target_session_attrs=read-write")
			ageCounts(t, db.Pool, copied.Pool, "pg_last_wal_replay_lsn()")
			requireFaultStep(t, lose(primary))
			drill.endure()
			requireFaultStep(t, standby.Promote(t.Context()))
			drill.recover(copied.Pool)
		})
	}
}

func TestOutageOutOfConnections(t *testing.T) {
	t.Parallel()
	const slots, reserved = 16, 6
	_, db := testdb.NewServer(t, map[string]string{
		"max_connections": fmt.Sprint(slots), "superuser_reserved_connections": fmt.Sprint(reserved),
	})
	drill := startOutageDrill(t, db, db.URL)
	db.Pool.Reset()

	// Superusers take every ordinary slot, before the limiter loses its own.
	hogs := make([]*pgx.Conn, slots-reserved)
	for i := range hogs {
		hogs[i] = holdTransaction(t, db.AdminURL, "SELECT").Conn()
	}
	endOwnerSessions(t, db)
	if err, ok := errors.AsType[*pgconn.PgError](db.Pool.Ping(t.Context())); !ok || err.Code != pgerrcode.TooManyConnections {
		t.Fatalf("connecting gives %v, want too many connections", err)
	}
	drill.endure()
	for _, hog := range hogs {
		requireFaultStep(t, hog.Close(t.Context()))
	}
	drill.recover(db.Pool)
}

// A session keeps the setting that it started with, so the limiter recovers only
// if it gives up connections that cannot write.
func TestOutageReadOnly(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	drill := startOutageDrill(t, db, db.URL)
	admin := holdTransaction(t, db.AdminURL, "ALTER DATABASE "+db.Name+" SET default_transaction_read_only = on")
	requireFaultStep(t, admin.Commit(t.Context()))
	endOwnerSessions(t, db)
	drill.endure()
	_, err := admin.Conn().Exec(t.Context(), "ALTER DATABASE "+db.Name+" RESET default_transaction_read_only")
	requireFaultStep(t, err)
	drill.recover(db.Pool)
}

func TestOutageTableLocked(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	drill := startOutageDrill(t, db, db.URL)
	tx := holdTransaction(t, db.URL, "LOCK TABLE pglimit.counters")
	drill.endure()
	requireFaultStep(t, tx.Rollback(t.Context()))
	drill.recover(db.Pool)
}

func TestOutageSlowed(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	proxy := startFaultProxy(t, db)
	drill := startOutageDrill(t, db, proxy.url)
	proxy.replies.delay.Store(int64(5 * time.Second))
	drill.endure()
	proxy.replies.delay.Store(0)
	drill.recover(db.Pool)
}

func TestOutageCutOffInMidReply(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	proxy := startFaultProxy(t, db)
	drill := startOutageDrill(t, db, proxy.url)
	proxy.replies.toCut.Store(math.MaxInt64)
	drill.endure()
	proxy.replies.toCut.Store(0)
	drill.recover(db.Pool)
}

// Only one reply is cut, so a second sending would succeed and count again.
func TestOutageNeverResendsACallThatMayHaveCommitted(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	proxy := startFaultProxy(t, db)
	lim := startPatientLimiters(t, 1, testdb.Connect(t, proxy.url), pglimit.Config{SweepInterval: -1})[0]

	for _, policies := range [][]string{{"default"}, {"rolling"}, {"default", "rolling"}} {
		req := pglimit.Request{Key: "warm", Policies: policies}
		awaitExactDecision(t, lim.Allow, req)

		req.Key = fmt.Sprint(policies)
		proxy.replies.toCut.Store(1)
		d, err := lim.Allow(t.Context(), req)
		if err != nil || !d.Allowed || !d.Degraded {
			t.Fatalf("%v: got %+v and error %v, want a degraded admission", policies, d, err)
		}
		if d := awaitExactDecision(t, lim.Peek, req); d.Remaining != faultLimit-1 {
			t.Errorf("%v: one request whose reply was cut off spent %d", policies, faultLimit-d.Remaining)
		}
	}
}

func TestOutageAtStart(t *testing.T) {
	t.Parallel()
	for name, outage := range map[string]struct{ begin, end func(*testing.T, *faultProxy) }{
		"refusing": {
			func(_ *testing.T, p *faultProxy) { p.Stop() },
			func(t *testing.T, p *faultProxy) { p.open(t) },
		},
		"silent": {
			func(_ *testing.T, p *faultProxy) { p.replies.delay.Store(int64(faultPatience)) },
			func(_ *testing.T, p *faultProxy) { p.replies.delay.Store(0) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testdb.New(t)
			proxy := startFaultProxy(t, db)
			outage.begin(t, proxy)

			began := time.Now()
			lim := startFaultLimiter(t, testdb.Connect(t, proxy.url), pglimit.Config{Policies: []pglimit.Policy{
				{Name: "default", Limit: 3, Window: time.Hour},
				{Name: "admit", Limit: 3, Window: time.Hour, FailureMode: pglimit.FailAdmit},
				{Name: "refuse", Limit: 3, Window: time.Hour, FailureMode: pglimit.FailRefuse},
			}})
			starting := time.Since(began)
			if starting > faultPatience/2 {
				t.Errorf("New took %v", starting)
			}
			api := startFaultAPI(t, lim)
			for policy, want := range map[string]map[int]int{
				"default": {http.StatusOK: 3, http.StatusTooManyRequests: 7},
				"admit":   {http.StatusOK: 10},
				"refuse":  {http.StatusServiceUnavailable: 10},
			} {
				if got := api.statuses(t, 10, "early", policy); !maps.Equal(got, want) {
					t.Errorf("statuses under %q are %v, want %v", policy, got, want)
				}
			}

			outage.end(t, proxy)
			mended := time.Now()
			awaitExactDecision(t, lim.Allow, pglimit.Request{Key: "late"})
			t.Logf("New took %v, exact after %v", starting.Round(time.Millisecond), time.Since(mended).Round(time.Millisecond))
			awaitCondition(t, faultPatience, "the policies to be recorded", func() bool {
				return testdb.Value[int](t, db.Pool, `SELECT count(*) FROM pglimit.policies`) == 3
			})
		})
	}
}
