package httpmw

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/go-chi/chi/v5"

	"github.com/pglimit/pglimit/pglimit"
)

// A Middleware limits HTTP requests. It is safe for concurrent use.
//
// A request may pass through one Middleware several times, by Handler and by
// With. It keeps the Caller that it was first counted as, and spends from each
// policy once.
type Middleware struct {
	cfg        Config
	reserve    reserveFunc
	policies   []pglimit.Policy
	concurrent []string // the names of those that are pglimit.Concurrent
	headers    headerNames
	language   *translation

	usesWith atomic.Bool                // whether With has been called
	checked  atomic.Pointer[chi.Routes] // the router that Check accepted
	tables   sync.Map                   // outermost chi.Routes → *table
	logged   sync.Map                   // log message → time.Time when it was last written
}

// New returns a Middleware that decides with lim. An error names the field of
// cfg that is wrong, such as a rule with a policy that lim does not have.
func New(lim *pglimit.Limiter, cfg Config) (*Middleware, error) {
	if lim == nil {
		return nil, errors.New("httpmw: the limiter is nil, must come from pglimit.New")
	}
	return newMiddleware(lim.Reserve, lim.Policies(), cfg)
}

// Every request is a reservation, because any handler may call SetCost. One that is
// never settled costs the database what a call to Allow does.
type reserveFunc func(context.Context, pglimit.Request) (*pglimit.Reservation, error)

func newMiddleware(reserve reserveFunc, policies []pglimit.Policy, cfg Config) (*Middleware, error) {
	cfg = cfg.withDefaults()
	if err := cfg.validate(policies); err != nil {
		return nil, err
	}
	language, err := parseLanguage(cfg.Language)
	if err != nil {
		return nil, err
	}
	headers, err := cfg.Headers.parse()
	if err != nil {
		return nil, err
	}
	m := &Middleware{cfg: cfg, reserve: reserve, policies: policies, headers: headers, language: language}
	for _, p := range policies {
		if p.Algorithm == pglimit.Concurrent {
			m.concurrent = append(m.concurrent, p.Name)
		}
	}
	return m, nil
}

// policy returns the limiter's policy of that name, or the zero Policy.
func (m *Middleware) policy(name string) pglimit.Policy {
	if i := slices.IndexFunc(m.policies, func(p pglimit.Policy) bool { return p.Name == name }); i >= 0 {
		return m.policies[i]
	}
	return pglimit.Policy{}
}

func (m *Middleware) isConcurrent(policy string) bool { return slices.Contains(m.concurrent, policy) }

// Handler limits the requests to next. Pass it to chi's Use, or wrap any other
// router in it. It goes after authentication, and after any middleware of the
// application's own that rewrites the path or method. chi's CleanPath,
// StripSlashes, URLFormat and GetHead may stand on either side.
//
// A CORS preflight is not counted. It gets a 204 here in place of reaching a
// handler that serves every method, so put the CORS middleware first.
//
// Different Middlewares may be stacked. Each spends for itself, and the response
// shows the tightest limit.
//
// Handler panics if next is an [http.ServeMux] and [Config.Rules] names one of
// its routes. Such a route takes its rule from [Middleware.With].
func (m *Middleware) Handler(next http.Handler) http.Handler {
	if mux, ok := next.(*http.ServeMux); ok {
		for i, rule := range m.cfg.Rules {
			if hasRouteFor(mux, rule) {
				panic(rule.errorAt(i, errNotChi(mux)))
			}
		}
	}
	return &handler{m: m, next: next}
}

// With returns a middleware that limits requests under rule, on any router:
//
//	mux.Handle("POST /export", mw.With(httpmw.Rule{Tier: httpmw.TierBulk})(export))
//
// It works alone or behind [Middleware.Handler]. Handler looks ahead through chi
// and [http.ServeMux] and applies the rule in place of its own. Where it cannot
// see the rule, it has already spent from the request's tier: the rule then adds
// the policies and the cost that are missing, and gives nothing back.
//
// Several rules on the way to one handler add up. The request spends the highest
// of their costs from all of their policies, and is exempt only if all are Exempt.
// For a policy that any of their Costs names, only those entries count.
//
// With panics if the rule has a Method or a Pattern, or is one that [New] refuses.
func (m *Middleware) With(rule Rule) func(http.Handler) http.Handler {
	rule = rule.normalized()
	if err := rule.validateForWith(m.policies); err != nil {
		panic(fmt.Errorf("httpmw: the rule given to With: %w", err))
	}
	m.usesWith.Store(true)
	return withRule{m, rule}.wrap
}

// withRule.wrap is a method and not a closure so that sameCode can recognise it.
type withRule struct {
	m    *Middleware
	rule Rule
}

func (w withRule) wrap(next http.Handler) http.Handler {
	return &handler{m: w.m, rule: w.rule, fromWith: true, next: next}
}

// A handler is one place where a Middleware is installed.
type handler struct {
	m        *Middleware
	rule     Rule
	fromWith bool
	next     http.Handler
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if isPreflight(r) {
		h.servePreflight(w, r)
		return
	}
	rule, err := h.ruleFor(r)
	if err != nil {
		h.m.fail(w, r, err)
		return
	}
	if earlier := h.earlierAdmission(r); earlier != nil {
		h.serveAgain(w, r, earlier, rule)
		return
	}
	if rule.Exempt {
		h.serveExempt(w, r)
		return
	}
	caller, err := h.m.cfg.Identify(r)
	switch {
	case err != nil:
		h.m.fail(w, r, identifyError{err})
	case caller.Exempt:
		h.serveExempt(w, r)
	case caller.Key == "":
		h.m.fail(w, r, errNoKey)
	default:
		h.serveFirst(w, r, caller, rule)
	}
}

// Admit decides req inside a handler, for a key that only the handler knows, as
// on a login. It sets the limit headers and reports whether to go on. If not, it
// has written the whole response. Identify, tiers and rules play no part, and
// every call spends, with no [Config.Refund].
//
// For [SetCost] and for a [pglimit.Concurrent] policy, the handler must be behind
// [Middleware.Handler] or [Middleware.With], which see when it ends. An Exempt rule
// is enough. Anywhere else, a request for a place is answered with a 500.
func (m *Middleware) Admit(w http.ResponseWriter, r *http.Request, req pglimit.Request) bool {
	a := m.newAdmission(r)
	if a.charged = append(a.policyArray[:0], req.Policies...); len(a.charged) == 0 {
		a.charged = append(a.charged, pglimit.DefaultPolicy)
	}
	host := hostIn(r.Context())
	if host == nil && slices.ContainsFunc(a.charged, m.isConcurrent) {
		m.fail(w, r, errNoHost)
		return false
	}
	if !m.decide(w, r, a, req) {
		return false
	}
	if host != nil && !host.adopt(a) && a.hasPlaces {
		a.end(true)
		m.fail(w, r, errNoHost)
		return false
	}
	return true
}

// decide is the only caller of the limiter. It records the decision in a and in
// the response's headers, and answers a request that is not admitted.
func (m *Middleware) decide(w http.ResponseWriter, r *http.Request, a *admission, req pglimit.Request) bool {
	var states []pglimit.State
	if m.cfg.IETFHeaders && req.States == nil {
		a.states = make([]pglimit.State, 0, len(req.Policies))
		req.States = &a.states
	}
	if err := a.reserve(req); err != nil {
		m.fail(w, r, err)
		return false
	}
	d := a.reservation.Decision
	if m.cfg.IETFHeaders {
		states = *req.States
	}
	a.headers.format(&m.headers, d, states, m.cfg.IETFHeaders, m.concurrent)
	a.decision = d

	if !d.Allowed {
		// The limiter saw only the part of the cost that was still unpaid.
		if _, paid := a.outer.spentFrom(a.origin, d.Policy); paid && a.costOf(d.Policy) > capacityOf(m.policy(d.Policy), d.Limit) {
			a.decision.NeverFits = true
		}
		a.headers.write(w.Header())
		m.deny(w, r.WithContext(a), a.decision)
		return false
	}
	outerBinds := a.outer != nil && a.outer.decision.Policy != "" && !tighter(d, a.outer.decision)
	if outerBinds {
		a.decision = a.outer.decision
	}
	// Headers that hide what remains cannot be compared, so the decisions are.
	if a.headers.showsRemaining() || !outerBinds || *a.outer.headers.names != m.headers {
		a.headers.writeIfTighter(w.Header())
	}
	return true
}
