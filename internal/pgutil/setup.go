// Package pgutil holds what pglimit and idempotency share: start-up errors,
// outage logging and the pacing of background work. It knows none of their
// tables or queries.
package pgutil

import (
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
)

// Code returns the SQLSTATE of err, or "" if it has none.
func Code(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

// SetupError returns an error that names the cause and the remedy if err, from
// role's first contact with the database, is one that waiting does not cure.
// Otherwise it returns nil.
func SetupError(err error, role string) error {
	if remedy := loginRemedy(err); remedy != "" {
		return fmt.Errorf("the database refuses the pool's settings; %s: %w", remedy, err)
	}
	if _, connecting := errors.AsType[*pgconn.ConnectError](err); connecting {
		return nil
	}
	switch Code(err) {
	case pgerrcode.InvalidSchemaName, pgerrcode.UndefinedFunction, pgerrcode.UndefinedTable, pgerrcode.UndefinedColumn:
		return fmt.Errorf("the schema is missing or too old; call migrations.Up(ctx, pool), or run "+
			"`goose -dir migrations -table pglimit_goose_version postgres \"$DATABASE_URL\" up`: %w", err)
	case pgerrcode.InsufficientPrivilege:
		return fmt.Errorf("the role %s lacks a grant; as the schema's owner, run SELECT pglimit.grant_app('%s'): %w",
			role, strings.ReplaceAll(role, "'", "''"), err)
	}
	return nil
}
