package httpmw

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// statusClientClosed is what nginx logs for a client that left before its
// answer. It keeps such a request out of both the 2xx and the 5xx figures.
const statusClientClosed = 499

// closeNotifyWait covers the moment between net/http cancelling the context of a
// client that has left and reporting that through CloseNotify.
const closeNotifyWait = 100 * time.Millisecond

const logInterval = 10 * time.Second

var (
	errNoKey  = errors.New("httpmw: Config.Identify returned a Caller with neither Key nor Exempt")
	errNoHost = errors.New("httpmw: Admit was given a Concurrent policy, but nothing would free its place; " +
		"call it from a handler that is behind Middleware.Handler or Middleware.With, before that returns")
	errNoRouter = errors.New("httpmw: Config.Rules is set and Handler sees no chi router; " +
		"pass the router to Check or, if it is not chi's, give each rule to Middleware.With")
)

// A Refusal is a request that the middleware answers itself, as [Config.Body]
// receives it.
type Refusal struct {
	// Status is 429 for a denial, 403 for a blocked caller, 503 when the limiter is
	// unavailable or the request's context has ended, 401 for [ErrUnauthenticated],
	// and 500 for any other error.
	Status int

	// Message is a sentence for the client, in its language.
	Message string

	// RetryAfter is the number in the Retry-After header of a 429 or 503, else 0.
	RetryAfter int

	// Decision is the denial behind a 429 or a 403.
	Decision pglimit.Decision

	// Err is the cause of any other status. It is not meant for the client.
	Err error
}

// identifyError marks an error from Config.Identify, whose text may quote a credential.
type identifyError struct{ error }

func (e identifyError) Unwrap() error { return e.error }

func (m *Middleware) deny(w http.ResponseWriter, r *http.Request, d pglimit.Decision) {
	f := Refusal{Status: http.StatusTooManyRequests, RetryAfter: seconds(d.RetryAfter), Decision: d}
	if d.NeverFits || d.Blocked {
		w.Header().Set(headerShouldRetry, "false")
	}
	if d.Blocked {
		f.Status = http.StatusForbidden
	} else if m.cfg.Message != nil {
		f.Message = m.cfg.Message(r, d)
	}
	m.refuse(w, r, f)
}

// fail answers a request that could not be decided.
func (m *Middleware) fail(w http.ResponseWriter, r *http.Request, err error) {
	if clientHasLeft(w, r) {
		w.WriteHeader(statusClientClosed)
		return
	}
	ctx, f := r.Context(), Refusal{Err: err}
	requestEnded := ctx.Err() != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, context.Cause(ctx)))
	own, fromIdentify := errors.AsType[identifyError](err)
	switch {
	case errors.Is(err, ErrUnauthenticated):
		f.Status = http.StatusUnauthorized
		if w.Header().Get("WWW-Authenticate") == "" {
			w.Header().Set("WWW-Authenticate", "Bearer") // RFC 9110 requires a challenge.
		}
	case requestEnded, !fromIdentify && errors.Is(err, pglimit.ErrUnavailable):
		f.Status, f.RetryAfter = http.StatusServiceUnavailable, 1
	case fromIdentify:
		f.Status = http.StatusInternalServerError
		m.log(ctx, slog.LevelError, "httpmw: Config.Identify failed; Config.Body receives the error", fmt.Sprintf("%T", own.error))
	default:
		f.Status = http.StatusInternalServerError
		m.log(ctx, slog.LevelError, "httpmw: a request cannot be decided", err.Error())
	}
	m.refuse(w, r, f)
}

// clientHasLeft reports whether r was cancelled because its client closed the
// connection or the stream. A server's BaseContext or a middleware cancels it in
// the same way while the client still waits, and only CloseNotify tells the two apart.
func clientHasLeft(w http.ResponseWriter, r *http.Request) bool {
	if !errors.Is(r.Context().Err(), context.Canceled) {
		return false
	}
	for {
		switch writer := w.(type) {
		case closeNotifier:
			select {
			case <-writer.CloseNotify():
				return true
			case <-time.After(closeNotifyWait):
				return false
			}
		case interface{ Unwrap() http.ResponseWriter }:
			w = writer.Unwrap()
		default:
			// Under a server, a client may be waiting, and a 503 does no harm if none is.
			return r.Context().Value(http.ServerContextKey) == nil
		}
	}
}

func (m *Middleware) refuse(w http.ResponseWriter, r *http.Request, f Refusal) {
	h := w.Header()
	h.Del("Content-Length") // A handler may have set it for another body before it called Admit.
	h.Set("Cache-Control", "no-store")
	if f.RetryAfter > 0 {
		h.Set(headerRetryAfter, strconv.Itoa(f.RetryAfter))
	}
	if f.Message == "" {
		language := negotiate(r, m.language)
		f.Message = language.message(f, m.policy(f.Decision.Policy))
		h.Set("Content-Language", language.tag.String())
		h.Add("Vary", "Accept-Language")
	}
	m.cfg.Body(w, r, f)
}

// log writes each message at most once in logInterval, because its cause repeats
// on every request.
func (m *Middleware) log(ctx context.Context, level slog.Level, message, cause string) {
	now := time.Now()
	last, seen := m.logged.LoadOrStore(message, now)
	if at, _ := last.(time.Time); !seen || now.Sub(at) >= logInterval && m.logged.CompareAndSwap(message, last, now) {
		m.cfg.Logger.Log(ctx, level, message, "error", cause)
	}
}
