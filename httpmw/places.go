package httpmw

import (
	"errors"
	"net"
	"net/http"
	"strconv"
)

// A client may send its next request as soon as it has a whole response, and must
// then find its place free. Most responses end only after the middleware has returned.
// This file covers those that a handler can end earlier.

// maxHeldOfHead is more than net/http buffers before it gives up counting a body's
// length, so the response to a HEAD gets the headers that it would have had.
const maxHeldOfHead = 8 << 10

// A heldEnd keeps back the end of a response whose length the client knows: the last
// byte of its body or, if it has no body, the flush that would send its headers.
type heldEnd struct {
	to      http.ResponseWriter
	head    bool
	empty   bool  // the headers are the whole response
	left    int64 // of the body
	kept    []byte
	flushed bool
}

// holdEnd returns nil for a response of unknown length.
func holdEnd(w http.ResponseWriter, status int, head bool) *heldEnd {
	length, err := strconv.ParseInt(w.Header().Get("Content-Length"), 10, 64)
	switch {
	case status == http.StatusSwitchingProtocols:
		return nil
	case head, status == http.StatusNoContent, status == http.StatusNotModified:
		return &heldEnd{to: w, head: head, empty: true}
	case err != nil || length < 0:
		return nil
	}
	return &heldEnd{to: w, empty: length == 0, left: length}
}

func (e *heldEnd) Write(p []byte) (int, error) {
	switch size := int64(len(p)); {
	case e.head:
		e.kept = append(e.kept, p[:min(len(p), maxHeldOfHead-len(e.kept))]...)
		return len(p), nil
	case e.empty, size == 0:
		return e.to.Write(p) // net/http refuses a body.
	case size > e.left:
		return 0, http.ErrContentLength
	case size < e.left:
		e.left -= size
		return e.to.Write(p)
	}
	last := len(p) - 1
	if n, err := e.to.Write(p[:last]); err != nil {
		return n, err
	}
	e.left, e.kept = 0, []byte{p[last]}
	return len(p), nil
}

// defersFlush notes a flush, and reports whether all of it has to wait.
func (e *heldEnd) defersFlush() bool {
	e.flushed = true
	return e.empty
}

// holdFor makes the response wait for the places of host and its guests.
func (w *responseWriter) holdFor(host *admission) { w.host.Store(host) }

// sendHeld sends what was held back. It fails only when the client has gone.
func (w *responseWriter) sendHeld() {
	if w.held == nil || w.hijacked {
		return
	}
	if len(w.held.kept) > 0 {
		_, _ = w.ResponseWriter.Write(w.held.kept) //nolint:gosec // These are the handler's own bytes.
	}
	if w.held.flushed {
		_ = http.NewResponseController(w.ResponseWriter).Flush()
	}
	w.held = nil
}

// A placeConn is a hijacked connection that frees its request's places before it closes.
// Closing cannot wait for the handler, which may itself wait for a read to fail.
type placeConn struct {
	net.Conn
	host *admission
}

func (c *placeConn) Close() error {
	c.host.releasePlaces()
	return c.Conn.Close()
}

// CloseWrite lets httputil.ReverseProxy pass on a half-close.
func (c *placeConn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}
