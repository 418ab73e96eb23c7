package main

import (
	"net/http"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// A call is a request that the live page can send.
type call struct {
	Method string `json:"method"`
	Path   string `json:"path"`
	Body   string `json:"body,omitempty"`
}

const (
	exampleApp = "office"
	maxFlood   = 5000

	// A flood is slow enough to watch, and quick enough to fit in a burst.
	floodTime = 5 * time.Second
)

var (
	listCall     = call{http.MethodGet, "/v1/office/documents", ""}
	createCall   = call{http.MethodPost, "/v1/office/documents", `{"title":"Quarterly report"}`}
	deleteCall   = call{http.MethodDelete, "/v1/office/documents/1", ""}
	exportCall   = call{http.MethodPost, "/v1/office/export", ""}
	eventCall    = call{http.MethodPost, "/v1/office/events", ""}
	completeCall = call{http.MethodPost, "/v1/office/completions", ""}
)

// An example is a call with the policies that its profile applies to it. The
// first is the one whose SQL line the page offers after the call.
type example struct {
	call
	Policies []string `json:"policies"`
}

func (c call) under(policies ...string) example { return example{c, policies} }

// floodSize is a quarter more than a limit admits during a flood, in whole tens.
func floodSize(policy pglimit.Policy, limit int) int {
	if policy.Name == tokensPolicy {
		limit /= typicalTokens
	}
	size := min(limit, maxFlood) * max(policy.Burst.Factor, 1)
	if policy.Algorithm == pglimit.TokenBucket {
		size += size * int(floodTime/policy.Window)
	}
	size += size / 4
	return min(max((size+9)/10*10, 10), maxFlood)
}
