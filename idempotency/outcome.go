package idempotency

import (
	"context"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	// A response of AtMostOnce waits this long for a connection, and then this long
	// for its outcome to be stored. After either, it is sent and the storing goes on.
	connectionWait = 100 * time.Millisecond
	writeWait      = time.Second

	// outcomeTimeout is how long an outcome is kept in memory while it cannot be stored.
	outcomeTimeout = 5 * time.Minute
	// firstPause follows the first failed attempt, and doubles up to storeTimeout.
	firstPause = 100 * time.Millisecond
)

// An outcome is what became of a request that AtMostOnce let through.
type outcome struct {
	ident   *identity
	expires time.Time // from then on, the key may belong to another request
	sealed  []byte    // the response, or nil if there is no whole one
	freeKey bool      // the handler answered 429, so it did nothing
}

// storeOutcome stores o. It returns when that is done or is taking long, so that
// a busy pool neither delays the response nor costs a retry its replay.
func (k *Keys) storeOutcome(r *http.Request, o outcome) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), min(outcomeTimeout, time.Until(o.expires)))
	connected, done := make(chan struct{}, 1), make(chan struct{})
	key := string(o.ident.keyHash)
	k.storing.Store(key, done)
	go func() {
		defer close(done)
		defer k.storing.CompareAndDelete(key, done)
		defer cancel()
		stop := context.AfterFunc(k.open, func() { time.AfterFunc(storeTimeout, cancel) })
		defer stop()
		for pause := firstPause; k.writeOutcome(ctx, o, connected); pause = min(2*pause, storeTimeout) {
			select {
			case <-time.After(pause):
			case <-ctx.Done():
				return
			}
		}
	}()

	select {
	case <-connected:
		wait(ctx, done, writeWait)
	case <-done:
	case <-time.After(connectionWait):
	}
}

// writeOutcome makes one attempt, and reports whether another should follow.
func (k *Keys) writeOutcome(ctx context.Context, o outcome, connected chan<- struct{}) (again bool) {
	if ctx.Err() != nil {
		return false
	}
	conn, err := k.pool.Acquire(ctx)
	if err != nil {
		k.databaseFailed(err)
		return true
	}
	defer conn.Release()
	select {
	case connected <- struct{}{}:
	default:
	}

	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	var mayBeFreed bool
	err = pgx.BeginTxFunc(ctx, conn, readCommitted, func(tx pgx.Tx) (err error) {
		if o.freeKey {
			_, err = tx.Exec(ctx, releaseSQL, o.ident.keyHash, o.ident.fingerprint)
			mayBeFreed = err == nil
		} else {
			_, err = tx.Exec(ctx, finishSQL, o.ident.keyHash, o.ident.fingerprint, o.sealed)
		}
		return err
	})
	if err != nil {
		k.databaseFailed(err)
		// A commit can take effect and still fail. Freeing the key once more could
		// then free it from a retry that is running, and let a third request run too.
		return !mayBeFreed
	}
	k.health.Succeeded()
	return false
}

// awaitOutcome waits, up to writeWait, while this instance is storing the outcome
// of an earlier request with ident's key. A prompt retry then gets a replay, not a 409.
func (k *Keys) awaitOutcome(ctx context.Context, ident *identity) {
	storing, _ := k.storing.Load(string(ident.keyHash))
	if done, ok := storing.(chan struct{}); ok {
		wait(ctx, done, writeWait)
	}
}

// awaitOutcomes waits for all the outcomes that are being stored.
func (k *Keys) awaitOutcomes() {
	for _, storing := range k.storing.Range {
		if done, ok := storing.(chan struct{}); ok {
			<-done
		}
	}
}

func wait(ctx context.Context, done <-chan struct{}, limit time.Duration) {
	select {
	case <-done:
	case <-ctx.Done():
	case <-time.After(limit):
	}
}
