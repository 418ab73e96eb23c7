package httpmw_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestRenamedAndHiddenHeaders(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 1))
	renamed := g.middleware(httpmw.Config{Headers: &httpmw.Headers{Remaining: "x-left", ResetAfter: "RateLimit-Reset"}})
	for _, status := range []int{200, 429} {
		expect(t, send(behind(renamed.Handler), "GET /"), status,
			"X-Left: 0", "RateLimit-Reset: 60", "X-RateLimit-Limit: ", "X-RateLimit-Remaining: ", "X-RateLimit-Reset: ")
	}
	equal(t, "HeaderNames has the new name", slices.Contains(renamed.HeaderNames(), "X-Left"), true)
	equal(t, "HeaderNames has X-Should-Retry", slices.Contains(httpmw.HeaderNames(), "X-Should-Retry"), true)

	hidden := behind(g.middleware(httpmw.Config{Headers: &httpmw.Headers{}}).Handler)
	expectUnlimited(t, send(hidden, "GET /", "X-Key: 2"), 200)
	expect(t, send(hidden, "GET /", "X-Key: 2"), 429, "Retry-After: 60", "X-RateLimit-Limit: ", "X-RateLimit-Remaining: ")

	onlyIETF := behind(g.middleware(httpmw.Config{Headers: &httpmw.Headers{}, IETFHeaders: true}).Handler)
	expect(t, send(onlyIETF, "GET /", "X-Key: 3"), 200, `RateLimit: "default";r=0;t=60`, "X-RateLimit-Limit: ")
}

func TestStackedLimitersThatHideWhatRemainsShowTheTightest(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("wide", 100), perMinute("tight", 5))
	tier := func(name string) func(http.Handler) http.Handler {
		return g.middleware(httpmw.Config{Tier: httpmw.OneTier(name), Headers: &httpmw.Headers{Limit: "X-Limit"}}).Handler
	}
	expect(t, send(behind(tier("wide"), tier("tight")), "GET /"), 200, "X-Limit: 5")
	expect(t, send(behind(tier("tight"), tier("wide")), "GET /"), 200, "X-Limit: 5")
}

func TestInnerDenialShowsEvenWithMoreRemaining(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 2), perMinute("heavy", 9))
	r := behind(g.middleware(httpmw.Config{}).Handler, g.middleware(httpmw.Config{}).With(httpmw.Rule{Tier: "heavy", Cost: 5}))
	expect(t, send(r, "GET /"), 200, "X-RateLimit-Limit: 2")
	expect(t, send(r, "GET /"), 429, "X-RateLimit-Limit: 9", "X-RateLimit-Remaining: 4")
}

func TestHandlerMayDeleteAHeader(t *testing.T) {
	t.Parallel()
	r := behind(newRig(t).middleware(httpmw.Config{}).Handler)
	r.Get("/", func(w http.ResponseWriter, _ *http.Request) { w.Header().Del("X-RateLimit-Remaining") })
	expect(t, send(r, "GET /"), 200, "X-RateLimit-Limit: 600", "X-RateLimit-Remaining: ")
}

func TestPolicyFieldListsEveryEnforcedPolicy(t *testing.T) {
	t.Parallel()
	shadow := perMinute("shadow", 1)
	shadow.Shadow = true
	g := newRig(t, perMinute("default", 9), pglimit.Policy{Name: "hourly", Limit: 1, Window: time.Hour}, perMinute("other", 50), shadow)
	mw := g.middleware(httpmw.Config{IETFHeaders: true, Also: []string{"shadow", "hourly", "default"}})
	const both = `RateLimit-Policy: "default";q=9;w=60, "hourly";q=1;w=3600`
	for _, status := range []int{200, 429, 429} {
		expect(t, send(behind(mw.Handler), "GET /"), status, `RateLimit: "hourly";r=0;t=3600`, both)
	}

	other := g.middleware(httpmw.Config{IETFHeaders: true, Tier: httpmw.OneTier("other")})
	for key, r := range map[string]http.Handler{"a": behind(mw.Handler, other.Handler), "b": behind(other.Handler, mw.Handler)} {
		expect(t, send(r, "GET /", "X-Key: "+key), 200, `RateLimit: "hourly";r=0;t=3600`, both+`, "other";q=50;w=60`)
	}
}

func TestProxiedResponseShowsOneLimit(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 10))
	ours := []string{
		"X-RateLimit-Limit: 10", "X-RateLimit-Remaining: 9", "X-RateLimit-Window: 60", `RateLimit: "default";r=9;t=60`,
	}
	for name, c := range map[string]struct {
		status         int
		upstream, want []string
	}{
		"no limit": {200, nil, ours},
		"looser":   {200, []string{"X-RateLimit-Limit: 99", "X-RateLimit-Remaining: 50"}, ours},
		"garbled":  {200, []string{"X-RateLimit-Limit: 99", "X-RateLimit-Remaining: NaN", "RateLimit: ;;"}, ours},
		"tighter": {200, []string{"X-RateLimit-Limit: 10", "X-RateLimit-Remaining: 3.0"},
			[]string{"X-RateLimit-Limit: 10", "X-RateLimit-Remaining: 3.0", "X-RateLimit-Window: ", "RateLimit: "}},
		"two of its own": {200, []string{"X-RateLimit-Limit: 7", "X-RateLimit-Remaining: 6", "X-RateLimit-Limit: 8", "X-RateLimit-Remaining: 2"},
			[]string{"X-RateLimit-Limit: 8", "X-RateLimit-Remaining: 2"}},
		"denied": {429, []string{"X-RateLimit-Limit: 99", "X-RateLimit-Remaining: 50"},
			[]string{"X-RateLimit-Limit: 99", "X-RateLimit-Remaining: 50"}},
		"looser, IETF": {200, []string{`RateLimit: "up";r=50;t=5`, `RateLimit-Policy: "up";q=99;w=5, "default";q=70;w=5`},
			append(ours[:4:4], `RateLimit-Policy: "default";q=10;w=60, "up";q=99;w=5`)},
		"tighter, IETF": {200, []string{`RateLimit: "day";r=70;t=9, "up";r=1;t=5`, `RateLimit-Policy: "up";q=99;w=5`},
			[]string{`RateLimit: "up";r=1;t=5`, `RateLimit-Policy: "up";q=99;w=5, "default";q=10;w=60`, "X-RateLimit-Remaining: "}},
	} {
		t.Run(name, func(t *testing.T) {
			upstream, err := url.Parse(listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body) // This sends the 100 Continue.
				if r.URL.Path == "/hints" {
					w.WriteHeader(http.StatusEarlyHints)
				}
				for _, header := range c.upstream {
					name, value, _ := strings.Cut(header, ": ")
					w.Header().Add(name, value)
				}
				w.WriteHeader(c.status)
			}), false).URL)
			testdb.Require(t, err)
			h := g.middleware(httpmw.Config{IETFHeaders: true}).Handler(httputil.NewSingleHostReverseProxy(upstream))
			server := listen(t, h, false)
			expect(t, fetch(t, server, "GET /", "", "X-Key: 1"+name), c.status, c.want...)
			expect(t, fetch(t, server, "POST /", "body", "Expect: 100-continue", "X-Key: 2"+name), c.status, c.want...)
			expect(t, fetch(t, listen(t, h, true), "GET /hints", "", "X-Key: 3"+name), c.status, c.want...)
		})
	}
}

// The inner limit is not shown, but has the same window as the one that is.
func TestAnUpstreamBehindStackedLimitersKeepsAllItsHeaders(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 5), perMinute("loose", 50))
	outer, inner := g.middleware(httpmw.Config{}), g.middleware(httpmw.Config{Tier: httpmw.OneTier("loose")})
	h := outer.Handler(inner.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Add("X-RateLimit-Limit", "9")
		w.Header().Add("X-RateLimit-Remaining", "1")
		w.Header().Add("X-RateLimit-Reset", "1893502800")
		w.Header().Add("X-RateLimit-Window", "3600")
	})))
	expect(t, send(h, "GET /"), 200,
		"X-RateLimit-Limit: 9", "X-RateLimit-Remaining: 1", "X-RateLimit-Reset: 1893502800", "X-RateLimit-Window: 3600")
}

func TestProxiedUpgradeShowsOneLimit(t *testing.T) {
	t.Parallel()
	upstream, err := url.Parse(listen(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: chat\r\nX-RateLimit-Remaining: 3\r\n\r\nhello")
	}), false).URL)
	testdb.Require(t, err)
	server := listen(t, newRig(t).middleware(httpmw.Config{}).Handler(httputil.NewSingleHostReverseProxy(upstream)), false)
	w := fetch(t, server, "GET /", "", "Connection: Upgrade", "Upgrade: chat")
	expect(t, w, 101, "X-RateLimit-Remaining: 3", "X-RateLimit-Limit: ")
	equal(t, "stream", w.Body.String(), "hello")
}

func TestAddedLimitIsReconciledHoweverTheResponseStarts(t *testing.T) {
	t.Parallel()
	mw := newRig(t).middleware(httpmw.Config{})
	for name, begin := range map[string]func(http.ResponseWriter){
		"Write":       func(w http.ResponseWriter) { _, _ = w.Write(nil) },
		"WriteString": func(w http.ResponseWriter) { _, _ = io.WriteString(w, "a") },
		"ReadFrom":    func(w http.ResponseWriter) { _, _ = io.CopyN(w, strings.NewReader("a"), 1) },
		"Flush":       func(w http.ResponseWriter) { _ = http.NewResponseController(w).Flush() },
		"returning":   func(http.ResponseWriter) {},
	} {
		t.Run(name, func(t *testing.T) {
			w := httptest.NewRecorder()
			mw.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Add("X-RateLimit-Remaining", "3")
				begin(w)
			})).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
			expect(t, w, 200, "X-RateLimit-Remaining: 3")
		})
	}
}
