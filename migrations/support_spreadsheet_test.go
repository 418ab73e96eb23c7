package migrations_test

import (
	"fmt"
	"slices"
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
		"sep=,\r\r\n" + strings.ReplaceAll(clean, "\n,", "\r\r\n,"),
		"Exported by:,Ann,,\nRows:,,,2\nWho,,What,,When,\n" + clean,
		"```csv\n" + clean + "```\n",
		clean + "\ufeff" + clean,
		clean + "Total,,,3050,,\n",
		strings.Replace(clean, "a,,", `="a",,`, 1),
		strings.Replace(clean, "50,,", "50,never,,,", 1),
		strings.Replace(clean, "max_requests,expires_at", "\"Max.\nrequests\",expiresAt", 1),
		"| Key | Workspace | Policy | Max requests | Expires at | Reason |\n|---|---|---|--:|---|---|\n" +
			"| a | | bulk | 3000 | 5 Apr 2030 16:00 UTC | \"one, \"\"two\"\";\nthree\" |\n| | acme | events | 50 | - | |\n",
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
	d.shows("1", loadSheet, "workspace\tpolicy\tmax_requests\treason\nacme\tevents\t2\t\"urgent\", says Ann")
	d.shows(`|acme|events|2||"urgent", says Ann`, listOverrides)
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
		{"key,policy,max_requests,Remarks\na,bulk,1,500", "row 2: 1,500 could be one number"},
		{"key,policy,max_requests,Seats\na,bulk,1,250,", "row 2: 1,250 could be one number"},
		{"key,policy,max_requests,\na,bulk,1,250", "row 2: 1,250 could be one number"},
		{"Limits\nkey,max_requests,Valid until\na,1,", `row 2: the column "Valid until" is unknown, but resembles expires_at`},
		{"key,max_requests,exprires_at\na,1,", "resembles expires_at"},
		{"key,max_requests,Polciy\na,1,bulk", "resembles policy"},
		{"key,max_requests,Reasons\na,1,why", "resembles reason"},
		{"key,max_requests,at lest\na,1,yes", "resembles at_least"},
		{"API key,workspace,max_requests\na,acme,1", "resembles key"},
		{"Workspace ID,plan,max_requests\nacme,pro,1", "resembles workspace"},
		{"Customer,max_requests\nacme,1", "row 1: the header has no column key, workspace or plan"},
		{"Customer,Plan,max_requests\nacme,pro,1", `for each "Customer", or for everyone on its plan`},
		{"key,Plan,policy,max_requests\na,pro,bulk,1\n,pro,bulk,2", `row 3: plan "pro" stands alone here, but beside a key or workspace in row 2`},
		{"key,workspace,policy,max_requests\na,acme,bulk,1", `row 2: both key "a" and workspace "acme"`},
		{"plan,policy,max_requests\npro,bulk,1\nfree,bulk,1\npro,bulk,2", `rows 2 and 4 both set policy "bulk" of plan "pro"`},
		{"key,policy,max_requests,at_least\na,bulk,1,maybe", `row 2: at_least is "maybe"`},
		{"a;bulk;1;\n" + start, "row 1: this looks like data, but the header is below it, in row 2"},
		{"\u00ef\u00bb\u00bf" + start, "read in another encoding"},
		{start + "Total;;2;", "row 4: policy is missing"},
		{start + "a;bulk;1.5E+00;", `row 4: max_requests is "1.5E+00"`},
		{start + "a;bulk;1E+999;", `row 4: max_requests is "1E+999"`},
		{start + "a;bulk;1.23457E+11;", "has rounded"},
		{start + "a;bulk;1.000.000;\nb;bulk;3,000;", "row 5: max_requests \"3,000\" could have a thousands separator"},
		{start + "a;bulk;1.000.000;\nb;bulk;1,000,000;\nc;bulk;3.000;", "row 6: max_requests \"3.000\" could have"},
		{start + "a;bulk;1;14.03.2031\nb;bulk;1;04/05/2031", `row 5: expires_at "04/05/2031" could be 2031-04-05 or 2031-05-04`},
		{start + "a;bulk;1;14/03/2031\nb;bulk;1;03/14/2031\nc;bulk;1;04/05/2031", "row 6: expires_at \"04/05/2031\" could be"},
		{start + "a;bulk;1;30/04/30\nb;bulk;1;30/05/31", "row 5: expires_at \"30/05/31\" could be 2030-05-31 or 2031-05-30"},
		{start + "a;bulk;1;14/14/2031", `row 4: expires_at "14/14/2031" is not a date`},
		{start + "a;bulk;1;14 Mar", "is not a date"},
		{start + "a;bulk;1;14 Mar 18:00", "is not a date"},
		{start + "a;bulk;1;March 2031", "is not a date"},
		{start + "a;bulk;1;47921.75", "day number"},
		{start + "a;bulk;1;14 Mar 2031 18:00", "time_zone =>"},
		{start + "a;bulk;1;14 Mar 2031 18:00 IST", "unclear time zone"},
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
	d.refuses("must be DMY, MDY or YMD", `SELECT pglimit.load_overrides($1, date_order => 'European')`, start)
	d.refuses("is not a date in the order MDY", `SELECT pglimit.load_overrides($1, date_order => 'MDY')`, start+"a;bulk;1;14/03/2031")
	d.shows("", listOverrides)
}

// column returns a sheet with one row for each cell, in the column max_requests or expires_at.
func column(name string, cells ...string) string {
	heading, before := "key;policy;max_requests", "bulk"
	if name == "expires_at" {
		heading, before = heading+";expires_at", "bulk;1"
	}
	rows := []string{heading}
	for n, cell := range cells {
		rows = append(rows, fmt.Sprintf("key%d;%s;%s", n, before, cell))
	}
	return strings.Join(rows, "\n")
}

func TestSheetNumbers(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	for want, cells := range map[string][]string{
		"3000 3000 3000 3000 3000 3000 3000": {"3.0E+03", "3,00E+03", "3e3", "3'000", "3_000", "+3000", "3000.000"},
		"3000 1250000":                       {"3.000", "1.250.000"},
		"3000 100000":                        {"3,000", "1,00,000"},
		"1500 50 2000":                       {"1.500", "50,00", "2.000,00"},
		"0 0 5 7 1000000000000000":           {"0", "0.00E+00", "5.0000", "007", "1E+15"},
	} {
		d.run(`DELETE FROM pglimit.overrides`)
		d.shows(want, `SELECT string_agg(new_limit::text, ' ') FROM pglimit.load_overrides($1)`, column("max_requests", cells...))
	}
}

func TestSheetDates(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	const expiries = `SELECT DISTINCT expires_at FROM pglimit.load_overrides($1, nullif($2, ''), nullif($3, '')) ORDER BY 1`

	for _, cell := range []string{
		"14 Mar 2031", "14.03.2031", "14/03/2031", "3/14/2031", "14-03-2031", "14. 3. 2031", "14/03/31", "3/14/31", "14-Mar-31", "14MAR2031",
		"March 14, 2031", "Mar. 14 2031", "Friday, 14 March 2031", "March 14th, 2031", "14th march 2031", "14\u00a0Mar\u00a02031",
		"2031-03-14", "2031/3/14", "2031. 3. 14.", "2031-Mar-14", "20310314",
	} {
		d.shows("2031-03-14 23:59:59+00", expiries, column("expires_at", cell), "", "")
		d.said("lasts to the end of that day in UTC")
		for _, hour := range []string{" 18:00", ", 6:00:00\u202fPM", " at 6pm", " 18.00", " 17:00 UTC", " 19:00 GMT+02:00"} {
			d.shows("2031-03-14 17:00:00+00", expiries, column("expires_at", cell+hour), "Europe/Berlin", "")
		}
	}
	d.shows("2031-03-14 22:59:59+00", expiries, column("expires_at", "14 Mar 2031"), "Europe/Berlin", "")
	d.said("lasts to the end of that day in Europe/Berlin")

	const march14, april5, may4 = "2031-03-14 23:59:59+00\n", "2031-04-05 23:59:59+00", "2031-05-04 23:59:59+00"
	d.shows(march14+may4, expiries, column("expires_at", "04/05/2031", "14/03/2031"), "", "")
	d.shows(march14+april5, expiries, column("expires_at", "04/05/2031", "03/14/2031"), "", "")
	d.shows(may4, expiries, column("expires_at", "04/05/2031", "2031-05-04"), "", "dmy")
	d.shows(april5, expiries, column("expires_at", "04/05/2031", "5 Apr 2031"), "", "MDY")
	d.shows("2031-05-05 23:59:59+00", expiries, column("expires_at", "05/05/2031"), "", "")
}

func TestSheetSaysWhatItLeavesOut(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.allow(bulkRequest("a"))
	d.allow(bulkRequest("b"))

	d.shows("2", loadSheet, "Limits for April\n,Customer,Key,Plan,Policy,Max requests,Seats,Expires at,Contract expires,Remarks,\n"+
		"0,Acme,a,pro,bulk,500,100,,2031,call Ann,\n,Prospects,,,,,,,,,\n1,Globex,b,free,bulk,7,1,,,,\n,Total,,,,507,,,,,")
	d.said(`these columns are left out: number 1, "Customer", "Seats", "Contract expires", "Remarks"` + "\n" +
		"these rows are left out: 1 (above the header), 4 (no subject and no limit), 6 (a total)\n" +
		`the column "plan" is left out`)
	d.shows("a||bulk|500||\nb||bulk|7||", listOverrides)

	d.shows("1", loadSheet, "key,policy,max_requests,\na,bulk,600,")
	d.said("")
}

func TestSheetWarnsOnceOfMistypedNames(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	d.allow(bulkRequest("key_1"))
	d.shows("5", loadSheet, "key,workspace,policy,max_requests\nkey_1,,bulk,50\nKey_1,,bulk,50\nKey_1,,standard,50\n,acme,bulk,40\n,amce,bulk,40")
	if want := []string{`these have no recent traffic: key "Key_1" (row 3), workspace "amce" (row 6)`}; !slices.Equal(d.notices, want) {
		t.Errorf("the notices are %q, want %q", d.notices, want)
	}
}

func TestSheetSetsPlansAndFloors(t *testing.T) {
	t.Parallel()
	d := newDesk(t, deskTiers...)
	onPlan := func(key, plan string) int {
		r := bulkRequest(key)
		r.Plan = plan
		return d.allow(r).Limit
	}
	onPlan("a", "pro")
	onPlan("b", "pro")

	d.shows("4", loadSheet, "Key;Plan;Policy;Max requests;At least\n;pro;bulk;100;\n;pr0;bulk;9;FALSE\na;;bulk;50;Yes\nb;;bulk;50;no")
	d.said(`these have no recent traffic: plan "pr0" (row 3)`)
	if got, want := []int{onPlan("c", "pro"), onPlan("a", "pro"), onPlan("a", ""), onPlan("b", "pro")}, []int{100, 100, 50, 50}; !slices.Equal(got, want) {
		t.Errorf("the limits are %v, want %v", got, want)
	}
	d.run(undoChange, d.run(lastChange))
	d.shows("", listOverrides)
}
