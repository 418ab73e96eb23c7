package upkeep

import (
	"context"
	"errors"
	"time"

	"github.com/pglimit/pglimit/internal/store"
)

// retryWrite is the pause after the backlog could not be written. While a breaker is open, no query is sent.
const retryWrite = 200 * time.Millisecond

// keepBacklogEmpty goes on even when the instance is idle, because the usage is owed.
func (u *Upkeep) keepBacklogEmpty(ctx context.Context) {
	for {
		select {
		case <-u.Backlog.Added():
		case <-ctx.Done():
			return
		}
		for u.writeBacklog(ctx) != nil {
			select {
			case <-time.After(retryWrite):
			case <-ctx.Done():
				return
			}
		}
	}
}

func (u *Upkeep) writeBacklog(ctx context.Context) error {
	for id, requests := u.Backlog.Next(); len(requests) > 0; id, requests = u.Backlog.Next() {
		err := u.Store.WriteLate(ctx, id, requests)
		if !errors.Is(err, store.ErrFailing) && !store.IsLockTimeout(err) {
			report(u.billing, err)
		}
		if err != nil {
			return err
		}
		u.Backlog.Written(id)
	}
	if lost := u.Backlog.TakeLost(); lost > 0 {
		u.Logger.Error("pglimit: quota usage is lost, because an outage outgrew the backlog", "requests", lost)
	}
	return nil
}

// writeLastUsage tries a few times, because another instance may hold one of the counters for a moment.
func (u *Upkeep) writeLastUsage() {
	err := u.writeBacklog(context.Background())
	for tries := 1; store.IsLockTimeout(err) && tries < 10; tries++ {
		err = u.writeBacklog(context.Background())
	}
	if err != nil {
		u.Logger.Error("pglimit: quota usage is lost, because the limiter closed before it could be written",
			"subjects", u.Backlog.Len(), "error", err)
	}
}
