package httpmw_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
	"github.com/go-chi/cors"
	"github.com/golang-jwt/jwt/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// newLimiter stands for the application's call to pglimit.New.
func newLimiter(policies ...pglimit.Policy) *pglimit.Limiter {
	return newLimiterOn(testdb.ForExample().Pool, policies...)
}

func newLimiterOn(pool *pgxpool.Pool, policies ...pglimit.Policy) *pglimit.Limiter {
	lim, err := pglimit.New(context.Background(), pool, pglimit.Config{Policies: policies, Timeout: time.Minute})
	if err != nil {
		panic(err)
	}
	return lim
}

func show(w *httptest.ResponseRecorder) {
	fmt.Printf("%d limit=%s remaining=%s\n", w.Code, w.Header().Get("X-RateLimit-Limit"), w.Header().Get("X-RateLimit-Remaining"))
}

// apiKey, authenticate and keyFrom stand for the application's authentication.
type apiKey struct{ ID, Workspace, Plan string }

type apiKeyContext struct{}

func authenticate(next http.Handler) http.Handler {
	keys := map[string]apiKey{"secret-1": {"key_1", "acme", "free"}, "secret-2": {"key_2", "globex", "pro"}}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if key, found := keys[r.Header.Get("X-API-Key")]; found {
			r = r.WithContext(context.WithValue(r.Context(), apiKeyContext{}, key))
		}
		next.ServeHTTP(w, r)
	})
}

func keyFrom(ctx context.Context) (apiKey, bool) {
	key, found := ctx.Value(apiKeyContext{}).(apiKey)
	return key, found
}

func identify(r *http.Request) (httpmw.Caller, error) {
	key, found := keyFrom(r.Context()) // put there by authenticate
	if !found {
		return httpmw.Caller{}, httpmw.ErrUnauthenticated
	}
	return httpmw.Caller{Key: key.ID, Workspace: key.Workspace}, nil
}

func Example() {
	lim := newLimiter()
	defer lim.Close()
	listDocuments := ok

	mw, err := httpmw.New(lim, httpmw.Config{Identify: identify})
	if err != nil {
		panic(err)
	}
	r := chi.NewRouter()
	r.Use(authenticate, mw.Handler)
	r.Get("/documents", listDocuments)

	show(send(r, "GET /documents", "X-API-Key: secret-1"))
	show(send(r, "GET /documents", "X-API-Key: secret-1"))
	show(send(r, "GET /documents", "X-API-Key: unknown"))
	// Output:
	// 200 limit=600 remaining=599
	// 200 limit=600 remaining=598
	// 401 limit= remaining=
}

func ExampleRule() {
	lim := newLimiter(append(httpmw.TierPolicies(),
		pglimit.Policy{Name: "office.events", Limit: 120, Window: time.Minute, Per: pglimit.PerWorkspace})...)
	defer lim.Close()

	mw, err := httpmw.New(lim, httpmw.Config{
		Identify: identify,
		Tier:     httpmw.MethodTier,
		Rules: []httpmw.Rule{
			{Method: "POST", Pattern: "/v1/{app}/export", Tier: httpmw.TierBulk},
			{Method: "POST", Pattern: "/v1/office/events", Also: []string{"office.events"}},
			{Method: "GET", Pattern: "/v1/{app}/search", Cost: 5},
			{Pattern: "/healthz", Exempt: true},
		},
	})
	if err != nil {
		panic(err)
	}
	r := chi.NewRouter()
	r.Use(authenticate, mw.Handler)
	r.Get("/healthz", ok)
	r.Post("/v1/office/events", ok)
	r.Route("/v1/{app}", func(r chi.Router) {
		r.Post("/export", ok)
		r.Get("/search", ok)
	})
	if err := mw.Check(r); err != nil {
		panic(err)
	}

	for _, request := range []string{"POST /v1/sales/export", "POST /v1/office/events", "GET /v1/sales/search", "GET /healthz"} {
		show(send(r, request, "X-API-Key: secret-1"))
	}
	// Output:
	// 200 limit=10 remaining=9
	// 200 limit=120 remaining=119
	// 200 limit=1000 remaining=995
	// 200 limit= remaining=
}

func ExampleCaller_apps() {
	lim := newLimiter(httpmw.TierPolicies()...)
	defer lim.Close()

	apps := map[string]bool{"office": true, "sales": true}
	mw, err := httpmw.New(lim, httpmw.Config{
		Tier: httpmw.MethodTier,
		Identify: func(r *http.Request) (httpmw.Caller, error) {
			caller, err := identify(r)
			if app := chi.URLParam(r, "app"); apps[app] {
				caller.App = app
			}
			return caller, err
		},
	})
	if err != nil {
		panic(err)
	}
	r := chi.NewRouter()
	r.Route("/v1/{app}", func(r chi.Router) {
		r.Use(authenticate, mw.Handler)
		r.Post("/documents", ok)
	})

	for _, app := range []string{"office", "sales", "made-up", "invented"} {
		show(send(r, "POST /v1/"+app+"/documents", "X-API-Key: secret-1"))
	}
	// Output:
	// 200 limit=300 remaining=299
	// 200 limit=300 remaining=299
	// 200 limit=300 remaining=299
	// 200 limit=300 remaining=298
}

func ExampleCaller_sessions() {
	lim := newLimiter()
	defer lim.Close()
	sessionKey := []byte("32 random bytes from the config.")

	parser := jwt.NewParser(jwt.WithValidMethods([]string{"HS256"}), jwt.WithExpirationRequired())
	mw, err := httpmw.New(lim, httpmw.Config{Identify: func(r *http.Request) (httpmw.Caller, error) {
		token := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
		if _, err := parser.Parse(token, func(*jwt.Token) (any, error) { return sessionKey, nil }); err == nil {
			return httpmw.Caller{Exempt: true}, nil
		}
		return identify(r)
	}})
	if err != nil {
		panic(err)
	}

	r := behind(authenticate, mw.Handler)
	claims := jwt.RegisteredClaims{ExpiresAt: jwt.NewNumericDate(time.Now().Add(time.Hour))}
	signed, _ := jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString(sessionKey)
	unsigned, _ := jwt.NewWithClaims(jwt.SigningMethodNone, claims).SignedString(jwt.UnsafeAllowNoneSignatureType)
	show(send(r, "GET /", "Authorization: Bearer "+signed))
	show(send(r, "GET /", "Authorization: Bearer "+unsigned, "X-API-Key: secret-1"))
	// Output:
	// 200 limit= remaining=
	// 200 limit=600 remaining=599
}

func ExampleCaller_plans() {
	pool := testdb.ForExample().Pool
	lim := newLimiterOn(pool)
	defer lim.Close()
	if _, err := pool.Exec(context.Background(), "SELECT pglimit.set_limit(plan => 'pro', max_requests => 3000)"); err != nil {
		panic(err)
	}

	mw, err := httpmw.New(lim, httpmw.Config{Identify: func(r *http.Request) (httpmw.Caller, error) {
		key, found := keyFrom(r.Context())
		if !found {
			return httpmw.Caller{}, httpmw.ErrUnauthenticated
		}
		return httpmw.Caller{Key: key.ID, Workspace: key.Workspace, Plan: key.Plan}, nil
	}})
	if err != nil {
		panic(err)
	}

	r := behind(authenticate, mw.Handler)
	show(send(r, "GET /", "X-API-Key: secret-1"))
	show(send(r, "GET /", "X-API-Key: secret-2"))
	// Output:
	// 200 limit=600 remaining=599
	// 200 limit=3000 remaining=2999
}

func ExampleByAddress() {
	lim := newLimiter(pglimit.Policy{Name: "anonymous", Limit: 100, Window: time.Minute})
	defer lim.Close()

	mw, err := httpmw.New(lim, httpmw.Config{
		Tier: httpmw.OneTier("anonymous"),
		Identify: func(r *http.Request) (httpmw.Caller, error) {
			return httpmw.ByAddress(middleware.GetClientIPAddr(r.Context())), nil
		},
	})
	if err != nil {
		panic(err)
	}
	r := chi.NewRouter()
	r.Use(middleware.ClientIPFromRemoteAddr, mw.Handler)

	r.Get("/", ok)
	show(send(r, "GET /"))
	// Output: 200 limit=100 remaining=99
}

func ExampleMiddleware_Admit() {
	lim := newLimiter(pglimit.Policy{Name: "login", Limit: 5, Window: 15 * time.Minute})
	defer lim.Close()
	mw, err := httpmw.New(lim, httpmw.Config{Identify: identify, Tier: httpmw.OneTier("login")})
	if err != nil {
		panic(err)
	}
	passwordMatches := func(email, password string) bool { return email == "a@example.com" && password == "right" }

	login := func(w http.ResponseWriter, r *http.Request) {
		email := strings.ToLower(strings.TrimSpace(r.PostFormValue("email")))
		attempt := pglimit.Request{Key: "login:" + pglimit.Fingerprint(email), Policies: []string{"login"}}
		if !mw.Admit(w, r, attempt) {
			return
		}
		if !passwordMatches(email, r.PostFormValue("password")) {
			http.Error(w, "wrong email or password", http.StatusForbidden)
			return
		}
		if err := lim.Reset(r.Context(), attempt); err != nil {
			log.Print(err) // the attempts expire by themselves
		}
	}

	for _, password := range []string{"wrong", "right", "1", "2", "3", "4", "5", "right"} {
		w := httptest.NewRecorder()
		r := httptest.NewRequest(http.MethodPost, "/login", strings.NewReader("email=A@example.com&password="+password))
		r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		login(w, r)
		show(w)
	}
	// Output:
	// 403 limit=5 remaining=4
	// 200 limit=5 remaining=3
	// 403 limit=5 remaining=4
	// 403 limit=5 remaining=3
	// 403 limit=5 remaining=2
	// 403 limit=5 remaining=1
	// 403 limit=5 remaining=0
	// 429 limit=5 remaining=0
}

func ExampleHeaderNames() {
	lim := newLimiter(pglimit.Policy{Name: pglimit.DefaultPolicy, Limit: 0, Window: time.Minute})
	defer lim.Close()
	mw, err := httpmw.New(lim, httpmw.Config{Identify: identify})
	if err != nil {
		panic(err)
	}

	r := chi.NewRouter()
	r.Use(cors.Handler(cors.Options{
		AllowedOrigins: []string{"https://app.example.com"},
		AllowedHeaders: []string{"Content-Type", "X-API-Key"},
		ExposedHeaders: httpmw.HeaderNames(),
	}))
	r.Use(authenticate, mw.Handler)

	r.Get("/", ok)
	w := send(r, "GET /", "Origin: https://app.example.com", "X-API-Key: secret-1")
	fmt.Println(w.Code, strings.Contains(w.Header().Get("Access-Control-Expose-Headers"), "Retry-After"))
	// Output: 429 true
}

func ExampleRefusal() {
	lim := newLimiter(pglimit.Policy{Name: pglimit.DefaultPolicy, Limit: 0, Window: time.Minute})
	defer lim.Close()

	mw, err := httpmw.New(lim, httpmw.Config{
		Identify: identify,
		Body: func(w http.ResponseWriter, _ *http.Request, f httpmw.Refusal) {
			if f.Err != nil && !errors.Is(f.Err, httpmw.ErrUnauthenticated) {
				log.Print(f.Err)
			}
			http.Error(w, f.Message, f.Status)
		},
	})
	if err != nil {
		panic(err)
	}

	fmt.Print(send(behind(authenticate, mw.Handler), "GET /", "X-API-Key: secret-1").Body)
	// Output: This request can never fit the rate limit of 0 requests per minute. Waiting will not help.
}

func ExampleFromContext() {
	lim := newLimiter()
	defer lim.Close()
	mw, err := httpmw.New(lim, httpmw.Config{Identify: identify})
	if err != nil {
		panic(err)
	}

	r := behind(authenticate, mw.Handler)
	r.Get("/quota", func(w http.ResponseWriter, r *http.Request) {
		if d, counted := httpmw.FromContext(r.Context()); counted {
			fmt.Fprintf(w, "%d of %d left", d.Remaining, d.Limit)
		}
	})

	fmt.Println(send(r, "GET /quota", "X-API-Key: secret-1").Body)
	// Output: 599 of 600 left
}

// This takes the place of httprate.LimitBy(100, time.Minute, keyFunc) on each of
// three instances.
func Example_fromHttprate() {
	ctx, pool := context.Background(), testdb.ForExample().Pool
	keyFunc := func(*http.Request) (string, error) { return "user_7", nil }
	r := chi.NewRouter()

	lim, err := pglimit.New(ctx, pool, pglimit.Config{Policies: []pglimit.Policy{
		{Name: pglimit.DefaultPolicy, Limit: 300, Window: time.Minute, Algorithm: pglimit.Rolling},
	}})
	if err != nil {
		panic(err)
	}
	mw, err := httpmw.New(lim, httpmw.Config{Identify: func(r *http.Request) (httpmw.Caller, error) {
		key, err := keyFunc(r)
		return httpmw.Caller{Key: key}, err
	}})
	if err != nil {
		panic(err)
	}
	r.Use(mw.Handler)

	defer lim.Close()
	r.Get("/", ok)
	show(send(r, "GET /"))
	// Output: 200 limit=300 remaining=299
}

func ExampleMiddleware_With() {
	lim := newLimiter(httpmw.TierPolicies()...)
	defer lim.Close()
	list, export, search, health := http.HandlerFunc(ok), http.HandlerFunc(ok), http.HandlerFunc(ok), http.HandlerFunc(ok)

	mw, err := httpmw.New(lim, httpmw.Config{Identify: identify, Tier: httpmw.MethodTier})
	if err != nil {
		panic(err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /documents", list)
	mux.Handle("POST /export", mw.With(httpmw.Rule{Tier: httpmw.TierBulk})(export))
	mux.Handle("GET /search", mw.With(httpmw.Rule{Cost: 5})(search))
	mux.Handle("GET /healthz", mw.With(httpmw.Rule{Exempt: true})(health))
	handler := authenticate(mw.Handler(mux))

	for _, request := range []string{"GET /documents", "POST /export", "GET /search", "GET /healthz"} {
		show(send(handler, request, "X-API-Key: secret-1"))
	}
	// Output:
	// 200 limit=1000 remaining=999
	// 200 limit=10 remaining=9
	// 200 limit=1000 remaining=994
	// 200 limit= remaining=
}

func ExampleMiddleware_With_chi() {
	lim := newLimiter(httpmw.TierPolicies()...)
	defer lim.Close()
	mw, err := httpmw.New(lim, httpmw.Config{Identify: identify, Tier: httpmw.MethodTier})
	if err != nil {
		panic(err)
	}
	r, export := chi.NewRouter(), ok

	r.Use(authenticate, mw.Handler)
	r.With(mw.With(httpmw.Rule{Tier: httpmw.TierBulk})).Post("/export", export)

	show(send(r, "POST /export", "X-API-Key: secret-1"))
	// Output: 200 limit=10 remaining=9
}

func ExampleHeaders() {
	lim := newLimiter()
	defer lim.Close()

	headers := httpmw.DefaultHeaders()
	headers.Remaining = "X-Requests-Left"
	headers.Window = ""
	mw, err := httpmw.New(lim, httpmw.Config{Identify: identify, Headers: headers})
	if err != nil {
		panic(err)
	}

	w := send(behind(authenticate, mw.Handler), "GET /", "X-API-Key: secret-1")
	show(w)
	fmt.Printf("left=%s window=%s\n", w.Header().Get("X-Requests-Left"), w.Header().Get("X-RateLimit-Window"))
	// Output:
	// 200 limit=600 remaining=
	// left=599 window=
}

// This takes the place of httprate's WithResponseHeaders and WithLimitHandler.
func Example_fromHttprateHeaders() {
	lim := newLimiter(pglimit.Policy{Name: pglimit.DefaultPolicy, Limit: 1, Window: time.Minute})
	defer lim.Close()

	mw, err := httpmw.New(lim, httpmw.Config{
		Identify: identify,
		Headers:  &httpmw.Headers{Limit: "X-Quota", Remaining: "X-Quota-Left"},
		Body: func(w http.ResponseWriter, r *http.Request, f httpmw.Refusal) {
			if f.Status != http.StatusTooManyRequests {
				httpmw.ErrorBody(w, r, f)
				return
			}
			w.Header().Del("Retry-After")
			http.Error(w, fmt.Sprintf("The limit is %d.", f.Decision.Limit), f.Status)
		},
	})
	if err != nil {
		panic(err)
	}

	r := behind(authenticate, mw.Handler)
	for range 2 {
		w := send(r, "GET /", "X-API-Key: secret-1")
		show(w)
		fmt.Printf("%q %q %q\n", w.Header().Get("X-Quota"), w.Header().Get("Retry-After"), w.Body)
	}
	// Output:
	// 200 limit= remaining=
	// "1" "" "served"
	// 429 limit= remaining=
	// "1" "" "The limit is 1.\n"
}

func ExampleSetCost() {
	lim := newLimiter(pglimit.Policy{Name: "default", Limit: 600, Window: time.Minute},
		pglimit.Policy{Name: "tokens", Limit: 10_000, Window: time.Hour, Unit: "tokens"})
	defer lim.Close()
	generate := func(http.ResponseWriter, *http.Request) (tokens int) { return 6000 }
	mw, err := httpmw.New(lim, httpmw.Config{Identify: identify})
	if err != nil {
		panic(err)
	}
	r := chi.NewRouter()
	r.Use(authenticate, mw.Handler)

	metered := mw.With(httpmw.Rule{Also: []string{"tokens"}, Costs: map[string]int{"tokens": 100}})
	r.With(metered).Post("/complete", func(w http.ResponseWriter, r *http.Request) {
		tokens := generate(w, r)
		_ = httpmw.SetCost(r.Context(), "tokens", tokens) // A mistake is also logged.
	})

	for range 3 {
		show(send(r, "POST /complete", "X-API-Key: secret-1"))
	}
	// Output:
	// 200 limit=600 remaining=599
	// 200 limit=600 remaining=598
	// 429 limit=10000 remaining=0
}

func ExampleConfig_refund() {
	lim := newLimiter()
	defer lim.Close()

	mw, err := httpmw.New(lim, httpmw.Config{
		Identify: identify,
		Refund:   func(status int) bool { return status >= 500 },
	})
	if err != nil {
		panic(err)
	}
	h := authenticate(mw.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })))
	show(send(h, "GET /", "X-API-Key: secret-1"))
	show(send(h, "GET /", "X-API-Key: secret-1"))
	// Output:
	// 502 limit=600 remaining=599
	// 502 limit=600 remaining=599
}

func ExampleRule_concurrent() {
	lim := newLimiter(pglimit.Policy{Name: "default", Limit: 600, Window: time.Minute},
		pglimit.Policy{Name: "exports", Algorithm: pglimit.Concurrent, Limit: 3, Window: 30 * time.Second})
	defer lim.Close()
	export := ok
	mw, err := httpmw.New(lim, httpmw.Config{Identify: identify})
	if err != nil {
		panic(err)
	}
	r := chi.NewRouter()
	r.Use(authenticate, mw.Handler)

	r.With(mw.With(httpmw.Rule{Also: []string{"exports"}})).Post("/export", export)

	show(send(r, "POST /export", "X-API-Key: secret-1"))
	show(send(r, "POST /export", "X-API-Key: secret-1"))
	// Output:
	// 200 limit=3 remaining=2
	// 200 limit=3 remaining=2
}
