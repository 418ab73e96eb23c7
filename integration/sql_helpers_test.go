package integration_test

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const sqlPage = "docs/sql.md"

// sqlPolicies has each shape of limit that SQL may use.
func sqlPolicies(limit int) []pglimit.Policy {
	return []pglimit.Policy{
		{Name: "default", Limit: limit, Window: time.Minute},
		{Name: "rolling", Algorithm: pglimit.Rolling, Limit: limit, Window: time.Minute, PerApp: true},
		{Name: "bucket", Algorithm: pglimit.TokenBucket, Limit: 2 * limit, Capacity: limit, Window: time.Minute},
		{Name: "login", Limit: limit, Window: time.Minute, Lockout: time.Hour},
		{Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: limit, Per: pglimit.PerWorkspace},
		{Name: "weekly", Algorithm: pglimit.Quota, Period: pglimit.Week, Limit: limit},
		{Name: "daily", Algorithm: pglimit.Quota, Period: pglimit.Day, Limit: limit, PerApp: true},
		{Name: "shared", Limit: limit, Window: 24 * time.Hour, Per: pglimit.PerWorkspace},
		{Name: "write", Limit: limit, Window: time.Minute, PerApp: true, Burst: pglimit.Burst{Factor: 2, For: 10 * time.Second}},
		{Name: "trial", Limit: limit / 2, Window: time.Minute, Shadow: true},
	}
}

// A sqlSite is a database on a frozen clock, with a Go limiter and a pool of SQL callers that have only grant_app.
type sqlSite struct {
	t         *testing.T
	db        *testdb.DB
	clock     *testdb.Clock
	role      testdb.Role
	pool      *pgxpool.Pool
	lim       *pglimit.Limiter
	namespace string
}

func openSQLSite(t *testing.T, config pglimit.Config) *sqlSite {
	t.Helper()
	db := testdb.New(t)
	s := &sqlSite{t: t, db: db, role: db.NewRole(t), namespace: config.Namespace}
	s.clock = db.FreezeClock(t, time.Date(2030, time.March, 30, 12, 0, 0, 250e6, time.UTC))
	db.Exec(t, "SELECT pglimit.grant_app($1)", s.role.Name)
	s.pool = testdb.Connect(t, s.role.URL)
	config.Timeout, config.SweepInterval = 30*time.Second, -1
	lim, err := pglimit.New(s.clock.Context(t.Context()), s.pool, config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(lim.Close)
	s.lim = lim
	return s
}

// ask calls allow or peek, and returns its row as a decision with no ResetAfter.
func (s *sqlSite) ask(q testdb.Querier, function string, r pglimit.Request) (d pglimit.Decision) {
	s.t.Helper()
	document := func(amounts map[string]int) *string {
		if amounts == nil {
			return nil
		}
		text, _ := json.Marshal(amounts)
		return new(string(text))
	}
	var anchor, reset *time.Time
	if !r.Anchor.IsZero() {
		anchor = &r.Anchor
	}
	err := q.QueryRow(s.t.Context(), `
		SELECT allowed, coalesce(policy, ''), coalesce(max_requests, 0), coalesce(remaining, 0), resets_at, retry_after * 1000000000,
		       coalesce(window_seconds, 0) * 1000000000, never_fits, blocked, burst_remaining IS NOT NULL, coalesce(burst_remaining, 0),
		       coalesce(shadow_denied, '')
		FROM pglimit.`+function+`($1, policies => $2, workspace => $3, app => $4, plan => $5, cost => nullif($6::bigint, 0),
		                          costs => $7, limits => $8, zone => $9, anchor => $10, namespace => $11)`,
		r.Key, r.Policies, r.Workspace, r.App, r.Plan, r.Cost, document(r.Costs), document(r.Limits), r.Zone, anchor, s.namespace,
	).Scan(&d.Allowed, &d.Policy, &d.Limit, &d.Remaining, &reset, (*int64)(&d.RetryAfter),
		(*int64)(&d.Window), &d.NeverFits, &d.Blocked, &d.Burst, &d.BurstRemaining, &d.ShadowDenied)
	if err != nil {
		s.t.Fatalf("%s(%+v): %v", function, r, err)
	}
	if reset != nil {
		d.Reset = reset.UTC()
	}
	return d
}

func (s *sqlSite) allow(r pglimit.Request) pglimit.Decision {
	s.t.Helper()
	return s.ask(s.pool, "allow", r)
}

func (s *sqlSite) allowInGo(r pglimit.Request) pglimit.Decision {
	s.t.Helper()
	d, err := s.lim.Allow(s.t.Context(), r)
	if err != nil || d.Degraded {
		s.t.Fatalf("Allow(%+v) = %+v, %v", r, d, err)
	}
	return d
}

// begin opens a caller's transaction in a session of its own, and runs sql in it.
func (s *sqlSite) begin(sql string) pgx.Tx {
	s.t.Helper()
	return holdTransaction(s.t, s.role.URL, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "+sql)
}

func (s *sqlSite) end(finish func(context.Context) error) {
	s.t.Helper()
	if err := finish(s.t.Context()); err != nil {
		s.t.Fatal(err)
	}
}

// startWaiting returns once a call of allow waits for a lock. finish gives its answer, and commits.
func (s *sqlSite) startWaiting(r pglimit.Request) (finish func() pglimit.Decision) {
	s.t.Helper()
	tx := s.begin(`SET lock_timeout = '1min'`)
	var d pglimit.Decision
	var waiter sync.WaitGroup
	waiter.Go(func() { d = s.ask(tx, "allow", r) })
	awaitCondition(s.t, 30*time.Second, "the caller waits", func() bool {
		return testdb.Value[bool](s.t, s.db.Pool, `SELECT pg_blocking_pids($1) <> '{}'`, tx.Conn().PgConn().PID())
	})
	return func() pglimit.Decision {
		waiter.Wait()
		s.end(tx.Commit)
		return d
	}
}

// refuses checks that sql fails with the code, a hint, and want in its message.
func (s *sqlSite) refuses(q testdb.Querier, sql, code, want string) {
	s.t.Helper()
	err := q.QueryRow(s.t.Context(), "SELECT count(*) FROM "+sql).Scan(new(int))
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); !ok || pgErr.Code != code || !strings.Contains(pgErr.Message, want) || pgErr.Hint == "" {
		s.t.Errorf("%s: got %v, want %s with %q and a hint", sql, err, code, want)
	}
}

func (s *sqlSite) denialLog() string {
	s.t.Helper()
	return testdb.Value[string](s.t, s.db.Pool, `SELECT coalesce(string_agg(d::text, E'\n' ORDER BY d::text), '') FROM pglimit.denials d`)
}

func inAcme(key string, policies ...string) pglimit.Request {
	return pglimit.Request{Key: key, Workspace: "acme", Policies: policies}
}
