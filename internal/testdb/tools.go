package testdb

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"testing"

	"github.com/pglimit/pglimit/internal/devdb"
)

// NewServer starts a server for this test alone, to be crashed, frozen or
// copied, and returns it with a migrated database. It has PostgreSQL's
// defaults, fsync included, apart from settings.
func NewServer(t testing.TB, settings map[string]string) (*devdb.Server, *DB) {
	t.Helper()
	ctx := context.Background()
	server, err := devdb.Start(ctx, devdb.Config{Settings: settings})
	check(t, err)
	t.Cleanup(func() { check(t, server.Close()) })

	c, err := newCluster(ctx, server.URL())
	check(t, err)
	db, err := c.migratedDatabase(ctx)
	check(t, err)
	t.Cleanup(func() {
		check(t, server.Thaw()) // closing a connection can wait for the server
		db.Pool.Close()
	})
	return server, db
}

// PgBouncer starts a real PgBouncer in transaction mode, with four server
// connections, and returns the owner's URL through it. The URL is for pgx: it
// sets default_query_exec_mode=exec, which PgBouncer needs before version 1.21.
func (db *DB) PgBouncer(t testing.TB) string {
	t.Helper()
	bouncer, err := devdb.StartPgBouncer(t.Context(), db.URL, 4)
	Require(t, err)
	t.Cleanup(func() { check(t, bouncer.Close()) })
	return bouncer.URL() + "&default_query_exec_mode=exec"
}

// Psql returns the path of psql.
func Psql(t testing.TB) string {
	t.Helper()
	return Program(t, "psql")
}

// Program returns the path of one of PostgreSQL's programs, such as pg_dump.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := devdb.Program(name)
	Require(t, err)
	return path
}

// Require fails the test on an error. The exception is a third-party program
// that is not installed (exec.ErrNotFound): that skips the test, so that a
// fresh clone passes, unless the environment variable CI is set.
func Require(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, exec.ErrNotFound) && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	check(t, err)
}
