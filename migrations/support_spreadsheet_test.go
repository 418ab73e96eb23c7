package migrations_test

import (
	"strings"
	"testing"
)

const loadSheet = `SELECT count(*) FROM pglimit.load_overrides($1)`

func TestSheetsLoadAsSpreadsheetsSaveThem(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const clean = "key,workspace,policy,max_requests,expires_at,reason\n" +
		"a,,bulk,3000,2030-04-05 16:00Z,\"one, \"\"two\"\";\nthree\"\n" +
		",acme,events,50,,\n"
	const want = "a||bulk|3000|2030-04-05 16:00:00+00|one, \"two\";\nthree\n|acme|events|50||"
	for _, sheet := range []string{
		clean,
		"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		strings.ReplaceAll(clean, "\n", "\r"),
		strings.TrimSpace(clean),
		"Limits for April,,\n\n" + clean + ",,,,,\n \n",
		strings.Replace(clean, "3000", `"3,000"`, 1),
		strings.Replace(clean, "3000", "3000.00", 1),
		"\ufeff\"Max Requests\" ; KEY ;Workspace;Policy;Expires at;Reason;\r\n;;;;;;\r\n" +
			"3\u202f000 ;\u00a0a ; ; Bulk ;2030-04-05 18:00 Europe/Berlin; \"one, \"\"two\"\";\nthree\" ;\r\n50,0;;acme;events\r\n",
		"key\tworkspace\tpolicy\tmax_requests\texpires_at\treason\n" +
			"a\t\tbulk\t3000\t2030-04-05 16:00Z\t\"one, \"\"two\"\";\nthree\"\n\tacme\tevents\t50\t\t\n",
	} {
		d.run(`DELETE FROM pglimit.overrides`)
		d.run(insertOverride + `(NULL, 'acme', 'events', 1, NULL)`)
		d.shows("2", loadSheet, sheet)
		d.shows(want, listOverrides)
	}

	d.run(undoChange, d.run(lastChange))
	d.shows("|acme|events|1||", listOverrides)
	d.shows("2030-04-05 16:00:00+00", `SELECT expires_at FROM pglimit.load_overrides($1, time_zone => 'Europe/Berlin')`,
		"key;policy;max_requests;expires_at\nb;bulk;1;2030-04-05 18:00")
}

func TestBadSheetsLoadNothing(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const start = "key;policy;max_requests;expires_at\n\ngood;bulk;1;\n"
	for _, c := range []struct{ sheet, want string }{
		{"\ufeff\r\n", "the sheet is empty"},
		{"a,bulk,1\n", "no header row"},
		{"key,max_requests\n", "no rows"},
		{"key,max_requests,expires\na,1,2030-04-05 18:00Z", `row 1: the column "expires" is unknown`},
		{"key,Key,max_requests\na,b,1", `"key" is there twice`},
		{"key,policy,max_requests\na,bulk,3,000", `row 2: the cell "000" has no column name`},
		{"key,policy,max_requests,reason\na,bulk,3,000", "row 2: 3,000 could be one number"},
		{start + "a;bluk;1;", `row 4: there is no policy "bluk"`},
		{start + ";bulk;1;", "row 4: key and workspace are both empty"},
		{start + "a;bulk;;", "row 4: max_requests is empty"},
		{start + "a;bulk;1.5;", `row 4: max_requests is "1.5"`},
		{start + "a;bulk;-1;", `row 4: max_requests is "-1"`},
		{start + "a;bulk;1000000000000001;", "from 0 to 1000000000000000"},
		{start + "a;bulk;3.000;", "thousands separator"},
		{start + "a;bulk;3,000;", "thousands separator"},
		{start + "a;bulk;1;04/05/2030 18:00", "day and month"},
		{start + "a;bulk;1;2030-04-05 18:00", `row 4: expires_at "2030-04-05 18:00" has no time zone`},
		{start + "a;bulk;1;2030-04-31 18:00Z", "row 4: date/time field value out of range"},
		{start + "a;bulk;1;2029-04-05 18:00Z", "row 4: expires_at is in the past"},
		{start + "1,23457E+15;bulk;1;", "has rounded"},
		{start + "1E+15;bulk;1;", "has rounded"},
		{start + "#N/A;bulk;1;", `row 4: "#N/A" is the error of a formula`},
		{start + "#REF!;bulk;1;", "the error of a formula"},
		{start + "\"a;bulk;1;\nb;bulk;1;", "row 4: a quote is not closed"},
		{start + " good;BULK;2;", `rows 3 and 4 both set policy "bulk" of key "good"`},
		{start + strings.Repeat(" ", 1e6), "at most 1000000"},
	} {
		d.refuses(c.want, loadSheet, c.sheet)
	}
	d.shows("", listOverrides)
}
