// Package idempotency makes it safe for clients to retry a write. It honours the
// Idempotency-Key header, and keeps the keys in the application's own PostgreSQL.
//
// [Keys.InTx] commits a handler's work together with its key and its response,
// so the work happens exactly once even if the process dies. [Keys.AtMostOnce]
// wraps any handler, for work that no transaction can undo.
//
// Mount both after authentication, authorization and the rate limiter: a replay
// runs none of the handler's own checks.
package idempotency

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/pgutil"
)

const (
	// KeyHeader carries the client's key: 1 to 255 printable ASCII characters,
	// quoted or bare.
	KeyHeader = "Idempotency-Key"

	// ReplayedHeader is "true" on a response that comes from storage.
	ReplayedHeader = "Idempotent-Replayed"
)

// Keys protects handlers against repeated requests, across all the instances
// that share its database. While that database fails it answers 503, and never
// runs a request with a key unprotected. It is safe for concurrent use.
type Keys struct {
	pool *pgxpool.Pool
	cfg  Config

	health         *pgutil.Health
	activity       *pgutil.Activity
	unloggedFaults chan struct{} // holds one value for each line on its way to the log

	open       context.Context // ends at Close
	markClosed context.CancelFunc
	sweeper    sync.WaitGroup
	storing    sync.Map // from a key's hash to a channel that closes when storeOutcome's work ends

	resetMu   sync.Mutex
	lastReset time.Time
}

// New returns Keys that live in pool's database, and starts deleting expired
// ones in the background. It fails when the schema or a grant is missing or the
// database refuses the login, and succeeds when the database is merely unreachable.
func New(ctx context.Context, pool *pgxpool.Pool, cfg Config) (*Keys, error) {
	if pool == nil {
		return nil, errors.New("idempotency: pool is nil")
	}
	cfg = cfg.withDefaults()
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	k := &Keys{
		pool:           pool,
		cfg:            cfg,
		health:         pgutil.NewHealth(cfg.Logger, slog.LevelError, "idempotency: the database is failing", "idempotency: the database is back"),
		activity:       pgutil.NewActivity(pgutil.IdleAfter),
		unloggedFaults: make(chan struct{}, maxUnloggedFaults),
	}
	if err := k.checkSchema(ctx); err != nil {
		return nil, fmt.Errorf("idempotency: %w", err)
	}
	k.open, k.markClosed = context.WithCancel(context.WithoutCancel(ctx))
	if cfg.SweepInterval > 0 {
		k.sweeper.Go(func() { k.activity.Repeat(k.open, cfg.SweepInterval, k.sweep) })
	}
	return k, nil
}

// Close stops the background work and waits for it. Responses of [Keys.AtMostOnce]
// that are not yet stored get five more seconds, so call it before closing the
// pool. The pool stays open, and handlers keep working for as long as it does.
func (k *Keys) Close() {
	k.markClosed()
	k.sweeper.Wait()
	k.awaitOutcomes()
}
