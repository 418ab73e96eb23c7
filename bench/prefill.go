package main

import (
	"context"
	"fmt"

	"github.com/pglimit/pglimit/pglimit"
)

// keySQL spells key number i as appendKey does.
const keySQL = `'key_' || lpad(i::text, 8, '0')`

// prefillSQL copies the counters that the limiter wrote for the key "seed", after
// giving them a history through the production arithmetic: a request in each of
// the last 60 slots of a rolling window. The copies also hold from 0 to 19 slots
// that are released but not yet trimmed, as counters in steady use do.
const prefillSQL = `
WITH RECURSIVE seed AS (
    DELETE FROM pglimit.counters c WHERE key = 'seed' RETURNING c AS counter, meter LIKE '%/rolling/%' AS rolling, span
), history (variant, counter, step, slots_left) AS (
    SELECT variant,
           CASE WHEN rolling THEN jsonb_populate_record(counter, '{"window_start": "epoch", "newest_at": "epoch"}') ELSE counter END,
           span / 60, CASE WHEN rolling THEN 60 + variant ELSE 0 END
    FROM seed, generate_series(0, 19) AS variant
    UNION ALL
    SELECT variant, pglimit.charged(counter, pglimit.stored_terms(counter), 1, now() - step * slots_left), step, slots_left - 1
    FROM history WHERE slots_left > 0
), variants AS MATERIALIZED (
    SELECT array_agg(counter ORDER BY variant) AS counters FROM history WHERE slots_left = 0 GROUP BY (counter).meter
)
INSERT INTO pglimit.counters
SELECT c.* FROM variants, generate_series(0, $1::integer - 1) AS i,
     jsonb_populate_record(counters[i % 20 + 1], jsonb_build_object('key', ` + keySQL + `)) AS c`

// prefillPeriodsSQL gives each quota's counter the recorded period that goes with it.
const prefillPeriodsSQL = `
SELECT pglimit.record_usage(array_agg(pglimit.delta_of(c, count, count))) FROM pglimit.counters c WHERE pglimit.is_quota(meter)`

// prefill gives each of the first keys a live counter under each policy.
func (db *database) prefill(ctx context.Context, policies []pglimit.Policy, keys int) error {
	seeder, err := openPglimit(ctx, db, spec{policies: policies, decide: reserveAndSettle(1, nil)})
	if err != nil {
		return err
	}
	defer seeder.close()
	if _, err := seeder.allow(ctx, "seed"); err != nil {
		return err
	}
	if err := db.exec(ctx, prefillSQL, keys); err != nil {
		return fmt.Errorf("prefill the counters: %w", err)
	}
	if err := db.exec(ctx, prefillPeriodsSQL); err != nil {
		return fmt.Errorf("prefill the quotas' periods: %w", err)
	}
	return db.exec(ctx, "VACUUM ANALYZE pglimit.counters, pglimit.quota_periods")
}

func (db *database) counters(ctx context.Context) (n int, err error) {
	err = db.pool.QueryRow(ctx, "SELECT count(*) FROM pglimit.counters").Scan(&n)
	return n, err
}

// checkPrefill fails if the limiter made counters of its own beside the prefilled ones.
func (db *database) checkPrefill(ctx context.Context, want int) error {
	got, err := db.counters(ctx)
	if err == nil && got != want {
		return fmt.Errorf("%d counters were prefilled, but the round ended with %d", want, got)
	}
	return err
}
