// Package upkeep is the limiter's background work: declaring its policies, copying the
// overrides, writing late quota usage and the denial log, and sweeping. No decision waits
// for any of it, and it stops a few minutes after the last request. It knows no SQL.
package upkeep

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/pglimit/pglimit/internal/backlog"
	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/denials"
	"github.com/pglimit/pglimit/internal/memory"
	"github.com/pglimit/pglimit/internal/pgutil"
	"github.com/pglimit/pglimit/internal/store"
)

const (
	// tick is the time between two writes of the denial log. With its jitter it stays within 10 s.
	tick = 8 * time.Second

	declareEvery = time.Minute

	denialsPerCall = 500

	// Every reply tells of a change while it is committing, which takes long if it waits for a
	// standby. Meanwhile the pause between two reads of the version doubles within these bounds.
	shortestPause, longestPause = 2 * time.Millisecond, 250 * time.Millisecond
)

// Config configures an [Upkeep].
type Config struct {
	Store    *store.Store
	Clock    core.Clock
	Scale    func(time.Duration) time.Duration // shortens the fixed periods in tests
	Logger   *slog.Logger
	Activity *pgutil.Activity
	Denials  *denials.Log
	Backlog  *backlog.Backlog

	// Overrides is kept as a copy of the blocks, and of the overrides of the store's policies.
	Overrides *memory.Overrides

	SweepInterval time.Duration // negative for no sweeping
}

// An Upkeep does one limiter's background work.
type Upkeep struct {
	Config
	started core.Instant

	declareAt core.Instant
	copy      copyState
	suspended map[string]core.Time // as last logged, under the copy's lock

	// doubtfulWrite is the ID of the last late write that failed but may have taken effect.
	doubtfulWrite int64

	sweeping, logging, billing, syncing, conflicts *pgutil.Health

	stop    context.CancelFunc
	running sync.WaitGroup
}

// Start declares the policies and copies the overrides, if the database answers, and then goes on in the background.
func Start(ctx context.Context, config Config) *Upkeep {
	health := func(work string) *pgutil.Health {
		return pgutil.NewHealth(config.Logger, slog.LevelWarn, "pglimit: "+work+" is failing", "pglimit: "+work+" works again")
	}
	u := &Upkeep{
		Config: config, started: config.Clock.Now(),
		sweeping: health("sweeping"), logging: health("writing the denial log"), syncing: health("syncing policies and overrides"),
		billing:   health("writing quota usage"),
		conflicts: pgutil.NewHealth(config.Logger, slog.LevelWarn, "pglimit: instances disagree on the definition of a policy", ""),
	}
	u.sync(ctx, true, func(time.Duration) {})

	ctx, u.stop = context.WithCancel(context.Background())
	ticked := make(chan struct{}, 1)
	u.running.Go(func() {
		config.Activity.Repeat(ctx, config.Scale(tick), func(ctx context.Context) bool {
			_ = u.WriteDenials(ctx) // It logs its own failure.
			select {
			case ticked <- struct{}{}:
			default:
			}
			return false
		})
	})
	u.running.Go(func() { u.keepInSync(ctx, ticked) })
	u.running.Go(func() { u.keepBacklogEmpty(ctx) })
	if config.SweepInterval > 0 {
		sweeper := u.NewSweeper(config.SweepInterval * 3 / 4)
		u.running.Go(func() { config.Activity.Repeat(ctx, config.SweepInterval, sweeper.Step) })
	}
	return u
}

// Stop ends the work, and writes what is left of the backlog and the denial log.
func (u *Upkeep) Stop() {
	u.stop()
	u.running.Wait()
	u.writeLastUsage()
	_ = u.WriteDenials(context.Background()) // It logs its own failure.
}

func report(h *pgutil.Health, err error) {
	if err != nil {
		h.Failed(err)
	} else {
		h.Succeeded()
	}
}

// WriteDenials adds the denials so far to the table. Those of a call whose outcome is
// unknown are lost, rather than counted twice.
func (u *Upkeep) WriteDenials(ctx context.Context) (err error) {
	if u.Store.Failing() {
		return store.ErrFailing
	}
	for counts := range slices.Chunk(u.Denials.Drain(), denialsPerCall) {
		unwritten := err != nil
		if !unwritten {
			err = u.Store.LogDenials(ctx, counts)
			// Instances that deny the same key write the same row, so one may have to try again.
			if unwritten = store.IsLockTimeout(err); !unwritten {
				report(u.logging, err)
			}
		}
		for i := 0; unwritten && i < len(counts); i++ {
			u.Denials.Add(&counts[i].Row, counts[i].Limit, counts[i].Denied)
		}
	}
	return err
}

func (u *Upkeep) keepInSync(ctx context.Context, ticked <-chan struct{}) {
	rest := func(d time.Duration) { pgutil.Sleep(ctx, d) }
	var pause time.Duration
	for {
		changed := false
		select {
		case <-ticked:
		case <-u.Store.Changed():
			changed = true
		case <-ctx.Done():
			return
		}
		began := time.Now()
		u.sync(ctx, changed, rest)
		if u.copy.inFlux.Load() {
			pause = min(max(2*pause, shortestPause), longestPause)
		} else {
			pause = 0
		}
		rest(max(min(pgutil.RestFactor*time.Since(began), time.Second), pause))
	}
}

// sync declares the policies if that is due, and brings the copy up to date if it may be behind.
func (u *Upkeep) sync(ctx context.Context, changed bool, rest func(time.Duration)) {
	declare := u.Clock.Now() >= u.declareAt
	if u.Store.Failing() || !declare && !changed && u.copy.settled.Load() {
		return
	}
	err := u.Refresh(ctx, rest)
	if declare {
		if failed := u.declare(ctx); err == nil {
			err = failed
		}
	}
	// The next tick tries again. An outage has its own line in the log.
	if ctx.Err() == nil && !store.IsLockTimeout(err) && !u.Store.Failing() {
		report(u.syncing, err)
	}
}

func (u *Upkeep) declare(ctx context.Context) error {
	now := u.Clock.Now()
	conflicts, err := u.Store.Declare(ctx, now-u.started)
	if err != nil {
		return err
	}
	u.declareAt = now + u.Scale(declareEvery)
	if len(conflicts) > 0 {
		u.conflicts.Failed(fmt.Errorf("see conflicts_with in pglimit.policies for %q; services that share a database each need a Config.Namespace", conflicts))
	} else {
		u.conflicts.Succeeded()
	}
	return nil
}
