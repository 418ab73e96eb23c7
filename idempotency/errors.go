package idempotency

import (
	"encoding/json"
	"errors"
	"net/http"
)

// Error is an answer given in place of the handler's, for [Config.WriteError].
type Error struct {
	// Status is the HTTP status code.
	Status int `json:"-"`
	// Code names the cause for programs, such as IDEMPOTENCY_KEY_REUSED.
	Code string `json:"code"`
	// Message says in English what happened and what the client should do.
	Message string `json:"message"`
}

// Error returns the message.
func (e Error) Error() string { return e.Message }

var (
	errMissing = Error{http.StatusBadRequest, "IDEMPOTENCY_KEY_MISSING",
		"This request needs an Idempotency-Key header, such as a random UUID."}
	errUnreadable = Error{http.StatusBadRequest, "REQUEST_INCOMPLETE",
		"The request's body could not be read to its end."}
	errInFlight = Error{http.StatusConflict, "IDEMPOTENCY_KEY_IN_FLIGHT",
		"A request with this Idempotency-Key is still running. Retry with the same key."}
	errReused = Error{http.StatusUnprocessableEntity, "IDEMPOTENCY_KEY_REUSED",
		"This Idempotency-Key was used with another method, URI or body. Send a new request with a new key."}
	errUnknown = Error{http.StatusInternalServerError, "IDEMPOTENCY_OUTCOME_UNKNOWN",
		"The request with this Idempotency-Key left no response, and will not run again. Check whether it took effect before you send it with a new key."}
	errInternal = Error{http.StatusInternalServerError, "INTERNAL_ERROR",
		"The server failed to process the request."}
	errUnavailable = Error{http.StatusServiceUnavailable, "IDEMPOTENCY_UNAVAILABLE",
		"The request could not be completed. It is safe to retry only with the same Idempotency-Key."}
)

// refuse answers with err if it is an [Error]. Anything else is a fault in the
// application, which goes to the log and stays hidden from the client.
func (k *Keys) refuse(w http.ResponseWriter, r *http.Request, err error) {
	answer, ok := errors.AsType[Error](err)
	if !ok {
		k.logFault(r, err)
		answer = errInternal
	}
	if answer == errInFlight || answer == errUnavailable {
		// This header is how a client tells the 409 from a handler's own. On the 503,
		// it keeps a client from waiting for the rate limit's reset instead.
		w.Header().Set("Retry-After", "1")
	}
	k.cfg.WriteError(w, r, answer)
}

func writeJSONError(w http.ResponseWriter, _ *http.Request, e Error) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(e.Status)
	_ = json.NewEncoder(w).Encode(map[string]Error{"error": e}) // fails only when the client has gone
}
