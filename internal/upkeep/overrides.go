package upkeep

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
	"github.com/pglimit/pglimit/internal/pgutil"
	"github.com/pglimit/pglimit/internal/store"
)

const (
	// maxOverrides bounds the copy. Overrides of 0 come first, because they stop a caller.
	maxOverrides = 100_000

	// slack is how far edits may move a full copy from its bound before it is reloaded.
	slack = 1000
)

type copyState struct {
	loaded  bool
	version int64

	// partial means that some overrides did not fit.
	partial bool

	// settled means that the copy was current and no reset was pending, so there is nothing
	// to read until a reply tells of another change.
	settled bool
}

// refresh brings the copy of the overrides up to date.
func (u *Upkeep) refresh(ctx context.Context, rest func(time.Duration)) error {
	c := &u.copy
	c.settled = false
	version, hasResets, err := u.Store.ReadVersion(ctx)
	switch {
	case err != nil:
		return err
	case len(u.Policies) == 0, c.loaded && version == c.version:
	case c.loaded && version > c.version:
		err = u.applyChanges(ctx, rest)
	default: // After a restore or a failover, the version can go back.
		err = u.reload(ctx, rest)
	}
	if err == nil {
		c.loaded, c.version, c.settled = true, version, !hasResets
	}
	return err
}

func (u *Upkeep) applyChanges(ctx context.Context, rest func(time.Duration)) error {
	changes, all, err := u.Store.ReadChanges(ctx, u.Policies, u.copy.version)
	if err != nil {
		return err
	}
	if all {
		// A partial copy takes only zeros. It still follows those that it has.
		for i := range changes {
			c := &changes[i]
			c.Deleted = c.Deleted || u.copy.partial && c.Limit > 0 && !u.Overrides.Has(c.OverrideID)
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
	size := 0
	for _, zeros := range []bool{true, false} {
		for after, more := int64(0), true; more && size < maxOverrides; {
			began := time.Now()
			var page []core.Override
			var err error
			if page, after, err = u.Store.ReadOverrides(ctx, u.Policies, zeros, after); err != nil {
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
	}
	u.Overrides.Replace(&fresh)
	u.copy.partial = size >= maxOverrides
	return nil
}
