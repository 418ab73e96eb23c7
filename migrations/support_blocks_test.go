package migrations_test

import (
	"strings"
	"testing"
	"time"
)

const (
	listBlocks     = `SELECT key, workspace, expires_at, reason FROM pglimit.blocks ORDER BY 1, 2`
	suspendBulk    = `UPDATE pglimit.policies SET suspended = true WHERE name = 'bulk'`
	suspendTillOne = `UPDATE pglimit.policies SET suspended = true, suspended_until = '2030-03-01 13:00Z' WHERE name = 'bulk'`
	bulkEnforced   = `SELECT enforced FROM pglimit.limits_for('a', 'acme') WHERE policy = 'bulk'`
)

func TestBlocksShowInLimitsFor(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const limits = `SELECT DISTINCT max_requests, source, expires_at, reason, enforced FROM pglimit.limits_for('a')`
	d.allow(bulkRequest("a"))
	d.run(suspendBulk)

	d.shows("a||leaked", `SELECT key, expires_at, reason FROM pglimit.block(' a', reason => 'leaked ')`)
	d.said("")
	d.run(`SELECT pglimit.block(workspace => 'acme', expires_at => '2030-03-01 15:00+02', reason => 'unpaid')`)
	d.shows("0|key block||leaked|t", limits)
	d.run(`SELECT pglimit.raise_limit('a', 50, 'standard')`)
	d.said(`by the block of key "a"`)

	d.shows("leaked", `SELECT reason FROM pglimit.unblock('a')`)
	d.said(`key "a" is still denied everything, by the block of workspace "acme"`)
	d.shows("0|workspace block|2030-03-01 13:00:00+00|unpaid|t", limits)
	d.clock.Advance(time.Hour)
	d.shows("", limits+` WHERE source LIKE '%block'`)
}

func TestBlocksAreChecked(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	for arguments, want := range map[string]string{
		``:                         "both empty",
		`'a', workspace => 'acme'`: "Give the key alone",
		`'a', '2030-03-01 12:00Z'`: `so this block of key "a" would do nothing`,
		`'a', '04/05/2030'`:        "day and month",
	} {
		d.refuses(want, `SELECT pglimit.block(`+arguments+`)`)
	}
	d.shows("", listBlocks)

	d.shows("", `SELECT * FROM pglimit.unblock('a')`)
	d.said("has no block to lift")
	d.run(`SELECT pglimit.block('a')`)
	d.said("has no recent traffic")
	d.run(`SELECT pglimit.block('a', ` + inAnHour + `)`)
	d.said("shortens the block")
}

func TestBlocksHaveHistoryAndUndo(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(`SELECT pglimit.block('a', '2030-03-01 13:00Z', 'abuse'), pglimit.block(workspace => 'a')`)
	first := d.run(listBlocks)
	d.run(`SELECT pglimit.block('a', reason => 'leaked')`)
	d.run(`SELECT pglimit.unblock('a')`)
	d.shows("1|block|insert||abuse\n2|block|update||leaked\n3|block|delete||",
		`SELECT change_id, kind, action, policy, new_reason FROM pglimit.override_history WHERE key = 'a' ORDER BY step`)

	d.refuses(`the block of key "a", in change 3`, undoChange, 1)
	d.run(undoChange, 3)
	d.run(undoChange, 2)
	d.shows(first, listBlocks)

	d.db.Exec(t, `TRUNCATE pglimit.blocks`)
	d.clock.Advance(time.Hour)
	d.shows("1", undoChange, d.run(lastChange))
	d.shows("|a||", listBlocks)
	d.run(undoChange, 1)
	d.shows("", listBlocks)
}

func TestSuspensionsHaveHistoryAndUndo(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const state = `SELECT suspended, suspended_until FROM pglimit.policies WHERE name = 'bulk'`
	d.run(suspendBulk)
	d.run(suspendBulk)
	d.run(suspendTillOne)
	d.said("Friday 1 March 2030, 13:00:00")
	d.run(`UPDATE pglimit.policies SET suspended = false`)
	d.shows("f|", state)
	d.shows("1|suspension|insert|bulk|\n2|suspension|update|bulk|2030-03-01 13:00:00+00\n3|suspension|delete|bulk|",
		`SELECT change_id, kind, action, policy, new_expires_at FROM pglimit.override_history ORDER BY step`)

	d.refuses(`the suspension of policy "bulk", in change 3`, undoChange, 1)
	d.run(undoChange, 3)
	d.shows("t|2030-03-01 13:00:00+00", state)
	d.run(undoChange, 2)
	d.shows("t|", state)
	d.run(undoChange, 1)
	d.shows("f|", state)
}

func TestSuspensionsExpire(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.refuses("is not suspended", `UPDATE pglimit.policies SET suspended_until = '2030-03-01 13:00Z'`)
	d.refuses("in the past", `UPDATE pglimit.policies SET suspended = true, suspended_until = '2030-03-01 12:00Z'`)
	d.refuses("no time zone", `UPDATE pglimit.policies SET suspended = true, suspended_until = '2030-03-01 13:00'`)

	d.run(`UPDATE pglimit.policies SET suspended = true, suspended_until = '2030-03-01 13:00Z'`)
	d.shows("f", bulkEnforced)
	d.clock.Advance(time.Hour)
	d.shows("t", bulkEnforced)
	d.run(suspendBulk)
	d.shows("f", bulkEnforced)

	d.startLimiter(deskTiers...)
	d.shows("bulk|", `SELECT name, suspended_until FROM pglimit.policies WHERE suspended`)
	d.shows("insert|4", `SELECT action, count(*) FROM pglimit.override_history GROUP BY 1`)
}

func TestDownLosesNoPlanOrBlockUnasked(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.lim.Close()
	provider := newProvider(t, d.db.URL)
	d.run(`SELECT pglimit.set_limit('kept', 1, 'bulk')`)
	for edit, want := range map[string]string{
		`SELECT pglimit.set_limit(plan => 'pro', policy => 'bulk', max_requests => 9)`: "the limits of plans",
		`SELECT pglimit.raise_limit('a', 9, 'bulk')`:                                   "raised limits",
		`SELECT pglimit.block('a')`:                                                    "blocks",
		suspendTillOne:                                                                 "the end of a suspension",
	} {
		d.run(edit)
		if _, err := provider.Down(t.Context()); err == nil || !strings.Contains(err.Error(), "going down would lose "+want) {
			t.Fatalf("after %s: got %.300v, want a refusal", edit, err)
		}
		d.run(undoChange, d.run(lastChange))
	}

	d.run(suspendTillOne)
	d.run(`SELECT pglimit.raise_limit('a', 9, 'bulk', ` + inAnHour + `), pglimit.block('a', ` + inAnHour + `)`)
	d.clock.Advance(time.Hour)
	if _, err := provider.Down(t.Context()); err != nil {
		t.Fatal(err)
	}
	d.shows("kept||bulk|1||", listOverrides)
	d.shows("", `SELECT name FROM pglimit.policies WHERE suspended`)
	d.shows("kept", `SELECT key FROM pglimit.override_history`)
}
