package idempotency

import (
	"context"
	"errors"
	"net/http"

	"github.com/jackc/pgx/v5"
)

// A TxHandler does its database work in tx, and leaves ending tx to [Keys.InTx].
type TxHandler func(w http.ResponseWriter, r *http.Request, tx pgx.Tx)

// InTx runs handler in a transaction. With a status below 400, the handler's
// work, the key and the response commit together, and only then is the response
// sent: the work happens exactly once, however often the request is retried and
// wherever the process dies. With any other status, or a panic, everything is
// rolled back and the key is free again.
//
// A request with no key gets a transaction too. Effects outside the transaction,
// such as an email, happen again when a request that was rolled back is retried.
func (k *Keys) InTx(handler TxHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		k.activity.Touch()
		if err := k.serveInTx(w, r, handler); err != nil {
			k.refuse(w, r, err)
		}
	}
}

func (k *Keys) serveInTx(w http.ResponseWriter, r *http.Request, handler TxHandler) error {
	key, err := k.keyOf(r)
	if err != nil {
		return err
	}
	body, ident, err := k.readRequest(w, r, key)
	if err != nil {
		return err
	}
	tx, earlier, err := k.begin(r.Context(), k.cfg.Isolation, ident)
	if err != nil {
		return err
	}
	if tx == nil {
		earlier.replay(w)
		return nil
	}
	rec := newRecorder(w, k.cfg.MaxResponseBytes)
	if err := k.runInTx(rec, r, body, ident, tx, handler); err != nil {
		return err
	}
	rec.send()
	return nil
}

// runInTx ends tx before it returns, so that a slow client holds no connection
// and a prompt retry finds the key free or the response stored.
func (k *Keys) runInTx(rec *recorder, r *http.Request, body []byte, ident *identity, tx pgx.Tx, handler TxHandler) error {
	defer rollback(r.Context(), tx)
	r, done := k.handlerRequest(r, body, ident)
	defer done()
	managed := &managedTx{Tx: tx}

	handler(rec, r, managed)

	// After a rollback the connection is back in the pool, and may be another request's.
	if !managed.rolledBack && failedWhileReadOnly(tx.Conn().PgConn()) {
		k.resetPool()
	}
	switch err := rec.finish(r); {
	case errors.Is(err, context.DeadlineExceeded):
		k.logFault(r, err)
		return errUnavailable
	case err != nil:
		return err
	case rec.res.Status >= http.StatusBadRequest:
		return nil
	}
	if err := managed.misuse(); err != nil {
		return cannotCommit(err)
	}
	return k.commit(r.Context(), tx, ident, rec.storable())
}

// These are values of a connection's TxStatus.
const (
	txNone   = 'I'
	txFailed = 'E'
)

// managedTx keeps a handler from committing its work without the response.
type managedTx struct {
	pgx.Tx
	rolledBack bool
}

func (*managedTx) Commit(context.Context) error {
	return errors.New("idempotency: InTx commits this transaction when the handler returns")
}

func (tx *managedTx) Rollback(ctx context.Context) error {
	tx.rolledBack = true
	return tx.Tx.Rollback(ctx)
}

// misuse names what the handler did that keeps the transaction from committing.
func (tx *managedTx) misuse() error {
	switch conn := tx.Conn().PgConn(); {
	case tx.rolledBack:
		return errors.New("it called tx.Rollback")
	case conn.IsBusy():
		return errors.New("it left a query's results open: close each Rows and BatchResults, and scan each Row")
	case !conn.IsClosed() && conn.TxStatus() == txNone:
		return errors.New("it ran COMMIT or ROLLBACK itself")
	}
	return nil
}
