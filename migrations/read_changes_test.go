package migrations_test

import "testing"

// Every instance reads each change, on the connection that its decisions use.
func TestReadingAChangeSkipsAnEarlierImport(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests) SELECT 'key' || n, 'bulk', 7 FROM generate_series(1, 2000) AS n`)
	d.db.Exec(t, `ANALYZE pglimit.changes, pglimit.override_history`)
	d.db.Exec(t, `SELECT pglimit.set_limit('a', 9, 'bulk')`)

	owner := d.as(d.db.URL)
	owner.run("BEGIN")
	owner.shows("a|9", `SELECT key, max_requests FROM pglimit.read_changes_v2('1s', '{bulk}', pglimit.committed_version() - 1, 1000) WHERE NOT temporary`)
	owner.shows("0", `SELECT (seq_tup_read + idx_tup_fetch) / 100 FROM pg_stat_xact_user_tables WHERE relname = 'override_history'`)
}
