package idempotency

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// sweepBatch keeps each deletion short, since a request for an expired key waits for it.
const sweepBatch = 1000

// sweep deletes one batch of expired keys, and reports whether there may be more.
func (k *Keys) sweep(ctx context.Context) (more bool) {
	batch, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	var deleted int
	err := pgx.BeginTxFunc(batch, k.pool, readCommitted, func(tx pgx.Tx) error {
		return tx.QueryRow(batch, sweepSQL, sweepBatch).Scan(&deleted)
	})
	if err != nil {
		if ctx.Err() == nil {
			k.health.Failed(err)
		}
		return false
	}
	k.health.Succeeded()
	return deleted == sweepBatch
}
