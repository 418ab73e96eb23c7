package idempotency_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/testdb"
)

// readOnlyPool returns a pool whose four connections are read-only, as are new
// ones until makeWritable is called.
func readOnlyPool(t *testing.T, db *testdb.DB) (pool *pgxpool.Pool, makeWritable func()) {
	testdb.Require(t, db.Pool.Ping(t.Context())) // this connection stays writable
	db.Exec(t, "ALTER DATABASE "+db.Name+" SET default_transaction_read_only = on")
	pool = testdb.Connect(t, db.URL+"&pool_max_conns=4")
	for range 4 {
		conn, err := pool.Acquire(t.Context())
		testdb.Require(t, err)
		defer conn.Release()
	}
	return pool, func() { db.Exec(t, "ALTER DATABASE "+db.Name+" RESET default_transaction_read_only") }
}

func TestReadOnlyConnectionsAreReplaced(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		db := newDB(t)
		pool, makeWritable := readOnlyPool(t, db)
		h := protect(startApp(t, db, pool, idempotency.Config{}), created)
		makeWritable()
		call{key: "k"}.to(h).want(t, "201")
	})
}

func TestReadOnlyConnectionsAreReplacedForARequestWithNoKey(t *testing.T) {
	t.Parallel()
	db := newDB(t)
	pool, makeWritable := readOnlyPool(t, db)
	h := inTx(startApp(t, db, pool, idempotency.Config{}), created)
	makeWritable()
	call{}.to(h).want(t, "500") // the handler's own answer
	call{}.to(h).want(t, "201")
}

func TestAServerThatStaysReadOnlyGetsFewLogins(t *testing.T) {
	t.Parallel()
	db := newDB(t)
	pool, makeWritable := readOnlyPool(t, db)
	h, start := inTx(startApp(t, db, pool, idempotency.Config{}), created), time.Now()
	for range 100 {
		call{key: "k"}.to(h).want(t, unavailable)
	}
	if logins, took := pool.Stat().NewConnsCount()-4, time.Since(start); logins > 1+int64(took/time.Second) {
		t.Errorf("%d logins in %v", logins, took)
	}
	makeWritable()
	time.Sleep(2 * time.Second)
	call{key: "k"}.to(h).want(t, "201")
}

func TestConnectionsToAStandbyAreReplaced(t *testing.T) {
	t.Parallel()
	primary, db := testdb.NewServer(t, nil)
	db.Exec(t, documentsTable)
	standby, err := primary.StartStandby(t.Context())
	testdb.Require(t, err)
	t.Cleanup(func() { testdb.Require(t, standby.Close()) })
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.Serializable} {
		var target atomic.Pointer[string]
		target.Store(new(standby.Addr()))
		pool := connectWith(t, db.URL, func(c *pgxpool.Config) {
			c.ConnConfig.DialFunc = func(ctx context.Context, network, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, network, *target.Load())
			}
		})
		h := inTx(startApp(t, db, pool, idempotency.Config{Isolation: level}), created)
		target.Store(new(primary.Addr()))
		call{key: string(level)}.to(h).want(t, "201")
	}
}
