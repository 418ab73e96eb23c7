package main

import (
	"context"
	_ "embed"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/migrations"
)

//go:embed schema.sql
var schema string

func connect(ctx context.Context, url string) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, fmt.Errorf("DATABASE_URL: %w", err)
	}
	// pgx's default names its prepared statements, and PgBouncer before 1.21
	// loses them between transactions.
	if config.ConnConfig.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement {
		config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	return pgxpool.NewWithConfig(ctx, config)
}

// migrate creates pglimit's schema and the demo's own, and returns the signing
// key that all instances share.
func migrate(ctx context.Context, pool *pgxpool.Pool) (signingKey []byte, err error) {
	if err := migrations.Up(ctx, pool); err != nil {
		return nil, err
	}
	if err := runAlone(ctx, pool, schema); err != nil {
		return nil, fmt.Errorf("create the schema demo: %w", err)
	}
	if err := pool.QueryRow(ctx, `SELECT secret FROM demo.signing_key`).Scan(&signingKey); err != nil {
		return nil, fmt.Errorf("read the signing key: %w", err)
	}
	return signingKey, nil
}

// runAlone has instances that start together take turns to run a script. The lock
// ends with the transaction, which makes it safe behind a pooler. Under a stricter
// isolation level, an instance that waits would not see what the first one wrote.
func runAlone(ctx context.Context, pool *pgxpool.Pool, script string) error {
	return pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock(hashtext('pglimit demo schema'));`+script)
		return err
	})
}
