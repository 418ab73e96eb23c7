package migrations_test

import (
	"flag"
	"strings"
	"testing"
)

var long = flag.Bool("long", false, "also build and run sqlc")

const installSqlc = "CGO_ENABLED=0 go install github.com/sqlc-dev/sqlc/cmd/sqlc@v1.31.1"

const sqlcConfig = `
version: "2"
sql:
  - engine: postgresql
    schema: db/migrations
    queries: db/queries.sql
    gen: {go: {package: store, out: store, sql_package: pgx/v5}}
`

func TestCopiesMarkedForSqlcStillMigrate(t *testing.T) {
	t.Parallel()
	m := newTeam(t)
	copyFiles, _, _ := strings.Cut(section(t, copied, "sh"), "fix\n")
	m.run(copyFiles + "fix\n")
	m.follow(withSqlc)
	m.run("cp -R db/migrations once")
	m.follow(withSqlc)
	m.run("diff -r once db/migrations")
	m.migrateOwnFiles()
	m.expectCurrentSchema()
}

func TestSqlcReadsAFolderWithCopies(t *testing.T) {
	if !*long {
		t.Skip("builds sqlc; run with -long")
	}
	m := newTeam(t)
	m.write("sqlc.yaml", sqlcConfig)
	m.write("db/queries.sql", "-- name: ListInvoices :many\nSELECT id FROM invoices;\n")
	m.run(installSqlc)

	// The generated migration needs no marker.
	m.follow(copied)
	m.run("mkdir unmarked && cp db/migrations/*_pglimit_v*.sql unmarked")
	if err := m.try("sqlc generate"); err == nil || !strings.Contains(err.Error(), "pglimit_usage.sql") {
		t.Errorf("without the recipe, got %v, want sqlc to fail on the views", err)
	}
	m.follow(withSqlc)
	m.run("sqlc generate && grep -q ListInvoices store/queries.sql.go && ! grep -q Pglimit store/models.go")
	m.run("cp unmarked/* db/migrations && sqlc generate")

	m.write("db/migrations/99999_drop_pglimit.sql", section(t, uninstallCopied, "sql"))
	m.run("sqlc generate")
}
