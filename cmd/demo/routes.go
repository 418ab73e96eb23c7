package main

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/pglimit"
	"github.com/pglimit/pglimit/pglimit/prom"
)

// requestTimeout keeps requests from piling up behind a database that stalls.
const requestTimeout = 10 * time.Second

var apps = []string{"office", "sales", "billing", "projects", "people", "support"}

// A service is all that the routes depend on.
type service struct {
	profile   profile
	pool      *pgxpool.Pool
	authority authority
	limiter   *pglimit.Limiter
	keys      *idempotency.Keys
}

func (s service) routes() (http.Handler, error) {
	config := s.profile.http
	config.Identify = identify
	limit, err := httpmw.New(s.limiter, config)
	if err != nil {
		return nil, err
	}
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(prom.NewCollector(s.limiter),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	docs := documents{s.pool}

	r := chi.NewRouter()
	r.Use(middleware.GetHead, middleware.SetHeader("X-Content-Type-Options", "nosniff"))
	r.Get("/", servePage)
	r.Get("/page/{file}", http.FileServerFS(pageFiles).ServeHTTP)
	r.Get("/healthz", ready)
	r.Get("/metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}).ServeHTTP)
	r.Post("/demo/keys", handle(s.authority.createKey))
	r.Post("/demo/sessions", handle(s.authority.createSession))
	r.With(s.authority.authenticate).Get("/demo/budgets", handle(s.budgets))

	r.Route("/v1", func(r chi.Router) {
		r.Use(knownApp, s.authority.authenticate, limit.Handler, withDeadline)
		r.Get("/{app}/documents", handle(docs.list))
		r.Post("/{app}/documents", s.keys.InTx(docs.create))
		r.Delete("/{app}/documents/{id}", handle(docs.remove))
		s.profile.routes(r)
	})
	return r, limit.Check(r)
}

func identify(r *http.Request) (httpmw.Caller, error) {
	acct := accountOf(r)
	return httpmw.Caller{Key: acct.key, Workspace: acct.workspace, Plan: acct.plan, App: appOf(r), Exempt: acct.session}, nil
}

// appOf reads the path itself, because the limiter runs before chi fills in {app}.
func appOf(r *http.Request) string {
	app, _, _ := strings.Cut(strings.TrimPrefix(r.URL.EscapedPath(), "/v1/"), "/")
	return app
}

// knownApp stands before the limiter, where each invented app would get a fresh budget.
func knownApp(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !slices.Contains(apps, appOf(r)) {
			writeError(w, http.StatusNotFound, "The app must be one of "+strings.Join(apps, ", ")+".")
			return
		}
		next.ServeHTTP(w, r)
	})
}

func withDeadline(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
		defer cancel()
		next.ServeHTTP(w, r.WithContext(ctx))
	})
}

// ready does not ask the database. The limiter outlasts an outage, and a probe
// that failed with it would take every instance out of service at once.
func ready(w http.ResponseWriter, _ *http.Request) {
	writeJSON(w, http.StatusOK, map[string]string{"status": "ready"})
}

// acknowledge stands for work that needs no database.
func acknowledge(w http.ResponseWriter, _ *http.Request) {
	writeJSON(w, http.StatusOK, map[string]string{"status": "accepted"})
}
