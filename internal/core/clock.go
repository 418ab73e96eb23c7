package core

import (
	"context"
	"time"
)

// An Instant is a reading of a [Clock]. Instants time only what is local to one
// instance, such as timeouts and how long an answer is cached.
type Instant = time.Duration

// A Clock is a monotonic clock.
type Clock interface {
	Now() Instant

	// AfterFunc calls f when the clock has reached the instant, unless stop is called first.
	AfterFunc(at Instant, f func()) (stop func() bool)
}

type systemClock struct{ start time.Time }

func (c systemClock) Now() Instant { return time.Since(c.start) }

func (c systemClock) AfterFunc(at Instant, f func()) func() bool {
	return time.AfterFunc(at-c.Now(), f).Stop
}

// SystemClock returns a clock that starts now. One that started with the process would
// run backwards under testing/synctest.
func SystemClock() Clock { return systemClock{time.Now()} }

// A Database stands in for PostgreSQL in a user's unit tests. It never blocks.
type Database interface {
	Decider
	Now() Time
	Down() bool
}

// An Editor tells a limiter of an override or a block, and returns that with its names as they are stored.
type Editor func(Override) (Override, error)

// An Environment replaces parts of a limiter's surroundings, for tests.
type Environment struct {
	Clock    Clock
	Database Database // nil for PostgreSQL

	// Editor, if set, receives the way to edit the limits of a limiter with such a Database.
	Editor *Editor

	// Speedup makes background work run, and fall idle, so many times sooner. 0 means 1.
	Speedup int
}

// Scale shortens a period of background work by the speedup.
func (e Environment) Scale(period time.Duration) time.Duration {
	return period / time.Duration(max(e.Speedup, 1))
}

type environmentKey struct{}

// WithEnvironment returns a context that makes pglimit.New use e. It keeps test hooks out of the public API.
func WithEnvironment(ctx context.Context, e Environment) context.Context {
	return context.WithValue(ctx, environmentKey{}, e)
}

// EnvironmentOf returns the context's environment, or else the real one.
func EnvironmentOf(ctx context.Context) Environment {
	if e, ok := ctx.Value(environmentKey{}).(Environment); ok {
		return e
	}
	return Environment{Clock: SystemClock()}
}
