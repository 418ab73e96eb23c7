package httpmw

import (
	"errors"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// ErrUnauthenticated is the error that [Config.Identify] returns, or wraps, to
// have a request answered with a 401.
var ErrUnauthenticated = errors.New("httpmw: the caller is not authenticated")

// A Caller is whom a request is counted against. One with neither Key nor
// Exempt is an error, never a counter that all such requests share.
type Caller struct {
	// Key is an API key's ID, never its secret: it is stored in the database.
	Key string

	// Workspace is the tenant that owns the key. Bursts, workspace overrides and
	// [pglimit.PerWorkspace] policies depend on it.
	Workspace string

	// App selects the counter under a PerApp policy. Each value has a whole limit
	// of its own, so it comes from a closed list, not straight from the client.
	App string

	// Plan names the caller's plan, whose limits support keeps in the database.
	Plan string

	// Limits are the caller's own limits, by policy name, for a policy under which
	// no override applies. The map is only read, so callers may share one.
	Limits map[string]int

	// Costs are what this request spends from single policies, in place of any cost
	// that its rule gives. An entry for a policy that the request does not spend from
	// has no effect. The map is only read.
	Costs map[string]int

	// Zone and Anchor shape the periods of a [pglimit.Quota], as in [pglimit.Request].
	// Take them from the customer's account. A wrong one fails the request with a 500.
	Zone   string
	Anchor time.Time

	// Exempt lets the request through uncounted and without limit headers. It is
	// for a session that the application has verified.
	Exempt bool
}

func (c Caller) request(policies []string, cost int, costs map[string]int) pglimit.Request {
	return pglimit.Request{
		Key: c.Key, Workspace: c.Workspace, App: c.App, Plan: c.Plan, Limits: c.Limits, Zone: c.Zone, Anchor: c.Anchor,
		Policies: policies, Cost: cost, Costs: costs,
	}
}
