package migrations_test

import (
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/pglimit/pglimit/pglimit"
)

const insertOverride = `INSERT INTO pglimit.overrides (key, workspace, policy, max_requests, expires_at) VALUES `

func TestOverridesAreCleanedUp(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(`INSERT INTO pglimit.overrides VALUES (NULL, $1, '', $2, 7, NULL, ' ')`, "\ufeff\u00a0Key 1\u200f\t\r\n", " BULK\u00a0")
	d.shows("Key 1||bulk|7||", listOverrides)
	if got := d.allow(bulkRequest("Key 1")).Limit; got != 7 {
		t.Errorf("the limit is %d, want 7", got)
	}

	d.run(`INSERT INTO pglimit.overrides (id, key, policy, max_requests) VALUES (2, 'b', 'bulk', 1)`)
	d.run(insertOverride + `('c', NULL, 'bulk', 1, NULL)`)
}

func TestPolicyMayBeLeftOutWhileThereIsOne(t *testing.T) {
	t.Parallel()
	d := newDesk(t)
	d.allow(pglimit.Request{Key: "a"})
	d.run(`INSERT INTO pglimit.overrides (key, max_requests) VALUES ('a', 3000)`)
	d.shows("default|3000|50", `SELECT policy, old_limit, new_limit FROM pglimit.set_limit('a', 50)`)
	d.shows("default|50|600", `SELECT policy, old_limit, new_limit FROM pglimit.clear_limit('a')`)
}

func TestNamesAreStoredAsTheLimiterStoresThem(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	for i, key := range []string{strings.Repeat("x", 256), strings.Repeat("x", 257), strings.Repeat("ש", 129), strings.Repeat("long", 1<<16), "voilà"} {
		d.run(insertOverride+`($1, NULL, 'bulk', $2, NULL)`, key, 100+i)
		if got := d.allow(bulkRequest(key)).Limit; got != 100+i {
			t.Errorf("a key of %d bytes has the limit %d, want %d", len(key), got, 100+i)
		}
		d.shows("1", `SELECT used FROM pglimit.usage WHERE key = pglimit.stored_name($1)`, key)
	}

	var blanks []rune
	for r := rune(1); r <= unicode.MaxRune; r++ {
		if unicode.In(r, unicode.Cc, unicode.Cf, unicode.White_Space) {
			blanks = append(blanks, r)
		}
	}
	d.shows("a", `SELECT pglimit.stored_name($1)`, string(blanks)+"a"+string(blanks))
	d.refuses("U+000A at position 2", `SELECT pglimit.stored_name($1)`, "a\nb")
	d.refuses("U+200B at position 4", `SELECT pglimit.stored_name($1)`, "key\u200b_1")
}

func TestBadOverridesAreRefused(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	for values, want := range map[string]string{
		`('a', NULL, 'bluk', 1, NULL)`:                     `no policy "bluk" Name one of these as policy: bulk, events, standard.`,
		`('a', NULL, NULL, 1, NULL)`:                       "policy is missing",
		`(' ', NULL, 'bulk', 1, NULL)`:                     "both empty",
		`('a', 'acme', 'bulk', 1, NULL)`:                   "Give the key alone",
		`('a', NULL, 'bulk', -1, NULL)`:                    "max_requests is -1",
		`('a', NULL, 'bulk', NULL, NULL)`:                  "max_requests is missing",
		`('a', NULL, 'events', 1, NULL)`:                   "counts whole workspaces",
		`('a', NULL, 'bulk', 1, '2030-03-01 12:00Z')`:      "in the past",
		`('a', NULL, 'bulk', 1, 'infinity')`:               "Leave it NULL",
		`('a', NULL, 'bulk', 1, '04/05/2030')`:             "day and month",
		`('a', NULL, 'bulk', 1, '2030-04-05')`:             "no time of day",
		`('a', NULL, 'bulk', 1, '2030-04-05 18:00')`:       "no time zone",
		`('a', NULL, 'bulk', 1, '2030-04-05 18:00 UTC+2')`: "unclear time zone",
	} {
		d.refuses(want, insertOverride+values)
	}
	d.shows("", listOverrides)

	d.run(insertOverride + `('04/05/2030', NULL, 'bulk', 1, timestamp '2030-04-05 18:00' AT TIME ZONE 'UTC')`)
	d.said("Friday 5 April 2030, 18:00:00 UTC+00:00")
	d.refuses("no time zone", `UPDATE pglimit.overrides SET expires_at = '2030-04-06 18:00'`)
	d.refuses("cannot change", `UPDATE pglimit.overrides SET id = 77`)
}

func TestAnUnclearExpiryIsRefusedWhateverSurroundsIt(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const insert = `INSERT INTO pglimit.overrides (key, policy, max_requests, expires_at, reason) VALUES ('a', 'bulk', 1, '04/05/2030', `
	for _, script := range []string{
		insert + `'undo (ticket 812)')`,
		"-- the customer's import\n" + insert + `NULL)`,
		`SELECT pglimit.set_limit('b', 1, 'bulk'); ` + insert + `NULL)`,
	} {
		// Editors send a whole script as one query.
		if _, err := d.conn.PgConn().Exec(t.Context(), script).ReadAll(); err == nil || !strings.Contains(err.Error(), "day and month") {
			t.Errorf("%s: got %v", script, err)
		}
		d.run(`DELETE FROM pglimit.overrides`)
	}
}

func TestExpiriesMeanTheSameInEverySession(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(`SET datestyle = 'SQL, DMY'`)
	d.run(`SET timezone = 'Asia/Kolkata'`)
	const check = `SELECT expires_at = '2030-04-05 16:00Z' FROM pglimit.set_limit('a', 1, 'bulk', `
	for _, expiry := range []string{
		`'2030-04-05T16:00:00Z'`, `' 2030-04-05  16:00 utc '`, `'2030-04-05 18:00+02'`, `'2030/4/5 18:00 +0200'`,
		`'2030-04-05 6:00 PM Europe/Berlin'`, `'2030-04-05 12:00 America/New_York'`, `to_timestamp(1901635200)`,
	} {
		d.shows("t", check+expiry+")")
	}
	for expiry, want := range map[string]string{
		`'05.04.2030 18:00 UTC'`:           "day and month",
		`'2030-04-05 18:00 IST'`:           "unclear time zone",
		`timestamp '2030-04-05 18:00'`:     "no time zone",
		`date '2030-04-05'`:                "no time of day",
		`'2030-03-31 02:30 Europe/Berlin'`: "clocks change",
		`'2030-10-27 02:30 Europe/Berlin'`: "clocks change",
	} {
		d.refuses(want, check+expiry+")")
	}
}

func TestTemporaryOverrideGivesWay(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const inForce = `SELECT max_requests FROM pglimit.limits_for('a', 'acme') WHERE policy = 'bulk'`
	d.run(insertOverride + `('a', NULL, 'bulk', 50, NULL), ('a', NULL, 'bulk', 30, '2030-03-01 13:00Z')`)
	d.refuses("duplicate key", insertOverride+`('a', NULL, 'bulk', 40, '2030-03-01 14:00Z')`)
	d.shows("30", inForce)

	d.clock.Advance(time.Hour)
	d.shows("50", inForce)
	d.refuses("in the past", `UPDATE pglimit.overrides SET max_requests = 35 WHERE expires_at IS NOT NULL`)
	d.run(`UPDATE pglimit.overrides SET reason = 'import'`)
	d.run(insertOverride + `('a', NULL, 'bulk', 40, '2030-03-01 14:00Z')`)
	d.shows("40", inForce)
}

func TestSetLimitSaysWhatItChanged(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	request := bulkRequest("a")
	request.Limits = map[string]int{"bulk": 8}
	d.allow(request)

	d.shows("8|30|key override", changeOf+`set_limit(' a', 30, 'Bulk', pglimit.clock() + '1 hour')`)
	d.said("")
	d.shows("30|30|key override", changeOf+`set_limit('a', 50, 'bulk')`)
	d.said("outranked by its temporary override of 30")
	d.shows("8|70|workspace override", changeOf+`set_limit(workspace => 'acme', policy => 'bulk', max_requests => 70)`)
	d.said("override of their own, such as a")
	d.shows("30|50|key override", changeOf+`clear_limit('a', 'bulk', 'Temporary')`)
	d.shows("50|70|workspace override", changeOf+`clear_limit('a', 'bulk')`)
	d.shows("70|70|workspace override", changeOf+`clear_limit('a', 'bulk')`)
	d.said("no override to clear")
	d.refuses("must be standing, temporary or both", changeOf+`clear_limit('a', 'bulk', 'temp')`)

	d.run(`UPDATE pglimit.policies SET suspended = true`)
	d.run(changeOf + `set_limit('A', 1, 'bulk')`)
	d.said(`key "A" has no recent traffic`)
	d.said("denies nothing")
}

func TestSetLimitWarnsOfAWorkspaceGivenAsAKey(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	request := bulkRequest("a")
	request.Policies = []string{"bulk", "events"}
	d.allow(request)
	d.run(`SELECT pglimit.set_limit('acme', 5000, 'bulk')`)
	d.said(`key "acme" has no recent traffic`)
}
