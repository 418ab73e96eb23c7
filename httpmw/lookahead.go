package httpmw

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/go-chi/chi/v5"
)

// emptyRouteContext stands in for that of a request that has met no chi router.
var emptyRouteContext = chi.NewRouteContext()

func routeContext(r *http.Request) *chi.Context {
	return cmp.Or(chi.RouteContext(r.Context()), emptyRouteContext)
}

// routeMethod returns the method that chi routes r by.
func routeMethod(r *http.Request, rctx *chi.Context) string {
	return cmp.Or(rctx.RouteMethod, r.Method)
}

// ruleFor returns the sum of the rules that h can find on the way to r's route.
func (h *handler) ruleFor(r *http.Request) (Rule, error) {
	hasRules := len(h.m.cfg.Rules) > 0
	if !hasRules && !h.m.usesWith.Load() {
		return Rule{}, nil
	}
	ahead := h.follow(r)
	if t := h.tableFor(r, ahead); t != nil {
		return t.lookUp(r, routeMethod(r, routeContext(r))).rule.plus(ahead.rule), nil
	}
	if hasRules && !h.fromWith {
		return Rule{}, errNoRouter
	}
	return ahead.rule, nil
}

// tableFor returns the table of the chi router that r is in or is headed for, or
// nil if there is none. It builds the table on the router's first request, so
// that rules hold whether or not the application calls Check.
func (h *handler) tableFor(r *http.Request, ahead pathAhead) *table {
	outermost := routeContext(r).Routes
	if mux, ok := ahead.end.(*chi.Mux); ok && outermost == nil {
		outermost = mux
	}
	if outermost == nil && h.fromWith {
		return nil // The route belongs to another router, not to the one given to Check.
	}
	m := h.m
	cached, _ := m.tables.Load(outermost)
	if t, ok := cached.(*table); ok {
		return t
	}
	var checked chi.Routes
	if p := m.checked.Load(); p != nil {
		checked = *p
	}
	root := outermost
	if root == nil {
		root = checked
	}
	if root == nil {
		return nil
	}
	t, err := m.buildTable(root, checked)
	if _, raced := m.tables.LoadOrStore(outermost, t); err != nil && !raced {
		m.cfg.Logger.ErrorContext(r.Context(), "httpmw: some rules can never apply", "error", err)
	}
	return t
}

// lookUp returns the target that serves r by the given method. It follows the
// patterns that chi has matched so far, and looks ahead from the router where
// they end.
func (t *table) lookUp(r *http.Request, method string) *target {
	rctx, current := routeContext(r), t.root
	var mount *route
	for i, pattern := range rctx.RoutePatterns {
		if mount = current.byPattern[pattern]; mount == nil {
			return &current.notFound
		}
		to := mount.targets[method]
		switch {
		case mount.sub != nil && (to == nil || i < len(rctx.RoutePatterns)-1):
			current = mount.sub
		case mount.opaque && t.wrapped != nil:
			current = t.wrapped
		default:
			return cmp.Or(to, &current.notFound)
		}
	}

	d, _ := dryRuns.Get().(*dryRun)
	defer d.release()
	d.request.Method, d.request.URL = r.Method, r.URL
	d.root, d.method, d.path = t.root.Routes, method, rctx.RoutePath
	if current.hasHandler {
		d.rewrite(current.rewriteAfter)
		return d.find(current)
	}

	// Our Handler is on the mount, around the router or inside another middleware,
	// so any of the router's rewriters may be still to come. Run all of them, on
	// the RoutePath that the router starts with.
	startPath := ""
	if mount != nil {
		startPath = "/"
		if strings.HasSuffix(rctx.RoutePatterns[len(rctx.RoutePatterns)-1], "*") {
			startPath += r.PathValue("*")
		}
		// chi empties the wildcard parameter and shifts RoutePath as a request passes a mount.
		pastMount := rctx.URLParam("*") == "" && (startPath != "/" || rctx.RoutePath == "/")
		if mount.hasHandler || !pastMount {
			d.rewrite(mount.rewriteAfter)
			d.path = startPath
		}
	}
	if current.rewrite != nil {
		d.path = startPath
		d.rewrite(current.rewrite)
	}
	return d.find(current)
}

// A dryRun routes a request without serving it. chi's own code does the rewriting
// and the matching, on a spare request and route context.
type dryRun struct {
	rctx         chi.Context
	request      *http.Request
	root         chi.Routes
	method, path string // as RouteMethod and RoutePath would be
}

var dryRuns = sync.Pool{New: func() any {
	d := new(dryRun)
	d.request = new(http.Request).WithContext(context.WithValue(context.Background(), chi.RouteCtxKey, &d.rctx))
	return d
}}

func (d *dryRun) release() {
	d.request.URL = nil
	dryRuns.Put(d)
}

func (d *dryRun) rewrite(rewriters http.Handler) {
	if rewriters != nil {
		d.rctx.Routes, d.rctx.RouteMethod, d.rctx.RoutePath = d.root, d.method, d.path
		rewriters.ServeHTTP(nil, d.request)
		d.method, d.path = d.rctx.RouteMethod, d.rctx.RoutePath
	}
}

// match leaves the patterns that match path in d.rctx.
func (d *dryRun) match(current *router, path string) {
	// chi's Find goes on into any mounted chi.Routes, and one that is not chi's
	// may panic. By then, the patterns up to its mount are recorded.
	defer func() { _ = recover() }()
	d.rctx.Reset()
	current.Find(&d.rctx, d.method, path)
}

// find returns the target that current and the routers below it choose.
func (d *dryRun) find(current *router) *target {
	path := cmp.Or(d.path, d.request.URL.RawPath, d.request.URL.Path, "/")
	d.match(current, path)
	keys, values := d.rctx.URLParams.Keys, d.rctx.URLParams.Values
	for _, pattern := range d.rctx.RoutePatterns {
		route := current.byPattern[pattern]
		if route == nil {
			break
		}
		if to := route.targets[d.method]; to != nil || route.sub == nil {
			return cmp.Or(to, &current.notFound)
		}
		current = route.sub
		d.rewrite(route.rewrite)

		// Find has gone on into the mounted router, unless the path is the mount's
		// bare one. It runs no middleware, so after a rewriter it must match again.
		entered := strings.HasSuffix(pattern, "*")
		d.path = "/"
		if i := slices.Index(keys, "*"); entered {
			d.path = path[len(path)-len(values[i])-1:] // the wildcard, with the slash before it
			keys, values = keys[i+1:], values[i+1:]
		}
		if !entered || route.rewrite != nil || current.rewrite != nil {
			d.rewrite(current.rewrite)
			return d.find(current)
		}
	}
	return &current.notFound
}
