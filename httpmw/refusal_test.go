package httpmw_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/go-chi/chi/v5/middleware"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/pglimit"
)

// The page shows the three bodies in this order.
func TestBodiesAreAsDocumented(t *testing.T) {
	t.Parallel()
	g := newRig(t)
	if _, err := g.lim.Allow(t.Context(), pglimit.Request{Key: "key", Cost: 600}); err != nil {
		t.Fatal(err)
	}
	g.clock.Advance(46 * time.Second)
	documented := doctest.Blocks(t, "docs/http.md", "json")
	for i, c := range []struct {
		body        func(http.ResponseWriter, *http.Request, httpmw.Refusal)
		contentType string
	}{{nil, "application/json"}, {httpmw.EnvelopeBody, "application/json"}, {httpmw.ProblemBody, "application/problem+json"}} {
		w := send(behind(g.middleware(httpmw.Config{Body: c.body}).Handler), "GET /")
		expect(t, w, 429, "Content-Type: "+c.contentType, "Content-Language: en", "Vary: Accept-Language")
		// A remembered denial counts down in real time, which a busy machine may show.
		equal(t, "body", w.Body.String(), strings.ReplaceAll(documented[i].Code, "14", w.Header().Get("Retry-After")))
	}
}

func TestLanguageIsNegotiated(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 0))
	inEnglish := behind(g.middleware(httpmw.Config{}).Handler)
	inHebrew := behind(g.middleware(httpmw.Config{Language: " HE-il "}).Handler)
	for accept, want := range map[string]string{ // "" is the default language
		"he": "he", "HE-IL": "he", "iw": "he", "en-GB": "en",
		"en;q=0.5, he;q=0.8": "he", "he;q=0, en": "en", "fr, he;q=0.1": "he", "ru-RU,ru;q=0.9,en;q=0.8": "en",
		"": "", "*": "", "fr": "", "ar": "", "he;q=x;;": "", strings.Repeat("fr,", 1000) + "he": "",
	} {
		for fallback, r := range map[string]http.Handler{"en": inEnglish, "he": inHebrew} {
			if want != "" {
				fallback = want
			}
			w := send(r, "GET /", "Accept-Language: "+accept)
			equal(t, fmt.Sprintf("language for %.30q", accept), w.Header().Get("Content-Language"), fallback)
			equal(t, "body is Hebrew", strings.Contains(w.Body.String(), "בקשות"), fallback == "he")
		}
	}
}

func TestOwnMessageStaysText(t *testing.T) {
	t.Parallel()
	r := behind(newRig(t, perMinute("default", 0)).middleware(httpmw.Config{
		Message: func(r *http.Request, _ pglimit.Decision) string { return r.Header.Get("X-Say") },
	}).Handler)
	w := send(r, "GET /", `X-Say: "<b>`)
	expect(t, w, 429, "Content-Language: ")
	equal(t, "body", w.Body.String(), `{"error":{"code":"REQUEST_EXCEEDS_LIMIT","message":"\"\u003cb\u003e","retry_after":60}}`+"\n")
	equal(t, "built-in message", strings.Contains(send(r, "GET /").Body.String(), "can never fit"), true)
}

func TestFailuresLeakNothing(t *testing.T) {
	t.Parallel()
	const secret = "sk_live_4242"
	g := newRig(t)
	for name, c := range map[string]struct {
		caller    httpmw.Caller
		err       error
		tier      string
		status    int
		code, log string
	}{
		"Identify fails":  {err: errors.New("no such key: " + secret), status: 500, code: "INTERNAL_ERROR", log: "Identify failed"},
		"unauthenticated": {err: fmt.Errorf("%s: %w", secret, httpmw.ErrUnauthenticated), status: 401, code: "UNAUTHENTICATED"},
		"Identify is late": {
			err: fmt.Errorf("%s: %w", secret, context.DeadlineExceeded), status: 500, code: "INTERNAL_ERROR", log: "Identify failed",
		},
		"Identify is cancelled": {err: context.Canceled, status: 500, code: "INTERNAL_ERROR", log: "Identify failed"},
		"nobody":                {caller: httpmw.Caller{Workspace: "acme"}, status: 500, code: "INTERNAL_ERROR", log: "neither Key nor Exempt"},
		"unknown tier":          {caller: httpmw.Caller{Key: secret}, tier: "gold", status: 500, code: "INTERNAL_ERROR", log: "gold"},
	} {
		t.Run(name, func(t *testing.T) {
			var log strings.Builder
			var cause error
			r := behind(g.middleware(httpmw.Config{
				Identify: func(*http.Request) (httpmw.Caller, error) { return c.caller, c.err },
				Tier:     func(*http.Request) string { return c.tier },
				Logger:   slog.New(slog.NewTextHandler(&log, nil)),
				Body: func(w http.ResponseWriter, r *http.Request, f httpmw.Refusal) {
					cause = f.Err
					httpmw.ErrorBody(w, r, f)
				},
			}).Handler)
			send(r, "GET /"+secret)
			w := send(r, "GET /"+secret)

			expect(t, w, c.status, "X-RateLimit-Limit: ")
			equal(t, "has a challenge", w.Header().Get("WWW-Authenticate") != "", c.status == 401)
			equal(t, "body has the code", strings.Contains(w.Body.String(), c.code), true)
			equal(t, "Body receives the cause", cause != nil && (c.err == nil || errors.Is(cause, c.err)), true)
			equal(t, "log lines", strings.Count(log.String(), "\n"), min(len(c.log), 1))
			equal(t, "log names the cause", strings.Contains(log.String(), c.log), true)
			if all := fmt.Sprint(w.Header(), w.Body, log.String()); strings.Contains(all, secret) || strings.Contains(all, "served") {
				t.Errorf("leaked: %s", all)
			}
		})
	}
}

func TestAPrintedContextShowsNoSecret(t *testing.T) {
	t.Parallel()
	h := newRig(t).middleware(httpmw.Config{}).Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%v %+v", r.Context(), r.Context())
	}))
	if printed := send(h, "GET /", "Authorization: Bearer hunter2").Body.String(); printed == "" || strings.Contains(printed, "hunter2") {
		t.Errorf("the context prints as %q", printed)
	}
}

func TestDatabaseFailure(t *testing.T) {
	t.Parallel()
	failing := func(name string, mode pglimit.FailureMode) pglimit.Policy {
		return pglimit.Policy{Name: name, Limit: 2, Window: time.Hour, FailureMode: mode}
	}
	g := newRig(t, failing("local", pglimit.FailLocal), failing("admit", pglimit.FailAdmit), failing("refuse", pglimit.FailRefuse))
	under := func(policy string) http.Handler {
		return behind(g.middleware(httpmw.Config{Tier: httpmw.OneTier(policy), Body: httpmw.EnvelopeBody}).Handler)
	}
	g.db.Exec(t, "DROP SCHEMA pglimit CASCADE")

	equal(t, "admitted locally", admitted(t, 4, under("local"), "GET /"), 2)
	expectUnlimited(t, send(under("admit"), "GET /"), 200)
	w := send(under("refuse"), "GET /")
	expect(t, w, 503, "Retry-After: 1", "X-RateLimit-Remaining: ")
	equal(t, "body", w.Body.String(), `{"success":false,"error":{"status":503,"code":"SERVICE_UNAVAILABLE",`+
		`"message":"The service is temporarily unavailable. Try again shortly.","retryAfter":1}}`+"\n")

	g.lim.Close()
	expect(t, send(under("admit"), "GET /"), 503)
}

func TestEndedContext(t *testing.T) {
	t.Parallel()
	g := newRig(t)
	gone, leave := context.WithCancel(t.Context())
	leave()
	late, cancel := context.WithDeadline(t.Context(), time.Time{})
	defer cancel()
	for name, identify := range map[string]func(*http.Request) (httpmw.Caller, error){
		"in the limiter": byHeader,
		"in Identify":    func(r *http.Request) (httpmw.Caller, error) { return httpmw.Caller{}, r.Context().Err() },
	} {
		var log strings.Builder
		r := behind(g.middleware(httpmw.Config{Identify: identify, Logger: slog.New(slog.NewTextHandler(&log, nil))}).Handler)
		for ctx, status := range map[context.Context]int{gone: 499, late: 503} {
			w := httptest.NewRecorder()
			r.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
			equal(t, "status "+name, w.Code, status)
			equal(t, "log "+name, log.String(), "")
		}
	}
}

func TestCancelledRequestWhoseClientWaitsGetsA503(t *testing.T) {
	t.Parallel()
	h := behind(newRig(t).middleware(httpmw.Config{}).Handler)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	shuttingDown := func(s *http.Server) { s.BaseContext = func(net.Listener) context.Context { return cancelled } }
	plainWriter := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { h.ServeHTTP(struct{ http.ResponseWriter }{w}, r) })
	cancelledAbove := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { h.ServeHTTP(w, r.WithContext(cancelled)) })
	for _, server := range []*httptest.Server{
		listen(t, h, false, shuttingDown), listen(t, plainWriter, false, shuttingDown),
		listen(t, cancelledAbove, false), listen(t, cancelledAbove, true),
	} {
		w := fetch(t, server, "GET /", "")
		expect(t, w, 503, "Retry-After: 1")
		equal(t, "body has the code", strings.Contains(w.Body.String(), "SERVICE_UNAVAILABLE"), true)
	}
}

func TestClientThatLeavesGetsA499(t *testing.T) {
	t.Parallel()
	g := newRig(t)
	for _, http2 := range []bool{false, true} {
		ctx, leave := context.WithCancel(t.Context())
		h := behind(g.middleware(httpmw.Config{Identify: func(r *http.Request) (httpmw.Caller, error) {
			leave()
			<-r.Context().Done()
			return byHeader(r)
		}}).Handler)
		status := make(chan int, 1)
		server := listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			logged := middleware.NewWrapResponseWriter(w, r.ProtoMajor)
			h.ServeHTTP(logged, r)
			status <- logged.Status()
		}), http2)
		r, _ := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
		_, err := server.Client().Do(r)
		equal(t, "the client gave up", errors.Is(err, context.Canceled), true)
		equal(t, "status", <-status, 499)
	}
}

func TestRequestThatNeverFitsSaysSo(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 4))
	for _, body := range []func(http.ResponseWriter, *http.Request, httpmw.Refusal){httpmw.ErrorBody, httpmw.EnvelopeBody, httpmw.ProblemBody} {
		mw := g.middleware(httpmw.Config{Body: body, Headers: &httpmw.Headers{}})
		w := send(behind(mw.With(httpmw.Rule{Cost: 5})), "GET /")
		expect(t, w, 429, "X-Should-Retry: false")
		equal(t, "body has the code", strings.Contains(w.Body.String(), `"code":"REQUEST_EXCEEDS_LIMIT"`), true)
	}

	mw := g.middleware(httpmw.Config{})
	expect(t, send(mw.Handler(middleware.NoCache(mw.With(httpmw.Rule{Cost: 5})(behind()))), "GET /"), 429, "X-Should-Retry: false")
	w := send(behind(mw.With(httpmw.Rule{Cost: 4})), "GET /")
	expect(t, w, 429, "X-Should-Retry: ")
	equal(t, "body has the usual code", strings.Contains(w.Body.String(), "RATE_LIMIT_EXCEEDED"), true)
}

func TestBodyAndMessageSeeTheDenialInTheContext(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 9), perMinute("closed", 0))
	inner := g.middleware(httpmw.Config{
		Tier: httpmw.OneTier("closed"),
		Body: func(w http.ResponseWriter, r *http.Request, f httpmw.Refusal) {
			d, _ := httpmw.FromContext(r.Context())
			equal(t, "decision in Body", d, f.Decision)
			httpmw.ErrorBody(w, r, f)
		},
		Message: func(r *http.Request, want pglimit.Decision) string {
			d, _ := httpmw.FromContext(r.Context())
			equal(t, "decision in Message", d, want)
			return ""
		},
	})
	expect(t, send(behind(g.middleware(httpmw.Config{}).Handler, inner.Handler), "GET /"), 429, "X-RateLimit-Limit: 0")
}
