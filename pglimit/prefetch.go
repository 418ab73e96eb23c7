package pglimit

import (
	"slices"
	"time"

	"github.com/pglimit/pglimit/internal/prefetch"
)

func (p Policy) leaseFor() time.Duration {
	if !p.Prefetch {
		return 0
	}
	return prefetch.LeaseFor(algorithms[p.Algorithm], p.Window)
}

func (c Config) prefetches() bool {
	return slices.ContainsFunc(c.Policies, func(p Policy) bool { return p.Prefetch })
}

func (l *Limiter) prefetchConfig(b *postgres) prefetch.Config {
	return prefetch.Config{Clock: l.clock, Timeout: l.config.Timeout, Send: b.ask, MayBeBlocked: b.store.MayBeBlocked}
}
