package integration_test

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const (
	supportPage     = "docs/support.md"
	spreadsheetPage = "docs/spreadsheets.md"
)

// A supportDesk is a tiered demo, and psql as a role with only grant_support.
type supportDesk struct {
	t     *testing.T
	db    *testdb.DB
	clock *testdb.Clock
	demo  *demotest.Demo
	role  testdb.Role
	dir   string
	unrun map[string]string // the page's recipes, by heading
}

// The recipes count from now(), so the clock stands near it: at 14:00 yesterday in Berlin.
func openSupportDesk(t *testing.T) *supportDesk {
	t.Helper()
	db := testdb.New(t)
	d := &supportDesk{t: t, db: db, role: db.NewRole(t), dir: t.TempDir(), unrun: map[string]string{}}
	d.clock = db.FreezeClock(t, testdb.Value[time.Time](t, db.Pool,
		`SELECT ((now() AT TIME ZONE 'Europe/Berlin')::date - 1 + time '14:00') AT TIME ZONE 'Europe/Berlin'`))
	db.Exec(t, "SELECT pglimit.grant_support($1)", d.role.Name)
	d.demo = d.startDemo()
	for _, block := range append(doctest.Blocks(t, supportPage, "sql"), doctest.Blocks(t, spreadsheetPage, "sql")[0]) {
		d.unrun[block.Heading] += block.Code
	}
	return d
}

func (d *supportDesk) startDemo() *demotest.Demo {
	return demotest.Start(d.t, demotest.Options{DatabaseURL: d.db.URL, Profile: "tiered", Timeout: 10 * time.Second})
}

func (d *supportDesk) psql(script string) (string, error) {
	cmd := exec.CommandContext(d.t.Context(), testdb.Psql(d.t), "-XAtq", "-v", "ON_ERROR_STOP=1", d.role.URL)
	cmd.Dir, cmd.Stdin = d.dir, strings.NewReader(script)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// follow runs a recipe, checks that it prints each of want, and returns what it printed.
func (d *supportDesk) follow(heading string, want ...string) string {
	d.t.Helper()
	script, ok := d.unrun[heading]
	if !ok {
		d.t.Fatalf("%s has no recipe %q", supportPage, heading)
	}
	delete(d.unrun, heading)
	out, err := d.psql(script)
	if err != nil {
		d.t.Fatalf("%s: %v\n%s", heading, err, out)
	}
	for _, w := range want {
		if !strings.Contains(out, w) {
			d.t.Errorf("%s: the output lacks %q:\n%s", heading, w, out)
		}
	}
	return out
}

func (d *supportDesk) saveSheet(content string) {
	d.t.Helper()
	if err := os.WriteFile(filepath.Join(d.dir, "customers.csv"), []byte(content), 0o600); err != nil {
		d.t.Fatal(err)
	}
}

func (d *supportDesk) request(policy, key, workspace string) demotest.Request {
	r := demotest.Request{Path: "/v1/office/documents", Secret: d.demo.NewKey(d.t, key, workspace)}
	switch policy {
	case "write":
		r.Method, r.Body = http.MethodPost, `{"title":"Plan"}`
	case "bulk":
		r.Method, r.Path = http.MethodPost, "/v1/office/export"
	}
	return r
}

func (d *supportDesk) limitIs(want int, r demotest.Request) {
	d.t.Helper()
	if got := d.demo.Do(d.t, r).Int(d.t, "X-RateLimit-Limit"); got != want {
		d.t.Errorf("%s %s has the limit %d, want %d", r.Method, r.Path, got, want)
	}
}

func (d *supportDesk) admits(want, n int, r demotest.Request) {
	d.t.Helper()
	responses := d.demo.Flood(d.t, n, r)
	if got := responses.Count(http.StatusOK) + responses.Count(http.StatusCreated); got != want {
		d.t.Errorf("%s %s: %d of %d are admitted, want %d", r.Method, r.Path, got, n, want)
	}
}

// awaitEdit waits for as long as an edit may take to reach a denied key.
func awaitEdit() { time.Sleep(time.Second) }

func TestSupportRecipes(t *testing.T) {
	t.Parallel()
	d := openSupportDesk(t)
	read, write, export := d.request("standard", "key_123", "acme"), d.request("write", "key_123", "acme"), d.request("bulk", "key_123", "acme")

	d.admits(10, 13, export)
	d.admits(1, 1, demotest.Request{Method: http.MethodPost, Path: "/v1/office/events", Secret: read.Secret})
	d.follow("Why am I getting 429s?", "bulk|office|10|10|0|policy|", "office.events|1|120|119|", "standard|key|1000|60|policy")

	login := pglimit.Policy{Name: "login", Limit: 5, Window: 15 * time.Minute, Lockout: time.Hour}
	others := startPatientLimiters(t, 2, d.db.Pool, pglimit.Config{Policies: append(httpmw.TierPolicies(), billingPolicies(20)[0], login)})
	requireExactRace(t, others, billed("key_900"), 3, 3)
	d.follow("How much of my quota have I used?", "monthly|key_900|", "|3|20\n")

	requireExactRace(t, others, billed("key_901"), 16, 16)
	if out := d.follow("Who is near their quota?", "acme|key_901||monthly|16|20|"); strings.Count(out, "\n") != 1 {
		t.Errorf("more than one key is near its quota:\n%s", out)
	}

	attempt := pglimit.Request{Key: "login:" + pglimit.Fingerprint("ann@example.com"), Policies: []string{"login"}}
	requireExactRace(t, others, attempt, 6, 5)
	d.follow("Unlock an account", "1\n")
	awaitEdit()
	requireExactRace(t, others, attempt, 6, 5)

	d.follow("Change a plan", "|standard||5000|plan override||pro")
	d.limitIs(1000, read)
	d.follow("Give goodwill", "|standard|1000|3000|key override|")
	d.limitIs(3000, read)
	upgraded := pglimit.Request{Key: "key_123", Workspace: "acme", Plan: "pro", App: "mail", Policies: []string{"standard"}}
	if got := awaitExactDecision(t, others[0].Allow, upgraded).Limit; got != 5000 {
		t.Errorf("on the plan pro, the key has the limit %d, want 5000", got)
	}

	d.demo.Stop(t) // which writes its denials
	d.demo = d.startDemo()
	d.follow("Was I throttled yesterday at 14:00?", " 14:00:00+0", "|bulk|office|10|3\n")

	d.follow("Give a key a fresh start", "4\n")
	d.admits(10, 11, export)

	d.follow("Raise a key for a weekend import", "|bulk|10|100|")
	awaitEdit()
	d.admits(90, 95, export)

	d.follow("A key was rotated")
	d.limitIs(100, d.request("bulk", "key_456", "acme"))

	d.follow("Move a workspace to enterprise limits")
	d.limitIs(5000, read)
	d.limitIs(1500, d.request("write", "colleague", "acme"))

	d.follow("Slow a runaway key", "|write|1500|5|")
	d.admits(5, 8, write)

	d.follow("Block a key")
	awaitEdit()
	for _, r := range []demotest.Request{read, d.request("standard", "any", "initech")} {
		if got := d.demo.Flood(t, 3, r).Count(http.StatusForbidden); got != 3 {
			t.Errorf("%d of a blocked caller's 3 requests got a 403", got)
		}
	}

	d.follow("Unblock a key", "|initech|")
	awaitEdit()
	d.admits(3, 3, read)
	d.limitIs(5, write)

	d.follow("Who changed this?", d.role.Name+"|override|insert|bulk||100|", d.role.Name+"|block|delete|")

	d.saveSheet(doctest.Blocks(t, spreadsheetPage, "csv")[0].Code)
	d.follow("Load 300 customers from a spreadsheet")
	d.limitIs(50, d.request("bulk", "key_201", ""))
	d.limitIs(3000, d.request("write", "key_202", ""))
	d.limitIs(5000, d.request("standard", "key_203", "globex"))

	d.follow("Undo a mistake")
	d.limitIs(10, d.request("bulk", "key_201", ""))
	d.limitIs(1000, d.request("standard", "key_203", "globex"))

	d.follow("Edit the table directly")
	d.admits(40, 45, d.request("bulk", "key_789", ""))

	d.follow("Switch a policy off in an emergency")
	d.admits(130, 130, d.request("bulk", "key_456", "acme"))

	// The import's limit and the suspension have both expired.
	d.clock.Advance(7 * 24 * time.Hour)
	d.admits(10, 12, d.request("bulk", "key_456", "acme"))

	for heading := range d.unrun {
		t.Errorf("the recipe %q is not tested", heading)
	}
}

func TestSupportLoadsAFileAsASpreadsheetSavesIt(t *testing.T) {
	t.Parallel()
	d := openSupportDesk(t)
	const heading = "Load 300 customers from a spreadsheet"
	const total = "SELECT count(*), sum(max_requests) FROM pglimit.overrides"
	var sheet strings.Builder
	sheet.WriteString("\ufeffKey;Policy;Max requests;Reason\r\n")
	for n := 1; n <= 300; n++ {
		fmt.Fprintf(&sheet, " key_%d\u00a0;Bulk; 1 %03d ;\"it's a \\ :name; `x`\"\r\n;;;\r\n", n, n)
	}

	if out, err := d.psql("\\copy pglimit.overrides (key, policy, max_requests) FROM stdin CSV\nkey_7,BULK,1\n\\.\n"); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	for ending, want := range map[string]string{
		"key_301;bulk;3.000;\r\n":       "row 602: max_requests",
		"key_301;bulk;1;caf\xe9 au\r\n": "invalid",
	} {
		d.saveSheet(sheet.String() + ending)
		if out, err := d.psql(d.unrun[heading]); err == nil || !strings.Contains(out, want) {
			t.Errorf("a sheet that ends in %q: got %v, want an error with %q:\n%.500s", ending, err, want, out)
		}
	}
	if out, _ := d.psql(total); out != "1|1\n" {
		t.Errorf("refused sheets left %q", out)
	}

	d.saveSheet(sheet.String())
	d.follow(heading, "key_7||bulk|1|1007|")
	if out, _ := d.psql(total + ` WHERE reason = E'it''s a \\ :name; ` + "`x`'"); out != "300|345150\n" {
		t.Errorf("the sheet loaded as %q", out)
	}
	d.limitIs(1300, d.request("bulk", "key_300", ""))
}

func TestSupportOpenTransactionHoldsUpNobody(t *testing.T) {
	t.Parallel()
	d := openSupportDesk(t)
	export := d.request("bulk", "key_123", "acme")
	d.db.Exec(t, `SELECT pglimit.set_limit('key_123', 500, 'bulk')`)
	d.admits(100, 100, export)

	tx := holdTransaction(t, d.role.URL, `
		SELECT pglimit.reset_usage('key_123'), pglimit.reset_usage(workspace => 'acme');
		SELECT pglimit.set_limit('key_123', 20, 'bulk'), pglimit.set_limit('key_456', 0, 'bulk');
		UPDATE pglimit.policies SET suspended = suspended`)
	// A decision that waited would be degraded, and each instance would admit a limit of its own.
	fleet := demotest.Fleet{d.demo, d.startDemo()}
	floodAdmits(t, fleet, export, 600, 400, http.StatusOK)
	floodAdmits(t, fleet, d.request("bulk", "key_456", "acme"), 30, 10, http.StatusOK)

	if err := tx.Commit(t.Context()); err != nil {
		t.Fatal(err)
	}
	awaitEdit()
	floodAdmits(t, fleet, export, 40, 20, http.StatusOK)
}
