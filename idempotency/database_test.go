package idempotency_test

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/testdb"
)

func connectWith(t *testing.T, databaseURL string, change func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	config, err := pgxpool.ParseConfig(databaseURL)
	testdb.Require(t, err)
	change(config)
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	testdb.Require(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func TestNewFailsForARefusedLoginAndNotForAnOutage(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	bouncer, stranger := db.PgBouncer(t), db.NewRole(t)
	db.Exec(t, "REVOKE CONNECT ON DATABASE "+db.Name+" FROM PUBLIC")
	for databaseURL, want := range map[string]string{
		bouncer + "&password=wrong": "user name and password",
		bouncer + "&dbname=missing": "the database's name",
		db.URL + "&sslmode=require": "server refused TLS",
		stranger.URL:                "GRANT CONNECT",
	} {
		wantNewToFail(t, testdb.Connect(t, databaseURL), idempotency.Config{Scope: tenantOf}, want)
	}

	testdb.Require(t, server.Crash())
	startApp(t, db, testdb.Connect(t, bouncer+"&sslmode=prefer&connect_timeout=1"), idempotency.Config{}).log.await(t, "is failing")
}

func TestUnusualSessionSettings(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		db := newDB(t)
		clock := db.FreezeClock(t, time.Now())
		for _, style := range []string{"sql_standard", "iso_8601", "postgres_verbose"} {
			pool := connectWith(t, db.URL+"&default_query_exec_mode=exec", func(c *pgxpool.Config) {
				c.ConnConfig.RuntimeParams = map[string]string{
					"DateStyle": "SQL, DMY", "IntervalStyle": style, "bytea_output": "escape",
					"standard_conforming_strings": "off", "array_nulls": "off", "statement_timeout": "1min",
				}
			})
			h := protect(startApp(t, db, pool, idempotency.Config{Retention: 49*time.Hour + time.Second/2}), created)
			first := call{key: style}.to(h).want(t, "201")
			clock.Advance(49 * time.Hour)
			if again := (call{key: style}).to(h).want(t, "201 replayed"); again.Body.String() != first.Body.String() {
				t.Errorf("replayed %q for %q", again.Body, first.Body)
			}
			call{key: style, body: "another"}.to(h).want(t, reused)
			clock.Advance(time.Second)
			call{key: style}.to(h).want(t, "201")
		}
	})
}

type queryCounter struct{ atomic.Int64 }

func (c *queryCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	c.Add(1)
	return ctx
}

func (*queryCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func TestAnIdleInstanceSendsNoQuery(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		db := newDB(t)
		// The database is real. The bubble's clock stands still while a query runs.
		synctest.Test(t, func(t *testing.T) {
			var queries queryCounter
			pool := connectWith(t, db.URL, func(c *pgxpool.Config) { c.ConnConfig.Tracer = &queries })
			h := protect(startApp(t, db, pool, idempotency.Config{}), created)
			queriesIn := func(d time.Duration) int64 {
				before := queries.Load()
				time.Sleep(d)
				return queries.Load() - before
			}
			for _, key := range []string{"first", "after a pause"} {
				call{key: key}.to(h).want(t, "201")
				if queriesIn(4*time.Minute) == 0 {
					t.Error("no sweep followed a request")
				}
				if n := queriesIn(time.Hour); n != 0 {
					t.Errorf("%d queries in an idle hour", n)
				}
			}
		})
	})
}

func TestNoRequestWaitsForTheLog(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		db := newDB(t)
		unread, blocked := io.Pipe()
		defer unread.Close()
		keys, err := idempotency.New(t.Context(), db.Pool, idempotency.Config{Scope: tenantOf, Logger: slog.New(slog.NewTextHandler(blocked, nil))})
		testdb.Require(t, err)
		defer keys.Close()
		h := protect(&app{Keys: keys, pool: db.Pool}, created)

		db.Exec(t, "ALTER TABLE pglimit.idempotency_keys RENAME TO away")
		call{key: "k"}.to(h).want(t, unavailable)
		db.Exec(t, "ALTER TABLE pglimit.away RENAME TO idempotency_keys")
		call{key: "k"}.to(h).want(t, "201")
		for range 1000 {
			anonymous := call{key: "k"}.request(t.Context())
			anonymous.Header = http.Header{"Idempotency-Key": {"k"}}
			serve(h, anonymous).want(t, internal)
		}
	})
}
