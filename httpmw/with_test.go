package httpmw_test

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// spent returns what a key has spent from each policy, as in "default=3 bulk=0".
func (g *rig) spent(key string) string {
	g.t.Helper()
	var all []string
	for _, p := range g.lim.Policies() {
		d, err := g.lim.Peek(g.t.Context(), pglimit.Request{Key: "key" + key, Policies: []string{p.Name}})
		testdb.Require(g.t, err)
		all = append(all, fmt.Sprintf("%s=%d", p.Name, d.Limit-d.Remaining))
	}
	return strings.Join(all, " ")
}

func panicOf(f func()) (err error) {
	defer func() { err, _ = recover().(error) }()
	f()
	return nil
}

func TestSameRulesGiveSameCountsOnEveryRouter(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 100), perMinute("bulk", 2), perMinute("events", 3))
	rules := map[string]httpmw.Rule{
		"/v1/{app}/export": {Tier: "bulk"},
		"/v1/{app}/events": {Also: []string{"events"}},
		"/v1/{app}/search": {Cost: 5},
		"/v1/{app}/health": {Exempt: true},
		"/v1/{app}/plain":  {},
	}
	serveMux := func(mw *httpmw.Middleware) http.Handler {
		mux := http.NewServeMux()
		for pattern, rule := range rules {
			mux.Handle("POST "+pattern, mw.With(rule)(http.HandlerFunc(ok)))
		}
		return mux
	}
	chiWith := func(mw *httpmw.Middleware, above ...func(http.Handler) http.Handler) http.Handler {
		r := chi.NewRouter()
		r.Use(above...)
		r.Route("/v1", func(r chi.Router) {
			for pattern, rule := range rules {
				r.With(mw.With(rule)).Post(strings.TrimPrefix(pattern, "/v1"), ok)
			}
		})
		return r
	}
	for name, build := range map[string]func(mw *httpmw.Middleware) http.Handler{
		"chi, Config.Rules": func(*httpmw.Middleware) http.Handler {
			var cfg httpmw.Config
			for pattern, rule := range rules {
				if rule.Pattern = pattern; !strings.HasSuffix(pattern, "plain") {
					cfg.Rules = append(cfg.Rules, rule)
				}
			}
			r := behind(g.middleware(cfg).Handler)
			for pattern := range rules {
				r.Post(pattern, ok)
			}
			return r
		},
		"chi, With alone":      func(mw *httpmw.Middleware) http.Handler { return chiWith(mw) },
		"chi, Handler in Use":  func(mw *httpmw.Middleware) http.Handler { return chiWith(mw, mw.Handler) },
		"chi, Handler around":  func(mw *httpmw.Middleware) http.Handler { return mw.Handler(chiWith(mw)) },
		"ServeMux, With alone": serveMux,
		"ServeMux, Handler":    func(mw *httpmw.Middleware) http.Handler { return mw.Handler(serveMux(mw)) },
		"ServeMux in ServeMux": func(mw *httpmw.Middleware) http.Handler {
			outer := http.NewServeMux()
			outer.Handle("/v1/", serveMux(mw))
			return mw.Handler(outer)
		},
		"chi in ServeMux": func(mw *httpmw.Middleware) http.Handler {
			outer := http.NewServeMux()
			outer.Handle("/v1/", chiWith(mw))
			return mw.Handler(outer)
		},
	} {
		t.Run(name, func(t *testing.T) {
			var log strings.Builder
			h := build(g.middleware(httpmw.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))}))
			for route, want := range map[string]int{"export": 2, "events": 3, "search": 4, "health": 4, "plain": 4} {
				equal(t, "admitted to "+route, admitted(t, 4, h, "POST /v1/sales/"+route, "X-Key: "+name), want)
			}
			equal(t, "spent", g.spent(name), "default=27 bulk=2 events=3")
			equal(t, "log", log.String(), "")
		})
	}
}

func TestOneMiddlewareOnRouterAndSubrouterSpendsOnce(t *testing.T) {
	t.Parallel()
	var identified int
	mw := newRig(t, perMinute("default", 4)).middleware(httpmw.Config{Identify: func(r *http.Request) (httpmw.Caller, error) {
		identified++
		return byHeader(r)
	}})
	r := chi.NewRouter()
	r.Use(mw.Handler)
	r.Mount("/v1", behind(mw.Handler))
	equal(t, "admitted", admitted(t, 6, r, "GET /v1/a"), 4)
	equal(t, "calls of Identify", identified, 6)
}

// Each case runs with the rules in Handler's sight, and hidden by another middleware.
func TestRulesAddUp(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50), perMinute("a", 50), perMinute("b", 50))
	type rules = []httpmw.Rule
	for name, c := range map[string]struct {
		rules        rules
		seen, unseen string
	}{
		"cost":            {rules{{Cost: 5}}, "default=5 a=0 b=0", ""},
		"also":            {rules{{Also: []string{"a", "default"}}}, "default=1 a=1 b=0", ""},
		"also and cost":   {rules{{Also: []string{"a"}, Cost: 3}}, "default=3 a=3 b=0", ""},
		"highest cost":    {rules{{Cost: 2}, {Cost: 7}, {Cost: 3, Also: []string{"b"}}}, "default=7 a=0 b=7", ""},
		"the same tier":   {rules{{Tier: "default", Cost: 2}}, "default=2 a=0 b=0", ""},
		"tier":            {rules{{Tier: "a", Cost: 2}}, "default=0 a=2 b=0", "default=1 a=2 b=0"},
		"two tiers":       {rules{{Tier: "a"}, {Tier: "b"}, {}}, "default=0 a=1 b=1", "default=1 a=1 b=1"},
		"tier kept":       {rules{{Tier: "a", Also: []string{"default"}, Cost: 2}}, "default=2 a=2 b=0", ""},
		"tier comes back": {rules{{Tier: "a"}, {Also: []string{"default"}, Cost: 3}}, "default=3 a=3 b=0", ""},
		"exempt":          {rules{{Exempt: true}}, "default=0 a=0 b=0", "default=1 a=0 b=0"},
		"exempt and not":  {rules{{Cost: 2}, {Exempt: true}}, "default=2 a=0 b=0", ""},
	} {
		t.Run(name, func(t *testing.T) {
			var log strings.Builder
			mw := g.middleware(httpmw.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
			seen, unseen := chi.Chain(mw.Handler), chi.Chain(mw.Handler)
			for _, rule := range c.rules {
				seen, unseen = append(seen, mw.With(rule)), append(unseen, middleware.NoCache, mw.With(rule))
			}
			expect(t, send(seen.HandlerFunc(ok), "GET /", "X-Key: seen "+name), 200)
			equal(t, "spent in sight", g.spent("seen "+name), c.seen)
			equal(t, "log", log.String(), "")

			expect(t, send(unseen.HandlerFunc(ok), "GET /", "X-Key: "+name), 200)
			if c.unseen == "" {
				c.unseen = c.seen
			} else {
				equal(t, "warnings", strings.Count(log.String(), "cannot see the rule"), 1)
			}
			equal(t, "spent out of sight", g.spent(name), c.unseen)
		})
	}
}

func TestWithOnASubrouterCoversIts404s(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 9), perMinute("bulk", 9))
	mw := g.middleware(httpmw.Config{})
	r := behind(mw.Handler)
	r.Route("/bulk", func(r chi.Router) {
		r.Use(mw.With(httpmw.Rule{Tier: "bulk"}))
		r.Get("/a", ok)
	})
	for request, status := range map[string]int{"GET /bulk/a": 200, "PUT /bulk/a": 405, "GET /bulk/b": 404} {
		expect(t, send(r, request), status)
	}
	equal(t, "spent", g.spent(""), "default=0 bulk=3")
}

func TestRequestsInsideABatchAreEachCounted(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50))
	mw := g.middleware(httpmw.Config{})
	cloned := func(r *http.Request) *http.Request {
		part := r.Clone(r.Context())
		part.URL.Path = "/part"
		return part
	}
	for name, c := range map[string]struct {
		above func(http.Handler) http.Handler
		part  func(*http.Request) *http.Request
	}{
		"new": {middleware.NoCache, func(r *http.Request) *http.Request {
			part, _ := http.NewRequestWithContext(r.Context(), http.MethodGet, "/part", nil)
			part.Header = r.Header
			return part
		}},
		"cloned":             {mw.Handler, cloned},
		"cloned, With alone": {middleware.NoCache, cloned},
	} {
		mux, limit := http.NewServeMux(), mw.With(httpmw.Rule{})
		h := c.above(mux)
		mux.Handle("/part", limit(http.HandlerFunc(ok)))
		mux.Handle("/batch", limit(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			for range 3 {
				h.ServeHTTP(httptest.NewRecorder(), c.part(r))
			}
		})))
		send(h, "GET /batch", "X-Key: "+name)
		equal(t, "spent with "+name+" requests", g.spent(name), "default=4")
	}
}

func TestARewrittenRequestSpendsOnce(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50))
	mw := g.middleware(httpmw.Config{})
	for name, rewrite := range map[string]func(http.Handler) http.Handler{
		"StripPrefix": middleware.StripPrefix("/old"),
		"PathRewrite": middleware.PathRewrite("/old", "/new"),
	} {
		send(chi.Chain(mw.Handler, rewrite, mw.With(httpmw.Rule{})).HandlerFunc(ok), "GET /old/path", "X-Key: "+name)
		equal(t, "spent behind "+name, g.spent(name), "default=1")
	}
}

func TestWithRefusesABadRule(t *testing.T) {
	t.Parallel()
	mw := newRig(t).middleware(httpmw.Config{})
	for want, rule := range map[string]httpmw.Rule{
		"With: fields Method and Pattern must be empty": {Pattern: "/a", Cost: 2},
		`With: field Tier names the policy "gold"`:      {Tier: "gold"},
		"With: field Cost is -1":                        {Cost: -1},
	} {
		expectError(t, panicOf(func() { mw.With(rule) }), want)
	}
}

func TestPatternsUnderServeMuxFailAtStartUp(t *testing.T) {
	t.Parallel()
	g := newRig(t)
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/{app}/export", ok)
	mw := g.middleware(httpmw.Config{Rules: []httpmw.Rule{{Pattern: "/v1/{app}/export", Cost: 2}}})
	expectError(t, panicOf(func() { mw.Handler(mux) }), "Middleware.With")
	expectError(t, mw.Check(mux), "Middleware.With")
	testdb.Require(t, g.middleware(httpmw.Config{}).Check(mux))

	r := chi.NewRouter()
	r.Use(mw.Handler)
	r.Mount("/v1", mux)
	expectError(t, mw.Check(r), "the handler on /v1/* is not a chi router, so wrap a route inside it in Middleware.With")

	// A ServeMux that is one route of a chi router is no mistake.
	mw = g.middleware(httpmw.Config{Rules: []httpmw.Rule{{Pattern: "/v1/*", Cost: 7}}})
	r = chi.NewRouter()
	r.With(mw.Handler).Handle("/v1/*", mux)
	expect(t, send(r, "POST /v1/sales/export"), 200, "X-RateLimit-Remaining: 593")
}

// A hostRouter chooses a router by host. It implements chi.Routes through its
// default host, and so panics if it has none.
type hostRouter map[string]chi.Router

func (h hostRouter) ServeHTTP(w http.ResponseWriter, r *http.Request) { h[r.Host].ServeHTTP(w, r) }
func (h hostRouter) Routes() []chi.Route                              { return h[""].Routes() }
func (h hostRouter) Middlewares() chi.Middlewares                     { return h[""].Middlewares() }
func (h hostRouter) Match(c *chi.Context, method, path string) bool {
	return h[""].Match(c, method, path)
}
func (h hostRouter) Find(c *chi.Context, method, path string) string {
	return h[""].Find(c, method, path)
}

func TestPatternsHoldInAChiRouterOnAnExactPathOfAServeMux(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50))
	r, mux := chi.NewRouter(), http.NewServeMux()
	r.Post("/export", ok)
	mux.Handle("/export", r)
	h := g.middleware(httpmw.Config{Rules: []httpmw.Rule{{Method: "POST", Pattern: "/export", Cost: 5}}}).Handler(mux)
	expect(t, send(h, "POST /export"), 200)
	equal(t, "spent", g.spent(""), "default=5")
}

func TestRouterWhoseRoutesPanic(t *testing.T) {
	t.Parallel()
	g := newRig(t)
	mw := g.middleware(httpmw.Config{})
	api := chi.NewRouter()
	api.With(mw.With(httpmw.Rule{Cost: 10})).Get("/export", ok)
	hosts := hostRouter{"example.com": api}
	r := chi.NewRouter()
	r.Use(mw.Handler)
	r.Mount("/", hosts)
	testdb.Require(t, mw.Check(r))
	expect(t, send(r, "GET /export"), 200, "X-RateLimit-Remaining: 590")
	expectUnlimited(t, send(r, "OPTIONS /export", origin, asks), 204)

	withPatterns := g.middleware(httpmw.Config{Rules: []httpmw.Rule{{Pattern: "/export", Cost: 10}}})
	expectError(t, withPatterns.Check(r), "Middleware.With")
	expectError(t, withPatterns.Check(hosts), "Middleware.With")
}
