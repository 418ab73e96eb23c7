package httpretry

import (
	"net/http"
	"strings"

	"github.com/pglimit/pglimit/internal/httpspec"
)

const keyHeader = "Idempotency-Key"

// retryable reports whether another attempt after res is both safe and able to end differently.
func retryable(req *http.Request, res *http.Response) bool {
	if res.Header.Get("Idempotent-Replayed") == "true" {
		return false
	}
	switch res.StatusCode {
	case http.StatusTooManyRequests:
		return true
	case http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return repeatable(req)
	case http.StatusConflict:
		// Without Retry-After it is a conflict with the resource, not with an attempt in flight.
		return repeatable(req) && res.Header.Get("Retry-After") != ""
	}
	return false
}

// repeatable reports whether sending req twice has the effect of sending it once.
func repeatable(req *http.Request) bool {
	switch req.Method {
	case "", http.MethodPut, http.MethodDelete: // An empty method is a GET.
		return true
	}
	return httpspec.IsSafe(req.Method) || strings.TrimSpace(headerValue(req.Header, keyHeader)) != ""
}

// headerValue also finds a name that was put in the map in its own letter case.
func headerValue(h http.Header, name string) string {
	for have, values := range h {
		if len(values) > 0 && strings.EqualFold(have, name) {
			return values[0]
		}
	}
	return ""
}

// rewind returns req with its body back at the start, if that can be done.
func rewind(req *http.Request) (*http.Request, bool) {
	if req.Body == nil || req.Body == http.NoBody {
		return req, true
	}
	if req.GetBody == nil {
		return nil, false
	}
	body, err := req.GetBody()
	if err != nil {
		return nil, false
	}
	req = req.WithContext(req.Context())
	req.Body = body
	return req, true
}
