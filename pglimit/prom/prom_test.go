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

func TestMain(m *testing.M) { testdb.Main(m) }

func TestCollector(t *testing.T) {
	t.Parallel()
	limiter, err := pglimit.New(t.Context(), testdb.New(t).Pool, pglimit.Config{
		Timeout: 30 * time.Second, Policies: []pglimit.Policy{{Name: "default", Limit: 2, Window: time.Hour}},
	})
	testdb.Require(t, err)
	defer limiter.Close()
	for range 3 {
		_, err := limiter.Allow(t.Context(), pglimit.Request{Key: "key_123"})
		testdb.Require(t, err)
	}
	collector := prom.NewCollector(limiter)

	if problems, err := testutil.CollectAndLint(collector); err != nil || len(problems) > 0 {
		t.Errorf("lint: %v, %v", problems, err)
	}
	text, err := testutil.CollectAndFormat(collector, expfmt.TypeTextPlain, "pglimit_decisions_total",
		"pglimit_decision_duration_seconds", "pglimit_batch_size", "pglimit_breaker_open", "pglimit_database_failures_total")
	testdb.Require(t, err)
	for _, line := range []string{
		`pglimit_decisions_total{degraded="false",outcome="admitted",policy="default"} 2`,
		`pglimit_decisions_total{degraded="false",outcome="denied",policy="default"} 1`,
		`pglimit_decisions_total{degraded="true",outcome="admitted",policy="default"} 0`,
		`pglimit_decision_duration_seconds_count 3`,
		`pglimit_batch_size_bucket{le="1"} 4`,
		`pglimit_breaker_open 0`,
		`pglimit_database_failures_total 0`,
	} {
		if !strings.Contains(string(text), line+"\n") {
			t.Errorf("no line %s in\n%s", line, text)
		}
	}
	if strings.Contains(string(text), "key_123") {
		t.Errorf("a key shows in\n%s", text)
	}
}

func TestCollectorShowsBlocksAndSuspensions(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	limiter, err := pglimit.New(t.Context(), db.Pool, pglimit.Config{Timeout: 30 * time.Second})
	testdb.Require(t, err)
	defer limiter.Close()
	db.Exec(t, `SELECT pglimit.block('leaked'); UPDATE pglimit.policies SET suspended = true`)
	for _, key := range []string{"leaked", "other"} {
		_, err := limiter.Allow(t.Context(), pglimit.Request{Key: key})
		testdb.Require(t, err)
	}

	text, err := testutil.CollectAndFormat(prom.NewCollector(limiter), expfmt.TypeTextPlain, "pglimit_decisions_total", "pglimit_policy_suspended")
	testdb.Require(t, err)
	for _, line := range []string{
		`pglimit_decisions_total{degraded="false",outcome="blocked",policy="default"} 1`,
		`pglimit_policy_suspended{policy="default"} 1`,
	} {
		if !strings.Contains(string(text), line+"\n") {
			t.Errorf("no line %s in\n%s", line, text)
		}
	}
}
