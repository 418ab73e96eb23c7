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
	body, t, err := k.receive(w, r, key)
	if err != nil {
		return err
	}
	tx, earlier, err := k.begin(r.Context(), k.cfg.Isolation, t)
	if err != nil {
		return err
	}
	if tx == nil {
		earlier.replay(w)
		return nil
	}
	rec := newRecorder(w, k.cfg.MaxResponseBytes)
	if err := k.runInTx(rec, r, body, t, tx, handler); err != nil {
		return err
	}
	rec.send()
	return nil
}

// runInTx ends tx before it returns, so that a slow client holds no connection
// and a quick one finds its key settled.
func (k *Keys) runInTx(rec *recorder, r *http.Request, body []byte, t *ticket, tx pgx.Tx, handler TxHandler) error {
	defer rollback(r.Context(), tx)
	ctx, cancel := k.handlerContext(r, t)
	defer cancel()
	r = reread(ctx, r, body)

	handler(rec, r, managedTx{tx})

	switch err := rec.finish(r); {
	case errors.Is(err, context.DeadlineExceeded):
		k.logFault(r, err)
		return errUnavailable
	case err != nil:
		return err
	case rec.res.Status >= http.StatusBadRequest:
		return nil
	}
	return k.commit(ctx, tx, t, rec.storable())
}

// managedTx keeps a handler from committing its work without the response.
type managedTx struct{ pgx.Tx }

func (managedTx) Commit(context.Context) error {
	return errors.New("idempotency: InTx commits this transaction when the handler returns")
}
