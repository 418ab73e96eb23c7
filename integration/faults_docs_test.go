package integration_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
	"github.com/pglimit/pglimit/pglimit/prom"
)

const operationsPage = "docs/operations.md"

// runOperationsSQL runs a block's statements one by one, as psql would, and
// returns the rows that they select as lines of text.
func runOperationsSQL(t *testing.T, conn *pgx.Conn, code string) string {
	t.Helper()
	var out strings.Builder
	for statement := range strings.SplitSeq(strings.TrimSuffix(code, ";\n"), ";\n") {
		results, err := conn.PgConn().Exec(t.Context(), statement).ReadAll()
		if err != nil {
			t.Fatalf("%s: %v", statement, err)
		}
		for _, row := range results[0].Rows {
			fmt.Fprintf(&out, "%s\n", row)
		}
	}
	return out.String()
}

func TestOperationsPageSQL(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	policies := []pglimit.Policy{
		{Name: "default", Limit: 600, Window: time.Minute, Shadow: true},
	}
	limiters := startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: policies})
	for range 605 {
		if d, err := limiters[0].Allow(t.Context(), pglimit.Request{Key: "key_123"}); err != nil || !d.Allowed {
			t.Fatalf("got %+v and error %v under a shadow policy", d, err)
		}
	}
	limiters[0].Close() // It writes the denial log.

	limiters = startPatientLimiters(t, 1, db.Pool, pglimit.Config{})
	requireExactRace(t, limiters, pglimit.Request{Key: "key_456"}, faultLimit, faultLimit)
	admin, err := pgx.Connect(t.Context(), db.AdminURL)
	requireFaultStep(t, err)
	defer admin.Close(t.Context())

	holder := func(t *testing.T, sql string) string {
		return fmt.Sprintf(`(?m)^\[%d `, holdTransaction(t, db.URL, sql).Conn().PgConn().PID())
	}
	persistence := func(unlogged string) func(*testing.T) string {
		return func(t *testing.T) string {
			t.Cleanup(func() { expectValue(t, db, unlogged, unloggedRelations) })
			return `^$`
		}
	}
	// Each section sets its scene, and gives a pattern for what its SQL selects.
	sections := map[string]func(*testing.T) string{
		"Connections": func(*testing.T) string { return `\[pglimit [12]\]` },
		"Tables":      func(*testing.T) string { return `\[counters \d+ \d+ \d+ kB\]` },
		"Old quota periods": func(t *testing.T) string {
			db.Exec(t, addMonth, 0, 1)
			db.Exec(t, addMonth, 1200, 1)
			t.Cleanup(func() { expectValue(t, db, 4, "SELECT count(*) FROM pglimit.quota_usage") })
			return `^$`
		},
		"After a flood":   func(*testing.T) string { return `^$` },
		"Transaction IDs": func(*testing.T) string { return db.Name + ` \d+ 200000000\]` },
		"Long snapshots": func(t *testing.T) string {
			reader := holder(t, "SELECT")
			editor := holder(t, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pglimit.set_limit('key_456', 1, 'ample')")
			return fmt.Sprintf(`(?s)%s.*%s|%[2]s.*%[1]s`, reader, editor)
		},
		"Locks": func(t *testing.T) string { return holder(t, "UPDATE pglimit.counters SET count = 0") },
		"Logical replication": func(t *testing.T) string {
			db.Exec(t, "CREATE TABLE public.orders (id integer PRIMARY KEY); CREATE TABLE public.customers (id integer PRIMARY KEY)")
			return `^$`
		},
		"Declarations": func(t *testing.T) string {
			db.Exec(t, `UPDATE pglimit.policies SET conflicts_with = '{"max_requests": 5}' WHERE name = 'rolling'`)
			return `^\[rolling 20 3600 {"max_requests": 5}\]\n$`
		},
		makeUnlogged:              persistence("counters"),
		makeLogged:                persistence(""),
		"Roll out in shadow mode": func(*testing.T) string { return `^\[key_123 default 5 [12]\]\n$` },
		"Switch a policy off":     func(*testing.T) string { return `^$` },
	}
	for _, block := range doctest.Blocks(t, operationsPage, "sql") {
		scene, ok := sections[block.Heading]
		if !ok {
			t.Fatalf("%s:%d: this SQL has no check", operationsPage, block.Line)
		}
		delete(sections, block.Heading)
		t.Run(block.Heading, func(t *testing.T) {
			want := scene(t)
			if got := runOperationsSQL(t, admin, block.Code); !regexp.MustCompile(want).MatchString(got) {
				t.Errorf("it selects\n%swant a match for %s", got, want)
			}
		})
	}
	if len(sections) > 0 {
		t.Errorf("%d sections have lost their SQL", len(sections))
	}

	// The count has outlived the upkeep, and its policy is switched off.
	if d := awaitExactDecision(t, limiters[0].Allow, pglimit.Request{Key: "key_456"}); !d.Allowed || d.ShadowDenied != "default" {
		t.Errorf("a key at its limit got %+v, want an admission that default would have denied", d)
	}
}

func TestOperationsPageGo(t *testing.T) {
	doctest.GoBlocksAreTested(t, operationsPage, "integration")
}

func TestOperationsPageNamesEachMetric(t *testing.T) {
	t.Parallel()
	lim := startFaultLimiter(t, testdb.New(t).Pool, pglimit.Config{})
	registry := prometheus.NewRegistry()
	registry.MustRegister(prom.NewCollector(lim))
	families, err := registry.Gather()
	requireFaultStep(t, err)
	page, err := os.ReadFile(filepath.Join(doctest.Root(t), operationsPage))
	requireFaultStep(t, err)

	var exported []string
	for _, family := range families {
		if !strings.Contains(string(page), "| `"+family.GetName()+"` |") {
			t.Errorf("the table of metrics lacks %s", family.GetName())
		}
		exported = append(exported, family.GetName())
		if family.GetMetric()[0].GetHistogram() != nil {
			exported = append(exported, family.GetName()+"_bucket")
		}
		for _, metric := range family.GetMetric() {
			for _, label := range metric.GetLabel() {
				exported = append(exported, fmt.Sprintf("%s=%q", label.GetName(), label.GetValue()))
			}
		}
	}
	alerts := doctest.Blocks(t, operationsPage, "yaml")[0].Code
	for _, name := range regexp.MustCompile(`pglimit_\w+|\w+="\w+"`).FindAllString(alerts, -1) {
		if !slices.Contains(exported, name) {
			t.Errorf("an alert uses %s, which the collector does not export", name)
		}
	}
}
