package httpmw_test

import (
	"fmt"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const largeLimit = 1_000_000

func prefetched(name string, per pglimit.Scope) pglimit.Policy {
	return pglimit.Policy{Name: name, Limit: largeLimit, Window: time.Minute, Per: per, Prefetch: true}
}

// untilLeased calls request until leases have served it alone 100 times, and returns the number of calls.
func (g *rig) untilLeased(request func()) (calls int) {
	g.t.Helper()
	deadline := time.Now().Add(time.Minute)
	for leased := 0; leased < 100; calls++ {
		if g.t.Failed() || time.Now().After(deadline) {
			g.t.Fatalf("leases have served %d of %d requests", leased, calls)
		}
		before := g.lim.Stats().Latency.Count
		if request(); g.lim.Stats().Latency.Count == before {
			leased++
		}
	}
	return calls
}

// usedAtClose returns what a policy has counted, once the limiter has given its leases back.
func (g *rig) usedAtClose(policy string) int {
	g.lim.Close()
	return testdb.Value[int](g.t, g.db.Pool, `SELECT coalesce(sum(used), 0) FROM pglimit.usage WHERE policy = $1`, policy)
}

func TestALeaseGivesTheUsualHeaders(t *testing.T) {
	t.Parallel()
	g := newRig(t, prefetched("default", pglimit.PerKey))
	r := behind(g.middleware(httpmw.Config{IETFHeaders: true}).Handler)
	first := send(r, "GET /").Result().Header

	calls := g.untilLeased(func() {
		w := send(r, "GET /")
		expect(t, w, 200, "Retry-After: ", "X-RateLimit-Limit: 1000000",
			"X-RateLimit-Reset: "+first.Get("X-RateLimit-Reset"), "RateLimit-Policy: "+first.Get("RateLimit-Policy"))
		if left, err := strconv.Atoi(w.Result().Header.Get("X-RateLimit-Remaining")); err != nil || left >= largeLimit || left < largeLimit/2 {
			t.Errorf("the headers are %v", w.Result().Header)
		}
	})
	equal(t, "used", g.usedAtClose("default"), 1+calls)
}

func TestCostsAndRefundsCorrectWhatLeasesHavePaid(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		handler          http.HandlerFunc
		requests, tokens int
	}{
		"estimate":    {ok, 1, 5},
		"lower cost":  {costing(t, "tokens", 2), 1, 2},
		"higher cost": {costing(t, "tokens", 9), 1, 9},
		"refund":      {func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }, 0, 0},
	} {
		for _, hidden := range []bool{false, true} {
			for _, algorithm := range []pglimit.Algorithm{pglimit.Fixed, pglimit.Rolling} {
				t.Run(fmt.Sprintf("%s, hidden %t, algorithm %d", name, hidden, algorithm), func(t *testing.T) {
					tokens := prefetched("tokens", pglimit.PerWorkspace)
					tokens.Algorithm = algorithm
					g := newRig(t, prefetched("default", pglimit.PerKey), tokens)
					mw := g.middleware(httpmw.Config{Refund: func(status int) bool { return status >= 500 }})
					chain := through(mw, hidden, httpmw.Rule{Also: []string{"tokens"}, Costs: costs{"tokens": 2}}, httpmw.Rule{Costs: costs{"tokens": 5}})

					// Each corrected request comes right after one that shows the leases to be there.
					const corrected = 20
					var plain int
					for range corrected {
						plain += g.untilLeased(func() { expect(t, send(chain.HandlerFunc(ok), "GET /"), 200) })
						send(chain.Handler(c.handler), "GET /")
					}
					equal(t, "requests", g.usedAtClose("default"), plain+corrected*c.requests)
					equal(t, "tokens", g.usedAtClose("tokens"), plain*5+corrected*c.tokens)
				})
			}
		}
	}
}

func TestADenialByAnotherPolicySpendsNothingFromALease(t *testing.T) {
	t.Parallel()
	g := newRig(t, prefetched("default", pglimit.PerKey), perMinute("export", 3))
	mw := g.middleware(httpmw.Config{})
	calls := g.untilLeased(func() { send(behind(mw.Handler), "GET /") })

	export := through(mw, false, httpmw.Rule{Also: []string{"export"}}).HandlerFunc(ok)
	equal(t, "exports", admitted(t, 10, export, "GET /"), 3)
	expect(t, send(export, "GET /"), 429, "X-RateLimit-Limit: 3", "X-RateLimit-Remaining: 0")
	equal(t, "used", g.usedAtClose("default"), calls+3)
}

func TestABlockReachesAKeyThatLeasesServe(t *testing.T) {
	t.Parallel()
	for _, per := range []pglimit.Scope{pglimit.PerKey, pglimit.PerWorkspace} {
		g := newRig(t, prefetched("default", per))
		r := behind(g.middleware(httpmw.Config{}).Handler)
		g.untilLeased(func() { expect(t, send(r, "GET /"), 200) })

		g.db.Exec(t, `SELECT pglimit.block('key')`)
		for inForce := time.Now().Add(time.Second); time.Now().Before(inForce); time.Sleep(time.Millisecond) {
			send(r, "GET /")
		}
		// The workspace's other key keeps its leases coming.
		g.untilLeased(func() { expect(t, send(r, "GET /", "X-Key: 2"), 200) })
		expect(t, send(r, "GET /"), 403, "X-RateLimit-Limit: ")
	}
}
