package httpmw

import (
	"cmp"
	"context"
	"log/slog"
	"net/http"
	"slices"

	"github.com/pglimit/pglimit/pglimit"
)

// An admission is the record of one decision for one request, and the context
// that the next handler gets. It holds everything that the request needs on the
// heap, so that all of it takes one allocation. Other goroutines may read it, so
// a later decision for the same request gets an admission of its own.
type admission struct {
	context.Context
	outer *admission // the request's previous admission, by any Middleware

	// Admit leaves these unset.
	account
	charged []string // the policies whose spending this decision raised to the rule's cost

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
	caller Caller
	tier   string // from Config.Tier, unless the first rule had its own
	rule   Rule   // the sum of the rules met so far
}

// policies appends the policies that the request must spend from.
func (c *account) policies(list []string) []string {
	list = append(list, cmp.Or(c.rule.Tier, c.tier))
	return append(append(list, c.first.m.cfg.Also...), c.rule.Also...)
}

type admissionKey struct{}

func newAdmission(r *http.Request) *admission {
	return &admission{Context: r.Context(), outer: admissionIn(r.Context())}
}

func admissionIn(ctx context.Context) *admission {
	a, _ := ctx.Value(admissionKey{}).(*admission)
	return a
}

func (a *admission) Value(key any) any {
	if key == (admissionKey{}) {
		return a
	}
	return a.Context.Value(key)
}

// FromContext returns the decision that admitted a request, or the tightest one
// if there were several. In [Config.Body] and [Config.Message], it returns the
// denial behind a 429. It reports false for a request that was not counted.
func FromContext(ctx context.Context) (pglimit.Decision, bool) {
	if a := admissionIn(ctx); a != nil {
		return a.decision, true
	}
	return pglimit.Decision{}, false
}

// earlierAdmission returns the latest admission of r by h's Middleware, or nil.
//
// A batch endpoint may send requests of its own through the router, with the
// context that it was given. Those must be counted. They are told apart by their
// RequestURI, or by coming through the same handler as the batch did.
func (h *handler) earlierAdmission(r *http.Request) *admission {
	a := admissionIn(r.Context())
	for a != nil && (a.first == nil || a.first.m != h.m) {
		a = a.outer
	}
	if a == nil || a.first == h || a.uri != r.RequestURI {
		return nil
	}
	return a
}

// serveFirst decides a request that has spent nothing yet.
func (h *handler) serveFirst(w http.ResponseWriter, r *http.Request, caller Caller, rule Rule) {
	a := newAdmission(r)
	a.account = account{origin: a, first: h, uri: r.RequestURI, caller: caller, rule: rule}
	if rule.Tier == "" {
		a.tier = cmp.Or(h.m.cfg.Tier(r), pglimit.DefaultPolicy)
	}
	a.charged = a.policies(a.policyArray[:0])
	if h.m.decide(w, r, a, caller.request(a.charged, rule.Cost)) {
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

	// A request has one cost for all of its policies, so each amount that is
	// still owed takes a decision of its own.
	var owed []pglimit.Request
	for _, policy := range account.policies(nil) {
		cost := account.rule.cost() - earlier.spentFrom(policy)
		if i := slices.IndexFunc(owed, func(req pglimit.Request) bool { return req.Cost == cost }); i >= 0 {
			owed[i].Policies = append(owed[i].Policies, policy)
		} else if cost > 0 {
			owed = append(owed, account.caller.request([]string{policy}, cost))
		}
	}
	if owed == nil {
		h.next.ServeHTTP(w, r)
		return
	}
	latest := admissionIn(r.Context())
	for _, req := range owed {
		latest = &admission{Context: r.Context(), outer: latest, account: account, charged: req.Policies}
		if !h.m.decide(w, r, latest, req) {
			return
		}
	}
	latest.serve(h.next, w, r)
}

// spentFrom returns how much the request has spent from a policy of a's Middleware.
func (a *admission) spentFrom(policy string) int {
	for each := a; each != nil; each = each.outer {
		if each.origin == a.origin && slices.Contains(each.charged, policy) {
			return each.rule.cost()
		}
	}
	return 0
}

// serve passes an admitted request on.
func (a *admission) serve(next http.Handler, w http.ResponseWriter, r *http.Request) {
	a.request = *r.WithContext(a)
	a.writer = responseWriter{ResponseWriter: w, limit: &a.headers}
	defer a.finish(r)
	next.ServeHTTP(a.writer.withOptionalMethods(), &a.request)
	a.writer.beforeStatus(http.StatusOK) // net/http sends a 200 for a handler that has sent nothing.
}

// finish runs when the handler has returned or panicked.
func (a *admission) finish(original *http.Request) {
	releaseCopy(&a.request, original)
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
