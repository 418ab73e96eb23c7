package migrations_test

import "testing"

func TestUpgradeGivesAllowToTheAppRoleAlone(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	d.upgrade(t)

	app := d.as(d.app.URL)
	app.shows("t|4", `SELECT allowed, remaining FROM pglimit.allow('new', '{bulk}')`)
	app.shows("t|4", `SELECT allowed, remaining FROM pglimit.peek('new', '{bulk}')`)
	d.refuses("permission denied", `SELECT pglimit.allow('new', '{bulk}')`)
	d.refuses("permission denied", `SELECT pglimit.peek('new', '{bulk}')`)
}
