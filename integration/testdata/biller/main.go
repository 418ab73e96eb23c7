// Biller spends from two quotas as fast as it can until its input ends. It then closes its
// limiter, and prints for each quota how many requests the database admitted, how many were
// admitted in memory, and how many were abandoned by their callers.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pglimit/pglimit/pglimit"
)

var (
	callers  = flag.Int("callers", 1, "callers for each quota")
	patience = flag.Duration("patience", 0, "if set, every other caller leaves after a random part of this")
)

type tally struct{ exact, degraded, abandoned atomic.Int64 }

func main() {
	flag.Parse()
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	policies := []pglimit.Policy{
		{Name: "refuse", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: pglimit.MaxLimit, FailureMode: pglimit.FailRefuse},
		{Name: "local", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: pglimit.MaxLimit},
	}
	lim, err := pglimit.New(ctx, pool, pglimit.Config{Policies: policies, Timeout: 30 * time.Second})
	if err != nil {
		return err
	}

	var stopping atomic.Bool
	var group errgroup.Group
	tallies := make([]tally, len(policies))
	for n := range *callers * len(policies) {
		policy := n % len(policies)
		group.Go(func() (err error) {
			for err == nil && !stopping.Load() {
				err = tallies[policy].send(ctx, lim, policies[policy].Name)
			}
			return err
		})
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	stopping.Store(true)
	err = errors.Join(err, group.Wait())
	lim.Close()
	for i := range tallies {
		fmt.Println(policies[i].Name, tallies[i].exact.Load(), tallies[i].degraded.Load(), tallies[i].abandoned.Load())
	}
	return err
}

func (t *tally) send(ctx context.Context, lim *pglimit.Limiter, policy string) error {
	if *patience > 0 && rand.N(2) == 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, rand.N(*patience))
		defer cancel()
	}
	d, err := lim.Allow(ctx, pglimit.Request{Key: fmt.Sprint("key_", rand.N(20)), Workspace: "acme", Policies: []string{policy}})
	switch {
	case d.Degraded:
		if d.Allowed {
			t.degraded.Add(1)
		}
		time.Sleep(time.Millisecond) // The database needs the processor to recover.
	case errors.Is(err, context.DeadlineExceeded):
		t.abandoned.Add(1)
	case err != nil:
		return err
	case d.Allowed:
		t.exact.Add(1)
	}
	return nil
}
