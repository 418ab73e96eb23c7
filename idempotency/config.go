package idempotency

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	minInterval    = 10 * time.Millisecond
	maxTimeout     = time.Hour
	maxBytes       = 64 << 20
	minSecretBytes = 16
)

// Config configures [Keys]. Only Scope is required.
type Config struct {
	// Scope names whom a request's key belongs to, such as the authenticated
	// tenant. Callers in one scope can replay each other's responses, and callers
	// in different scopes never meet. An empty scope is answered with a 500.
	Scope func(*http.Request) string

	// Required answers a write that has no key with a 400.
	Required bool

	// Retention is how long a key is kept from its first request, at least twice
	// Timeout. It is 24 hours unless set.
	Retention time.Duration

	// Timeout ends a handler's context, and bounds how long a dead instance can
	// keep a key in flight. It is from 10 ms to an hour, and 30 s unless set.
	Timeout time.Duration

	// MaxRequestBytes and MaxResponseBytes bound the bodies, which are held in
	// memory. Each is at most 64 MiB, and 1 MiB unless set.
	MaxRequestBytes, MaxResponseBytes int

	// Isolation is the level of the transactions that [Keys.InTx] begins. It is
	// the database's default unless set.
	Isolation pgx.TxIsoLevel

	// Secret joins the client's key in encrypting responses and digesting
	// requests, which then stay private even where keys can be guessed. It is
	// empty or at least 16 bytes, and the same on every instance. After a change,
	// a retry of an earlier request is answered with a 422.
	Secret []byte

	// WriteError writes the answers that this package gives in place of the
	// handler's. Unless set, the body is {"error":{"code":"…","message":"…"}}.
	WriteError func(http.ResponseWriter, *http.Request, Error)

	// SweepInterval is the time between two deletions of expired keys, at least
	// 10 ms. It is a minute unless set. Sweeping pauses three minutes after the
	// last request, so that a serverless database can sleep. A negative value
	// leaves sweeping to other instances; no answer depends on it.
	SweepInterval time.Duration

	// Logger hears of outages and of handlers' faults, and never of a key, a
	// scope or a body. No request waits for it. It is [slog.Default] unless set.
	Logger *slog.Logger
}

func (c Config) withDefaults() Config {
	c.Retention = cmp.Or(c.Retention, 24*time.Hour)
	c.Timeout = cmp.Or(c.Timeout, 30*time.Second)
	c.MaxRequestBytes = cmp.Or(c.MaxRequestBytes, 1<<20)
	c.MaxResponseBytes = cmp.Or(c.MaxResponseBytes, 1<<20)
	c.Secret = slices.Clone(c.Secret)
	c.SweepInterval = cmp.Or(c.SweepInterval, time.Minute)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	if c.WriteError == nil {
		c.WriteError = writeJSONError
	}
	return c
}

func (c Config) validate() error {
	levels := []pgx.TxIsoLevel{"", pgx.ReadUncommitted, pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable}
	switch {
	case c.Scope == nil:
		return errors.New("idempotency: Config.Scope is nil, must return the tenant that a request's key belongs to")
	case c.Timeout < minInterval || c.Timeout > maxTimeout:
		return fmt.Errorf("idempotency: Config.Timeout is %v, must be from %v to %v", c.Timeout, minInterval, maxTimeout)
	case c.Retention < 2*c.Timeout:
		return fmt.Errorf("idempotency: Config.Retention is %v, must be at least twice Timeout, %v", c.Retention, 2*c.Timeout)
	case c.MaxRequestBytes < 0 || c.MaxRequestBytes > maxBytes:
		return fmt.Errorf("idempotency: Config.MaxRequestBytes is %d, must be from 1 to %d", c.MaxRequestBytes, maxBytes)
	case c.MaxResponseBytes < 0 || c.MaxResponseBytes > maxBytes:
		return fmt.Errorf("idempotency: Config.MaxResponseBytes is %d, must be from 1 to %d", c.MaxResponseBytes, maxBytes)
	case !slices.Contains(levels, c.Isolation):
		return fmt.Errorf("idempotency: Config.Isolation is %q, must be one of %q", c.Isolation, levels)
	case len(c.Secret) > 0 && len(c.Secret) < minSecretBytes:
		return fmt.Errorf("idempotency: Config.Secret has %d bytes, must have at least %d", len(c.Secret), minSecretBytes)
	case c.SweepInterval > 0 && c.SweepInterval < minInterval:
		return fmt.Errorf("idempotency: Config.SweepInterval is %v, must be at least %v, or negative for none", c.SweepInterval, minInterval)
	}
	return nil
}
