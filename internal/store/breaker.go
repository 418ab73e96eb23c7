package store

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/pgutil"
)

const (
	failuresToOpen = 2

	probeEvery        = 200 * time.Millisecond
	probeAfterRelapse = time.Second

	// quietEndsOutage is how long after a good probe an outage counts as over if no request comes.
	quietEndsOutage = 3 * time.Second
)

// A breaker keeps requests from each paying the timeout while the database fails. While
// requests come, a background probe tests for recovery, so that none of them has to.
type breaker struct {
	health *pgutil.Health
	opened chan struct{}

	open     atomic.Bool
	inARow   atomic.Int32
	failures atomic.Uint64
}

func newBreaker(log *slog.Logger, failing, recovered string) *breaker {
	return &breaker{opened: make(chan struct{}, 1), health: pgutil.NewHealth(log, slog.LevelWarn, failing, recovered)}
}

// record counts the result of a call for requests.
func (b *breaker) record(err error) {
	switch {
	case err == nil:
		b.inARow.Store(0)
		if !b.open.Load() {
			b.health.Succeeded()
		}
	case b.inARow.Add(1) >= failuresToOpen:
		b.trip(err)
	default:
		b.failures.Add(1)
	}
}

// trip opens the breaker at once.
func (b *breaker) trip(cause error) {
	b.failures.Add(1)
	if !b.open.Swap(true) {
		b.health.Failed(cause)
		signal(b.opened)
	}
}

// watch probes during each outage, and closes the breaker when a probe passes. A probe
// writes very little, so it can pass where requests fail, as on a nearly full disk. That is why
// the outage is logged as over only when a request has passed too, or none has failed for a while.
//
// An idle instance sends no probe, so it cannot know when the outage ends. It closes the breaker
// instead, and its next request tries the database. One failure then opens the breaker again.
func (b *breaker) watch(ctx context.Context, idle func() bool, probe func() error, closed func()) {
	var probeDue, quiet <-chan time.Time
	for pause := probeEvery; ; {
		select {
		case <-b.opened:
			if quiet != nil {
				pause = probeAfterRelapse
			}
			probeDue, quiet = time.After(pause), nil
		case <-probeDue:
			if idle() {
				b.inARow.Store(failuresToOpen - 1)
				b.open.Store(false)
				continue
			}
			if probe() != nil {
				b.failures.Add(1)
				probeDue = time.After(pause)
				continue
			}
			b.inARow.Store(0)
			b.open.Store(false)
			closed()
			quiet = time.After(quietEndsOutage)
		case <-quiet:
			pause, quiet = probeEvery, nil
			if !b.open.Load() {
				b.health.Succeeded()
			}
		case <-ctx.Done():
			return
		}
	}
}
