package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/pglimit"
)

const banner = `pglimit demo, profile %[1]s, serving on %[2]s

Open that address in a browser, or try:

  curl -i %[2]s%[3]s -H 'X-API-Key: %[4]s'

Look at the counters, or change a limit:

  %[5]s

Ctrl-C stops it.
`

// serve runs the API until ctx ends.
func serve(ctx context.Context, opts options, listener net.Listener, databaseURL string) error {
	pool, err := connect(ctx, databaseURL)
	if err != nil {
		return err
	}
	defer pool.Close()

	signingKey, err := migrate(ctx, pool)
	if err != nil {
		return err
	}

	limiter, err := pglimit.New(ctx, pool, pglimit.Config{Policies: opts.profile.policies, Timeout: opts.timeout})
	if err != nil {
		return err
	}
	defer limiter.Close()

	// A plan can name only policies that the limiter has declared.
	if opts.profile.hasPlans() {
		if err := runAlone(ctx, pool, opts.profile.plansSQL); err != nil {
			return fmt.Errorf("write the plans: %w", err)
		}
	}

	keys, err := idempotency.New(ctx, pool, idempotency.Config{
		Scope:           func(r *http.Request) string { return accountOf(r).workspace },
		MaxRequestBytes: maxBodyBytes,
	})
	if err != nil {
		return err
	}
	defer keys.Close()

	s := service{profile: opts.profile, pool: pool, authority: authority{signingKey}, limiter: limiter, keys: keys}
	handler, err := s.routes()
	if err != nil {
		return err
	}
	secret, err := s.authority.newSecret(sample)
	if err != nil {
		return err
	}
	fmt.Printf(banner, opts.profile.name, urlOf(listener), listCall.Path, secret, opts.psql)
	return serveUntilDone(ctx, listener, handler)
}

// serveUntilDone lets the requests in flight finish once ctx ends.
func serveUntilDone(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := &http.Server{Handler: handler, ReadTimeout: requestTimeout, IdleTimeout: time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}

	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
	defer cancel()
	if err := server.Shutdown(grace); err != nil {
		slog.Warn("cutting off unfinished requests", "after", requestTimeout)
		return server.Close()
	}
	return nil
}

// urlOf returns a URL that reaches the listener from this machine.
func urlOf(listener net.Listener) string {
	if addr, ok := listener.Addr().(*net.TCPAddr); ok && addr.IP.IsUnspecified() {
		return fmt.Sprintf("http://localhost:%d", addr.Port)
	}
	return "http://" + listener.Addr().String()
}
