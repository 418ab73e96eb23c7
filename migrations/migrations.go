// Package migrations holds pglimit's schema as goose SQL files and applies it.
//
// Call [Up] when the application starts, or run the same files with the goose
// CLI as docs/migrations.md describes. Everything lives in the schema pglimit,
// apart from the version table, pglimit_goose_version.
package migrations

import (
	"context"
	"database/sql"
	"embed"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/pressly/goose/v3"
)

// FS holds the goose SQL files at its root.
//
//go:embed *.sql
var FS embed.FS

// lockID spells "pglimit" in ASCII. It differs from goose's default ID, so Up
// neither waits for the application's migrations nor holds them up.
const lockID int64 = 0x70676c696d6974

// goose reads timestamps as text, and the released files have backslashes in strings.
const pinSettings = `SET LOCAL datestyle = ISO; SET LOCAL standard_conforming_strings = on`

// Up applies the migrations that the database lacks: all of them or, on an
// error, none. A schema that is current, or newer than this build, is left as it
// is, and any role may call Up on it. Only its owner can upgrade an older one.
//
// Any number of instances may call Up at once. Each uses one transaction on one
// of the pool's connections, so it also works behind PgBouncer in transaction
// mode. The application's own goose history and Go migrations play no part.
//
// If the version table disagrees with the schema, as after a restore of only one
// of them, Up corrects the table.
func Up(ctx context.Context, pool *pgxpool.Pool) error {
	if err := inTransaction(ctx, pool, func(tx pgx.Tx, db *sql.DB) error { return up(ctx, tx, db) }); err != nil {
		return fmt.Errorf("pglimit: migrate: %w", err)
	}
	return nil
}

func up(ctx context.Context, tx pgx.Tx, db *sql.DB) error {
	if _, err := tx.Exec(ctx, "SELECT pg_advisory_xact_lock($1::bigint)", unprepared, lockID); err != nil {
		return fmt.Errorf("wait for other instances: %w", err)
	}
	if _, err := tx.Exec(ctx, pinSettings); err != nil {
		return err
	}
	provider, err := goose.NewProvider(goose.DialectPostgres, db, FS,
		goose.WithTableName(versionTable),
		goose.WithDisableGlobalRegistry(true),
		goose.WithIsolateDDL(true), // goose opens no transaction of its own
	)
	if err != nil {
		return err
	}
	files := provider.ListSources()
	latest := files[len(files)-1].Version

	found, err := inspect(ctx, tx)
	if err != nil {
		return fmt.Errorf("inspect the schema: %w", err)
	}
	current := found.version >= latest
	switch {
	case current && (!found.owned || !found.canRecord):
		return nil
	case !found.owned:
		return fmt.Errorf("the schema pglimit needs version %d, and belongs to the role %s: migrate as that role", latest, found.owner)
	}
	if err := correctHistory(ctx, tx, db, found, files); err != nil {
		return fmt.Errorf("set up %s: %w", versionTable, err)
	}
	if !current {
		_, err = provider.Up(ctx)
	}
	return err
}
