package httpmw

import (
	"net/http"
	"net/url"
	"strings"

	"github.com/go-chi/chi/v5"
)

// A pathAhead is the way of a request as far as the first handler that is neither
// one of this package's nor an http.ServeMux.
type pathAhead struct {
	rule    Rule         // the sum of this Middleware's rules on the way
	pattern string       // of the last ServeMux on the way, as in Request.Pattern
	end     http.Handler // the handler where the path ends
}

// follow finds the path that r takes from h.
func (h *handler) follow(r *http.Request) pathAhead {
	path := pathAhead{rule: h.rule, pattern: r.Pattern, end: h.next}
	for {
		switch next := path.end.(type) {
		case *handler:
			if next.m == h.m {
				path.rule = path.rule.plus(next.rule)
			}
			path.end = next.next
		case *http.ServeMux:
			path.end, path.pattern = next.Handler(r)
		default:
			return path
		}
	}
}

// hasRouteFor reports whether mux has a route for exactly the rule's pattern. A route
// to a chi router does not count, nor does one for a subtree, which may lead to one.
func hasRouteFor(mux *http.ServeMux, rule Rule) bool {
	methods := []string{rule.Method}
	if rule.Method == "" {
		methods = []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, "QUERY"}
	}
	for _, method := range methods {
		h, pattern := mux.Handler(&http.Request{Method: method, URL: &url.URL{Path: rule.Pattern}})
		if _, isChi := h.(chi.Router); !isChi && pattern != "" && !strings.HasSuffix(pattern, "/") && !strings.HasSuffix(pattern, "...}") {
			return true
		}
	}
	return false
}
