package migrations_test

import (
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/pglimit/pglimit/pglimit"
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

func TestLoweringIsToldOfAKeyThatIsLiveUnderAnotherPolicy(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(`SELECT pglimit.set_limit(plan => 'pro', policy => 'bulk', max_requests => 5000)`)
	d.allow(pglimit.Request{Key: "a", Workspace: "acme", Plan: "pro", Policies: []string{"standard"}})

	for _, subject := range []string{"key => 'a'", "workspace => 'acme'", "plan => 'pro'"} {
		d.run("BEGIN")
		d.run(`SELECT pglimit.set_limit(` + subject + `, policy => 'bulk', max_requests => 200)`)
		d.said(`this lowers key "a" from 5000 to 200 under policy "bulk"`)
		d.run("ROLLBACK")
	}

	// The limit that came with a request under one policy says nothing about another.
	d.allow(pglimit.Request{Key: "b", Policies: []string{"standard"}, Limits: map[string]int{"standard": 900}})
	d.run(`SELECT pglimit.set_limit('b', 1, 'bulk')`)
	d.said("")

	// A counter from before a downgrade does not count.
	d.clock.Advance(time.Second)
	d.allow(pglimit.Request{Key: "a", Workspace: "acme", Plan: "free", Policies: []string{"bulk"}})
	d.run(`SELECT pglimit.set_limit('a', 200, 'bulk')`)
	d.said("")
}

func TestLoweringNamesEachKeyOnceHoweverManyAppsItHas(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	for _, key := range []string{"a", "b"} {
		for app := range 12 {
			d.allow(pglimit.Request{Key: key, Workspace: "acme", App: fmt.Sprint(app), Policies: []string{"standard"}})
		}
	}
	d.run(`SELECT pglimit.set_limit(workspace => 'acme', policy => 'standard', max_requests => 2)`)
	const want = `this lowers key "a" from 10 to 2 under policy "standard", key "b" from 10 to 2 under policy "standard"`
	if len(d.notices) != 1 || d.notices[0] != want {
		t.Errorf("the notices are %q, want %q", d.notices, want)
	}
}

func TestAShortRaiseSaysThatItEndsALongerOne(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.allow(bulkRequest("a"))
	d.run(`SELECT pglimit.raise_limit('a', 100, 'bulk', '2030-04-01 00:00Z')`)
	d.run(`SELECT pglimit.raise_limit('a', 150, 'bulk', '2030-05-01 00:00Z')`)
	d.said("")
	d.run(`SELECT pglimit.raise_limit('a', 200, 'bulk', '2030-03-02 00:00Z')`)
	d.said(`key "a" had a temporary override of 150 until Wednesday 1 May 2030`)
}

func TestAnExpiryThatIsNoDateIsNamedForWhatItIs(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	for _, expiry := range []string{`'1 hour'`, `'30d'`, `'in 2 weeks'`, `interval '1 hour'`, `interval '1 month 3 days'`, `'tomorrow'`, `'leaked'`} {
		d.refuses("is not a date and time For a time from now, write now() + interval", `SELECT pglimit.block('a', `+expiry+`)`)
	}
	for _, expiry := range []string{`'03/04/2031 18:00 UTC'`, `'14 Mar 2031'`, `'3.4.31'`} {
		d.refuses("is not written as year-month-day", `SELECT pglimit.block('a', `+expiry+`)`)
	}
}

func TestLimitsForWarnsOfAPlanThatNobodyKnows(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(`SELECT pglimit.set_limit(plan => 'pro', policy => 'bulk', max_requests => 5000)`)
	d.allow(pglimit.Request{Key: "a", Plan: "free", Policies: []string{"bulk"}})
	for _, plan := range []string{"pro", "free"} {
		d.run(`SELECT pglimit.limits_for(plan => $1)`, plan)
		d.said("")
	}
	d.run(`SELECT pglimit.limits_for(plan => 'Pro')`)
	d.said(`plan "Pro" has no override and no recent traffic`)
}
