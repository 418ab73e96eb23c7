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
	"testing/iotest"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

type costs = map[string]int

// costing returns a handler that gives a true cost.
func costing(t *testing.T, policy string, cost int) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		if err := httpmw.SetCost(r.Context(), policy, cost); err != nil {
			t.Error(err)
		}
	}
}

// through returns the middleware with each rule: in the sight of Handler, or hidden from it.
func through(mw *httpmw.Middleware, hidden bool, rules ...httpmw.Rule) chi.Middlewares {
	chain := chi.Chain(mw.Handler)
	for _, rule := range rules {
		if hidden {
			chain = append(chain, middleware.NoCache)
		}
		chain = append(chain, mw.With(rule))
	}
	return chain
}

func TestCostsFromTheCallerAndTheRule(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50), perMinute("a", 50), perMinute("b", 50))
	type rules = []httpmw.Rule
	a := []string{"a"}
	for name, c := range map[string]struct {
		caller costs
		rules  rules
		want   string
	}{
		"rule":              {nil, rules{{Also: a, Cost: 2, Costs: costs{"a": 9}}}, "default=2 a=9 b=0"},
		"caller":            {costs{"a": 7}, rules{{Also: a, Cost: 2}}, "default=2 a=7 b=0"},
		"caller beats rule": {costs{"a": 7}, rules{{Also: a, Costs: costs{"a": 9, "default": 3}}}, "default=3 a=7 b=0"},
		"others' policies":  {costs{"a": 7}, rules{{Costs: costs{"b": 9}}}, "default=1 a=0 b=0"},
		"zero":              {nil, rules{{Also: a, Costs: costs{"a": 0}}}, "default=1 a=0 b=0"},
		"highest":           {nil, rules{{Also: a, Costs: costs{"a": 2}}, {Costs: costs{"a": 8}}, {Costs: costs{"a": 4}}}, "default=1 a=8 b=0"},
		"named beats Cost":  {nil, rules{{Also: a, Costs: costs{"a": 2}}, {Cost: 5}}, "default=5 a=2 b=0"},
	} {
		mw := g.middleware(httpmw.Config{Identify: func(r *http.Request) (httpmw.Caller, error) {
			caller, err := byHeader(r)
			caller.Costs = c.caller
			return caller, err
		}})
		for _, hidden := range []bool{false, true} {
			key := name + strconv.FormatBool(hidden)
			expect(t, send(through(mw, hidden, c.rules...).HandlerFunc(ok), "GET /", "X-Key: "+key), 200)
			equal(t, "spent by "+key, g.spent(key), c.want)
		}
	}
}

func TestWrongCostsAreNamed(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 9), perMinute("a", 9))
	for want, wrong := range map[string]costs{`Costs names the policy "typo"`: {"typo": 1}, `Costs has -1 for the policy "a"`: {"a": -1}} {
		var log strings.Builder
		mw := g.middleware(httpmw.Config{
			Logger:   slog.New(slog.NewTextHandler(&log, nil)),
			Identify: func(*http.Request) (httpmw.Caller, error) { return httpmw.Caller{Key: "key", Costs: wrong}, nil },
		})
		expect(t, send(behind(mw.Handler), "GET /"), 500)
		expectError(t, errors.New(strings.ReplaceAll(log.String(), `\`, "")), "Caller."+want)
		expectError(t, panicOf(func() { mw.With(httpmw.Rule{Costs: wrong}) }), "field "+want)
	}
	equal(t, "spent", g.spent(""), "default=0 a=0")
}

func TestSetCostReplacesTheEstimate(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50), pglimit.Policy{Name: "tokens", Limit: 10_000, Window: time.Minute, Unit: "tokens"})
	h := g.middleware(httpmw.Config{}).With(httpmw.Rule{Also: []string{"tokens"}, Costs: costs{"tokens": 100}})(costing(t, "tokens", 6000))

	equal(t, "admitted", admitted(t, 5, h, "POST /"), 2)
	w := send(h, "POST /")
	expect(t, w, 429, "X-RateLimit-Limit: 10000", "X-RateLimit-Remaining: 0")
	equal(t, "the message has the unit", strings.Contains(w.Body.String(), "10000 tokens per minute"), true)
	equal(t, "used", testdb.Value[int](t, g.db.Pool, "SELECT used FROM pglimit.usage WHERE policy = 'tokens'"), 12_000)
}

func TestSetCostCoversEveryMeetingOfOneMiddleware(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50))
	chain := through(g.middleware(httpmw.Config{}), true, httpmw.Rule{Cost: 4}, httpmw.Rule{Cost: 10})
	for _, cost := range []int{0, 1, 3, 7, 10, 30} {
		key := strconv.Itoa(cost)
		send(chain.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			costing(t, "default", 2)(w, r) // The last call counts.
			costing(t, "default", cost)(w, r)
		}), "GET /", "X-Key: "+key)
		equal(t, "spent", g.spent(key), "default="+key)
	}
}

func TestSetCostCorrectsOnlyItsOwnPartOfABatch(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50))
	mux := http.NewServeMux()
	h := g.middleware(httpmw.Config{}).Handler(mux)
	mux.Handle("/part", costing(t, "default", 5))
	mux.HandleFunc("/batch", func(_ http.ResponseWriter, r *http.Request) {
		for range 3 {
			h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(r.Context(), http.MethodGet, "/part", nil))
		}
	})
	send(h, "GET /batch")
	equal(t, "spent", g.spent(""), "default=16")
}

func TestSetCostNamesAMistakeAndChangesNothing(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 9), perMinute("a", 9), atATime("exports", 9))
	var log strings.Builder
	mw := g.middleware(httpmw.Config{Also: []string{"exports"}, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	var over context.Context
	send(mw.Handler(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		over = r.Context()
		expectError(t, httpmw.SetCost(over, "default", -1), `"default": the cost is -1`)
		expectError(t, httpmw.SetCost(over, "a", 5), `"a": the request has not spent from it`)
		expectError(t, httpmw.SetCost(over, "exports", 5), `"exports": it is Concurrent`)
	})), "GET /")
	err := httpmw.SetCost(over, "default", 5)
	expectError(t, err, "the handler has already ended")
	equal(t, "is ErrInvalidRequest", errors.Is(err, pglimit.ErrInvalidRequest), true)
	equal(t, "log lines", strings.Count(log.String(), "SetCost changed nothing"), 1)

	// A handler need not know whether its request was counted.
	send(costing(t, "default", 5), "GET /")
	send(mw.With(httpmw.Rule{Exempt: true})(costing(t, "default", 5)), "GET /")
	equal(t, "spent", g.spent(""), "default=1 a=0 exports=0")
}

func fail(w http.ResponseWriter) { w.WriteHeader(http.StatusInternalServerError) }

func serverErrors(status int) bool { return status >= 500 }

var unreadable = iotest.ErrReader(errors.New("the disk has failed"))

func TestRefund(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50), perMinute("a", 50))
	mw := g.middleware(httpmw.Config{Refund: serverErrors})
	const kept, refunded = "default=3 a=3", "default=0 a=0"
	for name, c := range map[string]struct {
		handler http.HandlerFunc
		want    string
	}{
		"nothing written":         {func(http.ResponseWriter, *http.Request) {}, kept},
		"404":                     {http.NotFound, kept},
		"503":                     {func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) }, refunded},
		"500 after a 103":         {func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusEarlyHints); fail(w) }, refunded},
		"500 after a failed copy": {func(w http.ResponseWriter, _ *http.Request) { _, _ = io.Copy(w, unreadable); fail(w) }, refunded},
		"500 too late":            {func(w http.ResponseWriter, r *http.Request) { ok(w, r); fail(w) }, kept},
		"500 with a cost":         {func(w http.ResponseWriter, r *http.Request) { costing(t, "a", 9)(w, r); fail(w) }, refunded},
		"panic":                   {func(http.ResponseWriter, *http.Request) { panic(errors.New("bug")) }, refunded},
		"panic after a 200":       {func(w http.ResponseWriter, r *http.Request) { ok(w, r); panic(errors.New("bug")) }, refunded},
	} {
		for _, hidden := range []bool{false, true} {
			key, h := name+strconv.FormatBool(hidden), through(mw, hidden, httpmw.Rule{Also: []string{"a"}, Cost: 3}).Handler(c.handler)
			err := panicOf(func() { send(h, "GET /", "X-Key: "+key) })
			equal(t, key+": the panic goes on", err != nil, strings.HasPrefix(name, "panic"))
			equal(t, "spent after "+key, g.spent(key), c.want)
		}
	}
}

// A proxy aborts when its client hangs up, after the upstream has done the work.
func TestHangingUpEarnsNoRefund(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50))
	ctx, hangUp := context.WithCancel(t.Context())
	h := g.middleware(httpmw.Config{Refund: serverErrors}).Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		hangUp()
		costing(t, "default", 20)(w, r)
		panic(http.ErrAbortHandler)
	}))
	_ = panicOf(func() {
		h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
	})
	equal(t, "spent", g.spent(""), "default=20")
}

func TestAdmitTakesATrueCostButNoRefund(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50), perMinute("login", 50), perMinute("tokens", 50))
	mw := g.middleware(httpmw.Config{Refund: serverErrors})
	send(mw.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mw.Admit(w, r, pglimit.Request{Key: "key", Policies: []string{"login", "tokens"}})
		costing(t, "tokens", 8)(w, r)
		fail(w)
	})), "GET /")
	equal(t, "spent", g.spent(""), "default=0 login=1 tokens=8")
}

func TestARequestWithNothingToSettleMakesOneCall(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 50), atATime("exports", 1))
	mw := g.middleware(httpmw.Config{Refund: serverErrors})
	calls := func(h http.Handler) uint64 {
		before := g.lim.Stats().BatchSize.Count
		expect(t, send(h, "GET /"), 200)
		return g.lim.Stats().BatchSize.Count - before
	}
	version := func() string { return testdb.Value[string](t, g.db.Pool, "SELECT xmin::text FROM pglimit.counters") }
	var decided string
	equal(t, "calls", calls(mw.Handler(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { decided = version() }))), 1)
	equal(t, "the row's version", version(), decided)
	equal(t, "settled", g.lim.Stats().Policies[0].Settled, 0)
}

func TestHeadersOfABucket(t *testing.T) {
	t.Parallel()
	g := newRig(t, pglimit.Policy{Name: "default", Algorithm: pglimit.TokenBucket, Limit: 6, Window: time.Minute, Capacity: 20})
	mw := g.middleware(httpmw.Config{IETFHeaders: true})
	h := mw.Handler(costing(t, "default", 50))
	expect(t, send(h, "GET /"), 200, "X-RateLimit-Limit: 6", "X-RateLimit-Remaining: 19", "X-RateLimit-Window: 60", `RateLimit: "default";r=19;t=10`)

	// The debt of 30 tokens, and one more, take 310 s to refill.
	w := send(h, "GET /")
	expect(t, w, 429, "Retry-After: 310", "X-RateLimit-Reset: "+strconv.FormatInt(start.Unix()+311, 10), "X-Should-Retry: ")
	equal(t, "the wait in words", strings.Contains(w.Body.String(), "Try again in 6 minutes."), true)

	// A cost above the rate can still fit the bucket, also when it is paid in two parts.
	for _, hidden := range []bool{false, true} {
		key := "X-Key: " + strconv.FormatBool(hidden)
		fits, never := through(mw, hidden, httpmw.Rule{Cost: 15}).HandlerFunc(ok), through(mw, hidden, httpmw.Rule{Cost: 21}).HandlerFunc(ok)
		expect(t, send(fits, "GET /", key), 200)
		expect(t, send(fits, "GET /", key), 429, "X-Should-Retry: ")
		w := send(never, "GET /", key)
		expect(t, w, 429, "X-Should-Retry: false")
		equal(t, "the capacity in words", strings.Contains(w.Body.String(), "20 requests at a time"), true)
	}
}

func TestHeadersOfALockout(t *testing.T) {
	t.Parallel()
	g := newRig(t, pglimit.Policy{Name: "default", Limit: 2, Window: time.Minute, Lockout: 72 * time.Hour})
	h := behind(g.middleware(httpmw.Config{}).Handler)
	reset := func(d time.Duration) string {
		return "X-RateLimit-Reset: " + strconv.FormatInt(start.Add(d).Unix()+1, 10)
	}
	expect(t, send(h, "GET /"), 200, reset(time.Minute))
	expect(t, send(h, "GET /"), 200, reset(72*time.Hour), "X-RateLimit-Remaining: 0")
	w := send(h, "GET /")
	expect(t, w, 429, reset(72*time.Hour), "Retry-After: 259200", "X-RateLimit-Window: 60")
	equal(t, "the date in words", strings.Contains(w.Body.String(), "Try again after 4 January 2030, 12:01 UTC."), true)
}
