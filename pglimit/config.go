package pglimit

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"
)

const (
	maxPolicies = 1000
	minTimeout  = 10 * time.Millisecond
	maxTimeout  = time.Minute
)

// Config configures a [Limiter]. The zero Config admits 600 requests a minute
// for each key.
type Config struct {
	// Policies are the limits that requests can name, at most 1,000. With none
	// there is one, [DefaultPolicy]: 600 a minute in a fixed window.
	Policies []Policy

	// Namespace keeps this service's policies apart from those of another service or stage
	// on the same database, which knows each of them as "namespace.name". It has the form
	// of a [Policy.Name], and is empty unless set.
	Namespace string

	// FailureMode applies while the database fails. It is [FailLocal] unless set.
	FailureMode FailureMode

	// Timeout is the longest that a decision waits for the database, from 10 ms
	// to a minute. It is 500 ms unless set.
	Timeout time.Duration

	// Linger holds a request back for so long, to share its transaction with
	// later ones. It is at most half of Timeout, and 0 unless set.
	Linger time.Duration

	// SweepInterval is the time between two deletions of expired rows, at least
	// 10 ms. It is 30 s unless set, and instances take turns. A negative value
	// leaves sweeping to the others; no decision depends on it.
	SweepInterval time.Duration

	// Logger hears of each change of state, and never of a key. It is
	// [slog.Default] unless set.
	Logger *slog.Logger

	// OnDecision, if set, hears each decision of [Limiter.Allow], [Limiter.Wait] and
	// [Limiter.Reserve], for logs and traces. A request that [FailRefuse] refuses comes as a
	// degraded denial with no policy. It runs on the caller's goroutine, so a hook that is
	// slow or panics harms only its own request.
	OnDecision func(ctx context.Context, r Request, d Decision)
}

func (c Config) withDefaults() Config {
	c.FailureMode = cmp.Or(c.FailureMode, FailLocal)
	c.Timeout = cmp.Or(c.Timeout, 500*time.Millisecond)
	c.SweepInterval = cmp.Or(c.SweepInterval, 30*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.Policies = slices.Clone(c.Policies)
	if len(c.Policies) == 0 {
		c.Policies = []Policy{{Name: DefaultPolicy, Limit: 600, Window: time.Minute}}
	}
	for i := range c.Policies {
		c.Policies[i].FailureMode = cmp.Or(c.Policies[i].FailureMode, c.FailureMode)
	}
	return c
}

func (c Config) validate() error {
	switch {
	case c.Namespace != "" && !policyName.MatchString(c.Namespace):
		return fmt.Errorf("pglimit: Config.Namespace is %q, must be empty or %s", c.Namespace, nameRule)
	case c.FailureMode > FailRefuse:
		return fmt.Errorf("pglimit: Config.FailureMode is %d, must be FailLocal, FailAdmit or FailRefuse", c.FailureMode)
	case c.Timeout < minTimeout || c.Timeout > maxTimeout:
		return fmt.Errorf("pglimit: Config.Timeout is %v, must be from %v to %v", c.Timeout, minTimeout, maxTimeout)
	case c.Linger < 0 || c.Linger > c.Timeout/2:
		return fmt.Errorf("pglimit: Config.Linger is %v, must be from 0 to half of Timeout, %v", c.Linger, c.Timeout/2)
	case c.SweepInterval > 0 && c.SweepInterval < 10*time.Millisecond:
		return fmt.Errorf("pglimit: Config.SweepInterval is %v, must be at least 10ms, or negative for none", c.SweepInterval)
	case len(c.Policies) > maxPolicies:
		return fmt.Errorf("pglimit: Config.Policies has %d policies, must have at most %d", len(c.Policies), maxPolicies)
	}
	seen := make(map[string]bool, len(c.Policies))
	for i, p := range c.Policies {
		if err := p.validate(); err != nil {
			return fmt.Errorf("pglimit: Config.Policies[%d] (%q): %w", i, p.Name, err)
		}
		if seen[p.Name] {
			return fmt.Errorf("pglimit: Config.Policies[%d]: field Name is %q, must differ from every other policy's", i, p.Name)
		}
		seen[p.Name] = true
	}
	return nil
}
