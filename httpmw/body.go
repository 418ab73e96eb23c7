package httpmw

import (
	"cmp"
	"encoding/json"
	"net/http"
)

// ErrorBody is the default [Config.Body]:
//
//	{"error":{"code":"RATE_LIMIT_EXCEEDED","message":"…","retry_after":14}}
func ErrorBody(w http.ResponseWriter, _ *http.Request, f Refusal) {
	type detail struct {
		Code       string `json:"code"`
		Message    string `json:"message"`
		RetryAfter int    `json:"retry_after,omitempty"`
	}
	writeJSON(w, f.Status, "application/json", struct {
		Error detail `json:"error"`
	}{detail{cmp.Or(f.code(), "RATE_LIMIT_EXCEEDED"), f.Message, f.RetryAfter}})
}

// EnvelopeBody is a [Config.Body] for APIs that wrap every response:
//
//	{"success":false,"error":{"status":429,"code":"RATE_LIMITED","message":"…","retryAfter":37}}
func EnvelopeBody(w http.ResponseWriter, _ *http.Request, f Refusal) {
	type detail struct {
		Status     int    `json:"status"`
		Code       string `json:"code"`
		Message    string `json:"message"`
		RetryAfter int    `json:"retryAfter,omitempty"`
	}
	writeJSON(w, f.Status, "application/json", struct {
		Success bool   `json:"success"`
		Error   detail `json:"error"`
	}{Error: detail{f.Status, cmp.Or(f.code(), "RATE_LIMITED"), f.Message, f.RetryAfter}})
}

// ProblemBody is a [Config.Body] that writes the application/problem+json of
// RFC 9457:
//
//	{"type":"about:blank","title":"Too Many Requests","status":429,"detail":"…","retry_after":14}
//
// A refusal other than an ordinary 429 also has a "code", as in the other bodies.
func ProblemBody(w http.ResponseWriter, _ *http.Request, f Refusal) {
	writeJSON(w, f.Status, "application/problem+json", struct {
		Type       string `json:"type"`
		Title      string `json:"title"`
		Status     int    `json:"status"`
		Code       string `json:"code,omitempty"`
		Detail     string `json:"detail"`
		RetryAfter int    `json:"retry_after,omitempty"`
	}{"about:blank", http.StatusText(f.Status), f.Status, f.code(), f.Message, f.RetryAfter})
}

// code returns the error code that all bodies use for f. It is empty for an
// ordinary 429, for which each body has its own.
func (f Refusal) code() string {
	if f.Decision.NeverFits {
		return "REQUEST_EXCEEDS_LIMIT"
	}
	return failureCodes[f.Status]
}

var failureCodes = map[int]string{
	http.StatusUnauthorized:        "UNAUTHENTICATED",
	http.StatusForbidden:           "CALLER_BLOCKED",
	http.StatusInternalServerError: "INTERNAL_ERROR",
	http.StatusServiceUnavailable:  "SERVICE_UNAVAILABLE",
}

func writeJSON(w http.ResponseWriter, status int, contentType string, body any) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // fails only when the client has gone
}
