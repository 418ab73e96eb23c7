package migrations_test

import "testing"

func TestRolesHaveOnlyTheirOwnPrivileges(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const tables = `
		SELECT string_agg(relname || ':' || privilege, ' ' ORDER BY relname, privilege COLLATE "C")
		FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,REFERENCES,TRIGGER}'::text[]) AS privilege
		WHERE relnamespace = 'pglimit'::regnamespace AND relkind IN ('r', 'v', 'S') AND has_table_privilege($1, oid, privilege)`
	const functions = `
		SELECT string_agg(proname, ' ' ORDER BY proname) FROM pg_proc
		WHERE pronamespace = 'pglimit'::regnamespace AND has_function_privilege($1, oid, 'EXECUTE')`

	d.shows("blocks:SELECT denials:SELECT override_history:SELECT overrides:DELETE overrides:INSERT overrides:SELECT overrides:UPDATE "+
		"policies:SELECT quota_usage:SELECT usage:SELECT", tables, d.support.Name)
	d.shows("block clear_limit limits_for load_overrides raise_limit reset_usage set_limit unblock undo", functions+" AND prosecdef", d.support.Name)
	// The other functions run with support's own rights, and cannot write.
	d.shows("clock", functions+" AND NOT prosecdef AND provolatile = 'v'", d.support.Name)
	d.run(`UPDATE pglimit.policies SET suspended = true, suspended_until = pglimit.clock() + '1 hour'`)
	d.refuses("permission denied", `UPDATE pglimit.policies SET max_requests = 1`)
	d.refuses("permission denied", `SELECT pglimit.grant_app(current_user)`)

	d.shows("", tables, d.app.Name)
	d.shows("allow peek", functions+" AND NOT (prosecdef AND proname ~ '_v[0-9]+$')", d.app.Name)
	d.shows("", tables, "public")
	d.shows("", functions, "public")
	d.shows("f", `SELECT has_schema_privilege('public', 'pglimit', 'USAGE')`)

	d.as(d.db.URL).refuses("there is no role 'public'", `SELECT pglimit.grant_support('public')`)
	d.shows("", `SELECT proname FROM pg_proc WHERE pronamespace = 'pglimit'::regnamespace AND prosecdef
		AND ('search_path=pg_catalog, pg_temp' = ANY (proconfig)) IS NOT TRUE`)
}

func TestAllThatSupportUsesHasAComment(t *testing.T) {
	t.Parallel()
	newDesk(t).shows("", `
		SELECT concat(relname, '.', attname) FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
		WHERE relnamespace = 'pglimit'::regnamespace AND relkind IN ('r', 'v') AND has_table_privilege(c.oid, 'SELECT')
		  AND (obj_description(c.oid, 'pg_class') IS NULL OR col_description(c.oid, attnum) IS NULL)
		UNION ALL
		SELECT proname FROM pg_proc
		WHERE pronamespace = 'pglimit'::regnamespace AND prosecdef AND has_function_privilege(oid, 'EXECUTE')
		  AND obj_description(oid, 'pg_proc') IS NULL`)
}

func TestOpenEditIsBounded(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const timeout = `SHOW idle_in_transaction_session_timeout`
	d.run(`BEGIN`)
	d.run(`SELECT pglimit.set_limit('a', 1, 'bulk')`)
	d.shows("1min", timeout)
	d.as(d.support.URL).refuses("lock timeout", `SELECT pglimit.set_limit('a', 2, 'bulk')`)
	d.run(`COMMIT`)
	d.shows("0", timeout)
}
