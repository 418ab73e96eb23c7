package main

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/pglimit"
)

// A burst is a workspace's allowance, as one of its keys finds it.
type burst struct {
	Size    int `json:"size"`
	Seconds int `json:"seconds"`

	// These are 0 while a new burst can open, and when the database does not say.
	Left          int   `json:"left"`
	ClosesAfterMS int64 `json:"closes_after_ms"`
	NextAfterMS   int64 `json:"next_after_ms"`
}

// No decision says when a burst opened, so the page reads the limiter's own
// state. That view can change with any release: an application should not copy this.
const latestBurst = `
	SELECT now - (counter).window_start, (counter).count
	FROM pglimit.live_counters
	WHERE per = 'burst' AND key IN ($1, $2) AND policy = $3 AND (app IS NULL OR app = $4)
	ORDER BY (counter).window_start DESC
	LIMIT 1`

const burstTimeout = 2 * time.Second

// burstOf never fails, so that the page keeps its budgets in an outage.
func (s service) burstOf(ctx context.Context, acct account, p pglimit.Policy, d pglimit.Decision) *burst {
	b := &burst{Size: (p.Burst.Factor - 1) * d.Limit, Seconds: int(p.Burst.For.Seconds())}
	if d.Degraded {
		return b
	}
	ctx, cancel := context.WithTimeout(ctx, burstTimeout)
	defer cancel()

	var age time.Duration
	var used int
	// An unusual name is stored as its fingerprint.
	row := s.pool.QueryRow(ctx, latestBurst, acct.workspace, pglimit.Fingerprint(acct.workspace), p.Name, exampleApp)
	switch err := row.Scan(&age, &used); {
	case errors.Is(err, pgx.ErrNoRows), errors.Is(err, context.Canceled):
	case err != nil:
		slog.Warn("the workspace's burst could not be read", "error", err)
	default:
		b.NextAfterMS = max(p.Burst.For+p.Window-age, 0).Milliseconds()
		if age < p.Burst.For {
			b.Left, b.ClosesAfterMS = max(b.Size-used, 0), (p.Burst.For - age).Milliseconds()
		}
	}
	return b
}
