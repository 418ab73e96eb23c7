package integration_test

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestSQLPageStatements(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(2)})
	s.db.Exec(t, `CREATE TABLE reports (title text); GRANT INSERT ON reports TO `+s.role.Name)
	blocks := doctest.Blocks(t, sqlPage, "sql")
	run := func(want string) {
		t.Helper()
		out, err := exec.CommandContext(t.Context(), testdb.Psql(t), "-XAtq", "-c", blocks[0].Code, s.role.URL).CombinedOutput()
		if err != nil || !strings.HasPrefix(string(out), want) {
			t.Errorf("%s: got %q, %v, want %q", blocks[0].Heading, out, err, want)
		}
	}

	run("t|write|2|1|2030-03-3")
	blocks = blocks[1:]
	for _, want := range []string{"t|1", "t|0", "f|0"} {
		run(want)
	}
	expectValue(t, s.db, "2", `SELECT count(*)::text FROM reports`)

	blocks = blocks[1:]
	s.clock.Advance(40 * 24 * time.Hour)
	run("")
	expectValue(t, s.db, "0 0", `SELECT (SELECT count(*) FROM pglimit.counters) || ' ' || (SELECT count(*) FROM pglimit.denials)`)
	if len(blocks) > 1 {
		t.Errorf("%q is not tested", blocks[1].Heading)
	}
}

// pythonWithPsycopg prefers the system's own Python, for which a distribution packages the driver.
func pythonWithPsycopg() (string, error) {
	for _, python := range []string{"/usr/bin/python3", "python3"} {
		if exec.Command(python, "-c", "import psycopg").Run() == nil { //nolint:noctx // It ends at once.
			return python, nil
		}
	}
	return "", fmt.Errorf("python3 with psycopg: %w", exec.ErrNotFound)
}

func TestSQLPagePythonAnswersAsTheMiddlewareDoes(t *testing.T) {
	t.Parallel()
	python, err := pythonWithPsycopg()
	testdb.Require(t, err)
	config := pglimit.Config{Policies: sqlPolicies(2)}
	inGo, inPython := openSQLSite(t, config), openSQLSite(t, config)
	for _, s := range []*sqlSite{inGo, inPython} {
		s.db.Exec(t, `SELECT pglimit.set_limit('stopped', 0, 'write'); INSERT INTO pglimit.blocks (key) VALUES ('leaked')`)
	}
	keys := []string{"a", "a", "a", "a", "a", "stopped", "leaked"}

	mw, err := httpmw.New(inGo.lim, httpmw.Config{Identify: func(r *http.Request) (httpmw.Caller, error) {
		return httpmw.Caller{Key: r.URL.Path[1:], Workspace: "acme"}, nil
	}})
	testdb.Require(t, err)
	handler := mw.With(httpmw.Rule{Tier: "write"})(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	var want strings.Builder
	for _, key := range keys {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/"+key, nil))
		fmt.Fprintln(&want, w.Code)
		for _, name := range slices.Sorted(maps.Keys(w.Header())) {
			if lower := strings.ToLower(name); strings.Contains(lower, "ratelimit") || strings.Contains(lower, "retry") {
				fmt.Fprintln(&want, lower, w.Header()[name][0])
			}
		}
	}

	var script strings.Builder
	for _, block := range doctest.Blocks(t, sqlPage, "python") {
		script.WriteString(block.Code)
	}
	script.WriteString(`
import sys
for key in sys.argv[1:]:
    status, headers = respond(allow(key, "acme"))
    print(status)
    for name in sorted(headers, key=str.lower):
        print(name.lower(), headers[name])
`)
	cmd := exec.CommandContext(t.Context(), python, append([]string{"-c", script.String()}, keys...)...)
	cmd.Env = append(os.Environ(), "DATABASE_URL="+inPython.role.URL)
	if got, err := cmd.CombinedOutput(); err != nil || string(got) != want.String() {
		t.Errorf("Python answers %v\n%s\nwant\n%s", err, got, want.String())
	}
}
