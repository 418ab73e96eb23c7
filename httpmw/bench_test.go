package httpmw

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/go-chi/chi/v5"

	"github.com/pglimit/pglimit/pglimit"
)

// discard is a ResponseWriter that costs nothing.
type discard http.Header

func (d discard) Header() http.Header       { return http.Header(d) }
func (discard) WriteHeader(int)             {}
func (discard) Write(p []byte) (int, error) { return len(p), nil }

const resources = 50

// A workload is a request to a router of 200 routes, three levels deep.
type workload struct {
	name, method, target string
	rewriters            chi.Middlewares
	ietf, serveMux       bool
}

var workloads = []workload{
	{name: "ruled", method: "POST", target: "/v1/sales/resource17/export"},
	{name: "unruled", method: "GET", target: "/v1/sales/resource17/42"},
	{name: "rewritten", method: "POST", target: "/v1/sales/resource17/export.csv", rewriters: rewriters},
	{name: "ietf", method: "POST", target: "/v1/sales/resource17/export", ietf: true},
	{name: "servemux", method: "POST", target: "/v1/sales/resource17/export", serveMux: true},
}

// router builds the workload's router, behind mw unless that is nil.
func (w workload) router(ok http.HandlerFunc, mw *Middleware) http.Handler {
	if w.serveMux {
		mux, export := http.NewServeMux(), http.Handler(ok)
		if mw != nil {
			export = mw.With(Rule{Tier: TierBulk, Also: []string{TierWrite}})(ok)
		}
		for i := range resources {
			mux.Handle(fmt.Sprintf("GET /v1/{app}/resource%d", i), ok)
			mux.Handle(fmt.Sprintf("GET /v1/{app}/resource%d/{id}", i), ok)
			mux.Handle(fmt.Sprintf("DELETE /v1/{app}/resource%d/{id}", i), ok)
			mux.Handle(fmt.Sprintf("POST /v1/{app}/resource%d/export", i), export)
		}
		if mw != nil {
			return mw.Handler(mux)
		}
		return mux
	}
	r := chi.NewRouter()
	if mw != nil {
		r.Use(mw.Handler)
	}
	r.Use(w.rewriters...)
	r.Route("/v1/{app}", func(r chi.Router) {
		for i := range resources {
			r.Route(fmt.Sprintf("/resource%d", i), func(r chi.Router) {
				r.Get("/", ok)
				r.Get("/{id}", ok)
				r.Delete("/{id}", ok)
				r.Post("/export", ok)
			})
		}
	})
	return r
}

// overhead returns two functions that serve the same request, by a bare router
// and by one behind the middleware with 50 rules. The limiter answers at once,
// so the difference between the two is the middleware and one Reservation.
func overhead(tb testing.TB, load workload) (bare, limited func()) {
	tb.Helper()
	var rules []Rule
	for i := range resources {
		rules = append(rules, Rule{
			Method: "POST", Pattern: fmt.Sprintf("/v1/{app}/resource%d/export", i), Tier: TierBulk, Also: []string{TierWrite},
		})
	}
	if load.serveMux {
		rules = nil
	}
	decision := pglimit.Decision{
		Allowed: true, Policy: TierStandard, Limit: 1000, Remaining: 873, Window: time.Minute, Reset: time.Now(),
	}
	mw, err := newMiddleware(
		func(_ context.Context, r pglimit.Request) (*pglimit.Reservation, error) {
			if r.States != nil {
				for _, policy := range r.Policies {
					*r.States = append(*r.States, pglimit.State{Policy: policy, Limit: 1000, Window: time.Minute})
				}
			}
			res := new(struct {
				pglimit.Reservation
				_ [256]byte // A real one has room for its two policies.
			})
			res.Decision = decision
			return &res.Reservation, nil
		},
		TierPolicies(),
		Config{
			Identify:    func(*http.Request) (Caller, error) { return Caller{Key: "k", Workspace: "w", App: "sales"}, nil },
			Tier:        MethodTier,
			Rules:       rules,
			IETFHeaders: load.ietf,
		})
	if err != nil {
		tb.Fatal(err)
	}

	serve := func(wantLimit string, mw *Middleware) func() {
		var served bool
		ok := func(http.ResponseWriter, *http.Request) { served = true }
		r := load.router(ok, mw)
		w, request := discard{}, httptest.NewRequest(load.method, load.target, nil)
		once := func() {
			clear(w)
			r.ServeHTTP(w, request)
		}
		if once(); !served || w.Header().Get("X-RateLimit-Limit") != wantLimit {
			tb.Fatalf("%s %s: served is %t, headers are %v", load.method, load.target, served, w)
		}
		return once
	}
	return serve("", nil), serve("1000", mw)
}

// BenchmarkOverhead times the middleware, apart from the limiter, as the
// difference between each workload's "limited" and its "bare".
func BenchmarkOverhead(b *testing.B) {
	for _, w := range workloads {
		bare, limited := overhead(b, w)
		run := func(name string, serve func()) {
			b.Run(w.name+"/"+name, func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					serve()
				}
			})
		}
		run("bare", bare)
		run("limited", limited)
	}
}

func TestOverheadIsAtMostTenAllocations(t *testing.T) {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("under the race detector, sync.Pool drops items at random")
	}
	for _, w := range workloads {
		bare, limited := overhead(t, w)
		if added := testing.AllocsPerRun(200, limited) - testing.AllocsPerRun(200, bare); added > 10 {
			t.Errorf("%s: the middleware adds %v allocations", w.name, added)
		}
	}
}
