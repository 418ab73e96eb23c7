package idempotency

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A response is what a retry gets. Its field names are part of the stored form.
type response struct {
	Status int
	Header http.Header
	Body   []byte
}

func (res response) replay(w http.ResponseWriter) {
	maps.Copy(w.Header(), res.Header)
	w.Header().Set(ReplayedHeader, "true")
	w.WriteHeader(res.Status)
	_, _ = w.Write(res.Body) // fails only when the client has gone
}

// replayable reports whether a header describes the result, rather than the
// caller's credentials, its rate limit or one connection.
func replayable(name string) bool {
	name = strings.ToLower(name)
	switch name {
	case "set-cookie", "authorization", "x-api-key", "authentication-info", "proxy-authentication-info",
		"retry-after", "date", "connection", "keep-alive", "trailer", "transfer-encoding", "upgrade":
		return false
	}
	name = strings.TrimPrefix(name, "x-")
	return !strings.HasPrefix(name, "ratelimit") && !strings.HasPrefix(name, "rate-limit")
}

var errResponseTooLarge = errors.New("the response's body is larger than Config.MaxResponseBytes")

// A recorder holds a handler's response back until it is safe to send.
type recorder struct {
	client http.ResponseWriter
	limit  int
	// passOversized sends a response that outgrows the limit on to the client.
	// Without it, the write that outgrows the limit fails.
	passOversized bool

	header     http.Header // as the handler sees it
	res        response    // with the header as it stood when the status was written
	overflowed bool
	sent       bool
}

func newRecorder(client http.ResponseWriter, limit int) *recorder {
	return &recorder{client: client, limit: limit, header: client.Header().Clone()}
}

func (rec *recorder) Header() http.Header { return rec.header }

func (rec *recorder) WriteHeader(status int) {
	if status < 100 || status > 999 {
		// net/http panics too, but only after the work would have been committed.
		panic(fmt.Sprintf("invalid WriteHeader code %d", status))
	}
	if rec.res.Status == 0 && status >= http.StatusOK {
		rec.res.Status, rec.res.Header = status, rec.header.Clone()
	}
}

func (rec *recorder) Write(p []byte) (int, error) {
	rec.WriteHeader(http.StatusOK)
	rec.overflowed = rec.overflowed || len(rec.res.Body)+len(p) > rec.limit
	switch {
	case !rec.overflowed:
		rec.res.Body = append(rec.res.Body, p...)
		return len(p), nil
	case rec.passOversized:
		rec.send()
		return rec.client.Write(p)
	}
	return 0, errResponseTooLarge
}

// Flush fixes the status, for handlers that expect an [http.Flusher]. It sends
// nothing unless the response is already being passed on.
func (rec *recorder) Flush() {
	rec.WriteHeader(http.StatusOK)
	if rec.sent {
		_ = http.NewResponseController(rec.client).Flush() // an http.Flusher reports no error
	}
}

// The next three methods serve [http.ResponseController]. An Unwrap method would
// also let a handler hijack the connection, and so answer before its work commits.

func (rec *recorder) SetReadDeadline(deadline time.Time) error {
	return http.NewResponseController(rec.client).SetReadDeadline(deadline)
}

func (rec *recorder) SetWriteDeadline(deadline time.Time) error {
	return http.NewResponseController(rec.client).SetWriteDeadline(deadline)
}

func (rec *recorder) EnableFullDuplex() error {
	return http.NewResponseController(rec.client).EnableFullDuplex()
}

// finish ends the recording, and says why the response may not be whole. r is
// the handler's request, whose context tells whether the handler ran out of time.
func (rec *recorder) finish(r *http.Request) error {
	rec.WriteHeader(http.StatusOK)
	if rec.overflowed {
		return errResponseTooLarge
	}
	if err := r.Context().Err(); err != nil {
		return fmt.Errorf("the handler ran out of time: %w", err)
	}
	length, err := strconv.Atoi(rec.res.Header.Get("Content-Length"))
	if err == nil && length != len(rec.res.Body) && r.Method != http.MethodHead {
		return fmt.Errorf("the handler declared a Content-Length of %d and wrote %d bytes", length, len(rec.res.Body))
	}
	return nil
}

// storable leaves out the headers of earlier middleware, such as a request ID,
// because that middleware sets them afresh for each retry.
func (rec *recorder) storable() response {
	res := rec.res
	res.Header = maps.Clone(res.Header)
	maps.DeleteFunc(res.Header, func(name string, values []string) bool {
		earlier, set := rec.client.Header()[name]
		return !replayable(name) || set && slices.Equal(values, earlier)
	})
	return res
}

// send gives the client what has been recorded, once.
func (rec *recorder) send() {
	if rec.sent {
		return
	}
	rec.sent = true
	clear(rec.client.Header())
	maps.Copy(rec.client.Header(), rec.res.Header)
	rec.client.WriteHeader(rec.res.Status)
	_, _ = rec.client.Write(rec.res.Body) // fails only when the client has gone
}
