package idempotency

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/dunglas/httpsfv"

	"github.com/pglimit/pglimit/internal/httpspec"
)

const (
	maxKeyLength = 255
	// maxFieldLength has room for a key whose every character is escaped.
	maxFieldLength = 1024
)

// keyOf returns the key that protects r, or "" if none does. A safe method,
// which by its definition only reads, needs none.
func (k *Keys) keyOf(r *http.Request) (string, error) {
	if httpspec.IsSafe(r.Method) {
		return "", nil
	}
	fields := r.Header.Values(KeyHeader)
	switch {
	case r.Context().Value(protectedKey{}) != nil:
		return "", nil
	case len(fields) > 0:
		return parseKey(fields)
	case k.cfg.Required:
		return "", errMissing
	}
	return "", nil
}

// parseKey reads a structured-field string, as the IETF draft writes the key, or
// bare text, as most clients do. Both spellings are the same key.
func parseKey(fields []string) (string, error) {
	if len(fields) != 1 {
		return "", malformed("must be sent once")
	}
	key := strings.Trim(fields[0], " \t")
	if strings.HasPrefix(key, `"`) && len(key) <= maxFieldLength {
		item, err := httpsfv.UnmarshalItem([]string{key})
		if err != nil {
			return "", malformed("starts with a quote, but is not one quoted string of printable ASCII")
		}
		key, _ = item.Value.(string)
	}
	switch {
	case strings.TrimSpace(key) == "":
		return "", malformed("is empty")
	case len(key) > maxKeyLength:
		return "", malformed(fmt.Sprintf("has %d bytes, and must have at most %d", len(key), maxKeyLength))
	case strings.ContainsFunc(key, func(c rune) bool { return c < ' ' || c > '~' }):
		return "", malformed("must have only printable ASCII characters")
	}
	return key, nil
}

func malformed(fault string) Error {
	return Error{http.StatusBadRequest, "IDEMPOTENCY_KEY_MALFORMED", "The Idempotency-Key header " + fault + "."}
}

// readRequest reads the whole request before any connection is taken, so that a slow
// upload holds none. It returns the body, and an identity unless key is "".
func (k *Keys) readRequest(w http.ResponseWriter, r *http.Request, key string) ([]byte, *identity, error) {
	body, err := readBody(w, r, int64(k.cfg.MaxRequestBytes))
	if err != nil || key == "" {
		return body, nil, err
	}
	if len(body) == 0 && r.ContentLength > 0 {
		return nil, nil, errors.New("an earlier middleware consumed the request's body, so requests cannot be told apart")
	}
	scope := k.cfg.Scope(r)
	if scope == "" {
		return nil, nil, errors.New("Config.Scope returned no scope: mount the handler after authentication")
	}
	ident, err := identify(k.cfg.Secret, scope, key, r, body)
	return body, ident, err
}

func readBody(w http.ResponseWriter, r *http.Request, limit int64) ([]byte, error) {
	if r.ContentLength > limit {
		return nil, tooLarge(limit)
	}
	if r.Body == nil {
		return nil, nil
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	if over, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, tooLarge(over.Limit)
	}
	if err != nil {
		return nil, errUnreadable
	}
	return body, nil
}

func tooLarge(limit int64) Error {
	return Error{http.StatusRequestEntityTooLarge, "REQUEST_TOO_LARGE",
		fmt.Sprintf("The request's body must have at most %d bytes.", limit)}
}

// handlerRequest returns the copy of r that a protected handler gets, and a
// function to call when the handler has returned.
//
// Its context outlives the client. A handler that stopped when its client hung
// up would leave half a response, and start from nothing on each retry. The
// server's own deadline still holds.
func (k *Keys) handlerRequest(r *http.Request, body []byte, ident *identity) (_ *http.Request, done func()) {
	ctx := context.WithoutCancel(r.Context())
	if ident != nil {
		ctx = context.WithValue(ctx, protectedKey{}, true)
	}
	timeout := k.cfg.Timeout
	if deadline, ok := r.Context().Deadline(); ok {
		timeout = min(timeout, time.Until(deadline))
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	inner := r.WithContext(ctx)
	inner.Body = io.NopCloser(bytes.NewReader(body))
	return inner, func() {
		cancel()
		// net/http removes an upload's temporary files only for the request that it made.
		if inner.MultipartForm != nil && inner.MultipartForm != r.MultipartForm {
			_ = inner.MultipartForm.RemoveAll() // net/http ignores this error too
		}
	}
}

// protectedKey marks the context of a request whose key is claimed, so that a
// second layer of protection does not collide with the first.
type protectedKey struct{}
