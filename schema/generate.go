// Command schema writes the unreleased migration from the SQL files in this
// folder, which hold the current text of every function, view, trigger and
// composite type. Run it with "go generate ./schema".
package main

//go:generate go run .

import (
	"bytes"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"text/template"
)

// sources lists the files in the order in which they are run. A view, or a function
// with a body in SQL, must come after all that it uses. PL/pgSQL needs only its types.
var sources = []string{
	"clock.sql",
	"policies.sql",
	"precedence.sql",
	"counters.sql",
	"snapshots.sql",
	"calls.sql",
	"fast_path.sql",
	"fixed.sql",
	"rolling.sql",
	"token_bucket.sql",
	"concurrent.sql",
	"calendar.sql",
	"quota_records.sql",
	"quota.sql",
	"algorithms.sql",
	"bursts.sql",
	"locks.sql",
	"together.sql",
	"decide.sql",
	"adjust.sql",
	"probe.sql",
	"resets.sql",
	"denials.sql",
	"sweep.sql",
	"versions.sql",
	"input.sql",
	"subjects.sql",
	"expiries.sql",
	"override_checks.sql",
	"override_history.sql",
	"blocks.sql",
	"suspensions.sql",
	"usage.sql",
	"quota_usage.sql",
	"limits.sql",
	"edits.sql",
	"warnings.sql",
	"lowering.sql",
	"sheet_layout.sql",
	"sheet_cells.sql",
	"spreadsheet.sql",
	"allow_input.sql",
	"allow_denials.sql",
	"allow_reply.sql",
	"allow.sql",
	"idle_edits.sql",
	"idempotency.sql",
	"grants.sql",
}

const (
	migrationsDir = "../migrations"
	version       = "20270102000040"
	unreleased    = version + "_v0_2.sql"
)

// versionFunction records the version in the schema itself, where migrations.Up finds it
// even if goose's table is lost or belongs to another role. Up reads the body from pg_proc.
const versionFunction = `CREATE FUNCTION pglimit.schema_version() RETURNS bigint
LANGUAGE sql IMMUTABLE AS 'SELECT ` + version + `';
`

// A file is a named piece of SQL.
type file struct{ Name, Text string }

// A direction is what Up or Down runs, in this order.
type direction struct {
	BeforeLocks []file
	Drops       []string
	Tables      file
	Creates     []file
}

func main() {
	migration, err := generate()
	if err != nil {
		log.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(migrationsDir, unreleased), migration, 0o600); err != nil {
		log.Fatal(err)
	}
}

func generate() ([]byte, error) {
	current, err := readFiles(sources...)
	if err != nil {
		return nil, err
	}
	current = append(current, file{"generate.go", versionFunction})
	tables, err := readFiles("tables.first.sql", "tables.up.sql", "tables.down.sql")
	if err != nil {
		return nil, err
	}
	released, err := releasedObjects()
	if err != nil {
		return nil, err
	}

	up := direction{BeforeLocks: tables[:1], Tables: tables[1], Creates: replacingInPlace(current)}
	if up.Drops, err = drops(released); err != nil {
		return nil, err
	}
	down := direction{Tables: tables[2], Creates: replacingInPlace(released)}
	if down.Drops, err = drops(current); err != nil {
		return nil, err
	}

	layout, err := template.New("migration.tmpl").Funcs(template.FuncMap{"read": read}).ParseFiles("migration/migration.tmpl", "migration/lock.sql")
	if err != nil {
		return nil, err
	}
	var migration bytes.Buffer
	if err := layout.Execute(&migration, struct{ Up, Down direction }{up, down}); err != nil {
		return nil, fmt.Errorf("lay out the migration: %w", err)
	}
	return migration.Bytes(), nil
}

func read(path string) (string, error) {
	text, err := os.ReadFile(path)
	return string(text), err
}

func readFiles(paths ...string) ([]file, error) {
	var files []file
	for _, path := range paths {
		text, err := read(path)
		if err != nil {
			return nil, err
		}
		files = append(files, file{filepath.Base(path), text})
	}
	return files, nil
}
