package idempotency

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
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
	// storeTimeout bounds each of this package's own visits to the database.
	storeTimeout = 5 * time.Second
	// grace lets a handler that used all its time report back before it is given up.
	grace = time.Second
)

// storeContext ignores the client's hanging up: a cancelled statement costs its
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

// begin returns either a transaction that holds t's key, or the response to that
// key's first request. With a nil t it only begins a transaction.
func (k *Keys) begin(ctx context.Context, level pgx.TxIsoLevel, t *ticket) (pgx.Tx, *response, error) {
	// Until the key is claimed, a client that hangs up can safely end the wait.
	wait, stopWaiting := context.WithTimeout(ctx, storeTimeout)
	defer stopWaiting()
	tx, err := k.pool.BeginTx(wait, pgx.TxOptions{IsoLevel: level})
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, nil, errUnavailable
	case err != nil:
		return nil, nil, k.unavailable(err)
	case t == nil:
		return tx, nil, nil
	}
	earlier, err := k.claim(ctx, tx, t)
	if earlier != nil || err != nil {
		rollback(ctx, tx)
		return nil, earlier, err
	}
	return tx, nil, nil
}

// claim returns nothing when tx has taken the key.
func (k *Keys) claim(ctx context.Context, tx pgx.Tx, t *ticket) (*response, error) {
	ctx, cancel := storeContext(ctx)
	defer cancel()
	var state, stored string
	err := tx.QueryRow(ctx, claimSQL, t.id, t.fingerprint, k.cfg.Timeout+grace, k.cfg.Retention).Scan(&state, &stored)
	if pgutil.Code(err) == pgerrcode.SerializationFailure {
		return nil, errInFlight // the first request committed after this one's snapshot
	}
	if err != nil {
		return nil, k.unavailable(err)
	}
	k.health.Succeeded()
	switch state {
	case "claimed":
		return nil, nil
	case "finished":
		sealed, err := base64.StdEncoding.DecodeString(stored)
		if err != nil {
			return nil, err
		}
		res, err := t.open(sealed)
		return &res, err
	case "in flight":
		return nil, errInFlight
	case "reused":
		return nil, errReused
	}
	return nil, errUnknown
}

// commit commits a handler's work, with its response unless t is nil.
func (k *Keys) commit(ctx context.Context, tx pgx.Tx, t *ticket, res response) error {
	ctx, cancel := storeContext(ctx)
	defer cancel()
	if t != nil {
		sealed, err := t.seal(res)
		if err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, finishSQL, t.id, t.fingerprint, sealed); err != nil {
			return k.commitFailed(err)
		}
	}
	if err := tx.Commit(ctx); err != nil {
		return k.commitFailed(err)
	}
	k.health.Succeeded()
	return nil
}

// commitFailed tells a handler's fault, which a retry would meet again, from the database's.
func (k *Keys) commitFailed(err error) error {
	switch code := pgutil.Code(err); {
	case errors.Is(err, pgx.ErrTxClosed), errors.Is(err, pgx.ErrTxCommitRollback),
		code == pgerrcode.InFailedSQLTransaction, code == pgerrcode.InsufficientPrivilege,
		pgerrcode.IsIntegrityConstraintViolation(code), pgerrcode.IsPLpgSQLError(code):
		return fmt.Errorf("the handler answered with success, but its transaction cannot commit: %w", err)
	case pgerrcode.IsTransactionRollback(code):
		return errUnavailable // a lost race, and no outage
	}
	return k.unavailable(err)
}

// reserve commits a claim on t's key, or returns the response to its first request.
func (k *Keys) reserve(ctx context.Context, t *ticket) (*response, error) {
	tx, earlier, err := k.begin(ctx, pgx.ReadCommitted, t)
	if tx == nil {
		return earlier, err
	}
	return nil, k.commit(ctx, tx, nil, response{})
}

// settle records what became of a reserved key; a nil res is an unknown outcome.
// If that fails, the outcome becomes unknown when the claim's time is up.
func (k *Keys) settle(r *http.Request, t *ticket, res *response) {
	ctx, cancel := storeContext(r.Context())
	defer cancel()
	var sealed []byte
	var err error
	if res != nil {
		if sealed, err = t.seal(*res); err != nil {
			k.logFault(r, err)
		}
	}
	err = k.readCommitted(ctx, func(tx pgx.Tx) (err error) {
		if res != nil && res.Status == http.StatusTooManyRequests {
			_, err = tx.Exec(ctx, releaseSQL, t.id, t.fingerprint)
		} else {
			_, err = tx.Exec(ctx, finishSQL, t.id, t.fingerprint, sealed)
		}
		return err
	})
	if err != nil {
		k.health.Failed(err)
	}
}

// readCommitted runs work at the one level where it cannot fail to serialize,
// whatever the database's default.
func (k *Keys) readCommitted(ctx context.Context, work func(pgx.Tx) error) error {
	return pgx.BeginTxFunc(ctx, k.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, work)
}

func (k *Keys) unavailable(err error) error {
	k.health.Failed(err)
	return errUnavailable
}

func rollback(ctx context.Context, tx pgx.Tx) {
	ctx, cancel := storeContext(ctx)
	defer cancel()
	_ = tx.Rollback(ctx) // on failure pgx closes the connection, which rolls back too
}
