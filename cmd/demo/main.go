// Demo is a small API behind pglimit, with a live page that shows its limits.
//
//	go run ./cmd/demo [-addr 127.0.0.1:8080] [-profile flat|tiered|metered] [-timeout 500ms]
//
// It uses the database at DATABASE_URL, or when that is empty a throwaway
// PostgreSQL, which it deletes on exit.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/pglimit/pglimit/internal/devdb"
)

type options struct {
	addr    string
	profile profile
	timeout time.Duration
	psql    string // the command that opens the database
}

func main() {
	// Signals stay caught to the end, so that a second Ctrl-C cannot cut the
	// clean-up short.
	ctx, _ := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, parseFlags())
	interrupted := ctx.Err() != nil && errors.Is(err, context.Canceled)
	if err != nil && !interrupted {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func parseFlags() options {
	opts := options{profile: flat()}
	flag.StringVar(&opts.addr, "addr", "127.0.0.1:8080", "`host:port` to listen on; port 0 picks a free one")
	flag.DurationVar(&opts.timeout, "timeout", 500*time.Millisecond, "longest wait of a decision for the database")
	flag.StringVar(&opts.psql, "psql", "", "`command` to print for opening the database, where plain psql cannot reach it")
	flag.Func("profile", "`name` of the limits: flat, tiered or metered (default flat)", func(name string) (err error) {
		opts.profile, err = profileNamed(name)
		return err
	})
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "unexpected argument %q\n", flag.Arg(0))
		flag.Usage()
		os.Exit(2)
	}
	return opts
}

func run(ctx context.Context, opts options) (err error) {
	// A port that is taken shows before the wait for a database.
	listener, err := net.Listen("tcp", opts.addr)
	if err != nil {
		return fmt.Errorf("%w; choose another address with -addr", err)
	}
	defer listener.Close()

	if url := strings.TrimSpace(os.Getenv("DATABASE_URL")); url != "" {
		// The user's URL may hold a real password, and is never printed.
		opts.psql = cmp.Or(opts.psql, `psql "$DATABASE_URL"`)
		return serve(ctx, opts, listener, url)
	}
	fmt.Println("DATABASE_URL is not set: starting a throwaway PostgreSQL.")
	db, err := devdb.Start(ctx, devdb.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	opts.psql = cmp.Or(opts.psql, "psql '"+db.URL()+"'")
	return serve(ctx, opts, listener, db.URL())
}
