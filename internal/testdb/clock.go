package testdb

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/fakeclock"
)

// The time is kept in a sequence because a sequence is outside transactions:
// every session sees a change at once, even one with an old snapshot or in a
// lock wait, as it would with a real clock.
const frozenClock = `
	CREATE SCHEMA IF NOT EXISTS testdb;
	CREATE SEQUENCE IF NOT EXISTS testdb.microseconds MINVALUE 0;
	GRANT USAGE ON SCHEMA testdb TO PUBLIC;
	GRANT SELECT ON SEQUENCE testdb.microseconds TO PUBLIC`

const readFrozenClock = `
	CREATE OR REPLACE FUNCTION pglimit.clock() RETURNS timestamptz LANGUAGE sql VOLATILE
	RETURN timestamptz 'epoch' + pg_sequence_last_value('testdb.microseconds') * interval '1 microsecond'`

// Clock is the time that pglimit.clock() gives in one database. It moves only
// when told to, and like PostgreSQL it counts whole microseconds.
type Clock struct {
	t  testing.TB
	db *DB

	local fakeclock.Clock

	mu  sync.Mutex
	now time.Time
}

// FreezeClock replaces pglimit.clock() with a clock that stands at now.
func (db *DB) FreezeClock(t testing.TB, now time.Time) *Clock {
	t.Helper()
	clock := &Clock{t: t, db: db, now: now}
	db.Exec(t, frozenClock)
	clock.Set(now)
	db.Exec(t, readFrozenClock)
	return clock
}

// Context returns a context for pglimit.New that ties the limiter's local clock to this one.
// Its cached denials then age, and its places are renewed, only as the test moves the time.
// Being monotonic, the local clock stands still when this one steps back.
func (c *Clock) Context(ctx context.Context) context.Context {
	return core.WithEnvironment(ctx, core.Environment{Clock: &c.local})
}

// Now returns the clock's time.
func (c *Clock) Now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.now
}

// Set moves the clock to now, forwards or back.
func (c *Clock) Set(now time.Time) {
	c.t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.set(now)
}

// Advance moves the clock by d.
func (c *Clock) Advance(d time.Duration) {
	c.t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.set(c.now.Add(d))
}

func (c *Clock) set(now time.Time) {
	c.t.Helper()
	before := c.now
	c.now = now.Truncate(time.Microsecond)
	c.db.Exec(c.t, "SELECT setval('testdb.microseconds', $1)", c.now.UnixMicro())
	c.local.Advance(max(c.now.Sub(before), 0))
}
