package httpmw_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func atATime(name string, limit int) pglimit.Policy {
	return pglimit.Policy{Name: name, Algorithm: pglimit.Concurrent, Limit: limit, Window: time.Minute}
}

var (
	exportRule    = httpmw.Rule{Also: []string{"exports"}}
	exportRequest = pglimit.Request{Key: "key", Policies: []string{"exports"}}
)

func newExportRig(t *testing.T) *rig {
	t.Helper()
	return newRig(t, perMinute("default", 1000), atATime("exports", 1))
}

func (g *rig) places() int {
	g.t.Helper()
	return testdb.Value[int](g.t, g.db.Pool, "SELECT coalesce(sum(used), 0)::int FROM pglimit.usage WHERE policy = 'exports'")
}

// waysToAPlace returns each way in which a handler can get a place.
func waysToAPlace(mw *httpmw.Middleware, h http.HandlerFunc) map[string]http.Handler {
	admit := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if mw.Admit(w, r, exportRequest) {
			h(w, r)
		}
	})
	return map[string]http.Handler{
		"With":          mw.With(exportRule)(h),
		"met twice":     through(mw, true, exportRule, httpmw.Rule{Also: exportRule.Also, Cost: 3}).Handler(h),
		"Admit":         mw.Handler(admit),
		"Admit, exempt": mw.With(httpmw.Rule{Exempt: true})(admit),
	}
}

func TestAPlaceLastsAsLongAsItsHandler(t *testing.T) {
	t.Parallel()
	g := newExportRig(t)
	for name, h := range waysToAPlace(g.middleware(httpmw.Config{}), func(_ http.ResponseWriter, r *http.Request) {
		equal(t, "places in the handler", g.places(), 1)
		if r.URL.Path == "/panic" {
			panic(errors.New("bug"))
		}
	}) {
		expect(t, send(h, "GET /"), 200)
		equal(t, name+": places afterwards", g.places(), 0)
		expectError(t, panicOf(func() { send(h, "GET /panic") }), "bug")
		equal(t, name+": places after a panic", g.places(), 0)
	}

	mw := g.middleware(httpmw.Config{Refund: func(int) bool { panic(errors.New("bug")) }})
	expectError(t, panicOf(func() { send(mw.With(exportRule)(http.HandlerFunc(ok)), "GET /") }), "bug")
	equal(t, "places after a panic in Refund", g.places(), 0)
}

func TestAClientThatHasItsResponseFindsItsPlaceFree(t *testing.T) {
	t.Parallel()
	g := newExportRig(t)
	large := strings.Repeat("x", 100_000)
	sized := func(w http.ResponseWriter, body string) { w.Header().Set("Content-Length", strconv.Itoa(len(body))) }
	responses := map[string]struct {
		write func(http.ResponseWriter)
		body  string
	}{
		"GET /flushed": {func(w http.ResponseWriter) {
			sized(w, "ab")
			_, _ = io.WriteString(w, "a")
			_, _ = w.Write([]byte("b"))
		}, "ab"},
		"GET /copied":  {func(w http.ResponseWriter) { sized(w, large); _, _ = io.CopyN(w, strings.NewReader(large), 100_000) }, large},
		"GET /chunked": {func(w http.ResponseWriter) { _, _ = io.WriteString(w, large) }, large},
		"GET /empty":   {func(w http.ResponseWriter) { sized(w, "") }, ""},
		"GET /204":     {func(w http.ResponseWriter) { w.WriteHeader(http.StatusNoContent) }, ""},
		"GET /304":     {func(w http.ResponseWriter) { w.WriteHeader(http.StatusNotModified) }, ""},
		"HEAD /large":  {func(w http.ResponseWriter) { _, _ = io.WriteString(w, large) }, ""},
	}
	for name, h := range waysToAPlace(g.middleware(httpmw.Config{}), func(w http.ResponseWriter, r *http.Request) {
		responses[r.Method+" "+r.URL.Path].write(w)
		_ = http.NewResponseController(w).Flush()
		time.Sleep(20 * time.Millisecond) // The client could be well ahead by now.
	}) {
		for _, http2 := range []bool{false, true} {
			server := listen(t, h, http2)
			for request, response := range responses {
				w := fetch(t, server, request, "")
				if places := g.places(); places != 0 || w.Code >= 400 || w.Body.String() != response.body {
					t.Fatalf("%s, %s, HTTP/2 %t: %d places after a %d with %d bytes", name, request, http2, places, w.Code, w.Body.Len())
				}
			}
		}
	}
}

func TestAnErrorAfterAFailedCopyArrivesWhole(t *testing.T) {
	t.Parallel()
	h := newExportRig(t).middleware(httpmw.Config{}).With(exportRule)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "4")
		if _, err := io.Copy(w, unreadable); err != nil {
			http.Error(w, "the export failed", http.StatusInternalServerError)
		}
	}))
	w := fetch(t, listen(t, h, false), "GET /", "")
	expect(t, w, 500)
	equal(t, "the body", w.Body.String(), "the export failed\n")
}

func TestAResponseBeforeAHijackArrivesWhole(t *testing.T) {
	t.Parallel()
	h := newExportRig(t).middleware(httpmw.Config{}).With(exportRule)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "4")
		_, _ = io.WriteString(w, "done")
		controller := http.NewResponseController(w)
		_ = controller.Flush()
		if conn, _, err := controller.Hijack(); err == nil {
			_ = conn.Close()
		}
	}))
	equal(t, "the body", fetch(t, listen(t, h, false), "GET /", "").Body.String(), "done")
}

func TestAHeldResponseStillStreams(t *testing.T) {
	t.Parallel()
	read := make(chan struct{})
	h := newExportRig(t).middleware(httpmw.Config{}).With(exportRule)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "4")
		_, _ = io.WriteString(w, "ab")
		_ = http.NewResponseController(w).Flush()
		<-read
		_, _ = io.WriteString(w, "cd")
		_, err := io.WriteString(w, "too much")
		equal(t, "the error", err, http.ErrContentLength)
	}))
	server := listen(t, h, false)
	response, err := server.Client().Get(server.URL)
	testdb.Require(t, err)
	defer response.Body.Close()
	_, err = io.ReadFull(response.Body, make([]byte, 2))
	close(read)
	testdb.Require(t, err)
	rest, err := io.ReadAll(response.Body)
	testdb.Require(t, err)
	equal(t, "the rest", string(rest), "cd")
}

func TestHangingUpFreesNoPlaceWhileTheHandlerWorks(t *testing.T) {
	t.Parallel()
	g := newExportRig(t)
	step := make(chan struct{})
	for name, h := range waysToAPlace(g.middleware(httpmw.Config{}), func(_ http.ResponseWriter, r *http.Request) {
		step <- struct{}{}
		<-r.Context().Done()
		time.Sleep(50 * time.Millisecond) // A place that ended with the context would be gone by now.
		equal(t, "places in the handler", g.places(), 1)
	}) {
		server := listen(t, h, false)
		ctx, hangUp := context.WithCancel(t.Context())
		go func() { <-step; hangUp() }()
		r, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
		testdb.Require(t, err)
		_, err = server.Client().Do(r)
		expectError(t, err, "context canceled")
		server.Close() // waits for the handler
		equal(t, name+": places afterwards", g.places(), 0)
	}
}

func TestAPlaceFollowsItsHandlerPastATimeout(t *testing.T) {
	t.Parallel()
	g := newExportRig(t)
	mw := g.middleware(httpmw.Config{})
	ctx, timeOut := context.WithCancel(t.Context())
	finish, finished := make(chan struct{}), make(chan struct{})
	inner := mw.With(exportRule)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { timeOut(); <-finish }))
	h := mw.Handler(http.TimeoutHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer close(finished)
		inner.ServeHTTP(w, r)
	}), time.Hour, ""))

	h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
	equal(t, "places while it works", g.places(), 1)
	close(finish)
	<-finished
	equal(t, "places afterwards", g.places(), 0)
}

func TestAHijackedConnectionFreesItsPlaceBeforeItCloses(t *testing.T) {
	t.Parallel()
	g := newExportRig(t)
	checked, done := make(chan struct{}), make(chan struct{})
	h := g.middleware(httpmw.Config{}).With(exportRule)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			panic(err)
		}
		equal(t, "places while it is open", g.places(), 1)
		_, _ = io.WriteString(conn, "HTTP/1.0 200 OK\r\n\r\nraw")
		_ = conn.Close()
		<-checked
		costing(t, "default", 7)(w, r)
	}))
	server := listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { defer close(done); h.ServeHTTP(w, r) }), false)

	equal(t, "body", fetch(t, server, "GET /", "").Body.String(), "raw")
	equal(t, "places once it is closed", g.places(), 0)
	close(checked)
	<-done
	equal(t, "spent", g.spent(""), "default=7 exports=0")
}

func TestAdmitRefusesAPlaceThatNothingWouldFree(t *testing.T) {
	t.Parallel()
	g := newExportRig(t)
	var log strings.Builder
	mw := g.middleware(httpmw.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	expect(t, send(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		equal(t, "admitted", mw.Admit(w, r, pglimit.Request{Key: "key", Policies: []string{"default", "exports"}}), false)
	}), "GET /"), 500, "X-RateLimit-Limit: ")
	equal(t, "the log names the remedy", strings.Contains(log.String(), "Middleware.With"), true)
	equal(t, "spent", g.spent(""), "default=0 exports=0")
}

func TestHeadersOfAConcurrentLimit(t *testing.T) {
	t.Parallel()
	exports := atATime("exports", 2)
	exports.Unit = "exports"
	mw := newRig(t, perMinute("default", 9), exports).middleware(httpmw.Config{IETFHeaders: true})
	untimed := []string{"X-RateLimit-Limit: 2", "X-RateLimit-Reset: ", "X-RateLimit-Window: ",
		`RateLimit-Policy: "default";q=9;w=60, "exports";q=2;qu="concurrent-requests"`}

	// Each request sends the next while it holds its place.
	var h http.Handler
	var responses []*httptest.ResponseRecorder
	h = mw.With(httpmw.Rule{Also: exportRule.Also, Cost: 2})(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		w := send(h, "GET /")
		responses = append(responses, w)
	}))
	expect(t, send(h, "GET /"), 200, append(untimed, "X-RateLimit-Remaining: 1", `RateLimit: "exports";r=1`)...)
	expect(t, responses[0], 429, append(untimed, "X-RateLimit-Remaining: 0", "Retry-After: 1")...)
	equal(t, "the message", strings.Contains(responses[0].Body.String(), "2 exports at a time. Try again in 1 second."), true)
}
