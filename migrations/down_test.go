package migrations_test

import (
	_ "embed"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/migrations"
)

//go:embed testdata/describe.sql
var describeSQL string

// Patterns for the names of objects.
const (
	everything = ""
	nothing    = "^$"
	inSchema   = `\mpglimit\M`
)

// describe lists the objects whose names match one pattern and not the other.
func describe(t *testing.T, db *testdb.DB, include, exclude string) string {
	t.Helper()
	rows, _ := db.Pool.Query(t.Context(), describeSQL, include, exclude)
	lines, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil || len(lines) == 0 {
		t.Fatalf("described %d objects: %v", len(lines), err)
	}
	return strings.Join(lines, "\n")
}

func dump(t *testing.T, db *testdb.DB) string {
	t.Helper()
	return describe(t, db, everything, nothing)
}

func expectSame(t *testing.T, want, got string) {
	t.Helper()
	if diff := cmp.Diff(strings.Split(want, "\n"), strings.Split(got, "\n")); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

// newProvider runs the files as the goose CLI does, each in a transaction of its own.
func newProvider(t *testing.T, url string) *goose.Provider {
	t.Helper()
	conn := stdlib.OpenDBFromPool(testdb.Connect(t, url))
	t.Cleanup(func() { conn.Close() })
	provider, err := goose.NewProvider(goose.DialectPostgres, conn, migrations.FS,
		goose.WithTableName("pglimit_goose_version"), goose.WithDisableGlobalRegistry(true))
	if err != nil {
		t.Fatal(err)
	}
	return provider
}

func TestEachDownUndoesExactlyItsUp(t *testing.T) {
	t.Parallel()
	db := testdb.Empty(t)
	provider := newProvider(t, db.URL)

	var before []string
	for range files(t) {
		before = append(before, describe(t, db, everything, "pglimit_goose_version"))
		if _, err := provider.UpByOne(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	for i, file := range slices.Backward(files(t)) {
		t.Run(file, func(t *testing.T) {
			if _, err := provider.Down(t.Context()); err != nil {
				t.Fatal(err)
			}
			expectSame(t, before[i], describe(t, db, everything, "pglimit_goose_version"))
		})
	}
}
