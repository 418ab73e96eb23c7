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

	// These say what the request has spent. Admit leaves them unset.
	first    *handler // where the request first met this Middleware
	uri      string   // the request's RequestURI at that point
	caller   Caller
	rule     Rule     // the sum of the rules met so far
	policies []string // the tier comes first; the rule's cost is spent from each

	decision pglimit.Decision // the tighter of this decision and outer's
	states   []pglimit.State
	headers  limitHeaders

	request     http.Request
	writer      responseWriter
	policyArray [4]string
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
	tier := rule.Tier
	if tier == "" {
		tier = cmp.Or(h.m.cfg.Tier(r), pglimit.DefaultPolicy)
	}
	a := newAdmission(r)
	a.first, a.uri, a.caller, a.rule = h, r.RequestURI, caller, rule
	a.policies = append(append(append(a.policyArray[:0], tier), h.m.cfg.Also...), rule.Also...)
	if h.m.decide(w, r, a, caller.request(a.policies, rule.Cost)) {
		a.serve(h.next, w, r)
	}
}

// serveAgain spends only what rule asks beyond the earlier admission, which is
// nothing if the first handler could see the rule.
func (h *handler) serveAgain(w http.ResponseWriter, r *http.Request, earlier *admission, rule Rule) {
	sum := earlier.rule.plus(rule)
	tierReplaced := sum.Tier != "" && earlier.rule.Tier == "" && sum.Tier != earlier.policies[0]
	if tierReplaced || rule.Exempt && earlier.rule.isZero() {
		h.m.log(r.Context(), slog.LevelWarn, "httpmw: a request had spent from its tier before it met its rule's Tier or Exempt",
			"Handler cannot see the rule; put With directly on the route, or limit every route by With alone")
	}
	var added []string
	for _, policy := range append([]string{sum.Tier}, sum.Also...) {
		if policy != "" && !slices.Contains(earlier.policies, policy) {
			added = append(added, policy)
		}
	}
	paid := earlier.policies
	if tierReplaced {
		paid = paid[1:] // The rule's cost does not apply to the tier that it replaces.
	}

	// A request has one cost for all of its policies, so the new policies and the
	// rest of the cost take a decision each.
	var a *admission
	for _, req := range []pglimit.Request{
		earlier.caller.request(added, sum.cost()),
		earlier.caller.request(paid, sum.cost()-earlier.rule.cost()),
	} {
		if len(req.Policies) == 0 || req.Cost == 0 {
			continue
		}
		next := newAdmission(r)
		next.outer = cmp.Or(a, next.outer)
		next.first, next.uri, next.caller = earlier.first, earlier.uri, earlier.caller
		next.rule, next.policies = sum, slices.Concat(paid, added)
		if a = next; !h.m.decide(w, r, a, req) {
			return
		}
	}
	if a == nil {
		h.next.ServeHTTP(w, r)
		return
	}
	a.serve(h.next, w, r)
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
