package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/pglimit"
)

// prefillSQL copies the counters that the limiter wrote for the key and workspace "seed", after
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
    SELECT array_agg(counter ORDER BY variant) AS counters, (counter).meter LIKE '%/workspace/%' AS shared
    FROM history WHERE slots_left = 0 GROUP BY (counter).meter
)
INSERT INTO pglimit.counters
SELECT c.* FROM variants, generate_series(0, CASE WHEN shared THEN $2::integer ELSE $1::integer END - 1) AS i,
     jsonb_populate_record(counters[i % 20 + 1], jsonb_build_object(
         'key', CASE WHEN shared THEN ` + workspaceSQL + ` ELSE ` + keySQL + ` END,
         'workspace', replace((counters[1]).workspace, 'seed', ` + workspaceSQL + `))) AS c`

// prefillPeriodsSQL gives each quota's counter the recorded period that goes with it.
const prefillPeriodsSQL = `
SELECT pglimit.record_usage(array_agg(pglimit.delta_of(c, count, count))) FROM pglimit.counters c WHERE pglimit.is_quota(meter)`

// overridesSQL gives each policy an override for one of $2 keys in 20 and one workspace
// in 10, and makes a fifth of them temporary. They repeat the policy's limit, so all
// contenders enforce the same. The first key, which is the busiest under Zipf, has one.
const overridesSQL = `
INSERT INTO pglimit.overrides (key, workspace, policy, max_requests, expires_at)
SELECT s.key, s.workspace, p.name, p.max_requests, CASE WHEN s.n % 5 = 4 THEN now() + interval '1 day' END
FROM pglimit.policies p, LATERAL (
    SELECT ` + keySQL + `, NULL, i / 20 FROM generate_series(0, $2::integer - 1, 20) AS i WHERE p.per = 'key'
    UNION ALL
    SELECT NULL, ` + workspaceSQL + `, i / 10 FROM generate_series(1, $3::integer - 1, 10) AS i
) AS s (key, workspace, n)
WHERE p.name = ANY ($1)`

const paidPlan = "pro"

const plansSQL = `
INSERT INTO pglimit.overrides (plan, policy, max_requests)
SELECT plan, $1, $2 FROM unnest(ARRAY['free', '` + paidPlan + `', 'enterprise']) AS plan`

// idleOverridesSQL brings the overrides up to $3, with keys that send nothing.
const idleOverridesSQL = `
INSERT INTO pglimit.overrides (key, policy, max_requests)
SELECT ` + keySQL + ` || '_idle', $1, $2 FROM generate_series((SELECT count(*) + 1 FROM pglimit.overrides), $3) AS i`

// prefill gives each of the trial's keys or workspaces a live counter under each policy,
// and some of them an override.
func (db *database) prefill(ctx context.Context, t trial) error {
	persistence := "LOGGED"
	if t.unlogged {
		persistence = "UNLOGGED"
	}
	if err := db.exec(ctx, "ALTER TABLE pglimit.counters SET "+persistence); err != nil {
		return err
	}
	seeder, err := openPglimit(ctx, db, spec{policies: t.policies, decide: reserveAndSettle(1, nil)})
	if err != nil {
		return err
	}
	_, err = seeder.allow(ctx, subject{"seed", "seed"})
	if seeder.close(); err != nil {
		return err
	}
	if err := db.exec(ctx, prefillSQL, t.keys.size, t.workspaces()); err != nil {
		return fmt.Errorf("prefill the counters: %w", err)
	}
	if err := db.exec(ctx, prefillPeriodsSQL); err != nil {
		return fmt.Errorf("prefill the quotas' periods: %w", err)
	}
	if err := db.prefillOverrides(ctx, t); err != nil {
		return fmt.Errorf("prefill the overrides: %w", err)
	}
	return db.exec(ctx, "VACUUM ANALYZE pglimit.counters, pglimit.quota_periods, pglimit.overrides")
}

func (db *database) prefillOverrides(ctx context.Context, t trial) error {
	err := db.exec(ctx, overridesSQL, t.policyNames(), usualKeys, workspaces)
	if err != nil || t.overrides == 0 {
		return err
	}
	p := t.policies[0]
	if err := db.exec(ctx, plansSQL, p.Name, p.Limit); err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, db.pool, func(tx pgx.Tx) error {
		// This skips the triggers that check each row and write its history, which would take seconds.
		if _, err := tx.Exec(ctx, "SET LOCAL session_replication_role = replica"); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, idleOverridesSQL, p.Name, p.Limit, t.overrides)
		return err
	})
}

func (t trial) workspaces() int { return min(t.keys.size, workspaces) }

// checkPrefill fails if the limiter made counters of its own beside the prefilled ones.
func (db *database) checkPrefill(ctx context.Context, t trial) error {
	var got, want int
	for _, p := range t.policies {
		if p.Per == pglimit.PerWorkspace {
			want += t.workspaces()
		} else {
			want += t.keys.size
		}
	}
	err := db.pool.QueryRow(ctx, "SELECT count(*) FROM pglimit.counters").Scan(&got)
	if err == nil && got != want {
		return fmt.Errorf("%d counters were prefilled, but the round ended with %d", want, got)
	}
	return err
}
