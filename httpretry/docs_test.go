package httpretry_test

import (
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/pglimit/pglimit/internal/doctest"
)

const page = "docs/clients.md"

func TestDocsGo(t *testing.T) { doctest.GoBlocksAreTested(t, page, "httpretry") }

// waitsAtOnce hides setTimeout from the page's code alone, to record its waits and skip them.
// It also serves Debian 12's Node.js 18, which has no global crypto.
const waitsAtOnce = `
	globalThis.crypto ??= (await import("node:crypto")).webcrypto;
	const api = process.argv[2], secret = "secret", waits = [];
	const setTimeout = (wake, ms) => { waits.push(Math.floor(ms / 1000)); wake(); };
`

func TestDocsJavaScript(t *testing.T) {
	t.Parallel()
	// An SDK's go.sum takes in what these tests import, so they do without testdb.Require.
	if err := exec.CommandContext(t.Context(), "node", "--eval", "fetch").Run(); err != nil && os.Getenv("CI") == "" {
		t.Skipf("no Node.js with fetch: %v", err)
	}
	blocks := doctest.Blocks(t, page, "js")
	helper, keyedPost := blocks[0].Code, blocks[1].Code
	const plainPost = `const res = await fetchWithRetry(api, { method: "POST" }).catch(() => ({ status: 0 }));`
	for name, c := range map[string]struct {
		call    string
		answers []answer
		waits   []int
	}{
		"with a key":    {keyedPost, []answer{says(429, "Retry-After", "10800"), says(0), says(409, "Retry-After", "1"), says(503), says(201)}, []int{60, 4, 1, 16}},
		"gives up":      {keyedPost, slices.Repeat([]answer{says(429)}, 5), []int{2, 4, 8, 16}},
		"real conflict": {keyedPost, []answer{says(409)}, nil},
		"replayed":      {keyedPost, []answer{says(503, "Idempotent-Replayed", "true")}, nil},
		"no key, 503":   {plainPost, []answer{says(429, "Retry-After", "14"), says(503)}, []int{14}},
		"never fits":    {keyedPost, []answer{says(429, "X-Should-Retry", "false", "Retry-After", "60")}, nil},
		"blocked":       {keyedPost, []answer{says(403, "X-Should-Retry", "false")}, nil},
		"daily quota":   {keyedPost, []answer{says(429, "Retry-After", "10800", "X-RateLimit-Window", "86400")}, nil},
		"past a window": {keyedPost, []answer{says(429, "Retry-After", "10800", "X-RateLimit-Window", "3600"), says(429, "Retry-After", "61", "X-RateLimit-Window", "60"), says(201)}, []int{60, 60}},
		"reset agrees":  {keyedPost, []answer{says(429, "Retry-After", "10800", "X-RateLimit-Window", "60", "Date", "Sat, 02 Jan 2027 12:00:00 GMT", "X-RateLimit-Reset", "1798902000"), says(201)}, []int{60}},
		"QUERY":         {strings.Replace(plainPost, "POST", "QUERY", 1), []answer{says(503), says(200)}, []int{2}},
		"no key, cut":   {plainPost, []answer{says(0)}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			var mu sync.Mutex
			s := play(c.answers...)
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				mu.Lock()
				defer mu.Unlock()
				res, err := s.RoundTrip(r)
				if err != nil {
					panic(http.ErrAbortHandler)
				}
				maps.Copy(w.Header(), res.Header)
				w.WriteHeader(res.StatusCode)
				_, _ = io.Copy(w, res.Body)
			}))
			node := exec.CommandContext(t.Context(), "node", "--input-type=module", "-", server.URL)
			node.Stdin = strings.NewReader(waitsAtOnce + helper + c.call + `console.log(JSON.stringify({ status: res.status, waits }));`)
			node.Stderr = t.Output()
			out, err := node.Output()
			server.Close()
			if err != nil {
				t.Fatalf("node: %v", err)
			}
			var got struct {
				Status int
				Waits  []int
			}
			if err := json.Unmarshal(out, &got); err != nil {
				t.Fatal(err)
			}
			if got.Status != c.answers[len(c.answers)-1].status || !slices.Equal(got.Waits, c.waits) || len(s.attempts) != len(c.answers) {
				t.Errorf("%+v after %d attempts, want waits %v", got, len(s.attempts), c.waits)
			}
			for _, a := range s.attempts {
				if first := s.attempts[0]; a.key != first.key || a.body != first.body {
					t.Errorf("sent %+v, then %+v", first, a)
				}
			}
		})
	}
}
