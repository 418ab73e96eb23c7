package idempotency_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/testdb"
)

func TestMain(m *testing.M) { testdb.Main(m) }

func tenantOf(r *http.Request) string { return r.Header.Get("Tenant") }

const documentsTable = `CREATE TABLE documents (id serial PRIMARY KEY, title text NOT NULL)`

// An app is one instance of an API that creates documents.
type app struct {
	*idempotency.Keys
	db   *testdb.DB
	pool *pgxpool.Pool
	log  *logBuffer
}

func newDB(t testing.TB) *testdb.DB {
	db := testdb.New(t)
	db.Exec(t, documentsTable)
	return db
}

func newApp(t testing.TB, cfg idempotency.Config) *app {
	db := newDB(t)
	return startApp(t, db, db.Pool, cfg)
}

func startApp(t testing.TB, db *testdb.DB, pool *pgxpool.Pool, cfg idempotency.Config) *app {
	t.Helper()
	log := &logBuffer{}
	cfg.Scope, cfg.Logger = tenantOf, slog.New(slog.NewTextHandler(log, nil))
	keys, err := idempotency.New(t.Context(), pool, cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(keys.Close)
	return &app{keys, db, pool, log}
}

func (a *app) count(t testing.TB, table string) int {
	t.Helper()
	return testdb.Value[int](t, a.db.Pool, "SELECT count(*) FROM "+table)
}

func (a *app) wantDocuments(t testing.TB, want int) {
	t.Helper()
	if got := a.count(t, "documents"); got != want {
		t.Errorf("%d documents, want %d", got, want)
	}
}

// An ending finishes a request whose document has been inserted.
type ending func(w http.ResponseWriter, r *http.Request, id int)

func created(w http.ResponseWriter, _ *http.Request, id int) {
	w.Header().Set("Location", fmt.Sprint("/documents/", id))
	w.WriteHeader(http.StatusCreated)
	fmt.Fprintf(w, `{"id":%d}`, id)
}

func insert(w http.ResponseWriter, r *http.Request, q testdb.Querier, end ending) {
	title, _ := io.ReadAll(r.Body)
	var id int
	if err := q.QueryRow(r.Context(), `INSERT INTO documents (title) VALUES ($1) RETURNING id`, string(title)).Scan(&id); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	end(w, r, id)
}

// A mode makes a protected handler that inserts a document.
type mode func(*app, ending) http.Handler

func inTx(a *app, end ending) http.Handler {
	return a.InTx(func(w http.ResponseWriter, r *http.Request, tx pgx.Tx) { insert(w, r, tx, end) })
}

func atMostOnce(a *app, end ending) http.Handler {
	return a.AtMostOnce(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { insert(w, r, a.pool, end) }))
}

func inBothModes(t *testing.T, test func(*testing.T, mode)) {
	t.Parallel()
	for name, protect := range map[string]mode{"InTx": inTx, "AtMostOnce": atMostOnce} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, protect)
		})
	}
}

// A call is a request. Unless told otherwise, it is acme's POST of a title to /documents.
type call struct{ key, tenant, method, uri, body string }

func (c call) request(ctx context.Context) *http.Request {
	r := httptest.NewRequestWithContext(ctx, cmp.Or(c.method, "POST"), cmp.Or(c.uri, "/documents"), strings.NewReader(cmp.Or(c.body, "title")))
	r.Header.Set("Tenant", cmp.Or(c.tenant, "acme"))
	if c.key != "" {
		r.Header.Set("Idempotency-Key", c.key)
	}
	return r
}

func (c call) to(h http.Handler) reply { return serve(h, c.request(context.Background())) }

type reply struct {
	*httptest.ResponseRecorder
	panicked any
}

func serve(h http.Handler, r *http.Request) (res reply) {
	res.ResponseRecorder = httptest.NewRecorder()
	defer func() { res.panicked = recover() }()
	h.ServeHTTP(res, r)
	return res
}

// String gives the status, then "replayed" or the error's code if there is one.
func (r reply) String() string {
	if r.panicked != nil {
		return fmt.Sprint("panic: ", r.panicked)
	}
	var body struct{ Error struct{ Code string } }
	_ = json.Unmarshal(r.Body.Bytes(), &body) // most bodies are no error
	if r.Header().Get("Idempotent-Replayed") == "true" {
		body.Error.Code += "replayed"
	}
	return strings.TrimSpace(fmt.Sprint(r.Code, " ", body.Error.Code))
}

func (r reply) want(t testing.TB, want string) reply {
	t.Helper()
	if r.String() != want {
		t.Fatalf("got %s, want %s; body %.200s", r, want, r.Body)
	}
	return r
}

const (
	inFlight    = "409 IDEMPOTENCY_KEY_IN_FLIGHT"
	reused      = "422 IDEMPOTENCY_KEY_REUSED"
	unknown     = "500 IDEMPOTENCY_OUTCOME_UNKNOWN"
	internal    = "500 INTERNAL_ERROR"
	unavailable = "503 IDEMPOTENCY_UNAVAILABLE"
)

// stall starts r and leaves it stuck in its handler, after the insert, until resume is called.
func stall(t *testing.T, a *app, protect mode, r *http.Request, end ending) (resume func() reply) {
	t.Helper()
	entered, release, done := make(chan struct{}), make(chan struct{}), make(chan reply, 1)
	go func() {
		done <- serve(protect(a, func(w http.ResponseWriter, r *http.Request, id int) {
			close(entered)
			<-release
			end(w, r, id)
		}), r)
	}()
	select {
	case <-entered:
	case res := <-done:
		t.Fatalf("the request ended early with %s", res)
	}
	resume = sync.OnceValue(func() reply {
		close(release)
		return <-done
	})
	t.Cleanup(func() { resume() })
	return resume
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting until %s", what)
		}
	}
}

type logBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *logBuffer) count(text string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Count(b.buf.String(), text)
}

// await waits for texts to be logged, which requests do not.
func (b *logBuffer) await(t *testing.T, texts ...string) {
	t.Helper()
	for _, text := range texts {
		eventually(t, "the log has "+text, func() bool { return b.count(text) > 0 })
	}
}
