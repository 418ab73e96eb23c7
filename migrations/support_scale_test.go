package migrations_test

import (
	"fmt"
	"strconv"
	"testing"

	"golang.org/x/sync/errgroup"
)

func TestLimitsGoUpToTenToTheFifteenth(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const highest = "1000000000000000"
	d.allow(bulkRequest("a"))
	d.shows("5|"+highest, `SELECT old_limit, new_limit FROM pglimit.set_limit('a', `+highest+`, 'bulk')`)
	d.shows(highest, `SELECT max_requests FROM pglimit.limits_for('a', 'acme') WHERE policy = 'bulk'`)
	if got := strconv.Itoa(d.allow(bulkRequest("a")).Limit); got != highest {
		t.Errorf("the limit is %s, want %s", got, highest)
	}
	d.shows(highest+"|3000000000", `SELECT old_limit, new_limit FROM pglimit.load_overrides($1)`, "key;policy;max_requests\na;bulk;3 000 000 000")
	d.shows("3000000000|"+highest, `SELECT old_max_requests, new_max_requests FROM pglimit.undo(2)`)
	d.shows(highest+"|5", `SELECT old_limit, new_limit FROM pglimit.clear_limit('a', 'bulk')`)
	d.refuses("must be from 0 to "+highest, `SELECT pglimit.set_limit('a', 1000000000000001, 'bulk')`)
	d.refuses("must be from 0 to "+highest, insertOverride+`('a', NULL, 'bulk', 1000000000000001, NULL)`)
}

func TestSetLimitReadsNoOtherTenantsRows(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const keys = 500
	var callers errgroup.Group
	for n := range keys {
		callers.Go(func() error {
			_, err := d.lim.Allow(t.Context(), bulkRequest(fmt.Sprint("key", n)))
			return err
		})
	}
	if err := callers.Wait(); err != nil {
		t.Fatal(err)
	}
	d.db.Exec(t, `
		INSERT INTO pglimit.denials (minute, key, workspace, policy, shadow, denied)
		SELECT pglimit.clock(), key, workspace, policy, false, 1 FROM pglimit.usage`)
	d.shows(strconv.Itoa(keys), `SELECT count(*) FROM pglimit.denials`)

	for _, prepare := range []string{"SELECT", "ANALYZE pglimit.counters, pglimit.denials"} {
		d.db.Exec(t, prepare)
		s := d.as(d.support.URL)
		s.run("BEGIN")
		s.run(`SELECT pglimit.set_limit(workspace => 'idle', max_requests => 1, policy => 'bulk')`)
		s.said("no recent traffic")
		s.run(`SELECT pglimit.set_limit('idle', 1, 'bulk')`)
		s.shows("0", `SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables WHERE relname IN ('counters', 'denials')`)
		s.run("ROLLBACK")
	}
}

func TestUndoReadsAFewRowsOfHistoryForEachStep(t *testing.T) {
	t.Parallel()
	const steps = 1000
	for _, prepare := range []string{"SELECT", "ANALYZE pglimit.override_history"} {
		d := newDesk(t, deskTiers...)
		d.run(`INSERT INTO pglimit.overrides (plan, policy, max_requests) SELECT 'plan' || n, 'bulk', 1 FROM generate_series(1, $1::integer) AS n`, steps)
		d.db.Exec(t, prepare)
		s := d.as(d.support.URL)
		s.run("BEGIN")
		s.shows(strconv.Itoa(steps), undoChange, 1)
		read := s.run(`SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'override_history'`)
		if n, err := strconv.Atoi(read); err != nil || n > 10*steps {
			t.Errorf("after %s, undoing %d steps read %s rows", prepare, steps, read)
		}
	}
}
