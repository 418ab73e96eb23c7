package main

import (
	"context"
	"fmt"
	"net/url"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/migrations"
)

const harnessName = "harness"

const benchSchema = `
CREATE TABLE plain_counters (
    key          text COLLATE "C" PRIMARY KEY,
    window_start timestamptz NOT NULL,
    count        bigint      NOT NULL
) WITH (fillfactor = 50);
CREATE TABLE documents (
    id    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    title text NOT NULL
)`

// A database has pglimit's schema and the contenders' own tables. Its pool is
// the harness's; contenders connect for themselves.
type database struct {
	url  string
	pool *pgxpool.Pool
}

func openDatabase(ctx context.Context, url string) (*database, error) {
	pool, err := pgxpool.New(ctx, url+"&application_name="+harnessName)
	if err != nil {
		return nil, err
	}
	db := &database{url: url, pool: pool}
	if err = migrations.Up(ctx, pool); err == nil {
		err = db.exec(ctx, benchSchema)
	}
	if err != nil {
		pool.Close()
		return nil, err
	}
	return db, nil
}

// newDatabase returns a database that lasts for the current race.
func (b *bench) newDatabase(ctx context.Context) (*database, error) {
	u, err := url.Parse(b.db.url)
	if err != nil {
		return nil, err
	}
	name := fmt.Sprintf("extra_%d", len(b.extra))
	if err := b.db.exec(ctx, "CREATE DATABASE "+name); err != nil {
		return nil, err
	}
	u.Path = "/" + name
	db, err := openDatabase(ctx, u.String())
	if err == nil {
		b.extra = append(b.extra, db)
	}
	return db, err
}

func (db *database) exec(ctx context.Context, sql string, args ...any) error {
	_, err := db.pool.Exec(ctx, sql, args...)
	return err
}

// empty drops the tables' files, and with them their dead rows and dirty pages.
func (db *database) empty(ctx context.Context) error {
	return db.exec(ctx, `TRUNCATE pglimit.counters, pglimit.counter_versions, pglimit.quota_periods, pglimit.quota_additions,
		pglimit.denials, pglimit.overrides, pglimit.idempotency_keys, plain_counters, documents;
		TRUNCATE pglimit.override_history`)
}

// connect returns a pool whose connections are all open, so that no round pays for a login.
func (db *database) connect(ctx context.Context, conns int, dial dialFunc) (*pgxpool.Pool, error) {
	cfg, err := pgxpool.ParseConfig(db.url)
	if err != nil {
		return nil, err
	}
	cfg.MaxConns = int32(conns) //nolint:gosec // The flag is at most 90.
	if dial != nil {
		cfg.ConnConfig.DialFunc = dial
	}
	pool, err := pgxpool.NewWithConfig(ctx, cfg)
	if err != nil {
		return nil, err
	}
	if err := openAll(ctx, pool, conns); err != nil {
		pool.Close()
		return nil, err
	}
	return pool, nil
}

func openAll(ctx context.Context, pool *pgxpool.Pool, conns int) error {
	for range conns {
		conn, err := pool.Acquire(ctx)
		if err != nil {
			return err
		}
		defer conn.Release()
	}
	return nil
}
