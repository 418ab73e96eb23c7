package integration_test

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// TestRowSizes measures what a row takes on disk, with its indexes and free
// space. It has a server of its own, where no other test holds back pruning.
func TestRowSizes(t *testing.T) {
	if !*long {
		t.Skip("needs -long")
	}
	const keys = 2000
	_, db := testdb.NewServer(t, nil)
	clock := db.FreezeClock(t, time.Now())
	lim := startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: []pglimit.Policy{
		{Name: "fixed", Limit: 600, Window: time.Minute},
		{Name: "rolling", Limit: 600, Window: time.Minute, Algorithm: pglimit.Rolling},
		{Name: "quota", Limit: 600, Period: pglimit.Month, Algorithm: pglimit.Quota},
	}})[0]
	measure := func(what, table string, most int) {
		size := testdb.Value[int](t, db.Pool, fmt.Sprintf(`SELECT pg_total_relation_size('pglimit.%s') / count(*) FROM pglimit.%[1]s`, table))
		if t.Logf("%s: %d B", what, size); size > most {
			t.Errorf("want at most %d B", most)
		}
	}

	for _, c := range []struct {
		policy        string
		seconds, most int
	}{{"fixed", 1, 600}, {"fixed", 100, 600}, {"rolling", 1, 600}, {"rolling", 100, 6000}, {"quota", 100, 700}} {
		db.Exec(t, "TRUNCATE pglimit.counters")
		for range c.seconds {
			var callers errgroup.Group
			for i := range keys {
				callers.Go(func() error {
					req := pglimit.Request{Key: fmt.Sprintf("key_%016d", i), Workspace: "acme", Policies: []string{c.policy}}
					_, err := lim.Allow(t.Context(), req)
					return err
				})
			}
			requireFaultStep(t, callers.Wait())
			clock.Advance(time.Second)
		}
		measure(fmt.Sprintf("a %s counter after %d s of one request a second", c.policy, c.seconds), "counters", c.most)
	}
	measure("that quota's period", "quota_periods", 700)

	db.Exec(t, `INSERT INTO pglimit.denials (minute, key, workspace, policy, shadow, denied)
		SELECT now() + m * interval '1 minute', 'key_' || lpad(k::text, 16, '0'), 'acme', 'default', false, 1
		FROM generate_series(1, 50) m, generate_series(1, 1000) k`)
	measure("a row of denials", "denials", 300)
}
