package idempotency

import "net/http"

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
	body, t, err := k.receive(w, r, key)
	if err != nil {
		return err
	}
	earlier, err := k.reserve(r.Context(), t)
	if err != nil {
		return err
	}
	if earlier != nil {
		earlier.replay(w)
		return nil
	}
	rec := newRecorder(w, k.cfg.MaxResponseBytes)
	rec.spill = true
	if err := k.runOnce(rec, r, body, t, next); err != nil {
		return err
	}
	rec.send()
	return nil
}

// runOnce settles the key however next ends. The work cannot be undone, so the
// client gets the handler's response even if it cannot be stored.
func (k *Keys) runOnce(rec *recorder, r *http.Request, body []byte, t *ticket, next http.Handler) error {
	var whole *response
	defer func() { k.settle(r, t, whole) }()
	ctx, cancel := k.handlerContext(r, t)
	defer cancel()
	r = reread(ctx, r, body)

	next.ServeHTTP(rec, r)

	answered := rec.res.Status != 0
	if err := rec.finish(r); err != nil {
		k.logFault(r, err)
		if !answered {
			return errUnknown
		}
		return nil
	}
	whole = new(rec.storable())
	return nil
}
