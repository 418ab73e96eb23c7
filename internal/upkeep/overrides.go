package upkeep

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
	"github.com/pglimit/pglimit/internal/pgutil"
	"github.com/pglimit/pglimit/internal/store"
)

const (
	// maxOverrides bounds the copy. Blocks come first, and then the overrides that stop a
	// caller or belong to a plan.
	maxOverrides = 120_000

	// slack is how far edits may move a full copy from its bound before it is reloaded.
	slack = 1000
)

type copyState struct {
	sync.Mutex
	loaded  bool
	version int64

	// partial means that some overrides did not fit, and lacksBlocks that even some blocks did not.
	partial, lacksBlocks bool

	// settled means that there is nothing to read until a reply tells of another change.
	settled atomic.Bool
	inFlux  atomic.Bool // see [store.Version]
}

// Refresh brings the copy of the overrides up to date. It calls rest between its steps.
func (u *Upkeep) Refresh(ctx context.Context, rest func(time.Duration)) error {
	c := &u.copy
	c.Lock()
	defer c.Unlock()
	c.settled.Store(false)
	if u.Store.DropWrongCopy() {
		c.loaded = false
	}
	version, err := u.Store.ReadVersion(ctx, c.version)
	if err != nil {
		return err
	}
	c.inFlux.Store(version.InFlux)
	u.logSuspensions(version.Suspended)
	switch {
	case !c.loaded || !version.Follows:
		c.loaded = false
		u.Store.LabelCopy(nil)
		err = u.reload(ctx, rest)
	case version.Number != c.version:
		err = u.applyChanges(ctx, rest)
	}
	if err != nil {
		return err
	}
	c.loaded, c.version = true, version.Number
	c.settled.Store(version.Clean)
	if !c.lacksBlocks {
		u.Store.LabelCopy(&store.CopyLabel{Version: c.version, Complete: !c.partial})
	}
	return nil
}

func (u *Upkeep) applyChanges(ctx context.Context, rest func(time.Duration)) error {
	changes, all, err := u.Store.ReadChanges(ctx, u.copy.version)
	if err != nil {
		return err
	}
	if all {
		// A partial copy takes only those that come first. It still follows those that it has.
		for i := range changes {
			c := &changes[i]
			c.Deleted = c.Deleted || u.copy.partial && c.Limit > 0 && c.Plan == "" && !u.Overrides.Has(c.OverrideID)
		}
		// Reloading drops the expired overrides from a copy that has outgrown its bound, and
		// fills the room that deletions have made in a partial one.
		size := u.Overrides.Apply(changes...)
		if size < maxOverrides+slack && (!u.copy.partial || size > maxOverrides-slack) {
			return nil
		}
	}
	// Every instance hears of an edit at the same moment.
	rest(rand.N(time.Second)) //nolint:gosec // Jitter is no secret.
	return u.reload(ctx, rest)
}

func (u *Upkeep) reload(ctx context.Context, rest func(time.Duration)) error {
	var fresh memory.Overrides
	size, lacksBlocks := 0, false
	for _, part := range []store.Part{store.Blocks, store.First, store.Rest} {
		for after, more := int64(0), true; more && size < maxOverrides; {
			began := time.Now()
			var page []core.Override
			var err error
			if page, after, err = u.Store.ReadOverrides(ctx, part, after); err != nil {
				return err
			}
			size = fresh.Apply(page[:min(len(page), maxOverrides-size)]...)
			if more = len(page) == store.OverridesPage; more {
				rest(pgutil.RestFactor * time.Since(began))
			}
			if err := ctx.Err(); err != nil {
				return err
			}
		}
		lacksBlocks = lacksBlocks || part == store.Blocks && size >= maxOverrides
	}
	u.Overrides.Replace(&fresh)
	u.copy.partial, u.copy.lacksBlocks = size >= maxOverrides, lacksBlocks
	return nil
}
