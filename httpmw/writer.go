package httpmw

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
)

// A responseWriter lets the middleware change a response's headers just before
// they are sent. It is written by hand because it fits into the request's one
// allocation, where httpsnoop takes four more.
type responseWriter struct {
	http.ResponseWriter
	limit    *limitHeaders // reconciled with the handler's headers, unless nil
	dropBody bool
	head     bool // the request is a HEAD

	host atomic.Pointer[admission] // set once the request holds places
	held *heldEnd                  // nil unless the response's end is held back

	status        int  // the final status, or 0 until it is sent
	informational bool // a 1xx was sent, after which httputil.ReverseProxy empties the header map
	hijacked      bool
}

// beforeStatus prepares the headers, once, for the final status.
func (w *responseWriter) beforeStatus(status int) {
	if w.status == 0 && !w.hijacked {
		w.status = status
		w.prepareHeaders(status)
		if w.host.Load() != nil {
			w.held = holdEnd(w.ResponseWriter, status, w.head)
		}
	}
}

func (w *responseWriter) prepareHeaders(status int) {
	h := w.ResponseWriter.Header()
	if w.limit != nil {
		w.limit.reconcile(h, status, w.informational)
	}
	if w.dropBody {
		h.Del("Content-Length")
		h.Del("Content-Encoding")
	}
}

// Header covers the 101 of httputil.ReverseProxy, which never calls WriteHeader.
// It hijacks the connection, adds the upstream's headers, and sends what Header
// then returns.
func (w *responseWriter) Header() http.Header {
	if w.hijacked {
		w.prepareHeaders(http.StatusSwitchingProtocols)
	}
	return w.ResponseWriter.Header()
}

func (w *responseWriter) WriteHeader(status int) {
	if status < http.StatusOK && status != http.StatusSwitchingProtocols {
		w.informational = true
	} else {
		w.beforeStatus(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

// body returns the writer for the response's body, whose first byte implies a 200.
func (w *responseWriter) body() io.Writer {
	w.beforeStatus(http.StatusOK)
	switch {
	case w.dropBody:
		return io.Discard
	case w.held != nil:
		return w.held
	}
	return w.ResponseWriter
}

func (w *responseWriter) Write(p []byte) (int, error)       { return w.body().Write(p) }
func (w *responseWriter) WriteString(s string) (int, error) { return io.WriteString(w.body(), s) }

// sniffLength is how much of a body [http.DetectContentType] reads.
const sniffLength = 512

// ReadFrom implies no status until src has given a byte, as in net/http. A handler
// whose source fails at once can still answer with an error.
func (w *responseWriter) ReadFrom(src io.Reader) (start int64, err error) {
	if w.status == 0 {
		start, err = io.Copy(struct{ io.Writer }{w}, io.LimitReader(src, sniffLength))
		if err != nil || start < sniffLength {
			return start, err
		}
	}
	rest, err := io.Copy(w.body(), src)
	return start + rest, err
}

// FlushError and Unwrap serve [http.ResponseController].
func (w *responseWriter) FlushError() error {
	before := w.status
	w.beforeStatus(http.StatusOK)
	if w.held != nil && w.held.defersFlush() {
		return nil
	}
	err := http.NewResponseController(w.ResponseWriter).Flush()
	if errors.Is(err, http.ErrNotSupported) {
		w.status = before
	}
	return err
}

func (w *responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *responseWriter) hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.sendHeld() // There is no later chance.
	conn, buffer, err := http.NewResponseController(w.ResponseWriter).Hijack()
	w.hijacked = w.hijacked || err == nil
	if host := w.host.Load(); host != nil && err == nil {
		conn = &placeConn{conn, host}
	}
	return conn, buffer, err
}

// closeNotifier is the deprecated [http.CloseNotifier], which some frameworks
// still assert without a check.
type closeNotifier interface{ CloseNotify() <-chan bool }

// withOptionalMethods returns w as a type that has the optional methods of the
// writer inside, because handlers find out by type assertion what they can do.
func (w *responseWriter) withOptionalMethods() http.ResponseWriter {
	_, flushes := w.ResponseWriter.(http.Flusher)
	_, hijacks := w.ResponseWriter.(http.Hijacker)
	_, pushes := w.ResponseWriter.(http.Pusher)
	_, notifies := w.ResponseWriter.(closeNotifier)
	switch {
	case flushes && hijacks && notifies:
		return http1Writer{flushHijackWriter{flushWriter{w}}}
	case flushes && hijacks:
		return flushHijackWriter{flushWriter{w}}
	case flushes && pushes && notifies:
		return http2Writer{flushPushWriter{flushWriter{w}}}
	case flushes && pushes:
		return flushPushWriter{flushWriter{w}}
	case flushes:
		return flushWriter{w}
	case hijacks:
		return hijackWriter{w}
	case pushes:
		return pushWriter{w}
	}
	return w
}

// Each of these is a single pointer, so it becomes an interface without an allocation.
type (
	hijackWriter      struct{ *responseWriter }
	pushWriter        struct{ *responseWriter }
	flushWriter       struct{ *responseWriter }
	flushHijackWriter struct{ flushWriter }
	flushPushWriter   struct{ flushWriter }
	http1Writer       struct{ flushHijackWriter }
	http2Writer       struct{ flushPushWriter }
)

func (w flushWriter) Flush() { _ = w.FlushError() }

func (w hijackWriter) Hijack() (net.Conn, *bufio.ReadWriter, error)      { return w.hijack() }
func (w flushHijackWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) { return w.hijack() }

func (w pushWriter) Push(target string, opts *http.PushOptions) error { return w.push(target, opts) }
func (w flushPushWriter) Push(target string, opts *http.PushOptions) error {
	return w.push(target, opts)
}

func (w *responseWriter) push(target string, opts *http.PushOptions) error {
	pusher, _ := w.ResponseWriter.(http.Pusher)
	return pusher.Push(target, opts)
}

func (w http1Writer) CloseNotify() <-chan bool { return w.closeNotify() }
func (w http2Writer) CloseNotify() <-chan bool { return w.closeNotify() }

func (w *responseWriter) closeNotify() <-chan bool {
	notifier, _ := w.ResponseWriter.(closeNotifier)
	return notifier.CloseNotify()
}
