package idempotency

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/pgutil"
)

// The casts serve pools that prepare no statements, as behind PgBouncer. Such a
// pool gets its results as text, where pgx reads a bytea only if bytea_output is
// hex, so the stored response travels as base64.
const (
	claimSQL = `SELECT state, coalesce(encode(stored, 'base64'), '')
		FROM pglimit.idempotency_claim_v1($1::bytea, $2::bytea, $3::interval, $4::interval)`
	finishSQL  = `SELECT pglimit.idempotency_finish_v1($1::bytea, $2::bytea, $3::bytea)`
	releaseSQL = `SELECT pglimit.idempotency_release_v1($1::bytea, $2::bytea)`
	sweepSQL   = `SELECT pglimit.idempotency_sweep_v1($1::integer)`
	grantsSQL  = `
		SELECT bool_and(has_function_privilege(('pglimit.idempotency_' || name)::regproc, 'EXECUTE'))
		FROM unnest(ARRAY['claim_v1', 'finish_v1', 'release_v1', 'sweep_v1']) AS name`
)

const (
	// storeTimeout bounds each of this package's own database calls.
	storeTimeout = 5 * time.Second
	// storeGrace is the time to store the response of a handler that used all of
	// Timeout, before its outcome counts as unknown.
	storeGrace = time.Second
)

// readCommitted is the one level at which storing and sweeping cannot fail to
// serialize, whatever the database's default.
var readCommitted = pgx.TxOptions{IsoLevel: pgx.ReadCommitted}

// storeContext goes on when the client hangs up: a cancelled statement costs its
// connection, and leaves it unknown whether the key was written.
func storeContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), storeTimeout)
}

func (k *Keys) checkSchema(ctx context.Context) error {
	check, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	var granted bool
	err := k.pool.QueryRow(check, grantsSQL).Scan(&granted)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err == nil && !granted {
		err = &pgconn.PgError{Severity: "ERROR", Code: pgerrcode.InsufficientPrivilege, Message: "permission denied for the idempotency functions"}
	}
	if err == nil {
		return nil
	}
	if err := pgutil.SetupError(err, k.pool.Config().ConnConfig.User); err != nil {
		return err
	}
	k.health.Failed(err)
	return nil
}

// begin returns either a transaction that holds ident's key, or the response to that
// key's first request. With a nil ident it only begins a transaction.
func (k *Keys) begin(ctx context.Context, level pgx.TxIsoLevel, ident *identity) (pgx.Tx, *response, error) {
	tx, state, stored, err := k.beginAndClaim(ctx, level, ident)
	if refusedAsReadOnly(err) {
		k.resetPool()
		tx, state, stored, err = k.beginAndClaim(ctx, level, ident)
	}
	switch {
	case tx != nil:
		return tx, nil, nil
	case pgutil.Code(err) == pgerrcode.SerializationFailure:
		return nil, nil, errInFlight // the first request committed after this one's snapshot
	case err != nil && ctx.Err() != nil:
		return nil, nil, errUnavailable // the client's leaving is no outage
	case err != nil:
		k.health.Failed(err)
		return nil, nil, errUnavailable
	case state == stateFinished:
		res, err := ident.open(stored)
		return nil, &res, err
	case state == stateInFlight:
		return nil, nil, errInFlight
	case state == stateReused:
		return nil, nil, errReused
	}
	return nil, nil, errUnknown
}

// These are what idempotency_claim_v1 says of a key.
const (
	stateClaimed  = "claimed"
	stateFinished = "finished"
	stateInFlight = "in flight"
	stateReused   = "reused"
)

// beginAndClaim returns a transaction only if ident is nil or its key was free.
func (k *Keys) beginAndClaim(ctx context.Context, level pgx.TxIsoLevel, ident *identity) (tx pgx.Tx, state string, stored []byte, err error) {
	// Until the key is claimed, a client that hangs up can safely end the wait.
	waiting, stopWaiting := context.WithTimeout(ctx, storeTimeout)
	defer stopWaiting()
	tx, err = k.pool.BeginTx(waiting, pgx.TxOptions{IsoLevel: level})
	if err != nil || ident == nil {
		return tx, "", nil, err
	}
	state, stored, err = k.claim(ctx, tx, ident)
	if state == stateReused && ident.byBytes != nil {
		*ident = *ident.byBytes
		state, stored, err = k.claim(ctx, tx, ident)
	}
	if state != stateClaimed {
		rollback(ctx, tx)
		return nil, state, stored, err
	}
	return tx, state, nil, nil
}

func (k *Keys) claim(ctx context.Context, tx pgx.Tx, ident *identity) (state string, stored []byte, err error) {
	ctx, cancel := storeContext(ctx)
	defer cancel()
	var encoded string
	err = tx.QueryRow(ctx, claimSQL, ident.keyHash, ident.fingerprint, k.cfg.Timeout+storeGrace, k.cfg.Retention).Scan(&state, &encoded)
	if err != nil {
		return "", nil, err
	}
	k.health.Succeeded()
	stored, err = base64.StdEncoding.DecodeString(encoded)
	return state, stored, err
}

// commit commits a handler's work, with its response unless ident is nil.
func (k *Keys) commit(ctx context.Context, tx pgx.Tx, ident *identity, res response) error {
	ctx, cancel := storeContext(ctx)
	defer cancel()
	if ident != nil {
		sealed, err := ident.seal(res)
		if err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, finishSQL, ident.keyHash, ident.fingerprint, sealed); err != nil {
			return k.commitFailed(err)
		}
	}
	if err := tx.Commit(ctx); err != nil {
		return k.commitFailed(err)
	}
	k.health.Succeeded()
	return nil
}

// commitFailed tells a handler's mistake, which a retry would meet again, from a
// failure of the database.
func (k *Keys) commitFailed(err error) error {
	switch code := pgutil.Code(err); {
	case errors.Is(err, pgx.ErrTxCommitRollback),
		code == pgerrcode.InFailedSQLTransaction, code == pgerrcode.ReadOnlySQLTransaction,
		pgerrcode.IsIntegrityConstraintViolation(code), pgerrcode.IsDataException(code),
		pgerrcode.IsSyntaxErrororAccessRuleViolation(code), pgerrcode.IsPLpgSQLError(code):
		return cannotCommit(err)
	case !pgerrcode.IsTransactionRollback(code): // losing a race is no outage
		k.health.Failed(err)
	}
	return errUnavailable
}

func cannotCommit(cause error) error {
	return fmt.Errorf("the handler answered with success, but its transaction cannot commit: %w", cause)
}

// commitClaim commits a claim on ident's key, or returns the response to its first request.
func (k *Keys) commitClaim(ctx context.Context, ident *identity) (*response, error) {
	tx, earlier, err := k.begin(ctx, pgx.ReadCommitted, ident)
	if tx == nil {
		return earlier, err
	}
	return nil, k.commit(ctx, tx, nil, response{})
}

// databaseFailed notes a failure of background work.
func (k *Keys) databaseFailed(err error) {
	k.health.Failed(err)
	if refusedAsReadOnly(err) {
		k.resetPool()
	}
}

func rollback(ctx context.Context, tx pgx.Tx) {
	ctx, cancel := storeContext(ctx)
	defer cancel()
	_ = tx.Rollback(ctx) // on failure pgx closes the connection, which rolls back too
}
