package idempotency_test

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/testdb"
)

func TestAFailedHandlerLeavesNoHalfResponseAndNoKeyInFlight(t *testing.T) {
	t.Parallel()
	status := func(code int) ending {
		return func(w http.ResponseWriter, _ *http.Request, _ int) { w.WriteHeader(code) }
	}
	a := newApp(t, idempotency.Config{MaxResponseBytes: 100})
	for name, c := range map[string]struct {
		end ending
		// Under InTx the retry always runs afresh.
		inTx, atMostOnce, retry string
		timeout                 time.Duration
	}{
		"500": {end: status(500), inTx: "500", atMostOnce: "500", retry: "500 replayed"},
		"400": {end: status(400), inTx: "400", atMostOnce: "400", retry: "400 replayed"},
		"invalid status": {
			end:  status(0),
			inTx: "panic: invalid WriteHeader code 0", atMostOnce: "panic: invalid WriteHeader code 0", retry: unknown,
		},
		"panic": {
			end: func(w http.ResponseWriter, _ *http.Request, _ int) {
				fmt.Fprint(w, `{"id":`)
				panic("boom")
			},
			inTx: "panic: boom", atMostOnce: "panic: boom", retry: unknown,
		},
		"too large": {
			end:  func(w http.ResponseWriter, _ *http.Request, _ int) { fmt.Fprint(w, strings.Repeat("x", 101)) },
			inTx: internal, atMostOnce: "200", retry: unknown,
		},
		"shorter than declared": {
			end: func(w http.ResponseWriter, r *http.Request, id int) {
				w.Header().Set("Content-Length", "50")
				created(w, r, id)
			},
			inTx: internal, atMostOnce: "201", retry: unknown,
		},
		"out of time": {
			end:     func(_ http.ResponseWriter, r *http.Request, _ int) { <-r.Context().Done() },
			timeout: time.Second,
			inTx:    unavailable, atMostOnce: unknown, retry: unknown,
		},
	} {
		t.Run(name, func(t *testing.T) {
			a.db.Exec(t, "TRUNCATE documents, pglimit.idempotency_keys")
			fail := func(protect mode, key string) reply {
				ctx, cancel := context.WithTimeout(t.Context(), cmp.Or(c.timeout, time.Minute))
				defer cancel()
				return serve(protect(a, c.end), call{key: key}.request(ctx))
			}
			if res := fail(inTx, "tx").want(t, c.inTx); res.Header().Get("Location") != "" {
				t.Errorf("work that was rolled back sent %v", res.Header())
			}
			a.wantDocuments(t, 0)
			call{key: "tx"}.to(inTx(a, created)).want(t, "201")

			fail(atMostOnce, "once").want(t, c.atMostOnce)
			call{key: "once"}.to(atMostOnce(a, created)).want(t, c.retry)
			a.wantDocuments(t, 2)
			if held := a.pool.Stat().AcquiredConns(); held != 0 {
				t.Errorf("%d connections are still held", held)
			}
		})
	}
}

func TestAtMostOncePassesOnAResponseTooLargeToStore(t *testing.T) {
	t.Parallel()
	h := atMostOnce(newApp(t, idempotency.Config{MaxResponseBytes: 5}), func(w http.ResponseWriter, _ *http.Request, _ int) {
		w.WriteHeader(http.StatusAccepted)
		for _, part := range []string{"one ", "two ", "3"} {
			fmt.Fprint(w, part)
		}
	})
	if res := (call{key: "k"}).to(h).want(t, "202"); res.Body.String() != "one two 3" {
		t.Errorf("body %q", res.Body)
	}
}

func TestHeadMayDeclareALengthAndSendNothing(t *testing.T) {
	t.Parallel()
	call{method: "HEAD"}.to(newApp(t, idempotency.Config{}).InTx(func(w http.ResponseWriter, r *http.Request, _ pgx.Tx) {
		http.ServeContent(w, r, "plan.txt", time.Time{}, strings.NewReader("a plan"))
	})).want(t, "200")
}

func TestSuccessIsNeverSentForWorkThatDidNotCommit(t *testing.T) {
	t.Parallel()
	a := newApp(t, idempotency.Config{})
	a.db.Exec(t, "ALTER TABLE documents ADD UNIQUE (title) DEFERRABLE INITIALLY DEFERRED")
	for _, c := range []struct {
		sql, want string
	}{
		{"", internal}, // the handler rolls back
		{"SELECT 1/0", internal},
		{"INSERT INTO documents (title) VALUES ('title')", internal},
		{"SELECT pg_terminate_backend(pg_backend_pid())", unavailable},
	} {
		h := a.InTx(func(w http.ResponseWriter, r *http.Request, tx pgx.Tx) {
			insert(w, r, tx, created)
			if tx.Commit(r.Context()) == nil {
				t.Error("the handler could commit")
			}
			if c.sql == "" {
				_ = tx.Rollback(r.Context())
			} else {
				_, _ = tx.Exec(r.Context(), c.sql)
			}
		})
		call{key: "k"}.to(h).want(t, c.want)
		call{}.to(h).want(t, c.want)
		a.wantDocuments(t, 0)
	}
	eventually(t, "the key is free", func() bool { return call{key: "k"}.to(inTx(a, created)).String() == "201" })
}

func TestAnInstanceThatFallsSilent(t *testing.T) {
	t.Parallel()
	t.Run("InTx runs again", func(t *testing.T) {
		t.Parallel()
		a := newApp(t, idempotency.Config{Timeout: time.Second})
		resume := stall(t, a, inTx, call{key: "k"}.request(t.Context()), created)
		eventually(t, "the key is free", func() bool { return call{key: "k"}.to(inTx(a, created)).String() == "201" })
		resume().want(t, unavailable)
		a.wantDocuments(t, 1)
	})
	t.Run("AtMostOnce says so", func(t *testing.T) {
		t.Parallel()
		a := newApp(t, idempotency.Config{})
		clock, h := a.db.FreezeClock(t, time.Now()), atMostOnce(a, created)
		resume := stall(t, a, atMostOnce, call{key: "k"}.request(t.Context()), created)
		clock.Advance(30 * time.Second)
		call{key: "k"}.to(h).want(t, inFlight)
		clock.Advance(time.Second)
		call{key: "k"}.to(h).want(t, unknown)
		resume().want(t, "201")
		call{key: "k"}.to(h).want(t, "201 replayed")
		a.wantDocuments(t, 1)
	})
}

func TestTransactionSettings(t *testing.T) {
	t.Parallel()
	const settings = `SELECT concat_ws(' ', current_setting('synchronous_commit'), current_setting('statement_timeout'),
		current_setting('idle_in_transaction_session_timeout'), current_setting('transaction_isolation'), current_setting('enable_seqscan'))`
	db := newDB(t)
	db.Exec(t, "ALTER DATABASE "+db.Name+" SET synchronous_commit = off")
	db.Exec(t, "ALTER DATABASE "+db.Name+" SET statement_timeout = '20s'")
	a := startApp(t, db, testdb.Connect(t, db.URL), idempotency.Config{Isolation: pgx.RepeatableRead})
	call{key: "k"}.to(a.InTx(func(_ http.ResponseWriter, _ *http.Request, tx pgx.Tx) {
		if got := testdb.Value[string](t, tx, settings); got != "on 20s 31s repeatable read on" {
			t.Errorf("in the transaction: %s", got)
		}
	})).want(t, "200")
	if got := testdb.Value[string](t, a.pool, settings); got != "off 20s 0 read committed on" {
		t.Errorf("after the transaction: %s", got)
	}
}

func TestKeysOutliveACrashAndAnOutageRefuses(t *testing.T) {
	t.Parallel()
	// The WAL writer is slowed, so that only a synchronous commit reaches the disk.
	server, db := testdb.NewServer(t, map[string]string{"synchronous_commit": "off", "wal_writer_delay": "10s"})
	db.Exec(t, "SET LOCAL synchronous_commit = on; "+documentsTable)
	a := startApp(t, db, db.Pool, idempotency.Config{})
	handlers := map[string]http.Handler{"tx": inTx(a, created), "once": atMostOnce(a, created)}
	for key, h := range handlers {
		call{key: key}.to(h).want(t, "201")
	}

	if err := server.Crash(); err != nil {
		t.Fatal(err)
	}
	late := startApp(t, db, db.Pool, idempotency.Config{})
	for _, protect := range []mode{inTx, atMostOnce, inTx} {
		call{key: "new"}.to(protect(a, created)).want(t, unavailable)
	}

	if err := server.Restart(t.Context()); err != nil {
		t.Fatal(err)
	}
	for key, h := range handlers {
		eventually(t, "the database is back", func() bool { return call{key: key}.to(h).String() != unavailable })
		call{key: key}.to(h).want(t, "201 replayed")
	}
	call{key: "new"}.to(inTx(late, created)).want(t, "201")
	a.wantDocuments(t, 3)
	a.log.await(t, "is back")
	if a.log.count("is failing") != 1 || a.log.count("is back") != 1 {
		t.Errorf("log: %s", &a.log.buf)
	}
}
