package httpmw_test

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/httpretry"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestABlockedCallerGetsA403(t *testing.T) {
	t.Parallel()
	g := newRig(t)
	g.db.Exec(t, `SELECT pglimit.block('key', reason => 'leaked')`)
	for _, body := range []func(http.ResponseWriter, *http.Request, httpmw.Refusal){httpmw.ErrorBody, httpmw.EnvelopeBody, httpmw.ProblemBody} {
		r := behind(g.middleware(httpmw.Config{
			Body: body, IETFHeaders: true,
			Message: func(*http.Request, pglimit.Decision) string { return "Slow down." },
		}).Handler)
		for language, message := range map[string]string{"en": "Access has been blocked.", "he": "הגישה נחסמה."} {
			w := send(r, "GET /", "Accept-Language: "+language)
			expect(t, w, 403, "X-Should-Retry: false", "Cache-Control: no-store", "Content-Language: "+language)
			w.Result().Header.Del("X-Should-Retry")
			expectUnlimited(t, w, 403)
			got := w.Body.String()
			if !strings.Contains(got, `"code":"CALLER_BLOCKED"`) || !strings.Contains(got, message) || strings.Contains(got, "retry") {
				t.Errorf("the body is %s", got)
			}
		}
		expect(t, send(r, "GET /", "X-Key: 2"), 200)
	}
}

func TestTheRetryingClientLeavesABlockAlone(t *testing.T) {
	t.Parallel()
	g := newRig(t)
	g.db.Exec(t, `SELECT pglimit.block(workspace => 'acme')`)
	var attempts atomic.Int64
	limited := behind(g.middleware(httpmw.Config{}).Handler)
	server := listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		attempts.Add(1)
		limited.ServeHTTP(w, r)
	}), false)
	server.Client().Transport = &httpretry.Transport{Base: server.Client().Transport}

	expect(t, fetch(t, server, "GET /", ""), 403)
	equal(t, "attempts", attempts.Load(), 1)
	equal(t, "counters", testdb.Value[int](t, g.db.Pool, `SELECT count(*) FROM pglimit.usage`), 0)
}
