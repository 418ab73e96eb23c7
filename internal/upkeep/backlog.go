package upkeep

import (
	"context"
	"errors"
	"time"

	"github.com/pglimit/pglimit/internal/store"
)

const (
	// retryWrite is the pause after the backlog could not be written. While a breaker is open, no query is sent.
	retryWrite = 200 * time.Millisecond

	// lastChance is how long Stop goes on trying. The store notices within that time that an outage is over.
	lastChance = 3 * time.Second
)

// keepBacklogEmpty goes on even when the instance is idle, because the usage is owed.
func (u *Upkeep) keepBacklogEmpty(ctx context.Context) {
	for {
		select {
		case <-u.Backlog.Added():
			_ = u.emptyBacklog(ctx, false) // It fails only when Stop takes over.
		case <-ctx.Done():
			return
		}
	}
}

func (u *Upkeep) writeLastUsage() {
	ctx, cancel := context.WithTimeout(context.Background(), lastChance)
	defer cancel()
	if err := u.emptyBacklog(ctx, true); err != nil {
		u.Logger.Error("pglimit: quota usage is lost, because the limiter closed before it could be written",
			"subjects", u.Backlog.Len(), "error", err)
	}
}

// emptyBacklog tries until it succeeds, or fails after ctx has ended.
func (u *Upkeep) emptyBacklog(ctx context.Context, closing bool) error {
	defer func() {
		if lost := u.Backlog.TakeLost(); lost > 0 {
			u.Logger.Error("pglimit: quota usage is lost, because an outage outgrew the backlog", "requests", lost)
		}
	}()
	for {
		err := u.writeBacklog(closing)
		if err == nil {
			return nil
		}
		u.Activity.Touch() // The store goes on probing for as long as usage is owed.
		select {
		case <-time.After(retryWrite):
		case <-ctx.Done():
			return err
		}
	}
}

func (u *Upkeep) writeBacklog(closing bool) error {
	for id, requests := u.Backlog.Next(); len(requests) > 0; id, requests = u.Backlog.Next() {
		err := u.Store.WriteLate(id, requests, closing)
		switch {
		case err == nil:
			u.Backlog.Written(id)
			u.billing.Succeeded()
			continue
		case errors.Is(err, store.ErrFailing):
		case !store.IsLockTimeout(err):
			u.doubtfulWrite = id
			u.billing.Failed(err)
		case id != u.doubtfulWrite:
			u.Backlog.Blocked()
		}
		return err
	}
	return nil
}
