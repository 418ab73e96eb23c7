package migrations_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
)

const page = "docs/migrations.md"

// The headings of the page's sections.
const (
	install         = "Install the goose CLI"
	ownTable        = "From CI, under its own version table"
	copied          = "From CI, among your own files"
	withSqlc        = "With sqlc"
	grant           = "Grant access"
	uninstall       = "With its own version table"
	uninstallCopied = "With copied files"
)

// section returns all the code of one language under a heading of the page.
func section(t *testing.T, heading, language string) string {
	t.Helper()
	var code strings.Builder
	for _, block := range doctest.Blocks(t, page, language) {
		if block.Heading == heading {
			code.WriteString(block.Code)
		}
	}
	if code.Len() == 0 {
		t.Fatalf("%s has no %s under %q", page, language, heading)
	}
	return code.String()
}

// gooseBin is the folder that the page's own command installs the CLI into.
var gooseBin struct {
	sync.Once
	dir string
	err error
}

// A team has a Go module that depends on pglimit, and a database with two
// goose migrations of its own.
type team struct {
	*testing.T
	db  *testdb.DB
	dir string
}

func newTeam(t *testing.T) team {
	t.Helper()
	m := team{t, testdb.Empty(t), t.TempDir()}
	root := doctest.Root(t)
	m.write("go.mod", fmt.Sprintf(`module example.com/api
		go 1.26.0
		require github.com/pglimit/pglimit v0.0.0
		replace github.com/pglimit/pglimit => %q`, root))
	m.write("db/migrations/00001_customers.sql", "-- +goose Up\nCREATE TABLE customers (id int PRIMARY KEY);\n")
	m.write("db/migrations/00002_invoices.sql", "-- +goose Up\nCREATE TABLE invoices (id int PRIMARY KEY);\n")

	command := section(t, install, "sh")
	gooseBin.Do(func() {
		if gooseBin.dir, gooseBin.err = os.MkdirTemp("", "pglimit-goose-"); gooseBin.err == nil {
			gooseBin.err = m.try(command)
		}
	})
	if gooseBin.err != nil {
		t.Fatal(gooseBin.err)
	}
	m.migrateOwnFiles()
	return m
}

func (m team) write(name, content string) {
	m.Helper()
	path := filepath.Join(m.dir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		m.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		m.Fatal(err)
	}
}

func (m team) try(script string) error {
	m.Helper()
	cmd := exec.CommandContext(m.Context(), "sh", "-ec", script)
	cmd.Dir = m.dir
	// A developer's GOOSE_DBSTRING would send these commands to their own database.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "GOOSE_") })
	cmd.Env = append(cmd.Env, "DATABASE_URL="+m.db.URL, "GOBIN="+gooseBin.dir, "GOWORK=off",
		"PATH="+strings.Join([]string{gooseBin.dir, filepath.Dir(testdb.Psql(m)), os.Getenv("PATH")}, ":"))
	out, err := cmd.CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s: %w\n%s", script, err, out)
	}
	m.Logf("\n%s\n%s", script, out)
	return nil
}

func (m team) run(script string) {
	m.Helper()
	if err := m.try(script); err != nil {
		m.Fatal(err)
	}
}

func (m team) follow(heading string) {
	m.Helper()
	m.run(section(m.T, heading, "sh"))
}

func (m team) migrateOwnFiles() {
	m.Helper()
	m.run(`goose -dir db/migrations postgres "$DATABASE_URL" up`)
}

// history is the team's own version table, down to each row's physical version.
func (m team) history() string {
	m.Helper()
	return testdb.Value[string](m, m.db.Pool, `SELECT string_agg(concat(xmin, v), E'\n' ORDER BY id) FROM goose_db_version v`)
}

func (m team) expectCurrentSchema() {
	m.Helper()
	expectCurrentSchema(m.T, m.db)
}

func TestCLIGoesUpDownAndUpBesideAnotherHistory(t *testing.T) {
	t.Parallel()
	m := newTeam(t)
	history, without := m.history(), dump(t, m.db)

	m.follow(ownTable)
	m.expectCurrentSchema()
	with := dump(t, m.db)

	m.follow(uninstall)
	expectSame(t, without, dump(t, m.db))

	m.follow(ownTable)
	expectSame(t, with, dump(t, m.db))
	expectSame(t, history, m.history())
}

func TestCLIAndUpShareAHistory(t *testing.T) {
	t.Parallel()
	m := newTeam(t)
	history := m.history()

	m.run(strings.Replace(section(t, ownTable, "sh"), `" up`, `" up-by-one`, 1))
	up(t, m.db.Pool)
	m.follow(ownTable)

	expectEachFileAppliedOnce(t, m.db)
	expectSame(t, history, m.history())
}

func TestCLIWithAQualifiedTableSuitsARoleNamedPglimit(t *testing.T) {
	t.Parallel()
	m := newTeam(t)
	m.db.Exec(t, "ALTER DATABASE "+m.db.Name+" SET search_path = pglimit, public")

	qualified := strings.Replace(section(t, ownTable, "sh"), "-table ", "-table public.", 1)
	m.run(qualified)
	m.run(qualified)
	expectEachFileAppliedOnce(t, m.db)
}

func TestUninstallStopsAtATeamsView(t *testing.T) {
	t.Parallel()
	m := newTeam(t)
	m.follow(ownTable)
	m.db.Exec(t, "CREATE VIEW raised_keys AS SELECT key FROM pglimit.overrides")

	if err := m.try(section(t, uninstall, "sh")); err == nil {
		t.Fatal("the uninstall succeeded")
	}
	m.db.Exec(t, "SELECT FROM raised_keys")
	m.follow(ownTable)
	m.expectCurrentSchema()
}

func TestCopiedFilesJoinATeamsSequence(t *testing.T) {
	t.Parallel()
	m := newTeam(t)
	without, ours := dump(t, m.db), len(files(t))

	// The team has the previous release, which lacks our last file, and then adds one of its own.
	copyFiles, _, _ := strings.Cut(section(t, copied, "sh"), "fix\n")
	m.run(copyFiles + "fix\n" + fmt.Sprintf("rm db/migrations/%05d_pglimit_*.sql", 2+ours))
	m.write(fmt.Sprintf("db/migrations/%05d_index.sql", 2+ours), "-- +goose Up\nANALYZE invoices;\n")
	m.migrateOwnFiles()

	m.follow(copied)
	m.follow(copied)
	m.run("goose -dir db/migrations validate && test -f db/migrations/00003_pglimit_schema.sql")
	m.expectCurrentSchema()
	if got, want := testdb.Value[int](t, m.db.Pool, "SELECT max(version_id) FROM goose_db_version"), 3+ours; got != want {
		t.Errorf("the team's version is %d, want %d", got, want)
	}

	m.write(fmt.Sprintf("db/migrations/%05d_drop_pglimit.sql", 4+ours), section(t, uninstallCopied, "sql"))
	m.migrateOwnFiles()
	expectSame(t, without, dump(t, m.db))
}

func TestGrantsOpenTheSchemaAndDoNotHinderTheUninstall(t *testing.T) {
	t.Parallel()
	m := newTeam(t)
	without := dump(t, m.db)
	m.follow(ownTable)
	app, support := m.db.NewRole(t), m.db.NewRole(t)
	grants := strings.NewReplacer("'api'", "'"+app.Name+"'", "'support'", "'"+support.Name+"'").Replace(section(t, grant, "sql"))

	m.db.Exec(t, grants)
	m.db.Exec(t, grants)
	for _, role := range []testdb.Role{app, support} {
		if !testdb.Value[bool](t, m.db.Pool, "SELECT has_schema_privilege($1, 'pglimit', 'USAGE')", role.Name) {
			t.Errorf("%s cannot use the schema", role.Name)
		}
	}

	m.follow(uninstall)
	expectSame(t, without, dump(t, m.db))
}

func TestPagesGoCodeIsRun(t *testing.T) {
	t.Parallel()
	doctest.GoBlocksAreTested(t, page, "migrations")
}
