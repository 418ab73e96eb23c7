package main

import (
	"net/http"
	"strings"
	"testing"

	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/testdb"
)

func TestDocumentsStayInTheirWorkspaceAndApp(t *testing.T) {
	t.Parallel()
	_, demo := start(t, "flat")
	owner, stranger := demo.NewKey(t, "key_123", "acme"), demo.NewKey(t, "key_456", "globex")
	const empty = `{"documents":[]}`

	create := request(createCall, owner)
	create.Header = http.Header{"Idempotency-Key": {"once"}}
	expect(t, demo.Do(t, create), http.StatusCreated, `{"id":1}`)
	retry := demo.Do(t, create)
	expect(t, retry, http.StatusCreated, `{"id":1}`)
	if retry.Header.Get("Idempotent-Replayed") != "true" || retry.Int(t, "X-RateLimit-Remaining") != 598 {
		t.Errorf("a retry has the headers %v, want a replay that is counted", retry.Header)
	}

	expect(t, demo.Do(t, request(listCall, stranger)), http.StatusOK, empty)
	expect(t, demo.Do(t, demotest.Request{Path: "/v1/sales/documents", Secret: owner}), http.StatusOK, empty)
	expect(t, demo.Do(t, request(deleteCall, stranger)), http.StatusNoContent, "")
	expect(t, demo.Do(t, request(listCall, owner)), http.StatusOK, `{"documents":[{"id":1,"title":"Quarterly report"}]}`)
	expect(t, demo.Do(t, request(deleteCall, owner)), http.StatusNoContent, "")
	expect(t, demo.Do(t, request(listCall, owner)), http.StatusOK, empty)

	create.Secret = stranger
	expect(t, demo.Do(t, create), http.StatusCreated, `{"id":2}`)
}

func TestBadRequestsNameTheCause(t *testing.T) {
	t.Parallel()
	_, demo := start(t, "tiered")
	secret := demo.NewKey(t, "key_123", "")
	for _, c := range []struct {
		call
		status int
		want   string
	}{
		{call{"POST", "/demo/keys", ""}, 400, "must be a JSON object"},
		{call{"POST", "/demo/keys", `{"id":"  "}`}, 400, `\"id\" has 0 bytes`},
		{call{"POST", "/demo/keys", `{"id":7}`}, 400, `\"id\" must be a string`},
		{call{"POST", "/demo/keys", `{"id":"k","workspace":"` + strings.Repeat("w", 2001) + `"}`}, 400, `\"workspace\" has 2001 bytes`},
		{call{"POST", "/demo/keys", `{"id":"k","plan":"gold"}`}, 400, `\"plan\" must be one of free, pro`},
		{call{"POST", "/demo/keys", strings.Repeat(" ", maxBodyBytes+1)}, 413, "at most 65536 bytes"},
		{call{"POST", "/v1/office/documents", `{}`}, 400, `\"title\" has 0 bytes`},
		{call{"POST", "/v1/office/documents", `{"title":"a\u0000"}`}, 400, "NUL"},
		{call{"DELETE", "/v1/office/documents/first", ""}, 400, "must be a whole number"},
	} {
		expect(t, demo.Do(t, request(c.call, secret)), c.status, c.want)
	}
	expect(t, demo.Do(t, request(listCall, "")), http.StatusUnauthorized, "POST /demo/keys")
	expect(t, demo.Do(t, request(listCall, demo.NewSession(t))), http.StatusUnauthorized, "POST /demo/keys")
}

func TestOnlyKnownAppsAreCounted(t *testing.T) {
	t.Parallel()
	db, demo := start(t, "tiered")
	secret := demo.NewKey(t, "key_123", "acme")

	for _, app := range []string{"games", "Office", "%6Fffice", "office%2Fx", ""} {
		expect(t, demo.Do(t, request(call{"POST", "/v1/" + app + "/export", ""}, secret)), http.StatusNotFound, "office, sales")
	}
	for _, app := range apps {
		expect(t, demo.Do(t, request(call{"POST", "/v1/" + app + "/export", ""}, secret)), http.StatusOK, "accepted")
	}
	if n := testdb.Value[int](t, db.Pool, `SELECT count(*) FROM pglimit.counters`); n != 6 {
		t.Errorf("%d counters, want one for each of six apps", n)
	}
}

func TestOpenRoutesAreNotLimited(t *testing.T) {
	t.Parallel()
	db, demo := start(t, " Tiered")
	secret := demo.NewKey(t, "key_123", "acme")
	demo.Do(t, request(exportCall, secret))

	for path, want := range map[string]string{
		"/":            "<title>pglimit</title>",
		"/page/app.js": "import",
		"/healthz":     "ready",
		"/metrics":     `policy="bulk"} 1`,
	} {
		r := demo.Do(t, demotest.Request{Path: path, Secret: secret})
		expect(t, r, http.StatusOK, want)
		if r.Header.Get("X-RateLimit-Limit") != "" {
			t.Errorf("%s is limited", path)
		}
	}
	if strings.Contains(demo.Output(), db.URL) {
		t.Error("the demo printed DATABASE_URL, with its password")
	}
}
