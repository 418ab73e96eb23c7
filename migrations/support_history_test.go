package migrations_test

import (
	"testing"
	"time"
)

const (
	lastChange = `SELECT max(change_id) FROM pglimit.override_history`
	undoChange = `SELECT count(*) FROM pglimit.undo($1)`
)

func TestHistoryNamesTheLoginRole(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	person := d.db.NewRole(t)
	d.db.ExecAsAdmin(t, "GRANT "+d.support.Name+" TO "+person.Name)
	p := d.as(person.URL)
	p.run("SET ROLE " + d.support.Name)
	p.run(insertOverride + `('a', NULL, 'bulk', 1, NULL)`)
	p.run(`UPDATE pglimit.overrides SET max_requests = 2`)
	p.run(`UPDATE pglimit.overrides SET max_requests = 2`)
	p.run(`UPDATE pglimit.overrides SET key = 'b'`)
	d.db.Exec(t, `TRUNCATE pglimit.overrides`)

	d.shows("1|t|insert|a||1\n2|t|update|a|1|2\n3|t|delete|a|2|\n3|t|insert|b||2\n4|f|delete|b|2|", `
		SELECT change_id, changed_by = $1, action, key, old_max_requests, new_max_requests
		FROM pglimit.override_history WHERE changed_at = pglimit.clock() ORDER BY step`, person.Name)
}

func TestUndoReversesAWholeTransaction(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(insertOverride + `('a', NULL, 'bulk', 1, NULL), ('b', NULL, 'bulk', 2, '2030-04-01 00:00Z'), (NULL, 'acme', 'events', 3, NULL)`)
	before := d.run(listOverrides)
	for _, sql := range []string{
		`BEGIN`,
		`UPDATE pglimit.overrides SET max_requests = 0, reason = 'oops'`,
		`DELETE FROM pglimit.overrides WHERE key = 'a'`,
		`SAVEPOINT s`,
		`UPDATE pglimit.overrides SET key = 'a', expires_at = NULL WHERE key = 'b'`,
		insertOverride + `('c', NULL, 'bulk', 9, NULL)`,
		`COMMIT`,
	} {
		d.run(sql)
	}
	after := d.run(listOverrides)

	d.shows("7", undoChange, d.run(lastChange))
	d.shows(before, listOverrides)
	d.run(undoChange, d.run(lastChange))
	d.shows(after, listOverrides)
}

func TestUndoKeepsLaterChanges(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(insertOverride + `('a', NULL, 'bulk', 1, NULL), ('b', NULL, 'bulk', 1, NULL)`)
	d.run(`UPDATE pglimit.overrides SET max_requests = 2 WHERE key = 'a'`)
	d.refuses(`of key "a", in change 2`, undoChange, 1)
	d.shows("a||bulk|2||\nb||bulk|1||", listOverrides)

	d.run(`DELETE FROM pglimit.overrides WHERE key = 'b'`)
	deletion := d.run(lastChange)
	d.run(insertOverride + `('b', NULL, 'bulk', 3, NULL)`)
	d.refuses(`of key "b", in change `+d.run(lastChange), undoChange, deletion)
	d.refuses("there is no change 999", undoChange, 999)
}

func TestUndoBringsBackNothingThatHasExpired(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(insertOverride + `('a', NULL, 'bulk', 1, '2030-03-01 13:00Z')`)
	d.run(`UPDATE pglimit.overrides SET expires_at = NULL`)
	d.clock.Advance(2 * time.Hour)
	d.shows("1", undoChange, 2)
	d.shows("", listOverrides)
	d.shows("0", undoChange, 1)
	d.said("have expired")
}

func TestUndoKeepsALaterChangeThatLooksTheSame(t *testing.T) {
	t.Parallel()
	const (
		block    = `SELECT pglimit.block('a')`
		override = `SELECT pglimit.set_limit('a', 1, 'bulk')`
		ofPlan   = `SELECT pglimit.set_limit(plan => 'pro', policy => 'bulk', max_requests => 1)`
		inForce  = `SELECT (SELECT count(*) FROM pglimit.blocks) + (SELECT count(*) FROM pglimit.overrides) + count(*)
			FROM pglimit.policies WHERE suspended`
	)
	for name, c := range map[string]struct{ edit, between string }{
		"a lifted block":       {block, `SELECT pglimit.unblock('a')`},
		"an edited block":      {block, `SELECT pglimit.block('a', reason => 'leaked')`},
		"a workspace's block":  {`SELECT pglimit.block(workspace => 'acme')`, `DELETE FROM pglimit.blocks`},
		"an ended suspension":  {suspendBulk, `UPDATE pglimit.policies SET suspended = false`},
		"an edited suspension": {suspendTillOne, `UPDATE pglimit.policies SET suspended_until = NULL`},
		"a cleared override":   {override, `SELECT pglimit.clear_limit('a', 'bulk')`},
		"an edited override":   {override, `UPDATE pglimit.overrides SET max_requests = 2`},
		"an edited plan":       {ofPlan, `UPDATE pglimit.overrides SET max_requests = 2`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDesk(t, deskTiers...)
			d.db.Exec(t, c.edit)
			d.db.Exec(t, c.between)
			d.db.Exec(t, c.edit)
			d.refuses("in change 3", undoChange, 1)
			d.shows("1", inForce)

			// What undo brings back is the first change's own, so it is no longer the third's.
			d.run(undoChange, 3)
			d.run(undoChange, 2)
			d.refuses("has since changed", undoChange, 3)
			d.run(undoChange, 1)
			d.shows("0", inForce)

			d.run(undoChange, d.run(lastChange))
			d.shows("1", inForce)
			d.run(undoChange, 1)
			d.shows("0", inForce)
		})
	}
}

func TestUndoIgnoresChangesToOtherThings(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.run(`SELECT pglimit.set_limit('bulk', 1, 'bulk'), pglimit.block('bulk')`)
	d.run(`SELECT pglimit.set_limit('bulk', 2, 'bulk', ` + inAnHour + `), pglimit.set_limit('bulk', 1, 'standard'), pglimit.block(workspace => 'bulk')`)
	d.run(suspendBulk)
	d.shows("2", undoChange, 1)
}
