// Package pglimittest gives unit tests a real [pglimit.Limiter] that needs no PostgreSQL.
//
// The limiter runs the same algorithms in memory, on a clock that stands still until the
// test moves it. It starts no goroutine, and works with httpmw and under testing/synctest.
package pglimittest

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/fakeclock"
	"github.com/pglimit/pglimit/internal/memory"
	"github.com/pglimit/pglimit/pglimit"
)

// A DB stands for the limiter's database. Its methods are safe for concurrent use.
type DB struct {
	t           testing.TB
	db          database
	tellLimiter core.Editor
}

// New returns a limiter that is closed with the test, and its database. The clock starts at
// midnight UTC on 1 January 2000, as that of testing/synctest does. A wrong config fails the test.
func New(t testing.TB, config pglimit.Config) (*pglimit.Limiter, *DB) {
	t.Helper()
	db := &DB{t: t}
	db.db.offset.Store(int64(core.TimeOf(time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC))))
	db.db.store = memory.NewStore(math.MaxInt, db.db.Now)

	ctx := core.WithEnvironment(context.Background(), core.Environment{Clock: &db.db.clock, Database: &db.db, Editor: &db.tellLimiter})
	lim, err := pglimit.New(ctx, nil, config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(lim.Close)
	return lim, db
}

// Now returns the time on the database's clock.
func (db *DB) Now() time.Time { return db.db.Now().UTC() }

// Advance moves the clock by d, which may be negative. Calls to [pglimit.Limiter.Wait] whose
// time has come wake up, and open reservations keep their places. Like PostgreSQL's, the
// clock shows whole microseconds.
func (db *DB) Advance(d time.Duration) {
	if d < 0 {
		db.db.offset.Add(int64(d))
	} else {
		db.db.clock.Advance(d)
	}
}

// SetTime moves the clock to t, forwards or back.
func (db *DB) SetTime(t time.Time) { db.Advance(t.Sub(db.db.exactTime())) }

// SetDown begins or ends an outage, during which each policy's [pglimit.FailureMode] decides.
func (db *DB) SetDown(down bool) { db.db.down.Store(down) }

// database is a [core.Database]. It is a type apart, to keep those methods out of DB's.
type database struct {
	store  *memory.Store
	clock  fakeclock.Clock
	offset atomic.Int64 // the time at the clock's instant 0
	down   atomic.Bool
}

var errDown = errors.New("pglimittest: the database is down")

func (db *database) exactTime() time.Time { return time.Unix(0, db.offset.Load()).Add(db.clock.Now()) }
func (db *database) Now() core.Time       { return core.TimeOf(db.exactTime()) }
func (db *database) Down() bool           { return db.down.Load() }

func (db *database) Decide(batch []*core.Request, deliver func(int, *core.Outcome)) {
	if !db.Down() {
		db.store.Decide(batch, deliver)
		return
	}
	for n := range batch {
		deliver(n, &core.Outcome{Err: errDown})
	}
}
