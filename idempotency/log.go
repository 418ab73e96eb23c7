package idempotency

import (
	"context"
	"net/http"
)

// maxUnloggedFaults bounds the lines that wait for a blocked log handler. Later
// ones are dropped.
const maxUnloggedFaults = 256

// logFault reports a mistake of the application's, without waiting for the log
// handler. It names the route and not the URI, which can hold a credential.
func (k *Keys) logFault(r *http.Request, err error) {
	select {
	case k.unloggedFaults <- struct{}{}:
	default:
		return
	}
	ctx, method, route := context.WithoutCancel(r.Context()), r.Method, r.Pattern
	go func() {
		k.cfg.Logger.ErrorContext(ctx, "idempotency: the response cannot be stored", "method", method, "route", route, "error", err)
		<-k.unloggedFaults
	}()
}
