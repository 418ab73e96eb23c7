package idempotency

import (
	"net/http"
	"time"
)

// AtMostOnce is middleware that runs next at most once for each key. It commits
// the key first, and holds no connection while next runs. The response is stored
// whatever its status, but for a 429, which frees the key.
//
// If next panics, runs out of time or dies with its process, it never runs again,
// and a retry is told that the outcome is unknown. A request with no key, or with
// a method that only reads, passes straight through.
func (k *Keys) AtMostOnce(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		k.activity.Touch()
		if err := k.serveAtMostOnce(w, r, next); err != nil {
			k.refuse(w, r, err)
		}
	})
}

func (k *Keys) serveAtMostOnce(w http.ResponseWriter, r *http.Request, next http.Handler) error {
	key, err := k.keyOf(r)
	if err != nil {
		return err
	}
	if key == "" {
		next.ServeHTTP(w, r)
		return nil
	}
	body, ident, err := k.readRequest(w, r, key)
	if err != nil {
		return err
	}
	k.awaitOutcome(r.Context(), ident)
	expires := time.Now().Add(k.cfg.Retention)
	earlier, err := k.commitClaim(r.Context(), ident)
	if err != nil {
		return err
	}
	if earlier != nil {
		earlier.replay(w)
		return nil
	}
	rec := newRecorder(w, k.cfg.MaxResponseBytes)
	rec.passOversized = true
	if err := k.runOnce(rec, r, body, outcome{ident: ident, expires: expires}, next); err != nil {
		return err
	}
	rec.send()
	return nil
}

// runOnce completes o and stores it, however next ends. The work cannot be undone,
// so the client gets the handler's response even if it cannot be stored.
func (k *Keys) runOnce(rec *recorder, r *http.Request, body []byte, o outcome, next http.Handler) error {
	defer func() { k.storeOutcome(r, o) }()
	r, done := k.handlerRequest(r, body, o.ident)
	defer done()

	next.ServeHTTP(rec, r)

	answered := rec.res.Status != 0
	err := rec.finish(r)
	if err == nil {
		o.freeKey = rec.res.Status == http.StatusTooManyRequests
		o.sealed, err = o.ident.seal(rec.storable())
	}
	if err != nil {
		k.logFault(r, err)
		if !answered {
			return errUnknown
		}
	}
	return nil
}
