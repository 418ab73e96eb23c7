package integration_test

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/httpretry"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestALimitOfZeroCostsAClientOneRequest(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	lim, err := pglimit.New(t.Context(), db.Pool, pglimit.Config{
		Policies: []pglimit.Policy{{Name: "default", Limit: 600, Window: time.Minute}},
		Timeout:  30 * time.Second,
	})
	testdb.Require(t, err)
	defer lim.Close()
	db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests, reason) VALUES ('stopped', 'default', 0, 'test')`)
	mw, err := httpmw.New(lim, httpmw.Config{Identify: func(*http.Request) (httpmw.Caller, error) {
		return httpmw.Caller{Key: "stopped"}, nil
	}})
	testdb.Require(t, err)
	var requests atomic.Int32
	limited := mw.Handler(http.NotFoundHandler())
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		limited.ServeHTTP(w, r)
	}))
	defer server.Close()

	// The client has no deadline, which would keep it from retrying too.
	client := &http.Client{Transport: &httpretry.Transport{MaxAttempts: 2}}
	res, err := client.Get(server.URL)
	testdb.Require(t, err)
	defer res.Body.Close()
	if n := requests.Swap(0); res.StatusCode != http.StatusTooManyRequests || n != 1 {
		t.Fatalf("httpretry: %s after %d requests", res.Status, n)
	}

	status := runFetchWithRetry(t, server.URL, `console.log("%d", (await fetchWithRetry(api)).status);`)
	if n := requests.Load(); status != "429" || n != 1 {
		t.Errorf("fetchWithRetry: %s after %d requests", status, n)
	}
}
