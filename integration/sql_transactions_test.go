package integration_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const (
	spendQuota  = `SELECT pglimit.allow('a', '{monthly,default}', 'acme', cost => 3)`
	quotaIsUsed = `SELECT coalesce(sum(used), 0)::text FROM pglimit.quota_usage`
)

func TestSQLQuotaFollowsItsTransaction(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(5)})
	s.end(s.begin(spendQuota).Rollback)
	expectValue(t, s.db, "0", quotaIsUsed)
	s.end(s.begin(spendQuota).Commit)
	expectValue(t, s.db, "3", quotaIsUsed)
	s.end(s.begin(`SAVEPOINT s; SELECT pglimit.allow('a', '{monthly}', 'acme'); ROLLBACK TO s`).Commit)
	if d := s.allowInGo(inAcme("a", "monthly")); d.Remaining != 1 {
		t.Errorf("%d remain, want 1", d.Remaining)
	}
}

// The WAL writer is too slow here to save a commit that did not wait for the disk.
func TestSQLQuotaSurvivesACrash(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, map[string]string{"wal_writer_delay": "10s", "bgwriter_delay": "10s", "autovacuum": "off"})
	startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: sqlPolicies(100)})[0].Close()
	for range 10 {
		db.Exec(t, spendQuota)
	}
	testdb.Require(t, server.Crash())
	testdb.Require(t, server.Restart(t.Context()))
	db.Pool.Reset()
	expectValue(t, db, "30", quotaIsUsed)
}

func TestSQLChangesNoSettingAndTakesNoTurn(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(5)})
	const settings = `SELECT string_agg(name || '=' || setting, ' ' ORDER BY name) FROM pg_settings`
	for _, own := range []string{"", `SET LOCAL synchronous_commit = remote_apply; SET lock_timeout = '7s'`, `SET synchronous_commit = off`} {
		// PL/pgSQL adds its own settings when it is first used.
		tx := s.begin(`DO $$ BEGIN END $$; ` + own)
		before := testdb.Value[string](t, tx, settings)
		_, err := tx.Exec(t.Context(), spendQuota+"; "+spendQuota+"; SELECT pglimit.peek('a'); SET CONSTRAINTS ALL IMMEDIATE")
		testdb.Require(t, err)
		if after := testdb.Value[string](t, tx, settings); after != before {
			t.Errorf("the settings were\n%s\nand are\n%s", before, after)
		}
		if n := testdb.Value[int](t, tx, `SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()`); n != 0 {
			t.Errorf("the transaction holds %d advisory locks", n)
		}
		s.end(tx.Rollback)
	}
}

func TestSQLOpenTransactionHoldsOnlyItsOwnCounters(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(5)})
	tx := s.begin(`SELECT pglimit.allow('a', '{weekly,write}', 'acme', cost => 5)`)

	// A call that waited would fail, or be degraded, before the transaction ends.
	for _, decide := range []func(pglimit.Request) pglimit.Decision{s.allow, s.allowInGo} {
		for n := range 20 {
			if d := decide(inAcme(fmt.Sprint("key", n), "weekly", "write")); !d.Allowed {
				t.Errorf("another key got %+v", d)
			}
		}
	}
	held := inAcme("a", "weekly")
	inGo, err := s.lim.Peek(t.Context(), held)
	if d := s.ask(s.pool, "peek", held); err != nil || d.Remaining != 5 || inGo.Remaining != 5 {
		t.Errorf("the peeks got %+v and %+v, %v", d, inGo, err)
	}

	_, err = s.begin(`SET lock_timeout = '20ms'`).Exec(t.Context(), `SELECT pglimit.allow('a', '{weekly}')`)
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); !ok || pgErr.Code != "55P03" {
		t.Errorf("an impatient caller got %v, want a lock timeout", err)
	}
	hasty := startFaultLimiter(t, s.pool, pglimit.Config{Policies: sqlPolicies(5), Timeout: 200 * time.Millisecond})
	if d, err := hasty.Allow(t.Context(), inAcme("a", "write")); err != nil || !d.Degraded {
		t.Errorf("the Go limiter got %+v, %v, want its failure mode's decision", d, err)
	}
	hasty.Close()

	finish := s.startWaiting(held)
	s.end(tx.Commit)
	if d := finish(); d.Allowed {
		t.Errorf("the caller who waited got %+v, want a denial", d)
	}
}

// A call that waits for one of its counters has locked just those that come before it in Go's order.
func TestSQLLocksCountersInTheOrderThatGoDoes(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(50)})
	r := inAcme("b", "write", "bucket", "shared", "weekly", "rolling", "monthly", "default")
	s.allow(r)
	rows, _ := s.db.Pool.Query(t.Context(), `SELECT key, m.* FROM pglimit.counters, pglimit.parse_meter(meter) AS m`)
	counters, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (c core.Counter, err error) {
		var d core.Definition
		err = row.Scan(&c.Subject, &d.Name, &d.Per, &d.Algorithm, nil, nil)
		c.Policy = core.NewPolicy(0, d)
		return c, err
	})
	if err != nil || len(counters) != len(r.Policies) {
		t.Fatalf("got %d counters, %v", len(counters), err)
	}
	slices.SortFunc(counters, core.Counter.Compare)

	for n, counter := range counters {
		holder := holdTransaction(t, s.db.URL, `SELECT FROM pglimit.counters WHERE meter LIKE '`+counter.Policy.Name+`/%' FOR UPDATE`)
		finish := s.startWaiting(r)
		expectValue(t, s.db, len(counters)-n-1, `SELECT count(*) FROM (SELECT FROM pglimit.counters FOR UPDATE SKIP LOCKED) AS free`)
		s.end(holder.Rollback)
		finish()
	}
}

func TestSQLDenialsHoldUpNobody(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(5)})
	const denied = `SELECT sum(denied)::text FROM pglimit.denials WHERE key = 'a'`
	flood := inAcme("a", "default", "shared")
	s.allow(pglimit.Request{Key: "a", Cost: 5})
	s.allow(flood)

	// An open transaction of the flood holds neither the workspace's counter nor the log's row.
	tx := s.begin(`SELECT pglimit.allow('a', '{default,shared}', 'acme')`)
	if d := s.allow(inAcme("b", "default", "shared")); !d.Allowed {
		t.Errorf("a colleague got %+v", d)
	}
	s.allow(flood)
	s.allowInGo(flood)
	s.lim.Close()
	expectValue(t, s.db, "3", denied)
	s.end(tx.Commit)
	expectValue(t, s.db, "4", denied)

	// Someone else's lock on that row costs the log a denial, and the caller still gets the answer.
	tx = holdTransaction(t, s.db.URL, `SELECT FROM pglimit.denials FOR UPDATE`)
	if d := s.allow(flood); d.Allowed {
		t.Errorf("the flood got %+v", d)
	}
	s.end(tx.Rollback)
	expectValue(t, s.db, "4", denied)
}

func TestSQLInOtherKindsOfTransaction(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(5)})
	for _, level := range []string{"repeatable read", "serializable"} {
		for _, function := range []string{"allow", "peek"} {
			s.refuses(s.begin("SET TRANSACTION ISOLATION LEVEL "+level), "pglimit."+function+"('a')", "25000", level)
		}
	}
	s.refuses(s.begin("SET TRANSACTION READ ONLY"), "pglimit.allow('a')", "25006", "read-only")

	// Now and then a call finds that the horizon has moved. A peek must not publish that, nor carry out a reset.
	s.db.Exec(t, spendQuota)
	s.db.Exec(t, `SELECT pglimit.reset_usage('a', 'default'), setval('pglimit.horizon', 3)`)
	const peeks = `SELECT min(remaining) FROM generate_series(1, 1500) AS n, pglimit.peek('a', '{monthly,default}', 'acme', cost => n * 0)`
	if got := testdb.Value[int](t, s.begin("SET TRANSACTION READ ONLY"), peeks); got != 2 {
		t.Errorf("%d remain, want 2", got)
	}
}

func TestSQLUnderUnusualSessionSettings(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(5)})
	tx := s.begin(`SET array_nulls = off; SET standard_conforming_strings = off; SET datestyle = 'SQL, DMY';
		SET intervalstyle = sql_standard; SET timezone = 'Asia/Kathmandu'; SET search_path = ''`)
	r := pglimit.Request{Key: "a\u200b", Workspace: "acme", Policies: []string{"write", "daily", "shared"}, Zone: "Europe/Berlin", Cost: 3}
	s.ask(tx, "allow", r)
	got := s.ask(tx, "allow", r)
	s.end(tx.Commit)

	want := s.allowInGo(r)
	if want.ResetAfter = 0; got != want || got.Allowed {
		t.Errorf("got %+v, want the denial %+v", got, want)
	}
	expectValue(t, s.db, "12:00:00", `SELECT (minute AT TIME ZONE 'UTC')::time::text FROM pglimit.denials`)
}
