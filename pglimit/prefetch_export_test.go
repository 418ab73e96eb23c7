package pglimit

import (
	"context"

	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/prefetch"
)

// AwaitLeases returns when no lease is being fetched or given back.
func (l *Limiter) AwaitLeases() {
	if leases := l.postgres().leases; leases != nil {
		leases.Wait()
	}
}

// DelayLeases makes a new limiter call delay between the database's answer to a request for
// a lease and its arrival. The limiter's callers must not use context.Background.
func (l *Limiter) DelayLeases(delay func()) {
	b := l.postgres()
	config := l.prefetchConfig(b)
	config.Send = func(ctx context.Context, j *batch.Job) error {
		err := b.ask(ctx, j)
		if ctx == context.Background() && j.Request.Op == core.Allow {
			delay()
			j.Outcome.Received = l.clock.Now()
		}
		return err
	}
	b.leases = prefetch.New(config)
}
