package httpmw

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/go-chi/chi/v5"
)

// Check reports every rule of [Config.Rules] that can never apply: one that names
// no route of router, or a route that is not behind [Middleware.Handler]. If the
// router is not chi's, that is all of them. Call it once all routes are mounted,
// before serving.
//
// From then on, patterns start at router, wherever that is mounted itself.
// Without Check they start at the outermost chi router.
func (m *Middleware) Check(router http.Handler) error {
	var routes chi.Routes
	switch router := router.(type) {
	case nil:
		return errors.New("httpmw: the router is nil, must be the one that holds the rules' routes")
	case chi.Router:
		routes = router
	default:
		if len(m.cfg.Rules) == 0 {
			return nil
		}
		return fmt.Errorf("httpmw: Config.Rules: %w", errNotChi(router))
	}
	if _, err := m.buildTable(routes, routes); err != nil {
		return err
	}
	m.checked.Store(&routes)
	m.tables.Clear()
	return nil
}

func errNotChi(router http.Handler) error {
	return fmt.Errorf("a pattern cannot name a route of %T, which is not a chi router; wrap the route's handler in Middleware.With", router)
}

// unusedRules returns an error for each rule that no request can meet.
func (b *tableBuilder) unusedRules() error {
	var errs []error
	for i, rule := range b.m.cfg.Rules {
		switch limited, found := b.endpoints[rule.endpoint()]; {
		case !found:
			errs = append(errs, rule.errorAt(i, fmt.Errorf("matches no route%s", b.suggestion(rule))))
		case b.sawHandler && !limited && !rule.Exempt:
			errs = append(errs, rule.errorAt(i, errors.New("its route is not behind this middleware's Handler")))
		}
	}
	return errors.Join(errs...)
}

var parameter = regexp.MustCompile(`\{[^/]*\}`)

// suggestion names a few routes that differ from the rule only in the method,
// the letter case, the parameters' names or a missing mount point. If there are
// none, it names a mounted handler that may hold the route.
func (b *tableBuilder) suggestion(rule Rule) string {
	shape := func(e endpoint) string { return strings.ToLower(parameter.ReplaceAllString(e.pattern, "{}")) }
	wanted := shape(rule.endpoint())
	var near []string
	for e := range b.endpoints {
		if (e.method == "") == (rule.Method == "") && strings.HasSuffix(shape(e), wanted) {
			near = append(near, e.String())
		}
	}
	if near != nil {
		slices.Sort(near)
		return "; the router has " + strings.Join(near[:min(len(near), 5)], ", ")
	}
	for _, mount := range b.opaqueMounts {
		if strings.HasPrefix(rule.Pattern, mount+"/") {
			return fmt.Sprintf("; the handler on %s/* is not a chi router, so wrap a route inside it in Middleware.With", mount)
		}
	}
	return ""
}
