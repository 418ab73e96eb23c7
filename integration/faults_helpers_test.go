package integration_test

import (
	"cmp"
	"context"
	"flag"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

var long = flag.Bool("long", false, "also run the tests that take minutes")

// The times that pglimit promises with its default timeout, and how far a busy
// machine may miss them. The tests log what they measure.
const (
	promisedDecision = 600 * time.Millisecond
	decisionSlack    = 2 * time.Second
	promisedRecovery = 3 * time.Second
	recoverySlack    = 7 * time.Second
)

// faultPatience bounds a wait that is no part of a promise.
const faultPatience = 30 * time.Second

// faultLimit is the limit of the policies "default" and "rolling".
const faultLimit = 20

// faultPolicies have windows that outlast any test. Nobody runs out of "ample".
func faultPolicies() []pglimit.Policy {
	return []pglimit.Policy{
		{Name: pglimit.DefaultPolicy, Limit: faultLimit, Window: time.Hour},
		{Name: "rolling", Limit: faultLimit, Window: time.Hour, Algorithm: pglimit.Rolling},
		{Name: "ample", Limit: pglimit.MaxLimit, Window: time.Hour},
	}
}

// startFaultLimiter starts a limiter that the end of the test closes. Unless cfg
// says otherwise it has faultPolicies, and logs to the test.
func startFaultLimiter(t *testing.T, pool *pgxpool.Pool, cfg pglimit.Config) *pglimit.Limiter {
	t.Helper()
	if cfg.Policies == nil {
		cfg.Policies = faultPolicies()
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.NewTextHandler(t.Output(), nil)))
	lim, err := pglimit.New(t.Context(), pool, cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(lim.Close)
	return lim
}

// startPatientLimiters starts limiters that do not mistake a busy machine for a
// failing database.
func startPatientLimiters(t *testing.T, n int, pool *pgxpool.Pool, cfg pglimit.Config) []*pglimit.Limiter {
	t.Helper()
	cfg.Timeout = faultPatience
	limiters := make([]*pglimit.Limiter, n)
	for i := range limiters {
		limiters[i] = startFaultLimiter(t, pool, cfg)
	}
	return limiters
}

// awaitCondition polls until done, and returns how long that took.
func awaitCondition(t *testing.T, within time.Duration, what string, done func() bool) time.Duration {
	t.Helper()
	start := time.Now()
	for !done() {
		if time.Since(start) > within {
			t.Fatalf("waited %v for %s", within, what)
		}
		time.Sleep(5 * time.Millisecond)
	}
	return time.Since(start)
}

// awaitExactDecision repeats a call until the database decides it.
func awaitExactDecision(t *testing.T, call func(context.Context, pglimit.Request) (pglimit.Decision, error), req pglimit.Request) (d pglimit.Decision) {
	t.Helper()
	awaitCondition(t, promisedRecovery+recoverySlack, "an exact decision", func() bool {
		var err error
		if d, err = call(t.Context(), req); err != nil {
			t.Fatal(err)
		}
		return !d.Degraded
	})
	return d
}

// requireExactRace sends a request n times from 24 callers, spread over the
// limiters. Exactly want must be admitted, each with a Remaining of its own.
func requireExactRace(t *testing.T, limiters []*pglimit.Limiter, req pglimit.Request, n, want int) {
	t.Helper()
	const callers = 24
	decisions, errs := make([]pglimit.Decision, n), make([]error, n)
	var wg sync.WaitGroup
	for caller := range callers {
		wg.Go(func() {
			for i := caller; i < n; i += callers {
				decisions[i], errs[i] = limiters[i%len(limiters)].Allow(t.Context(), req)
			}
		})
	}
	wg.Wait()

	var remaining []int
	for i, d := range decisions {
		if errs[i] != nil || d.Degraded {
			t.Fatalf("%+v: got %+v and error %v, want an exact decision", req, d, errs[i])
		}
		if d.Allowed {
			remaining = append(remaining, d.Remaining)
		}
	}
	slices.Sort(remaining)
	if len(remaining) != want || len(slices.Compact(slices.Clone(remaining))) != want {
		t.Fatalf("%+v: %d of %d admitted, with Remaining %v; want %d, all different", req, len(remaining), n, remaining, want)
	}
}

// storedCount is the highest count among a key's counters.
func storedCount(t *testing.T, q testdb.Querier, key string) int {
	t.Helper()
	return testdb.Value[int](t, q, `SELECT coalesce(max((counter).count), 0) FROM pglimit.current_counters WHERE key = $1`, key)
}

// holdTransaction runs SQL in a transaction that stays open until it is rolled
// back or the test ends.
func holdTransaction(t *testing.T, databaseURL, sql string) pgx.Tx {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), databaseURL)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	tx, err := conn.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	if err == nil {
		_, err = tx.Exec(t.Context(), sql)
	}
	if err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
	return tx
}

// A faultAPI is a chi service behind the middleware. A request names its own
// key and policy.
type faultAPI struct{ *httptest.Server }

func startFaultAPI(t *testing.T, lim *pglimit.Limiter) faultAPI {
	t.Helper()
	mw, err := httpmw.New(lim, httpmw.Config{
		Identify: func(r *http.Request) (httpmw.Caller, error) { return httpmw.Caller{Key: r.FormValue("key")}, nil },
		Tier:     func(r *http.Request) string { return r.FormValue("policy") },
	})
	if err != nil {
		t.Fatal(err)
	}
	router := chi.NewRouter()
	router.Use(mw.Handler)
	router.Get("/", func(http.ResponseWriter, *http.Request) {})
	server := httptest.NewServer(router)
	server.Client().Timeout = faultPatience
	t.Cleanup(server.Close)
	return faultAPI{server}
}

// statuses sends n requests at once, and counts the responses by status.
func (api faultAPI) statuses(t *testing.T, n int, key, policy string) map[int]int {
	t.Helper()
	var mu sync.Mutex
	var wg sync.WaitGroup
	counts := map[int]int{}
	for range n {
		wg.Go(func() {
			resp, err := api.Client().Get(api.URL + "/?key=" + key + "&policy=" + policy)
			if err != nil {
				t.Error(err)
				return
			}
			defer resp.Body.Close()
			_, _ = io.Copy(io.Discard, resp.Body)
			mu.Lock()
			defer mu.Unlock()
			counts[resp.StatusCode]++
		})
	}
	wg.Wait()
	return counts
}
