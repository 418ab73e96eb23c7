package httpmw_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
	"github.com/go-chi/cors"

	"github.com/pglimit/pglimit/httpmw"
)

const origin, asks = "Origin: https://app.example", "Access-Control-Request-Method: POST"

func TestPreflightsAreNotCounted(t *testing.T) {
	t.Parallel()
	limit := newRig(t, perMinute("default", 2)).middleware(httpmw.Config{}).Handler
	allowOrigin := cors.Handler(cors.Options{AllowedOrigins: []string{"https://app.example"}, OptionsPassthrough: true})
	r := behind(allowOrigin, limit)
	for _, status := range []int{200, 200, 429} {
		w := send(r, "OPTIONS /", origin, asks)
		expectUnlimited(t, w, 204)
		expect(t, w, 204, "Access-Control-Allow-Methods: POST")
		expect(t, send(r, "POST /", origin), status, "Access-Control-Allow-Origin: https://app.example")
	}

	expect(t, send(r, "OPTIONS /", origin), 429)
	expect(t, send(r, "OPTIONS /", asks), 429)
	withBody, w := httptest.NewRequest(http.MethodOptions, "/", strings.NewReader("work")), httptest.NewRecorder()
	withBody.Header = http.Header{"Origin": {"https://app.example"}, "Access-Control-Request-Method": {"POST"}}
	r.ServeHTTP(w, withBody)
	expect(t, w, 429)
}

func TestAForgedPreflightGetsNoWorkDone(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 0))
	for name, build := range map[string]func(r chi.Router, mw *httpmw.Middleware, work http.HandlerFunc) http.Handler{
		"Handle": func(r chi.Router, mw *httpmw.Middleware, work http.HandlerFunc) http.Handler {
			r.Use(mw.Handler, middleware.StripSlashes)
			r.Route("/v1", func(r chi.Router) { r.Handle("/export", work) })
			return r
		},
		"With": func(r chi.Router, mw *httpmw.Middleware, work http.HandlerFunc) http.Handler {
			r.With(mw.Handler).Handle("/v1/*", work)
			return r
		},
		"Mount": func(r chi.Router, mw *httpmw.Middleware, work http.HandlerFunc) http.Handler {
			r.Use(mw.Handler)
			r.Post("/v1/export", ok)
			r.Mount("/v1", work)
			return r
		},
		"the bare path of a Mount": func(r chi.Router, mw *httpmw.Middleware, work http.HandlerFunc) http.Handler {
			r.Use(mw.Handler)
			r.Mount("/v1/export", work)
			return r
		},
		"NotFound": func(r chi.Router, mw *httpmw.Middleware, work http.HandlerFunc) http.Handler {
			r.Use(mw.Handler)
			r.Get("/", ok)
			r.NotFound(work)
			return r
		},
		"outside chi": func(_ chi.Router, mw *httpmw.Middleware, work http.HandlerFunc) http.Handler {
			return mw.Handler(work)
		},
		"a method override": func(r chi.Router, mw *httpmw.Middleware, work http.HandlerFunc) http.Handler {
			r.Use(func(next http.Handler) http.Handler {
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					chi.RouteContext(r.Context()).RouteMethod = http.MethodPost
					next.ServeHTTP(w, r)
				})
			}, mw.Handler)
			r.Post("/v1/export", work)
			return r
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := build(chi.NewRouter(), g.middleware(httpmw.Config{}), func(_ http.ResponseWriter, r *http.Request) {
				t.Errorf("%s reached the handler under a limit of 0", r.URL)
			})
			send(h, "OPTIONS /v1/export", origin, asks)
			send(h, "OPTIONS /v1/export/", origin, asks)
		})
	}
}

func TestAPreflightReachesWhatIsMeantForIt(t *testing.T) {
	t.Parallel()
	mw := newRig(t, perMinute("default", 0)).middleware(httpmw.Config{
		Rules: []httpmw.Rule{{Method: "OPTIONS", Pattern: "/rpc/*", Exempt: true}},
	})
	r := chi.NewRouter()
	r.Use(mw.Handler)
	r.Options("/own", ok)
	r.Mount("/rpc", http.HandlerFunc(ok))
	r.Route("/inner", func(r chi.Router) {
		r.Use(cors.AllowAll().Handler)
		r.Post("/export", ok)
	})
	if err := mw.Check(r); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{"/own", "/rpc/call", "/inner/export"} {
		w := send(r, "OPTIONS "+path, origin, asks)
		expectUnlimited(t, w, 200)
		equal(t, "the body from "+path, w.Body.String(), "")
	}
}

func TestAPreflightsResponseIsWhole(t *testing.T) {
	t.Parallel()
	mw := newRig(t, perMinute("default", 0)).middleware(httpmw.Config{})
	for name, answer := range map[string]http.HandlerFunc{
		"Write":       ok,
		"WriteHeader": func(w http.ResponseWriter, r *http.Request) { w.WriteHeader(http.StatusOK); ok(w, r) },
		"Flush":       func(w http.ResponseWriter, r *http.Request) { _ = http.NewResponseController(w).Flush(); ok(w, r) },
		"ServeContent": func(w http.ResponseWriter, r *http.Request) {
			http.ServeContent(w, r, "a.txt", start, strings.NewReader("served"))
		},
		"nothing": func(http.ResponseWriter, *http.Request) {},
	} {
		t.Run(name, func(t *testing.T) {
			h := mw.With(httpmw.Rule{Exempt: true})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Content-Length", "6")
				answer(w, r)
			}))
			w := fetch(t, listen(t, h, false), "OPTIONS /", "", origin, asks)
			expectUnlimited(t, w, 200)
			equal(t, "body", w.Body.String(), "")
		})
	}
}

func TestPreflightsUnderServeMux(t *testing.T) {
	t.Parallel()
	mw := newRig(t, perMinute("default", 0)).middleware(httpmw.Config{})
	mux := http.NewServeMux()
	mux.HandleFunc("OPTIONS /own", ok)
	mux.Handle("/exempt", mw.With(httpmw.Rule{Exempt: true})(http.HandlerFunc(ok)))
	mux.Handle("/work", mw.With(httpmw.Rule{Cost: 2})(http.HandlerFunc(ok)))
	for _, h := range []http.Handler{mux, mw.Handler(mux)} {
		for path, status := range map[string]int{"/own": 200, "/exempt": 200, "/work": 204} {
			expectUnlimited(t, send(h, "OPTIONS "+path, origin, asks), status)
		}
	}
}
