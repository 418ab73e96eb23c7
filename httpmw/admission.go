package httpmw

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/pglimit/pglimit/pglimit"
)

// An admission is the record of one decision for one request, and the context
// that the next handler gets. It holds everything that the request needs on the
// heap, so that all of it takes one allocation. Other goroutines may read it, so
// a later decision for the same request gets an admission of its own.
type admission struct {
	context.Context
	m      *Middleware
	outer  *admission // the request's previous admission, by any Middleware
	exempt bool       // nothing was decided, and it is only a host

	account          // unset by Admit
	charged []string // the policies whose spending this decision raised to the account's cost
	settlement

	decision pglimit.Decision // the tighter of this decision and outer's
	states   []pglimit.State
	headers  limitHeaders

	request     http.Request
	writer      responseWriter
	policyArray [4]string
}

// An account is what one Middleware knows of a request that it has counted.
type account struct {
	origin *admission // the request's first admission by this Middleware
	first  *handler   // the handler that made it
	uri    string     // the request's RequestURI at that point
	url    *url.URL   // its URL, which a later middleware may rewrite in place
	caller Caller
	tier   string // from Config.Tier, unless the first rule had its own
	rule   Rule   // the sum of the rules met so far
}

// policies appends the policies that the request must spend from.
func (c *account) policies(list []string) []string {
	list = append(list, cmp.Or(c.rule.Tier, c.tier))
	return append(append(list, c.first.m.cfg.Also...), c.rule.Also...)
}

// namedCost returns the cost that the caller or else the rule gives for one policy.
func (c *account) namedCost(policy string) (cost int, named bool) {
	if cost, named = c.caller.Costs[policy]; !named {
		cost, named = c.rule.Costs[policy]
	}
	return cost, named
}

// namedCosts returns those of the policies that have one, because the limiter refuses any other.
func (c *account) namedCosts(policies []string) (costs map[string]int) {
	for _, policy := range policies {
		if cost, named := c.namedCost(policy); named {
			if costs == nil {
				costs = make(map[string]int)
			}
			costs[policy] = cost
		}
	}
	return costs
}

// costOf returns how much the request must spend from a policy in all.
func (c *account) costOf(policy string) int {
	switch cost, named := c.namedCost(policy); {
	case named:
		return cost
	case c.first.m.isConcurrent(policy):
		return 1
	}
	return max(c.rule.Cost, 1)
}

type admissionKey struct{}

func (m *Middleware) newAdmission(r *http.Request) *admission {
	return &admission{Context: r.Context(), m: m, outer: admissionIn(r.Context())}
}

func admissionIn(ctx context.Context) *admission {
	a, _ := ctx.Value(admissionKey{}).(*admission)
	return a
}

func (a *admission) Value(key any) any {
	if key == (hostKey{}) || key == (admissionKey{}) && !a.exempt {
		return a
	}
	return a.Context.Value(key)
}

// String keeps fmt from printing the fields, which hold the request's credentials.
func (a *admission) String() string { return "httpmw.admission" }

// FromContext returns the decision that admitted a request, or the tightest one
// if there were several. In [Config.Body] and [Config.Message], it returns the
// denial behind a 429 or a 403. It reports false for a request that was not counted.
func FromContext(ctx context.Context) (pglimit.Decision, bool) {
	if a := admissionIn(ctx); a != nil {
		return a.decision, true
	}
	return pglimit.Decision{}, false
}

// earlierAdmission returns the latest admission of r by h's Middleware, or nil.
//
// A batch endpoint may send requests of its own through the router, with the
// context that it was given. Those must be counted. They are told apart by coming
// through the same handler as the batch did, by their RequestURI or, if they are
// clones, by a path that stripping a prefix from the batch's would not give.
func (h *handler) earlierAdmission(r *http.Request) *admission {
	a := admissionIn(r.Context())
	for a != nil && (a.first == nil || a.first.m != h.m) {
		a = a.outer
	}
	if a == nil || a.first == h || a.uri != r.RequestURI || !strings.HasSuffix(a.url.Path, r.URL.Path) {
		return nil
	}
	return a
}

// serveExempt counts nothing, but the handler may still call Admit.
func (h *handler) serveExempt(w http.ResponseWriter, r *http.Request) {
	(&admission{Context: r.Context(), m: h.m, exempt: true}).serve(h.next, w, r)
}

// serveFirst decides a request that has spent nothing yet.
func (h *handler) serveFirst(w http.ResponseWriter, r *http.Request, caller Caller, rule Rule) {
	if err := checkCosts(h.m.policies, caller.Costs); err != nil {
		h.m.fail(w, r, fmt.Errorf("httpmw: Caller.Costs %w", err))
		return
	}
	a := h.m.newAdmission(r)
	a.account = account{origin: a, first: h, uri: r.RequestURI, url: r.URL, caller: caller, rule: rule}
	if rule.Tier == "" {
		a.tier = cmp.Or(h.m.cfg.Tier(r), pglimit.DefaultPolicy)
	}
	a.charged = a.policies(a.policyArray[:0])
	if h.m.decide(w, r, a, caller.request(a.charged, rule.Cost, a.namedCosts(a.charged))) {
		a.serve(h.next, w, r)
	}
}

// serveAgain spends only what rule asks beyond the earlier admission, which is
// nothing if the first handler could see the rule.
func (h *handler) serveAgain(w http.ResponseWriter, r *http.Request, earlier *admission, rule Rule) {
	account := earlier.account
	account.rule = account.rule.plus(rule)
	if earlier.rule.Tier == "" && rule.Tier != "" && rule.Tier != earlier.tier || rule.Exempt && earlier.rule.isZero() {
		h.m.log(r.Context(), slog.LevelWarn, "httpmw: a request had spent from its tier before it met its rule's Tier or Exempt",
			"Handler cannot see the rule; put With directly on the route, or limit every route by With alone")
	}

	var owing []string
	var owed map[string]int
	for _, policy := range account.policies(nil) {
		spent, paid := earlier.spentFrom(earlier.origin, policy)
		if rest := account.costOf(policy) - spent; !paid || rest > 0 {
			if owed == nil {
				owed = make(map[string]int)
			}
			owing, owed[policy] = append(owing, policy), rest
		}
	}
	if owing == nil {
		h.next.ServeHTTP(w, r)
		return
	}
	a := h.m.newAdmission(r)
	a.account, a.charged = account, owing
	if h.m.decide(w, r, a, account.caller.request(owing, 0, owed)) {
		a.serve(h.next, w, r)
	}
}

// spentFrom returns how much a and the admissions before it, of those with the
// given origin, have spent from a policy, and whether any has named it.
func (a *admission) spentFrom(origin *admission, policy string) (spent int, paid bool) {
	if payer := a.payer(origin, policy); payer != nil {
		return payer.costOf(policy), true
	}
	return 0, false
}

// payer returns the latest of those admissions that has named the policy, or nil.
func (a *admission) payer(origin *admission, policy string) *admission {
	for each := a; each != nil && origin != nil; each = each.outer {
		if each.origin == origin && slices.Contains(each.charged, policy) {
			return each
		}
	}
	return nil
}

// serve passes an admitted request on.
func (a *admission) serve(next http.Handler, w http.ResponseWriter, r *http.Request) {
	a.request = *r.WithContext(a)
	a.writer.ResponseWriter, a.writer.limit, a.writer.head = w, &a.headers, r.Method == http.MethodHead
	if a.hasPlaces {
		a.writer.holdFor(a)
	}
	status := http.StatusInternalServerError // unless the handler returns
	defer func() {
		defer a.writer.sendHeld()
		defer releaseCopy(&a.request, r)
		a.finish(status)
	}()
	next.ServeHTTP(a.writer.withOptionalMethods(), &a.request)
	a.writer.beforeStatus(http.StatusOK)                            // net/http sends a 200 for a handler that has sent nothing.
	status = cmp.Or(a.writer.status, http.StatusSwitchingProtocols) // A hijacked connection has none.
}

// releaseCopy does for a copy of a request what net/http does only for the
// original. It removes the files of an upload, and gives outer middlewares the
// pattern that a router has matched.
func releaseCopy(duplicate, original *http.Request) {
	if form := duplicate.MultipartForm; form != nil && form != original.MultipartForm {
		_ = form.RemoveAll() // net/http ignores this error too.
	}
	if duplicate.Pattern != original.Pattern {
		original.Pattern = duplicate.Pattern
	}
}
