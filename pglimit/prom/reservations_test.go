package prom_test

import (
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/common/expfmt"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
	"github.com/pglimit/pglimit/pglimit/prom"
)

func TestCollectorShowsReservationsPlacesAndWaiters(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	limiter, err := pglimit.New(ctx, testdb.New(t).Pool, pglimit.Config{Timeout: 30 * time.Second, Policies: []pglimit.Policy{
		{Name: "default", Algorithm: pglimit.TokenBucket, Limit: 1, Window: time.Hour},
		{Name: "exports", Algorithm: pglimit.Concurrent, Limit: 9, Window: time.Hour},
	}})
	testdb.Require(t, err)
	defer limiter.Close()
	for i := range 6 {
		res, err := limiter.Reserve(ctx, pglimit.Request{Key: "k", Policies: []string{"exports"}})
		testdb.Require(t, err)
		if i == 0 {
			testdb.Require(t, res.Cancel(ctx))
		} else if i < 3 {
			testdb.Require(t, res.Settle(ctx, nil))
		}
	}
	for range 2 {
		go func() { _, _ = limiter.Wait(ctx, pglimit.Request{Key: "k"}) }()
	}
	for deadline := time.Now().Add(30 * time.Second); limiter.Stats().Waiting == 0 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}

	text, err := testutil.CollectAndFormat(prom.NewCollector(limiter), expfmt.TypeTextPlain,
		"pglimit_reservations_total", "pglimit_in_progress", "pglimit_waiting")
	testdb.Require(t, err)
	for _, line := range []string{
		`pglimit_reservations_total{outcome="cancelled",policy="exports"} 1`,
		`pglimit_reservations_total{outcome="settled",policy="exports"} 2`,
		`pglimit_in_progress{policy="exports"} 3`,
		`pglimit_waiting 1`,
	} {
		if !strings.Contains(string(text), line+"\n") {
			t.Errorf("no line %s in\n%s", line, text)
		}
	}
}
