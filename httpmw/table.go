package httpmw

import (
	"net/http"
	"reflect"
	"slices"
	"strings"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
)

// rewriters are chi's middlewares that change which route serves a request. They
// touch only the route context, so they can be run ahead of time on a spare one.
var rewriters = chi.Middlewares{middleware.CleanPath, middleware.StripSlashes, middleware.URLFormat, middleware.GetHead}

// A table describes a tree of chi routers, with each route's rule worked out.
type table struct {
	root *router

	// wrapped is the router given to Check, if it is mounted inside some other
	// handler and so cannot be reached from root.
	wrapped *router
}

type router struct {
	chi.Routes
	stack
	byPattern map[string]*route

	// notFound is the target of a request that ends in this router's 404 or 405.
	notFound target
}

// A stack describes a list of middlewares.
type stack struct {
	// hasHandler reports that our Handler is in the list, not wrapped in another middleware.
	hasHandler bool

	// rewrite runs the list's rewriters, and rewriteAfter those after our Handler.
	// Each is nil if there are none.
	rewrite, rewriteAfter http.Handler
}

type route struct {
	// targets has an entry for each method with a handler.
	targets map[string]*target

	// sub is the router mounted here, which serves the other methods, and stack
	// describes the middlewares that chi's With or Group put on the mount.
	sub *router
	stack

	// opaque marks a wildcard route whose handler is not a chi router. It may
	// still hold one.
	opaque bool
}

// A target is a route's handler for one method.
type target struct {
	rule        Rule // the zero Rule if it has none
	found       bool // false if no route matches
	everyMethod bool // the route is registered with Handle or Mount
}

// A tableBuilder walks a tree of routers once, to build its table and to find
// the rules that can never apply.
type tableBuilder struct {
	m       *Middleware
	checked chi.Routes
	rules   map[endpoint]*Rule

	sawChecked, sawHandler bool
	endpoints              map[endpoint]bool // whether the Middleware is on the way to each endpoint
	opaqueMounts           []string
}

// A position is what a tableBuilder has passed on the way to a router or a route.
type position struct {
	pattern string
	limited bool // the Middleware is on the way, by Handler or With
	rule    Rule // the sum of the rules given to With
}

func (m *Middleware) buildTable(root, checked chi.Routes) (*table, error) {
	b := &tableBuilder{m: m, checked: checked, rules: map[endpoint]*Rule{}, endpoints: map[endpoint]bool{}}
	for i, rule := range m.cfg.Rules {
		b.rules[rule.endpoint()] = &m.cfg.Rules[i]
	}
	t := &table{root: b.router(root, position{})}
	if checked != nil && !b.sawChecked && !b.sawHandler {
		t.wrapped = b.router(checked, position{})
	}
	return t, b.unusedRules()
}

func (b *tableBuilder) router(routes chi.Routes, at position) *router {
	if reflect.ValueOf(routes).Comparable() && routes == b.checked {
		b.sawChecked, at.pattern = true, ""
	}
	r := &router{Routes: routes, byPattern: map[string]*route{}}
	r.stack, at = b.stack(routes.Middlewares(), at)
	r.notFound.rule = at.rule
	for _, each := range routes.Routes() {
		b.route(r, each, at)
	}
	return r
}

func (b *tableBuilder) route(parent *router, each chi.Route, at position) {
	r := parent.routeAt(each.Pattern)
	everyMethod := each.Handlers["*"] != nil && each.SubRoutes == nil
	for method, h := range each.Handlers {
		if method != "*" {
			rule := b.rule(method, at.pattern+each.Pattern, b.pastHandler(h, at))
			r.targets[method] = &target{rule: rule, found: true, everyMethod: everyMethod}
		}
	}
	base, wildcard := strings.CutSuffix(each.Pattern, "/*")
	if !wildcard {
		return
	}
	at.pattern += base
	// Other routers implement chi.Routes only so that they can be mounted. What
	// their methods return need not be what they serve, and the methods may panic.
	if sub, isChi := each.SubRoutes.(chi.Router); isChi {
		r.stack, at = b.stack(inlineMiddlewares(each.Handlers["*"]), at)
		r.sub = b.router(sub, at)
	} else {
		r.opaque = true
		b.opaqueMounts = append(b.opaqueMounts, at.pattern)
	}
	// Mount also serves its bare path, by two routes that Routes does not list.
	// A listed route for the same method takes their place, in either order.
	for _, bare := range []*route{parent.routeAt(base), parent.routeAt(base + "/")} {
		bare.sub, bare.stack, bare.opaque = r.sub, r.stack, r.opaque
		for method, to := range r.targets {
			if r.opaque && bare.targets[method] == nil {
				bare.targets[method] = to
			}
		}
	}
}

func (r *router) routeAt(pattern string) *route {
	if r.byPattern[pattern] == nil {
		r.byPattern[pattern] = &route{targets: map[string]*target{}}
	}
	return r.byPattern[pattern]
}

// rule records an endpoint, and returns the sum of its rules.
func (b *tableBuilder) rule(method, pattern string, at position) Rule {
	var configured Rule
	for _, e := range []endpoint{newEndpoint("", pattern), newEndpoint(method, pattern)} {
		b.endpoints[e] = b.endpoints[e] || at.limited
		if b.rules[e] != nil {
			configured = *b.rules[e]
		}
	}
	return configured.plus(at.rule)
}

// stack describes a list of middlewares, and returns the position after it.
func (b *tableBuilder) stack(list chi.Middlewares, at position) (stack, position) {
	index := -1
	for i, mw := range list {
		if !sameCode(mw, b.m.Handler) && !sameCode(mw, withRule{}.wrap) {
			continue
		}
		// Every Middleware's Handler has the same code, so only its result tells whose it is.
		if h, ok := mw(nil).(*handler); ok && h.m == b.m {
			at.limited, at.rule = true, at.rule.plus(h.rule)
			if index < 0 && !h.fromWith {
				index, b.sawHandler = i, true
			}
		}
	}
	return stack{index >= 0, chainRewriters(list), chainRewriters(list[index+1:])}, at
}

// pastHandler returns the position after the middlewares around a route's handler.
func (b *tableBuilder) pastHandler(h http.Handler, at position) position {
	switch h := h.(type) {
	case *chi.ChainHandler:
		_, at = b.stack(h.Middlewares, at)
		return b.pastHandler(h.Endpoint, at)
	case *handler:
		if h.m == b.m {
			at.limited, at.rule = true, at.rule.plus(h.rule)
		}
		return b.pastHandler(h.next, at)
	}
	return at
}

// inlineMiddlewares returns those that chi's With or Group put on a route's handler.
func inlineMiddlewares(h http.Handler) chi.Middlewares {
	if chain, ok := h.(*chi.ChainHandler); ok {
		return chain.Middlewares
	}
	return nil
}

// chainRewriters chains the rewriters in list, or returns nil if there are none.
func chainRewriters(list chi.Middlewares) http.Handler {
	var found chi.Middlewares
	for _, mw := range list {
		if slices.ContainsFunc(rewriters, func(known func(http.Handler) http.Handler) bool { return sameCode(mw, known) }) {
			found = append(found, mw)
		}
	}
	if found == nil {
		return nil
	}
	return found.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
}

// sameCode reports whether a and b are one function, or one method of any two
// receivers.
func sameCode[In, Out any](a, b func(In) Out) bool {
	return reflect.ValueOf(a).Pointer() == reflect.ValueOf(b).Pointer()
}
