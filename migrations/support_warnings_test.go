package migrations_test

import (
	"strconv"
	"testing"
	"time"
)

func TestALoadUnderARetiredPolicyDoesNotRereadItsHistory(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.lim.Close()
	d.clock.Advance(5 * time.Minute)
	d.startLimiter(deskTiers[0])

	const rows = 200
	d.run("BEGIN")
	d.run(`INSERT INTO pglimit.overrides (key, policy, max_requests)
		SELECT n, policy, 9 FROM unnest('{standard,bulk}'::text[]) AS policy, generate_series(1, $1::integer) AS n ORDER BY policy DESC`, rows)
	d.said(`policy "bulk" may be retired`)
	read := d.run(`SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'override_history'`)
	if n, err := strconv.Atoi(read); err != nil || n > rows {
		t.Errorf("the load read %s rows of the history", read)
	}
	d.run("COMMIT")

	d.run(`UPDATE pglimit.overrides SET max_requests = 10`)
	d.said(`policy "bulk" may be retired`)
}
