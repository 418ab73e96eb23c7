package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/idempotency"
)

const (
	plainInsert = "insert"
	txInsert    = "insert in a transaction"
	inTx        = "`InTx`"
	atMostOnce  = "`AtMostOnce`"

	commitErrorHeader = "Commit-Error"
)

var idempotencyScenario = scenario{
	name:   "idempotency",
	title:  "Idempotency keys",
	note:   "Requests a second. A handler inserts one row and answers 201. Each request has a new key, and reaches the handler with no network. All commits are synchronous.",
	layout: layout{Metrics: []metric{rate}, Wide: true},
	races: func(b *bench) (races []race) {
		for _, callers := range []int{1, 32} {
			r := race{name: countOf(callers, "caller")}
			for _, way := range []string{plainInsert, txInsert, inTx, atMostOnce} {
				r.entrants = append(r.entrants, entrant{way, library, func(ctx context.Context) (sample, error) {
					return b.insertRound(ctx, way, callers)
				}})
			}
			races = append(races, r)
		}
		return races
	},
}

func (b *bench) insertRound(ctx context.Context, way string, callers int) (sample, error) {
	pool, err := b.db.connect(ctx, min(callers, b.upsertConns), nil)
	if err != nil {
		return nil, err
	}
	defer pool.Close()
	keys, err := idempotency.New(ctx, pool, idempotency.Config{Scope: func(*http.Request) string { return "acme" }})
	if err != nil {
		return nil, err
	}
	defer keys.Close()

	plain := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { insertDocument(w, r, pool) })
	handler := map[string]http.Handler{
		plainInsert: plain,
		txInsert:    inOwnTx(pool),
		inTx:        keys.InTx(func(w http.ResponseWriter, r *http.Request, tx pgx.Tx) { insertDocument(w, r, tx) }),
		atMostOnce:  keys.AtMostOnce(plain),
	}[way]

	var serial atomic.Int64
	return window{warmup: b.warmup, duration: b.duration}.closedLoop(ctx, callers, func(ctx context.Context, _, _ int) error {
		r, err := http.NewRequestWithContext(ctx, http.MethodPost, "/v1/documents", strings.NewReader("Quarterly report"))
		if err != nil {
			return err
		}
		r.Header.Set(idempotency.KeyHeader, fmt.Sprintf("%036d", serial.Add(1)))
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, r)
		if w.Code != http.StatusCreated || w.Header().Get(idempotency.ReplayedHeader) != "" || w.Header().Get(commitErrorHeader) != "" {
			return fmt.Errorf("got status %d with headers %v and body %q, want a new document", w.Code, w.Header(), w.Body)
		}
		return nil
	})
}

type querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

func insertDocument(w http.ResponseWriter, r *http.Request, db querier) {
	var id int64
	title, err := io.ReadAll(r.Body)
	if err == nil {
		err = db.QueryRow(r.Context(), "INSERT INTO documents (title) VALUES ($1) RETURNING id", string(title)).Scan(&id)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusCreated)
	fmt.Fprintf(w, `{"id":%d}`, id)
}

// inOwnTx is the handler that an application would write without InTx.
func inOwnTx(pool *pgxpool.Pool) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		err := pgx.BeginFunc(r.Context(), pool, func(tx pgx.Tx) error {
			insertDocument(w, r, tx)
			return nil
		})
		if err != nil {
			w.Header().Set(commitErrorHeader, err.Error()) // The status is already written.
		}
	}
}
