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

// StopUpkeep leaves the copy of the overrides and blocks as it is.
func (l *Limiter) StopUpkeep() { l.postgres().upkeep.Stop() }

// WatchLeases makes a new limiter call watch between the database's answer and its arrival,
// whenever it fetches or gives back a lease. Its callers must not use context.Background.
func (l *Limiter) WatchLeases(watch func(fetch bool)) {
	b := l.postgres()
	config := l.prefetchConfig(b)
	config.Send = func(ctx context.Context, j *batch.Job) error {
		err := b.ask(ctx, j)
		if ctx == context.Background() {
			watch(j.Request.Op == core.Allow)
			j.Outcome.Received = l.clock.Now()
		}
		return err
	}
	b.leases = prefetch.New(config)
}
