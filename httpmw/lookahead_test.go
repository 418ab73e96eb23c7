package httpmw

import (
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
	"pgregory.net/rapid"

	"github.com/pglimit/pglimit/pglimit"
)

// A trace shows which rule a request was charged under and which route served
// it. A rule's Cost and its route's number are the same when all is well.
type trace struct {
	mw              *Middleware
	charged, served int
}

func newTrace(t rapid.TB, rules []Rule) *trace {
	tr := new(trace)
	mw, err := newMiddleware(func(_ context.Context, req pglimit.Request) (*pglimit.Reservation, error) {
		tr.charged = req.Cost
		return &pglimit.Reservation{Decision: pglimit.Decision{Allowed: true}}, nil
	}, []pglimit.Policy{{Name: pglimit.DefaultPolicy}}, Config{
		Identify: func(*http.Request) (Caller, error) { return Caller{Key: "k"}, nil },
		Rules:    rules,
		Logger:   slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	tr.mw = mw
	return tr
}

func (tr *trace) route(number int) http.HandlerFunc {
	return func(http.ResponseWriter, *http.Request) { tr.served = number }
}

func (tr *trace) send(h http.Handler, request string) {
	tr.charged, tr.served = 0, 0
	method, target, _ := strings.Cut(request, " ")
	h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(method, target, nil))
}

// expect sends each request, and wants the route and rule of the given number.
func (tr *trace) expect(t *testing.T, h http.Handler, want map[string]int) {
	t.Helper()
	for request, number := range want {
		if tr.send(h, request); tr.served != number || tr.charged != number {
			t.Errorf("%s: served by route %d and charged under rule %d, want %d", request, tr.served, tr.charged, number)
		}
	}
}

func TestRulesHoldOnEitherSideOfRewriters(t *testing.T) {
	for name, c := range map[string]struct {
		rewriter func(http.Handler) http.Handler
		want     map[string]int
	}{
		"CleanPath": {middleware.CleanPath, map[string]int{
			"GET //v1/x/../sales//export/": 1, "GET /v1/a%2Fb/./export": 1, "GET /v1/sales/export/..": 0,
		}},
		"StripSlashes": {middleware.StripSlashes, map[string]int{
			"GET /v1/sales/export/": 1, "GET /v1/sales/%65xport/": 1, "GET /v1/sales/export//": 0,
		}},
		"URLFormat": {middleware.URLFormat, map[string]int{
			"GET /v1/sales/export.csv": 1, "GET /v1/sales/export%2Ecsv": 1, "GET /v1/sales/export.csv.gz": 2,
		}},
		"GetHead": {middleware.GetHead, map[string]int{
			"HEAD /v1/sales/export": 1, "GET /v1/sales/%65xport": 2, "GET /v1/sales%2Fexport": 0,
		}},
	} {
		for _, side := range []string{"before", "after"} {
			t.Run(name+" "+side, func(t *testing.T) {
				tr := newTrace(t, []Rule{
					{Method: "GET", Pattern: "/v1/{app}/export", Cost: 1},
					{Method: "GET", Pattern: "/v1/{app}/{name}", Cost: 2},
				})
				stack := chi.Middlewares{c.rewriter, tr.mw.Handler}
				if side == "after" {
					slices.Reverse(stack)
				}
				r := chi.NewRouter()
				r.Use(stack...)
				r.Route("/v1/{app}", func(r chi.Router) {
					r.Get("/export", tr.route(1))
					r.Get("/{name}", tr.route(2))
				})
				tr.expect(t, r, c.want)
			})
		}
	}
}

func TestRulesFollowTheApplicationsOwnRewriting(t *testing.T) {
	tr := newTrace(t, []Rule{{Method: "DELETE", Pattern: "/export", Cost: 1}})
	r := chi.NewRouter()
	r.Use(middleware.StripPrefix("/api"), func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			rctx := chi.RouteContext(r.Context())
			rctx.RoutePath, rctx.RouteMethod = strings.ToLower(r.URL.Path), r.URL.Query().Get("method")
			if tier := MethodTier(r); tier != TierDestructive {
				t.Errorf("MethodTier = %q for a request that is routed as a DELETE", tier)
			}
			next.ServeHTTP(w, r)
		})
	}, tr.mw.Handler, middleware.StripSlashes)
	r.Delete("/export", tr.route(1))
	tr.expect(t, r, map[string]int{"POST /api/EXPORT/?method=DELETE": 1})
}

func TestRuleForAMethodBeatsRuleForAny(t *testing.T) {
	tr := newTrace(t, []Rule{{Method: " post ", Pattern: " /a/ ", Cost: 1}, {Pattern: "/a", Cost: 2}})
	r := chi.NewRouter()
	r.Use(tr.mw.Handler)
	r.Handle("/a", tr.route(2))
	r.Post("/a", tr.route(1))
	tr.expect(t, r, map[string]int{"POST /a": 1, "GET /a": 2, "PUT /a": 2, "BREW /a": 0})
}

func TestPatternsStartAtTheCheckedRouter(t *testing.T) {
	mount := func(pattern string, h http.Handler) chi.Router {
		r := chi.NewRouter()
		r.Mount(pattern, h)
		return r
	}
	for name, c := range map[string]struct {
		inside bool
		serve  func(api chi.Router, mw *Middleware) http.Handler
	}{
		"mounted": {true, func(api chi.Router, _ *Middleware) http.Handler { return mount("/api", api) }},
		"mounted behind a handler": {true, func(api chi.Router, _ *Middleware) http.Handler {
			return mount("/api", middleware.NoCache(api))
		}},
		"mounted behind ours": {false, func(api chi.Router, mw *Middleware) http.Handler { return mount("/api", mw.Handler(api)) }},
		"wrapped outside chi": {false, func(api chi.Router, mw *Middleware) http.Handler {
			return http.StripPrefix("/api", mw.Handler(middleware.NoCache(api)))
		}},
		"limited from above": {false, func(api chi.Router, mw *Middleware) http.Handler {
			r := chi.NewRouter()
			r.Use(mw.Handler)
			r.Mount("/api", api)
			return r
		}},
	} {
		t.Run(name, func(t *testing.T) {
			tr := newTrace(t, []Rule{{Pattern: "/export", Cost: 1}, {Pattern: "/", Cost: 2}})
			api := chi.NewRouter()
			if c.inside {
				api.Use(tr.mw.Handler)
			}
			api.Use(middleware.StripSlashes)
			api.Get("/export", tr.route(1))
			api.Get("/", tr.route(2))
			if err := tr.mw.Check(api); err != nil {
				t.Fatal(err)
			}
			tr.expect(t, c.serve(api, tr.mw), map[string]int{
				"GET /api/export": 1, "GET /api/export/": 1, "GET /api": 2, "GET /api/other": 0,
			})
		})
	}
}

// A layout is a random router, before it is built.
type layout struct {
	stack     chi.Middlewares
	at        int // where in stack our Handler goes, if it goes here
	endpoints []layoutEndpoint
	mounts    []layoutMount
}

type layoutEndpoint struct {
	method, pattern string
	number          int
}

type layoutMount struct {
	pattern string
	inline  chi.Middlewares
	sub     *layout
}

// drawLayout also gives each new endpoint a rule.
func drawLayout(t *rapid.T, prefix string, depth int, rules *[]Rule) *layout {
	stacks := rapid.SliceOfN(rapid.SampledFrom(append(slices.Clone(rewriters), middleware.NoCache)), 0, 3)
	l := &layout{stack: stacks.Draw(t, "stack")}
	l.at = rapid.IntRange(0, len(l.stack)).Draw(t, "at")
	for range rapid.IntRange(1, 5).Draw(t, "endpoints") {
		e := layoutEndpoint{
			method:  rapid.SampledFrom([]string{"GET", "GET", "POST", "HEAD"}).Draw(t, "method"),
			pattern: rapid.SampledFrom([]string{"/", "/a", "/a/", "/b", "/a.x", "/{p}", "/{p}/b", "/a/{n:[0-9]+}", "/b/*", "/m"}).Draw(t, "pattern"),
		}
		rule := Rule{Method: e.method, Pattern: prefix + e.pattern, Cost: len(*rules) + 1}
		if i := slices.IndexFunc(*rules, func(r Rule) bool { return r.endpoint() == rule.endpoint() }); i >= 0 {
			rule = (*rules)[i]
		} else {
			*rules = append(*rules, rule)
		}
		e.number = rule.Cost
		l.endpoints = append(l.endpoints, e)
	}
	for _, pattern := range []string{"/m", "/n/{app}", "/t/"} {
		if depth < 2 && rapid.Bool().Draw(t, "mount") {
			l.mounts = append(l.mounts, layoutMount{
				pattern, stacks.Draw(t, "inline"), drawLayout(t, prefix+strings.TrimSuffix(pattern, "/"), depth+1, rules),
			})
		}
	}
	return l
}

// build puts ours once on the way to each endpoint, unless it is nil.
func (l *layout) build(t *rapid.T, tr *trace, ours func(http.Handler) http.Handler) chi.Router {
	r := chi.NewRouter()
	stack := l.stack
	if ours != nil && rapid.Bool().Draw(t, "in the stack") {
		stack, ours = slices.Insert(slices.Clone(stack), l.at, ours), nil
	}
	r.Use(stack...)
	for _, m := range l.mounts {
		if ours != nil && rapid.Bool().Draw(t, "on the mount") {
			at := 0 // where it must be if it is wrapped, and so cannot be found among the others
			if sameCode(ours, tr.mw.Handler) {
				at = rapid.IntRange(0, len(m.inline)).Draw(t, "inline at")
			}
			r.With(slices.Insert(slices.Clone(m.inline), at, ours)...).Mount(m.pattern, m.sub.build(t, tr, nil))
		} else {
			r.With(m.inline...).Mount(m.pattern, m.sub.build(t, tr, ours))
		}
	}
	for _, e := range l.endpoints {
		on := chi.Router(r)
		if ours != nil {
			on = r.With(ours)
		}
		on.Method(e.method, e.pattern, tr.route(e.number))
	}
	return r
}

// drawRequest aims at a rule's route, and often misspells the path.
func drawRequest(t *rapid.T, rules []Rule) string {
	rule := rapid.SampledFrom(rules).Draw(t, "aim")
	path := strings.NewReplacer("{p}", "p", "{app}", "q", "{n:[0-9]+}", "7", "*", "r/s").Replace(rule.Pattern)
	for range rapid.IntRange(0, 2).Draw(t, "misspellings") {
		path += rapid.SampledFrom([]string{"", "", "/", ".x", "/.", "/z/..", "%2F", "%2Ex"}).Draw(t, "suffix")
		edit := rapid.SampledFrom([][2]string{{}, {}, {}, {"/", "//"}, {"a", "%61"}, {"q", "q%2Fq"}, {"/b", "//b"}}).Draw(t, "edit")
		path = strings.Replace(path, edit[0], edit[1], 1)
	}
	return rapid.SampledFrom([]string{rule.Method, rule.Method, "HEAD"}).Draw(t, "method") + " " + path
}

// chi itself is the oracle: in any tree of routers, wherever our Handler stands,
// a request is charged under the rule of the route that goes on to serve it.
func TestRuleIsThatOfTheServedRoute(t *testing.T) {
	var served int
	rapid.Check(t, func(t *rapid.T) {
		var rules []Rule
		l := drawLayout(t, "", 0, &rules)
		tr := newTrace(t, rules)
		ours := tr.mw.Handler
		if rapid.Bool().Draw(t, "wrapped") {
			ours = middleware.Maybe(ours, func(*http.Request) bool { return true })
		}
		r := l.build(t, tr, ours)
		if err := tr.mw.Check(r); err != nil {
			t.Fatal(err)
		}
		for range 60 {
			request := drawRequest(t, rules)
			tr.send(r, request)
			if tr.served == 0 && strings.HasPrefix(request, "HEAD") {
				continue // a HEAD that ends as a 404 may be charged as the GET of its path
			}
			if tr.charged != tr.served {
				t.Fatalf("%s: served by route %d, charged under rule %d of %v", request, tr.served, tr.charged, rules)
			}
			served += min(tr.served, 1)
		}
	})
	if served == 0 {
		t.Error("no request reached a route")
	}
}
