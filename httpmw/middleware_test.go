package httpmw_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dunglas/httpsfv"
	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/pglimit"
)

func TestHeadersAreOnEveryResponse(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 4))
	r := chi.NewRouter()
	r.Use(g.middleware(httpmw.Config{}).Handler)
	r.Get("/", ok)
	r.Get("/broken", func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "no", http.StatusBadGateway) })

	reset := fmt.Sprint("X-RateLimit-Reset: ", time.Date(2030, 1, 1, 12, 1, 41, 0, time.UTC).Unix())
	for i, c := range []struct {
		request string
		status  int
	}{{"GET /", 200}, {"GET /missing", 404}, {"PUT /", 405}, {"GET /broken", 502}} {
		expect(t, send(r, c.request), c.status, "X-RateLimit-Limit: 4", fmt.Sprint("X-RateLimit-Remaining: ", 3-i),
			reset, "X-RateLimit-Window: 60", "Retry-After: ", "RateLimit: ", "X-RateLimit-Burst-Remaining: ")
	}

	g.clock.Advance(45 * time.Second)
	expect(t, send(r, "GET /"), 429, "X-RateLimit-Limit: 4", "X-RateLimit-Remaining: 0", reset,
		"X-RateLimit-Window: 60", "Retry-After: 15", "Cache-Control: no-store")
}

func TestRetryAfterRoundsUpAndHolds(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 1))
	r := behind(g.middleware(httpmw.Config{}).Handler)
	send(r, "GET /")
	g.clock.Advance(59800 * time.Millisecond)
	expect(t, send(r, "GET /"), 429, "Retry-After: 1")

	g.clock.Advance(time.Second)
	time.Sleep(time.Second)
	expect(t, send(r, "GET /"), 200)
}

func TestConcurrentRequestsEachGetTheirOwnHeaders(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50))
	r := behind(g.middleware(httpmw.Config{Rules: []httpmw.Rule{{Pattern: "/*", Cost: 2}}}).Handler, middleware.URLFormat)
	var wg sync.WaitGroup
	responses := make([]*httptest.ResponseRecorder, 100)
	for i := range responses {
		wg.Go(func() { responses[i] = send(r, "GET /a.json") })
	}
	wg.Wait()

	remaining := map[string]int{}
	for _, w := range responses {
		if w.Code == http.StatusOK {
			remaining[w.Header().Get("X-RateLimit-Remaining")]++
		}
	}
	equal(t, "distinct values", len(remaining), 25)
	for n := 0; n < 50; n += 2 {
		equal(t, fmt.Sprint("responses with remaining ", n), remaining[fmt.Sprint(n)], 1)
	}
}

func TestStuckHandlerHoldsNobodyUp(t *testing.T) {
	t.Parallel()
	r := behind(newRig(t).middleware(httpmw.Config{}).Handler)
	entered, release := make(chan struct{}), make(chan struct{})
	r.Get("/stuck", func(http.ResponseWriter, *http.Request) { close(entered); <-release })
	var wg sync.WaitGroup
	wg.Go(func() { send(r, "GET /stuck") })
	<-entered
	expect(t, send(r, "GET /"), 200, "X-RateLimit-Remaining: 598")
	expect(t, send(r, "GET /", "X-Key: other"), 200, "X-RateLimit-Remaining: 599")
	close(release)
	wg.Wait()
}

func TestTiersAndRules(t *testing.T) {
	t.Parallel()
	events := perMinute("events", 12)
	events.Per = pglimit.PerWorkspace
	g := newRig(t, append(httpmw.TierPolicies(), events)...)
	mw := g.middleware(httpmw.Config{Tier: httpmw.MethodTier, Rules: []httpmw.Rule{
		{Method: "POST", Pattern: "/v1/{app}/export", Tier: httpmw.TierBulk},
		{Method: "POST", Pattern: "/v1/office/events", Also: []string{"events"}},
		{Method: "POST", Pattern: "/v1/{app}/import", Cost: 25},
		{Pattern: "/healthz", Exempt: true},
	}})
	r := behind(mw.Handler)
	r.Get("/healthz", ok)
	r.Post("/v1/office/events", ok)
	r.Route("/v1/{app}", func(r chi.Router) {
		r.HandleFunc("/export", ok)
		r.Post("/import", ok)
	})
	if err := mw.Check(r); err != nil {
		t.Fatal(err)
	}

	for method, limit := range map[string]int{
		"GET": 1000, "HEAD": 1000, "OPTIONS": 1000, "QUERY": 1000, "POST": 300, "PUT": 300, "PATCH": 300, "DELETE": 60,
	} {
		expect(t, send(r, method+" /", "X-Key: "+method), 200, fmt.Sprint("X-RateLimit-Limit: ", limit))
	}
	equal(t, "exports", admitted(t, 15, r, "POST /v1/sales/export"), 10)
	equal(t, "exports in another app", admitted(t, 15, r, "POST /v1/people/export", "X-App: people"), 10)
	expect(t, send(r, "GET /v1/sales/export"), 200, "X-RateLimit-Limit: 1000")
	equal(t, "events", admitted(t, 20, r, "POST /v1/office/events"), 12)
	equal(t, "events of another key", admitted(t, 1, r, "POST /v1/office/events", "X-Key: 2"), 0)
	expect(t, send(r, "POST /v1/sales/import"), 200, "X-RateLimit-Limit: 300", fmt.Sprint("X-RateLimit-Remaining: ", 300-12-25))
	expectUnlimited(t, send(r, "GET /healthz"), 200)
}

func TestAlsoAddsToEveryTier(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 9), perMinute("a", 8), perMinute("b", 7), perMinute("c", 6), perMinute("ceiling", 3))
	r := behind(g.middleware(httpmw.Config{
		Also:  []string{"ceiling"},
		Rules: []httpmw.Rule{{Pattern: "/many", Tier: "a", Also: []string{"b", "c", "default"}}},
	}).Handler)
	r.Get("/many", ok)
	equal(t, "admitted with a rule", admitted(t, 2, r, "GET /many"), 2)
	equal(t, "admitted without", admitted(t, 2, r, "GET /"), 1)
}

func TestBurstShowsInHeaders(t *testing.T) {
	t.Parallel()
	policy := perMinute("default", 2)
	policy.Burst = pglimit.Burst{Factor: 2, For: 10 * time.Second}
	r := behind(newRig(t, policy).middleware(httpmw.Config{}).Handler)
	admitted(t, 2, r, "GET /")
	expect(t, send(r, "GET /"), 200, "X-RateLimit-Remaining: 0", "X-RateLimit-Burst-Remaining: 1")
	expect(t, send(r, "GET /"), 200, "X-RateLimit-Remaining: 0", "X-RateLimit-Burst-Remaining: 0")
	expect(t, send(r, "GET /"), 429, "X-RateLimit-Remaining: 0", "X-RateLimit-Burst-Remaining: ")
}

func TestShadowShowsOnlyInTheContext(t *testing.T) {
	t.Parallel()
	policy := perMinute("default", 1)
	policy.Shadow = true
	r := behind(newRig(t, policy).middleware(httpmw.Config{IETFHeaders: true}).Handler)
	var d pglimit.Decision
	r.Get("/", func(_ http.ResponseWriter, r *http.Request) { d, _ = httpmw.FromContext(r.Context()) })
	expectUnlimited(t, send(r, "GET /"), 200)
	expectUnlimited(t, send(r, "GET /"), 200)
	equal(t, "ShadowDenied", d.ShadowDenied, "default")
}

func TestExemptCallerIsNotCounted(t *testing.T) {
	t.Parallel()
	r := behind(newRig(t, perMinute("default", 1)).middleware(httpmw.Config{
		Identify: func(r *http.Request) (httpmw.Caller, error) {
			return httpmw.Caller{Key: "k", Exempt: r.URL.Path == "/session"}, nil
		},
	}).Handler)
	r.Get("/session", func(_ http.ResponseWriter, r *http.Request) {
		_, counted := httpmw.FromContext(r.Context())
		equal(t, "counted", counted, false)
	})
	expectUnlimited(t, send(r, "GET /session"), 200)
	equal(t, "admitted by key", admitted(t, 2, r, "GET /"), 1)
	expectUnlimited(t, send(r, "GET /session"), 200)
}

func TestIETFFieldsAreStructured(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("office.events", 1))
	r := behind(g.middleware(httpmw.Config{Tier: httpmw.OneTier("office.events"), IETFHeaders: true}).Handler)
	expect(t, send(r, "GET /"), 200, `RateLimit: "office.events";r=0;t=60`, `RateLimit-Policy: "office.events";q=1;w=60`)
	g.clock.Advance(14500 * time.Millisecond)
	w := send(r, "GET /")
	expect(t, w, 429, `RateLimit: "office.events";r=0;t=46`, "Retry-After: 46")
	for name, values := range w.Header() {
		if strings.Contains(name, "Ratelimit") && !slices.Contains(httpmw.HeaderNames(), name) {
			t.Errorf("HeaderNames lacks %s", name)
		}
		if _, err := httpsfv.UnmarshalList(values); strings.HasPrefix(name, "Ratelimit") && err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestStackedLimitersShowTheTightest(t *testing.T) {
	t.Parallel()
	shadow := perMinute("shadow", 1)
	shadow.Shadow = true
	g := newRig(t, perMinute("wide", 100), perMinute("tight", 2), shadow)
	tier := func(name string) func(http.Handler) http.Handler {
		return g.middleware(httpmw.Config{Tier: httpmw.OneTier(name), IETFHeaders: name == "wide"}).Handler
	}
	buffered := func(next http.Handler) http.Handler { return http.TimeoutHandler(next, time.Minute, "") }
	for name, stack := range map[string]chi.Middlewares{
		"tight last":    {tier("wide"), tier("tight")},
		"tight first":   {tier("tight"), tier("wide")},
		"among shadows": {tier("shadow"), tier("tight"), tier("shadow")},
		"with a buffer": {tier("tight"), buffered, tier("wide")},
	} {
		t.Run(name, func(t *testing.T) {
			r := behind(stack...)
			r.Get("/", func(_ http.ResponseWriter, r *http.Request) {
				d, _ := httpmw.FromContext(r.Context())
				equal(t, "policy in the context", d.Policy, "tight")
			})
			key := "X-Key: " + name
			expect(t, send(r, "GET /", key), 200, "X-RateLimit-Limit: 2", "X-RateLimit-Remaining: 1", "RateLimit: ")
			send(r, "GET /", key)
			expect(t, send(r, "GET /", key), 429, "X-RateLimit-Limit: 2", "X-RateLimit-Remaining: 0", "RateLimit: ")
		})
	}
}

func TestAdmitKeepsTheTightestHeaders(t *testing.T) {
	t.Parallel()
	hourly := pglimit.Policy{Name: "hourly", Limit: 2, Window: time.Hour}
	mw := newRig(t, perMinute("default", 100), perMinute("tight", 2), hourly).middleware(httpmw.Config{})
	login := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for _, policy := range []string{"tight", "hourly", "default"} {
			if !mw.Admit(w, r, pglimit.Request{Key: "ada", Policies: []string{policy}}) {
				return
			}
		}
		ok(w, r)
	})
	expect(t, send(login, "POST /"), 200, "X-RateLimit-Limit: 2", "X-RateLimit-Remaining: 1", "X-RateLimit-Window: 3600")
	send(login, "POST /")
	expect(t, send(login, "POST /"), 429, "X-RateLimit-Window: 60", "Retry-After: 60")
}

func TestByAddress(t *testing.T) {
	t.Parallel()
	for addr, key := range map[string]string{
		"192.0.2.7":                            "ip:192.0.2.7",
		"::ffff:192.0.2.7":                     "ip:192.0.2.7",
		"2001:db8:0:1:a:b:c:d":                 "ip:2001:db8:0:1::/64",
		"fe80::1%eth0":                         "ip:fe80::/64",
		"::1":                                  "ip:::/64",
		"2002:c000:207:1::1":                   "ip:192.0.2.7",
		"2002:c000:207:ffff::2%eth0":           "ip:192.0.2.7",
		"2001:0:4136:e378:8000:63bf:3fff:fdf8": "ip:192.0.2.7",
		"64:ff9b::192.0.2.7":                   "ip:192.0.2.7",
		"::ffff:0:192.0.2.7":                   "ip:192.0.2.7",
		"::192.0.2.7":                          "ip:192.0.2.7",
		"64:ff9b:1::192.0.2.7":                 "ip:64:ff9b:1::c000:207",
	} {
		equal(t, addr, httpmw.ByAddress(netip.MustParseAddr(addr)).Key, key)
	}
	equal(t, "the zero address", httpmw.ByAddress(netip.Addr{}).Key, "")
}

func TestForwardedForDoesNotChangeTheAddress(t *testing.T) {
	t.Parallel()
	mw := newRig(t, perMinute("default", 2)).middleware(httpmw.Config{Identify: func(r *http.Request) (httpmw.Caller, error) {
		return httpmw.ByAddress(middleware.GetClientIPAddr(r.Context())), nil
	}})
	r := behind(middleware.ClientIPFromRemoteAddr, mw.Handler)
	for i, status := range []int{200, 200, 429} {
		expect(t, send(r, "GET /", fmt.Sprint("X-Forwarded-For: 198.51.100.", i)), status)
	}
}
