package migrations

import (
	"context"
	"database/sql"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/database"
)

const versionTable = "pglimit_goose_version"

// firstRelease is the version of 0.1.0's last file, which creates grant_support.
// Later releases create schema_version, whose body holds their own.
const firstRelease int64 = 20270102000030

// An installation is what the catalogs say of the schema pglimit. Every role can read them.
type installation struct {
	exists    bool
	version   int64 // 0 unless it holds a whole release
	owner     string
	owned     bool // this role has the owner's rights, or will create the schema
	canRecord bool // this role can write the version table, or create it
}

const inspectSQL = `
	SELECT n.oid IS NOT NULL,
	       coalesce((SELECT substring(prosrc FROM '[0-9]+')::bigint FROM pg_proc WHERE pronamespace = n.oid AND proname = 'schema_version'),
	                (SELECT $2::bigint FROM pg_proc WHERE pronamespace = n.oid AND proname = 'grant_support'),
	                0),
	       coalesce(n.nspowner::regrole::text, ''),
	       coalesce(pg_has_role(n.nspowner, 'USAGE'), true),
	       coalesce(has_table_privilege(to_regclass($1::text), 'INSERT'), has_schema_privilege(current_schema(), 'CREATE'), false)
	FROM (SELECT) AS one_row
	LEFT JOIN pg_namespace n ON n.nspname = 'pglimit'`

func inspect(ctx context.Context, tx pgx.Tx) (found installation, err error) {
	err = tx.QueryRow(ctx, inspectSQL, unprepared, versionTable, firstRelease).
		Scan(&found.exists, &found.version, &found.owner, &found.owned, &found.canRecord)
	return found, err
}

var (
	errIncomplete = errors.New("the schema pglimit exists but is incomplete: " +
		"restore it, or run DROP SCHEMA pglimit CASCADE and migrate again to start with an empty one")
	errNoSchema = errors.New("no schema on this role's search_path exists to hold it: " +
		"as the database's owner, run CREATE SCHEMA public, and let this role create tables there")
)

// correctHistory makes the version table say what the schema holds. The table lives
// outside the schema, so either can be dropped or restored without the other, and
// roles with different search paths each have their own.
func correctHistory(ctx context.Context, tx pgx.Tx, db *sql.DB, found installation, files []*goose.Source) error {
	store, err := database.NewStore(database.DialectPostgres, versionTable)
	if err != nil {
		return err
	}
	if err := ensureVersionTable(ctx, tx, db, store); err != nil {
		return err
	}
	recorded, err := store.GetLatestVersion(ctx, db)
	if err != nil {
		return err
	}

	if found.exists && found.version == 0 {
		// The goose CLI commits each file by itself, so it can stop in the middle of the first release.
		if recorded > 0 && recorded < firstRelease {
			return nil
		}
		return errIncomplete
	}
	if recorded > found.version && found.version < files[len(files)-1].Version {
		_, err := tx.Exec(ctx, "DELETE FROM "+versionTable+" WHERE version_id > $1::bigint", unprepared, found.version)
		return err
	}
	for _, file := range files {
		if file.Version > recorded && file.Version <= found.version {
			if err := store.Insert(ctx, db, database.InsertRequest{Version: file.Version}); err != nil {
				return err
			}
		}
	}
	return nil
}

// A role named pglimit finds our schema first on its search_path as soon as
// that exists, and goose would start a second history there.
const followVersionTable = `
	SELECT set_config('search_path', relnamespace::regnamespace::text, true)
	FROM pg_class
	WHERE oid = to_regclass($1::text)`

// ensureVersionTable does what goose would, but without its retry, which in a
// failed transaction would hide a cause such as a missing privilege.
func ensureVersionTable(ctx context.Context, tx pgx.Tx, db *sql.DB, store database.Store) error {
	found, err := tx.Exec(ctx, followVersionTable, unprepared, versionTable)
	if err != nil || found.RowsAffected() > 0 {
		return err
	}
	var hasSchema bool
	if err := tx.QueryRow(ctx, "SELECT current_schema() IS NOT NULL", unprepared).Scan(&hasSchema); err != nil {
		return err
	}
	if !hasSchema {
		return errNoSchema
	}
	if err := store.CreateVersionTable(ctx, db); err != nil {
		return err
	}
	return store.Insert(ctx, db, database.InsertRequest{Version: 0})
}
