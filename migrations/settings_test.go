package migrations_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/pglimit/pglimit/internal/testdb"
)

// withUnusualSettings changes how every new session of db reads and writes literals.
func withUnusualSettings(t *testing.T, db *testdb.DB) *testdb.DB {
	t.Helper()
	for _, setting := range []string{
		"datestyle = 'SQL, DMY'", "intervalstyle = sql_standard", "array_nulls = off",
		"standard_conforming_strings = off", "bytea_output = escape",
	} {
		db.ExecAsAdmin(t, "ALTER DATABASE "+db.Name+" SET "+setting)
	}
	return db
}

func TestMigratingUnderUnusualSettings(t *testing.T) {
	t.Parallel()
	for name, migrate := range map[string]func(*testing.T, string){
		"with Up": func(t *testing.T, url string) {
			pool := testdb.Connect(t, url+"&default_query_exec_mode=exec")
			up(t, pool)
			up(t, pool)
		},
		"with goose": func(t *testing.T, url string) {
			if _, err := newProvider(t, url).Up(t.Context()); err != nil {
				t.Fatal(err)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := withUnusualSettings(t, testdb.Empty(t))
			migrate(t, db.URL)
			db.ExecAsAdmin(t, "ALTER DATABASE "+db.Name+" RESET ALL")
			expectCurrentSchema(t, db)
		})
	}
}

func TestSupportUnderUnusualSettings(t *testing.T) {
	t.Parallel()
	const change = `SELECT key, policy, old_limit, new_limit, source, extract(epoch FROM expires_at) FROM pglimit.`
	steps := []struct {
		sql     string
		args    []any
		refused bool
	}{
		{sql: change + `set_limit('a', 30, 'bulk', '2030-04-05 18:00+02')`},
		{sql: change + `set_limit('a', 31, 'bulk', '2030/4/5 6:00 PM Europe/Berlin')`},
		{sql: change + `set_limit('a', 32, 'bulk', pglimit.clock() + '1 hour')`},
		{sql: change + `set_limit(workspace => $1, policy => 'bulk', max_requests => 70)`, args: []any{"\u00a0acme "}},
		{sql: change + `set_limit('a', 1, 'bulk', '04/05/2030 18:00 UTC')`, refused: true},
		{sql: change + `set_limit($1, 1, 'bulk')`, args: []any{"a\u200bb"}, refused: true},
		{sql: insertOverride + `('b', NULL, 'bulk', 1, '2030-04-05 18:00Z')`},
		{sql: insertOverride + `('c', NULL, 'bulk', 1, '04/05/2030')`, refused: true},
		{sql: change + `load_overrides($1, 'Europe/Berlin')`, args: []any{
			"\ufeffKey\tPolicy\tMax requests\tExpires at\treason\r\nd\tbulk\t3\u202f000\t2030-04-05 18:00\tNULL\r\ne\tbulk\t50,0\t\t\r\n",
		}},
		{sql: change + `load_overrides($1)`, args: []any{"key;policy;max_requests\n1,2E+15;bulk;1"}, refused: true},
		{sql: change + `load_overrides($1)`, args: []any{"key;policy;max_requests\n#REF!;bulk;1"}, refused: true},
		{sql: `SELECT action, key FROM pglimit.undo((` + lastChange + `))`},
		{sql: `SELECT policy, max_requests, source FROM pglimit.limits_for('a')`},
		{sql: `SELECT key, used, remaining, extract(epoch FROM resets_at) FROM pglimit.usage ORDER BY policy`},
		{sql: change + `clear_limit('a', 'bulk')`},
		{sql: `SELECT pglimit.reset_usage('a')`},
	}
	transcript := func(d *desk) string {
		var lines []string
		for _, step := range steps {
			rows, err := d.try(step.sql, step.args...)
			if (err != nil) != step.refused {
				t.Errorf("%s: got the error %v", step.sql, err)
			}
			lines = append(lines, fmt.Sprintln(step.sql, rows, err, d.notices))
		}
		return strings.Join(lines, "")
	}

	usual, unusual := newDesk(t, deskTiers...), newDesk(t, deskTiers...)
	for _, d := range []*desk{usual, unusual} {
		d.allow(bulkRequest("a"))
		d.allow(standardRequest("a", "acme", 1))
	}
	withUnusualSettings(t, unusual.db)
	expectSame(t, transcript(usual), transcript(unusual.as(unusual.support.URL)))
}
