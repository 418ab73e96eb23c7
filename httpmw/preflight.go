package httpmw

import (
	"net/http"
	"strings"
)

const headerRequestMethod = "Access-Control-Request-Method"

// isPreflight reports whether r has the shape of a CORS preflight, which a
// browser sends by itself, with no credentials and no body.
func isPreflight(r *http.Request) bool {
	return r.Method == http.MethodOptions && routeMethod(r, routeContext(r)) == http.MethodOptions &&
		r.ContentLength == 0 && r.Header.Get("Origin") != "" && r.Header.Get(headerRequestMethod) != ""
}

// servePreflight neither counts nor identifies. Any client can send a request of
// that shape, so it must not reach a handler that would do its ordinary work.
func (h *handler) servePreflight(w http.ResponseWriter, r *http.Request) {
	if h.expectsPreflight(r) {
		serveWithoutBody(h.next, w, r)
	} else {
		w.WriteHeader(http.StatusNoContent)
	}
}

// expectsPreflight reports whether r is headed for a route that is meant for
// OPTIONS or exempt, or else for chi's 405, on the way to which a CORS middleware
// may answer. It reports false if it cannot find the route.
func (h *handler) expectsPreflight(r *http.Request) bool {
	ahead := h.follow(r)
	if strings.HasPrefix(ahead.pattern, http.MethodOptions) {
		return true
	}
	t := h.tableFor(r, ahead)
	if t == nil {
		return ahead.rule.Exempt
	}
	to := t.lookUp(r, http.MethodOptions)
	switch {
	case to.rule.plus(ahead.rule).Exempt:
		return true
	case to.found:
		return !to.everyMethod
	}
	return t.lookUp(r, r.Header.Get(headerRequestMethod)).found
}

// serveWithoutBody drops the body of a response, which no browser reads after a
// preflight, along with the headers that would make a client wait for it.
func serveWithoutBody(next http.Handler, w http.ResponseWriter, r *http.Request) {
	writer := &responseWriter{ResponseWriter: w, dropBody: true}
	next.ServeHTTP(writer.withOptionalMethods(), r)
	writer.beforeStatus(http.StatusOK)
}
