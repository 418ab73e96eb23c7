// Package testdb gives each test a real PostgreSQL database of its own.
//
// A package's tests share one server, which starts when the first of them asks
// for a database. It is the first of these that applies:
//
//   - the one at PGLIMIT_TEST_DATABASE_URL, a superuser's postgres:// URL;
//   - a throwaway one from the programs in PGLIMIT_POSTGRES_BIN;
//   - a throwaway one from installed or downloaded programs.
//
// Every module that this package imports lands in the go.sum of pglimit's users,
// so the tests that use a container bring their own [Launcher].
//
// Databases belong to a role that is no superuser and can create neither roles
// nor databases, as on a hosted service.
package testdb

import (
	"context"
	"net/url"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// DB is one test's database. It is dropped when the test ends.
type DB struct {
	Name     string        // needs no quoting
	Owner    string        // the role that owns and migrates it; needs no quoting
	URL      string        // connects as Owner
	Pool     *pgxpool.Pool // connects as Owner
	AdminURL string        // connects as a superuser

	cluster *cluster
}

// Role is a login role with no privileges of its own.
type Role struct {
	Name string // needs no quoting
	URL  string // connects to the database that made the role
}

// New returns a migrated database.
func New(t testing.TB) *DB {
	t.Helper()
	return sharedDatabase(t, (*cluster).migratedDatabase)
}

// Empty returns a database that no migration has touched.
func Empty(t testing.TB) *DB {
	t.Helper()
	return sharedDatabase(t, (*cluster).emptyDatabase)
}

func sharedDatabase(t testing.TB, create func(*cluster, context.Context) (*DB, error)) *DB {
	t.Helper()
	c, err := sharedCluster()
	check(t, err)
	db, err := create(c, context.Background())
	check(t, err)
	t.Cleanup(func() {
		db.Pool.Close()
		check(t, c.dropDatabase(context.Background(), db.Name))
	})
	return db
}

// ForExample returns a migrated database to a runnable example, which has no
// *testing.T. It lasts until [Main] ends. ForExample panics on failure.
func ForExample() *DB {
	c, err := sharedCluster()
	if err != nil {
		panic(err)
	}
	db, err := c.migratedDatabase(context.Background())
	if err != nil {
		panic(err)
	}
	atExit(func() error {
		db.Pool.Close()
		return nil
	})
	return db
}

// Exec runs SQL as the owner, and fails the test on an error.
func (db *DB) Exec(t testing.TB, sql string, args ...any) {
	t.Helper()
	if _, err := db.Pool.Exec(context.Background(), sql, args...); err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
}

// ExecAsAdmin runs SQL as a superuser, and fails the test on an error.
func (db *DB) ExecAsAdmin(t testing.TB, sql string, args ...any) {
	t.Helper()
	check(t, execAt(context.Background(), db.AdminURL, sql, args...))
}

// NewRole creates a login role.
func (db *DB) NewRole(t testing.TB) Role {
	t.Helper()
	user, err := db.cluster.createRole(context.Background())
	check(t, err)
	return Role{Name: user.Username(), URL: db.cluster.url(user, db.Name)}
}

// URLAt is db.URL with another host and port: a proxy's, or a standby's.
func (db *DB) URLAt(addr string) string {
	u, _ := url.Parse(db.URL) // built from a url.URL
	u.Host = addr
	return u.String()
}

// Connect opens a pool that is closed when the test ends.
func Connect(t testing.TB, databaseURL string) *pgxpool.Pool {
	t.Helper()
	pool, err := pgxpool.New(context.Background(), databaseURL)
	check(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// Querier is a pool, a connection or a transaction.
type Querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// Value returns the single value that a query selects, and fails the test on an error.
func Value[T any](t testing.TB, q Querier, sql string, args ...any) T {
	t.Helper()
	var value T
	if err := q.QueryRow(context.Background(), sql, args...).Scan(&value); err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("testdb: %v", err)
	}
}
