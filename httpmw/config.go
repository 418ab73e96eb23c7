package httpmw

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"

	"github.com/pglimit/pglimit/pglimit"
)

// Config configures a [Middleware]. Only Identify is required.
type Config struct {
	// Identify says who is calling, usually from what authentication has put in
	// the request's context. [ErrUnauthenticated] is answered with a 401 and any
	// other error with a 500. An error's text may quote a credential, so it
	// reaches neither the client nor the log, only Body.
	Identify func(*http.Request) (Caller, error)

	// Tier names a request's policy, as [MethodTier] and [OneTier] do. Unless it
	// is set, that is [pglimit.DefaultPolicy].
	Tier func(*http.Request) string

	// Also names policies that every request spends from besides its tier, such
	// as a ceiling for the workspace or a shadow on trial.
	Also []string

	// Rules are the exceptions for single routes of a chi router. On other
	// routers, give each rule to [Middleware.With].
	Rules []Rule

	// Refund, if set, reports whether a response with the status is free. The request
	// then gets back all that it has spent, whatever [SetCost] was told. A handler that
	// panics counts as a 500. There is no refund for what [Middleware.Admit] spends, or
	// for a request that was cancelled, because a client can cause that by hanging up.
	Refund func(status int) bool

	// Body writes the status and body of a refused request, whose other headers
	// are already set: [ErrorBody] unless set, [EnvelopeBody], [ProblemBody] or
	// the application's own.
	Body func(http.ResponseWriter, *http.Request, Refusal)

	// Language is the language of messages when Accept-Language asks for neither
	// English nor Hebrew: "en" unless set, or "he".
	Language string

	// Message replaces the text of a 429. Returning "" keeps the built-in one.
	Message func(*http.Request, pglimit.Decision) string

	// Headers names the limit headers, which are [DefaultHeaders] unless set. A
	// header with no name is not sent, so &Headers{} hides them all.
	Headers *Headers

	// IETFHeaders adds RateLimit, for the limit that binds, and RateLimit-Policy,
	// which lists every enforced policy of the request. They have the form of
	// drafts 8 to 11 of draft-ietf-httpapi-ratelimit-headers.
	IETFHeaders bool

	// Logger receives set-up mistakes and the causes of 500s, each kind at most
	// once in ten seconds. It is [slog.Default] unless set.
	Logger *slog.Logger
}

func (c Config) withDefaults() Config {
	if c.Tier == nil {
		c.Tier = OneTier(pglimit.DefaultPolicy)
	}
	if c.Body == nil {
		c.Body = ErrorBody
	}
	c.Headers = cmp.Or(c.Headers, DefaultHeaders())
	c.Language = cmp.Or(strings.TrimSpace(c.Language), "en")
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.Also = slices.Clone(c.Also)
	c.Rules = slices.Clone(c.Rules)
	for i, rule := range c.Rules {
		c.Rules[i] = rule.normalized()
	}
	return c
}

func (c Config) validate(policies []pglimit.Policy) error {
	if c.Identify == nil {
		return errors.New("httpmw: Config.Identify is nil, must say who is calling")
	}
	if err := checkPolicies(policies, knownTiers(c.Tier)...); err != nil {
		return fmt.Errorf("httpmw: Config.Tier %w", err)
	}
	if err := checkPolicies(policies, c.Also...); err != nil {
		return fmt.Errorf("httpmw: Config.Also %w", err)
	}
	first := make(map[endpoint]int, len(c.Rules))
	for i, rule := range c.Rules {
		if err := rule.validate(policies); err != nil {
			return rule.errorAt(i, err)
		}
		if j, ok := first[rule.endpoint()]; ok {
			return rule.errorAt(i, fmt.Errorf("repeats Config.Rules[%d]; merge the two", j))
		}
		first[rule.endpoint()] = i
	}
	return nil
}

// checkCosts returns an error that goes after the name of a Costs field.
func checkCosts(policies []pglimit.Policy, costs map[string]int) error {
	for name, cost := range costs {
		if err := checkPolicies(policies, name); err != nil {
			return err
		}
		if cost < 0 {
			return fmt.Errorf("has %d for the policy %q, must not be negative", cost, name)
		}
	}
	return nil
}

func checkPolicies(policies []pglimit.Policy, names ...string) error {
	for _, name := range names {
		if slices.ContainsFunc(policies, func(p pglimit.Policy) bool { return p.Name == name }) {
			continue
		}
		known := make([]string, len(policies))
		for i, p := range policies {
			known[i] = p.Name
		}
		return fmt.Errorf("names the policy %q, must name one of the limiter's: %s", name, strings.Join(known, ", "))
	}
	return nil
}
