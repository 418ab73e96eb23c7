package integration_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// shortOrLong chooses between a size that keeps the suite quick, and the full one under -long.
func shortOrLong[T any](short, full T) T {
	if *long {
		return full
	}
	return short
}

// A wiretap is an application's pool, which counts what limiters do with its settings.
type wiretap struct {
	pool           *pgxpool.Pool
	logins, writes atomic.Int64

	// Connections from an earlier generation are dropped in silence, as by a NAT that has forgotten them.
	generation atomic.Int64

	// Writes that contain word are counted in matches. Set it before the first connection.
	word    string
	matches atomic.Int64
}

type tappedConn struct {
	net.Conn
	tap        *wiretap
	generation int64
}

func (c tappedConn) Write(data []byte) (int, error) {
	c.tap.writes.Add(1)
	if bytes.Contains(data, []byte(c.tap.word)) {
		c.tap.matches.Add(1)
	}
	if c.generation < c.tap.generation.Load() {
		return len(data), nil
	}
	return c.Conn.Write(data)
}

func newWiretap(t *testing.T, databaseURL string, changes ...func(*pgxpool.Config)) *wiretap {
	t.Helper()
	tap := new(wiretap)
	config, err := pgxpool.ParseConfig(databaseURL)
	requireFaultStep(t, err)
	config.ConnConfig.TLSConfig, config.ConnConfig.Fallbacks = nil, nil
	config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return tappedConn{conn, tap, tap.generation.Load()}, err
	}
	config.BeforeConnect = func(context.Context, *pgx.ConnConfig) error {
		tap.logins.Add(1)
		return nil
	}
	for _, change := range changes {
		change(config)
	}
	tap.pool, err = pgxpool.NewWithConfig(t.Context(), config)
	requireFaultStep(t, err)
	t.Cleanup(tap.pool.Close)
	return tap
}

// startLimiterIn starts a limiter in an environment of the test's. Unless cfg says otherwise, it is patient and silent.
func startLimiterIn(t *testing.T, env core.Environment, pool *pgxpool.Pool, cfg pglimit.Config) *pglimit.Limiter {
	t.Helper()
	if env.Clock == nil {
		env.Clock = core.SystemClock()
	}
	cfg.Logger, cfg.Timeout = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)), cmp.Or(cfg.Timeout, faultPatience)
	lim, err := pglimit.New(core.WithEnvironment(t.Context(), env), pool, cfg)
	requireFaultStep(t, err)
	t.Cleanup(lim.Close)
	return lim
}

// startTrickle sends each limiter a request at every interval, for a key of its own under its last
// policy. stop returns how many were sent and how many of those were degraded.
func startTrickle(t *testing.T, interval time.Duration, limiters ...*pglimit.Limiter) (stop func() (sent, degraded int64)) {
	running, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	var all, inexact atomic.Int64
	for i, lim := range limiters {
		policies := lim.Policies()
		req := pglimit.Request{Key: fmt.Sprint("trickle_", i), Policies: []string{policies[len(policies)-1].Name}}
		wg.Go(func() {
			for ; running.Err() == nil; time.Sleep(interval) {
				d, err := lim.Allow(context.Background(), req)
				if err != nil {
					t.Errorf("%s: %v", req.Key, err)
					return
				}
				if all.Add(1); d.Degraded {
					inexact.Add(1)
				}
			}
		})
	}
	stop = func() (int64, int64) {
		cancel()
		wg.Wait()
		return all.Load(), inexact.Load()
	}
	t.Cleanup(func() { stop() })
	return stop
}

func requireNoneDegraded(t *testing.T, stop func() (sent, degraded int64)) {
	t.Helper()
	sent, degraded := stop()
	if t.Logf("%d of %d decisions degraded", degraded, sent); degraded > 0 || sent == 0 {
		t.Error("want some decisions, and none degraded")
	}
}

const limiterSessions = ` FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'pglimit%'`

func countLimiterSessions(t *testing.T, db *testdb.DB) int {
	t.Helper()
	return testdb.Value[int](t, db.Pool, `SELECT count(*)`+limiterSessions)
}

func awaitLimiterSessions(t *testing.T, db *testdb.DB, want int) {
	t.Helper()
	awaitCondition(t, faultPatience, fmt.Sprint(want, " sessions"), func() bool { return countLimiterSessions(t, db) == want })
}

// endLimiterSessions ends them all at once, and then waits until each has gone.
func endLimiterSessions(t *testing.T, db *testdb.DB) {
	t.Helper()
	db.ExecAsAdmin(t, `SELECT pg_terminate_backend(pid, 30000) FROM unnest(ARRAY(
		SELECT CASE WHEN pg_terminate_backend(pid) THEN pid END`+limiterSessions+`)) AS pid`)
}

// awaitValue polls until a query selects want.
func awaitValue[T comparable](t *testing.T, db *testdb.DB, want T, sql string) {
	t.Helper()
	awaitCondition(t, faultPatience, fmt.Sprintf("%v from %s", want, sql), func() bool { return testdb.Value[T](t, db.Pool, sql) == want })
}

func expectValue[T comparable](t *testing.T, db *testdb.DB, want T, sql string) {
	t.Helper()
	if got := testdb.Value[T](t, db.Pool, sql); got != want {
		t.Errorf("%s: got %v, want %v", sql, got, want)
	}
}

func expectAtMost(t *testing.T, what string, got, most int64) {
	t.Helper()
	if t.Logf("%s: %d", what, got); got > most {
		t.Errorf("%s: want at most %d", what, most)
	}
}
