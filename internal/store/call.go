package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/pgutil"
)

// call runs a statement. It sends it again only if it is certain to have done nothing.
func (s *Store) call(ctx context.Context, timeout time.Duration, st *statement) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for resent := 0; ; resent++ {
		c, err := s.pool.acquire(ctx)
		if err != nil {
			return err
		}
		setIsolation := s.setIsolation.Load()
		var fault error
		switch {
		case st.background:
			// It may take far longer than the requests that need the connection can wait.
			overdue := s.pool.retireAfter(s.upkeepTime(), c)
			err = st.run(ctx, c, s.prepare, setIsolation)
			overdue.Stop()
		case st.durable:
			stop := s.watchCommit(ctx, c)
			err = st.run(ctx, c, s.prepare, setIsolation)
			fault = stop()
		default:
			err = st.run(ctx, c, s.prepare, setIsolation)
		}

		code := pgutil.Code(err)
		if err == nil {
			s.pool.prove(c)
		} else if c.IsClosed() || slices.Contains(curedByReconnecting, code) {
			fault = err
		}
		s.pool.release(c, fault)

		switch {
		case code == pgerrcode.SerializationFailure && !setIsolation:
			s.setIsolation.Store(true)
		case fault != nil && resent < maxConns && ctx.Err() == nil && neverRan(err, st):
		case err != nil && st.durable && st.sent && !neverRan(err, st) && !rolledBack(err, st):
			return fmt.Errorf("%w: %w", core.ErrMaybeDone, err)
		default:
			return err
		}
	}
}

// curedByReconnecting are errors of the session rather than the server. A session stays
// read-only after its server's default has changed, or after another server took over.
var curedByReconnecting = []string{
	pgerrcode.ReadOnlySQLTransaction, pgerrcode.InvalidSQLStatementName,
	pgerrcode.DuplicatePreparedStatement, pgerrcode.FeatureNotSupported,
}

// neverRan reports whether a statement whose connection has closed is certain to have changed
// nothing. The server sends a statement's rows before it commits, and before any farewell.
func neverRan(err error, st *statement) bool {
	code := pgutil.Code(err)
	return pgconn.SafeToRetry(err) || st.rows == 0 && (code == pgerrcode.AdminShutdown || code == pgerrcode.IdleSessionTimeout)
}

// rolledBack reports whether the server itself has refused a statement before its commit.
func rolledBack(err error, st *statement) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && st.rows == 0 && pgErr.SeverityUnlocalized == "ERROR" && !pgerrcode.IsConnectionException(pgErr.Code)
}

// IsLockTimeout reports whether a call gave up waiting for a lock, and rolled back.
func IsLockTimeout(err error) bool {
	code := pgutil.Code(err)
	return code == pgerrcode.LockNotAvailable || code == pgerrcode.DeadlockDetected
}

// ErrFailing is the outcome of a request that is not sent because the breaker is open.
var ErrFailing = errors.New("the database is failing")

// send makes a call for requests, and counts its result towards the breaker.
func (s *Store) send(st *statement) error {
	if s.Failing() {
		return ErrFailing
	}
	err := s.call(context.Background(), s.config.Timeout, st)
	if !IsLockTimeout(err) {
		s.breaker.record(err)
	}
	return err
}
