// Package httpspec holds the parts of HTTP's specifications that the middleware, the
// retrying client and the idempotency keys must read in the same way.
package httpspec

import (
	"net/http"

	"github.com/dunglas/httpsfv"
)

// IsSafe reports whether a method, by its definition, only reads.
func IsSafe(method string) bool {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY", "PROPFIND", "REPORT", "SEARCH":
		return true
	}
	return false
}

// ListItems returns the items of a structured-field list (RFC 9651), or none if it is malformed.
func ListItems(lines []string) (items []httpsfv.Item) {
	if len(lines) == 0 {
		return nil
	}
	list, err := httpsfv.UnmarshalList(lines)
	if err != nil {
		return nil
	}
	for _, member := range list {
		if item, ok := member.(httpsfv.Item); ok {
			items = append(items, item)
		}
	}
	return items
}
