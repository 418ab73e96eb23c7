package pglimit_test

import (
	"testing"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// A quiet night leaves statistics that say one row, and the morning's keys come before the next ANALYZE.
func TestPlansMadeForATinyTableReadOnlyTheirOwnCounters(t *testing.T) {
	t.Parallel()
	const others = 2000
	db := testdb.New(t)
	db.Exec(t, "ALTER TABLE pglimit.counters SET (autovacuum_enabled = off)")
	second := rolling(hourly(perMinute(100)))
	second.Name = "second"
	limiter := start(t, db, hourly(perMinute(100)), second,
		pglimit.Policy{Name: "daily", Algorithm: pglimit.Quota, Period: pglimit.Day, Limit: 100})
	reserveAndCancel := func(policies ...string) {
		testdb.Require(t, mustReserve(t, limiter, pglimit.Request{Key: "k", Policies: policies}).Cancel(t.Context()))
	}
	takeEachPath := func() {
		reserveAndCancel("default")
		reserveAndCancel("second")
		reserveAndCancel("default", "second")
		allow(t, limiter, pglimit.Request{Key: "k", Policies: []string{"daily"}})
	}

	allow(t, limiter, pglimit.Request{Key: "k"})
	db.Exec(t, "VACUUM ANALYZE pglimit.counters")
	takeEachPath()
	db.Exec(t, `INSERT INTO pglimit.counters
		SELECT b.* FROM generate_series(1, $1::integer) AS i, pglimit.blank_counter('a' || i, 'default/key/fixed/3600/', '1 hour') AS b`, others)
	takeEachPath()
	limiter.Close()

	const ofCounters = " FROM pg_stat_user_tables WHERE relid = 'pglimit.counters'::regclass"
	eventually(t, "the limiter's sessions have reported their updates", func() bool {
		return testdb.Value[int](t, db.Pool, "SELECT n_tup_upd"+ofCounters) >= 17
	})
	if read := testdb.Value[int](t, db.Pool, "SELECT seq_tup_read + idx_tup_fetch"+ofCounters); read >= others {
		t.Errorf("%d rows were read, want only the key's own", read)
	}
}
