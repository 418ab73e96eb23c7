package httpmw_test

import (
	"flag"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/go-chi/chi/v5"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil { // the command line can choose another
		panic(err)
	}
	testdb.Main(m)
}

func TestDocsShowTestedCode(t *testing.T) {
	doctest.GoBlocksAreTested(t, "docs/http.md", "httpmw")
	doctest.GoBlocksAreTested(t, "docs/httprate.md", "httpmw")
}

// start is off the second, so that rounding shows.
var start = time.Date(2030, 1, 1, 12, 0, 40, 250e6, time.UTC)

// A rig is a real limiter whose database's clock stands at start.
type rig struct {
	t     *testing.T
	db    *testdb.DB
	clock *testdb.Clock
	lim   *pglimit.Limiter
}

func newRig(t *testing.T, policies ...pglimit.Policy) *rig {
	t.Helper()
	db := testdb.New(t)
	clock := db.FreezeClock(t, start)
	lim, err := pglimit.New(t.Context(), db.Pool, pglimit.Config{
		Policies: policies, Timeout: 20 * time.Second, Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { lim.Close() })
	return &rig{t, db, clock, lim}
}

func perMinute(name string, limit int) pglimit.Policy {
	return pglimit.Policy{Name: name, Limit: limit, Window: time.Minute}
}

// middleware identifies callers by their X-Key header, unless cfg says otherwise.
func (g *rig) middleware(cfg httpmw.Config) *httpmw.Middleware {
	g.t.Helper()
	if cfg.Identify == nil {
		cfg.Identify = byHeader
	}
	mw, err := httpmw.New(g.lim, cfg)
	if err != nil {
		g.t.Fatal(err)
	}
	return mw
}

func byHeader(r *http.Request) (httpmw.Caller, error) {
	return httpmw.Caller{Key: "key" + r.Header.Get("X-Key"), Workspace: "acme", App: "app" + r.Header.Get("X-App")}, nil
}

func ok(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("served")) }

// behind returns a router that serves every request, behind the middlewares.
func behind(middlewares ...func(http.Handler) http.Handler) chi.Router {
	r := chi.NewRouter()
	r.Use(middlewares...)
	r.HandleFunc("/*", ok)
	return r
}

// send serves a request such as "GET /path", with headers such as "Name: value".
func send(h http.Handler, request string, headers ...string) *httptest.ResponseRecorder {
	method, target, _ := strings.Cut(request, " ")
	r := httptest.NewRequest(method, target, nil)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		r.Header.Add(name, value)
	}
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return w
}

// admitted sends a request n times and counts the 200s. The rest must be 429s.
func admitted(t *testing.T, n int, h http.Handler, request string, headers ...string) (count int) {
	t.Helper()
	for range n {
		switch w := send(h, request, headers...); w.Code {
		case http.StatusOK:
			count++
		case http.StatusTooManyRequests:
		default:
			t.Fatalf("%s: status %d: %s", request, w.Code, w.Body)
		}
	}
	return count
}

// expect checks the status, and headers such as "Name: value", where "Name: " is an absent one.
func expect(t *testing.T, w *httptest.ResponseRecorder, status int, headers ...string) {
	t.Helper()
	if w.Code != status {
		t.Errorf("status = %d, want %d: %s", w.Code, status, w.Body)
	}
	for _, header := range headers {
		name, want, _ := strings.Cut(header, ": ")
		if got := strings.Join(w.Result().Header.Values(name), " | "); got != want {
			t.Errorf("%s = %q, want %q", name, got, want)
		}
	}
}

func expectUnlimited(t *testing.T, w *httptest.ResponseRecorder, status int) {
	t.Helper()
	expect(t, w, status)
	for _, name := range httpmw.HeaderNames() {
		expect(t, w, w.Code, name+": ")
	}
}

// listen serves h on the loopback interface, over HTTP/1.1 or HTTP/2.
func listen(t *testing.T, h http.Handler, http2 bool, configure ...func(*http.Server)) *httptest.Server {
	t.Helper()
	server := httptest.NewUnstartedServer(h)
	for _, f := range configure {
		f(server.Config)
	}
	if server.EnableHTTP2 = http2; http2 {
		server.StartTLS()
	} else {
		server.Start()
	}
	t.Cleanup(server.Close)
	return server
}

// fetch is send over a real connection. It fails unless the whole body arrives.
func fetch(t *testing.T, server *httptest.Server, request, body string, headers ...string) *httptest.ResponseRecorder {
	t.Helper()
	method, target, _ := strings.Cut(request, " ")
	r, err := http.NewRequestWithContext(t.Context(), method, server.URL+target, strings.NewReader(body))
	testdb.Require(t, err)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		r.Header.Add(name, value)
	}
	response, err := server.Client().Do(r)
	testdb.Require(t, err)
	defer response.Body.Close()
	w := httptest.NewRecorder()
	maps.Copy(w.Header(), response.Header)
	w.WriteHeader(response.StatusCode)
	_, err = io.Copy(w.Body, response.Body)
	testdb.Require(t, err)
	return w
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}
