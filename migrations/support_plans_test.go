package migrations_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

const (
	changeOf   = `SELECT old_limit, new_limit, source FROM pglimit.`
	inAnHour   = `expires_at => pglimit.clock() + '1 hour'`
	inTwoHours = `expires_at => pglimit.clock() + '2 hours'`
)

// withLimit is a request for which the application passes a limit.
func withLimit(key string, limit int) pglimit.Request {
	r := bulkRequest(key)
	r.Limits = map[string]int{"bulk": limit}
	return r
}

func (d *desk) hasLimit(want int, r pglimit.Request) {
	d.t.Helper()
	if got := d.allow(r).Limit; got != want {
		d.t.Errorf("%s has the limit %d, want %d", r.Key, got, want)
	}
}

func TestOverridesRankByKeyWorkspaceAndPlan(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const inForce = `SELECT max_requests, source FROM pglimit.limits_for('a', 'acme', 'pro') WHERE policy = 'bulk'`
	d.shows("5|policy", inForce)
	limit := 100
	for _, subject := range [][2]string{{"plan", "pro"}, {"workspace", "acme"}, {"key", "a"}} {
		for _, expiry := range []string{"expires_at => NULL", inAnHour} {
			limit--
			d.run(fmt.Sprintf(`SELECT pglimit.set_limit(%s => $1, policy => 'bulk', max_requests => $2, %s)`, subject[0], expiry), subject[1], limit)
			d.shows(fmt.Sprintf("%d|%s override", limit, subject[0]), inForce)
		}
	}
	d.clock.Advance(time.Hour)
	d.shows("95|key override", inForce)
	d.run(`SELECT pglimit.clear_limit('a', 'bulk'), pglimit.clear_limit(workspace => 'acme', policy => 'bulk')`)
	d.shows("99|plan override", inForce)
	d.shows("bulk|99|t\nevents|20|f\nstandard|10|f", `SELECT policy, max_requests, certain FROM pglimit.limits_for(plan => ' pro')`)
}

func TestPlansHaveChecksHistoryAndUndo(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const plans = `SELECT plan, policy, max_requests, at_least FROM pglimit.overrides`
	d.shows("pro||50", `SELECT plan, old_limit, new_limit FROM pglimit.set_limit(plan => 'pro ', policy => 'events', max_requests => 50)`)
	d.said(`plan "pro" has no recent traffic`)
	d.shows("50|70|plan override", changeOf+`raise_limit(plan => 'pro', policy => 'events', max_requests => 70)`)
	d.run(`UPDATE pglimit.overrides SET plan = 'team'`)
	d.shows("override|insert|pro||f\noverride|update|pro|f|t\noverride|delete|pro|t|\noverride|insert|team||t",
		`SELECT kind, action, plan, old_at_least, new_at_least FROM pglimit.override_history ORDER BY step`)

	d.refuses(`policy "events" of plan "pro", in change 3`, undoChange, 2)
	d.run(undoChange, 3)
	d.shows("pro|events|70|t", plans)
	d.run(undoChange, 2)
	d.shows("pro|events|50|f", plans)

	d.refuses(`both key "a" and plan "pro"`, `SELECT pglimit.set_limit('a', 1, 'bulk', plan => 'pro')`)
	d.refuses("duplicate key", `INSERT INTO pglimit.overrides (plan, policy, max_requests) VALUES ('pro', 'events', 1)`)
	d.refuses(`override of plan "pro" would do nothing`, `UPDATE pglimit.overrides SET expires_at = '2030-01-01 00:00Z'`)
	d.shows("50||", changeOf+`clear_limit(plan => 'pro', policy => 'events')`)
	d.shows("", plans)
}

func TestRaiseLimitCapsNobody(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.allow(withLimit("a", 20))
	d.shows("20|50|key override", changeOf+`raise_limit('a', 50, 'bulk', reason => 'goodwill')`)
	d.said("")
	d.hasLimit(50, withLimit("a", 20))
	d.hasLimit(20000, withLimit("a", 20000))
	d.shows("20000|20000|plan", changeOf+`raise_limit('a', 60, 'bulk')`)

	// A floor lifts what ranks after it, and gives way to what ranks before it.
	d.run(`SELECT pglimit.set_limit(workspace => 'acme', policy => 'bulk', max_requests => 30)`)
	d.hasLimit(60, withLimit("a", 20000))
	d.run(`SELECT pglimit.raise_limit(workspace => 'acme', policy => 'bulk', max_requests => 80, ` + inTwoHours + `)`)
	d.hasLimit(80, withLimit("a", 20000))
	d.run(`SELECT pglimit.set_limit('a', 40, 'bulk', ` + inAnHour + `)`)
	d.hasLimit(40, withLimit("a", 20000))
	d.clock.Advance(2 * time.Hour)
	d.hasLimit(60, withLimit("a", 20000))
}

func TestRaiseLimitReplacesNoHigherOverride(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(`SELECT pglimit.set_limit('a', 5000, 'bulk', reason => 'contract'), pglimit.set_limit('b', 5000, 'bulk', ` + inAnHour + `)`)
	before := d.run(listOverrides)
	d.shows("5000|5000|key override", changeOf+`raise_limit('a', 3000, 'bulk')`)
	d.said("nothing was changed")
	d.shows("5000|5000|key override", changeOf+`raise_limit('b', 3000, 'bulk', `+inAnHour+`)`)
	d.refuses("would replace and lower", changeOf+`raise_limit('b', 3000, 'bulk', `+inTwoHours+`)`)
	d.shows(before, listOverrides)

	d.clock.Advance(time.Hour)
	d.shows("|3000|key override", changeOf+`raise_limit('b', 3000, 'bulk', `+inAnHour+`)`)
}

func TestOldLimitIsWhatTheCallerHad(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const acme = `(workspace => 'acme', policy => 'bulk'`
	d.allow(withLimit("a", 1000))
	d.shows("1000|200|workspace override", changeOf+`set_limit`+acme+`, max_requests => 200)`)
	d.shows("200|1000|plan", changeOf+`clear_limit`+acme+`)`)

	d.allow(bulkRequest("b"))
	d.shows("|200|workspace override", changeOf+`set_limit`+acme+`, max_requests => 200)`)
	d.shows("200||", changeOf+`clear_limit`+acme+`)`)

	d.shows("|7|key override", changeOf+`set_limit('idle', 7, 'bulk')`)
	d.shows("bulk|1000|t\nevents|20|f\nstandard|10|f", `SELECT policy, max_requests, certain FROM pglimit.limits_for('a')`)
}

func TestEveryEditThatLowersALiveKeySaysSo(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ before, edit, want string }{
		"set_limit": {"", `SELECT pglimit.set_limit(workspace => 'acme', policy => 'bulk', max_requests => 200)`, `key "a" from 1000 to 200`},
		"insert":    {"", insertOverride + `('a', NULL, 'bulk', 200, NULL)`, `key "a" from 1000 to 200`},
		"sheet":     {"", `SELECT pglimit.load_overrides(E'key,policy,max_requests\na,bulk,200')`, `key "a" from 1000 to 200`},
		"update":    {`('b', NULL, 'bulk', 300, NULL)`, `UPDATE pglimit.overrides SET max_requests = 200`, `key "b" from 300 to 200`},
		"move":      {`('b', NULL, 'bulk', 3000, NULL)`, `UPDATE pglimit.overrides SET key = 'a'`, `key "b" from 3000 to 5`},
		"delete":    {`(NULL, 'acme', 'bulk', 300, NULL)`, `DELETE FROM pglimit.overrides`, `key "b" from 300 to 5`},
		"undo":      {`('a', NULL, 'bulk', 3000, NULL)`, `SELECT pglimit.undo(1)`, `key "a" from 3000 to 1000`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDesk(t, deskTiers...)
			d.allow(withLimit("a", 1000))
			d.allow(bulkRequest("b"))
			if c.before != "" {
				d.run(insertOverride + c.before)
			}
			for _, isolation := range []string{"READ COMMITTED", "SERIALIZABLE"} {
				d.run("BEGIN ISOLATION LEVEL " + isolation)
				d.run(c.edit)
				if want := "this lowers " + c.want + ` under policy "bulk"`; len(d.notices) != 1 || d.notices[0] != want {
					t.Errorf("%s: the notices are %q, want only %q", isolation, d.notices, want)
				}
				d.run("ROLLBACK")
			}
		})
	}
}

func TestTheWarningOfLoweredKeysIsShort(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	for n := range 12 {
		d.allow(bulkRequest(fmt.Sprint("key", n)))
	}
	d.allow(pglimit.Request{Workspace: "acme", Policies: []string{"events"}})
	d.run(insertOverride + `(NULL, 'acme', 'bulk', 1, NULL)`)
	d.said(`from 5 to 1 under policy "bulk", and more`)
	d.run(insertOverride + `(NULL, 'acme', 'events', 1, NULL)`)
	d.said(`this lowers workspace "acme" from 20 to 1`)
}

func TestAnAddressThatNoCallerHasIsWarnedOf(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.allow(bulkRequest("ip:192.0.2.0/24"))
	for _, key := range []string{"ip:10.0.0.0/8", "ip:10.0.0.1/32", "ip:10.0.*", "ip:2001:db8::1", "ip:2001:db8::/48", "ip:2001:DB8::/64"} {
		d.run(insertOverride+`($1, NULL, 'bulk', 9, NULL)`, key)
		d.said("a range does not cover its addresses")
		d.run(`SELECT pglimit.block($1)`, key)
		d.said("a range does not cover its addresses")
	}
	for _, key := range []string{"ip:192.0.2.7", "ip:2001:db8::/64", "ip:64:ff9b:1::a00:1", "ip:192.0.2.0/24"} {
		d.run(insertOverride+`($1, NULL, 'bulk', 9, NULL)`, key)
		d.said("")
	}
}

func TestARetiredPolicyIsWarnedOfOnce(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.lim.Close()
	d.clock.Advance(5 * time.Minute)
	d.startLimiter(deskTiers[0])

	d.run(insertOverride + `('a', NULL, 'standard', 9, NULL)`)
	d.said("")
	d.run(insertOverride + `('a', NULL, 'bulk', 9, NULL), ('b', NULL, 'bulk', 9, NULL)`)
	d.said(`policy "bulk" may be retired`)
	if len(d.notices) != 1 {
		t.Errorf("the notices are %q, want one", d.notices)
	}
}

func TestATimeThatOnlySelectsRowsMayBeUnclear(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(insertOverride + `('a', NULL, 'bulk', 1, '2030-03-04 00:00Z')`)
	d.run(`UPDATE pglimit.overrides SET max_requests = 5 WHERE expires_at = '2030-03-04'`)
	d.said("")
	d.run(`UPDATE pglimit.overrides SET expires_at = '2030-03-05 00:00Z' WHERE expires_at < '2030-03-05'`)
	d.run(`INSERT INTO pglimit.overrides (key, policy, max_requests, expires_at)
		SELECT 'b', policy, max_requests, expires_at FROM pglimit.overrides o WHERE o.expires_at = '2030-03-05'`)
	d.refuses("no time of day", `UPDATE pglimit.overrides SET expires_at = '2030-03-06' WHERE expires_at = '2030-03-05'`)
	d.shows("a||bulk|5|2030-03-05 00:00:00+00|\nb||bulk|5|2030-03-05 00:00:00+00|", listOverrides)
}

func TestLimitsForShowsAQuotasPeriod(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers[1], pglimit.Policy{Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: 9})
	d.shows("bulk|60|\nmonthly||month", `SELECT policy, window_seconds, period FROM pglimit.limits_for('a')`)
}

func TestFingerprintIsTheSameInSQL(t *testing.T) {
	t.Parallel()
	d := newDesk(t)
	for _, name := range []string{"", "Ann@example.com ", "zoë@example.com"} {
		d.shows(pglimit.Fingerprint(name), `SELECT pglimit.fingerprint($1)`, name)
	}
}

func onPlan(key, plan string, limit int) pglimit.Request {
	r := withLimit(key, limit)
	r.Plan = plan
	return r
}

func TestAPlansEditKnowsItsCallers(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const setPro = changeOf + `set_limit(plan => 'pro', policy => 'bulk', max_requests => $1)`
	d.run(`SELECT pglimit.set_limit('contract', 9000, 'bulk')`)
	for key, plan := range map[string]string{"a": "pro", "contract": "pro", "b": "free"} {
		d.allow(onPlan(key, plan, 1000))
	}

	d.shows("1000|200|plan override", setPro, 200)
	if want := `this lowers key "a" from 1000 to 200 under policy "bulk"`; len(d.notices) != 1 || d.notices[0] != want {
		t.Errorf("the notices are %q, want only %q", d.notices, want)
	}
	d.shows("200|5000|plan override", setPro, 5000)
	d.said("")
	d.shows("a|pro|5000|plan override\nb|free|1000|plan\ncontract|pro|9000|key override",
		`SELECT key, plan, max_requests, source FROM pglimit.usage ORDER BY 1`)
	d.shows("|3000|workspace override", changeOf+`set_limit(workspace => 'acme', policy => 'bulk', max_requests => 3000)`)
	d.said(`this lowers key "a" from 5000 to 3000`)
}

func TestAKeysPlanShowsUnderPoliciesThatItHasNotUsed(t *testing.T) {
	t.Parallel()
	d := newDesk(t, append(slices.Clip(deskTiers), pglimit.Policy{Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: 9})...)
	d.allow(pglimit.Request{Key: "a", Workspace: "acme", Plan: "pro", Policies: []string{"monthly"}})
	d.run(`SELECT pglimit.set_limit(plan => 'pro', policy => name, max_requests => 700) FROM pglimit.policies`)
	d.shows("700|plan override|t", `SELECT DISTINCT max_requests, source, certain FROM pglimit.limits_for('a')`)
	d.shows("700", `SELECT max_requests FROM pglimit.quota_usage`)
}
