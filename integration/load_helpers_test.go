package integration_test

import (
	"context"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// A fleet is many instances on one database, with the log that they share.
type fleet struct {
	limiters []*pglimit.Limiter
	log      stateLog
}

// startFleet starts n instances that are delay away from the database. With -long they have the
// default timeout, which needs an idle machine. Otherwise they are patient.
func startFleet(t *testing.T, db *testdb.DB, n int, delay time.Duration, policies ...pglimit.Policy) *fleet {
	t.Helper()
	config, err := pgxpool.ParseConfig(db.URL)
	requireFaultStep(t, err)
	if dial := config.ConnConfig.DialFunc; delay > 0 {
		config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			return distantConn{conn, delay}, err
		}
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	requireFaultStep(t, err)
	t.Cleanup(pool.Close)

	f := new(fleet)
	cfg := pglimit.Config{Policies: policies, Logger: f.log.logger()}
	if !*long {
		cfg.Timeout = faultPatience
	}
	for range n {
		f.limiters = append(f.limiters, startFaultLimiter(t, pool, cfg))
	}
	return f
}

type distantConn struct {
	net.Conn
	delay time.Duration
}

func (c distantConn) Write(p []byte) (int, error) {
	time.Sleep(c.delay)
	return c.Conn.Write(p)
}

// A loadTally is what became of some requests.
type loadTally struct {
	mu                 sync.Mutex
	admitted, degraded int
	latencies          []time.Duration
}

func (l *loadTally) send(t *testing.T, lim *pglimit.Limiter, r pglimit.Request) {
	began := time.Now()
	d, err := lim.Allow(context.Background(), r)
	took := time.Since(began)
	if err != nil {
		t.Error(err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.latencies = append(l.latencies, took)
	if d.Allowed {
		l.admitted++
	}
	if d.Degraded {
		l.degraded++
	}
}

func (l *loadTally) quantile(q float64) time.Duration {
	slices.Sort(l.latencies)
	return l.latencies[int(q*float64(len(l.latencies)-1))].Round(10 * time.Microsecond)
}

func (l *loadTally) require(t *testing.T, what string, admitted int) {
	t.Helper()
	t.Logf("%s: %d of %d admitted, %d degraded; p50 %v, p99 %v, longest %v",
		what, l.admitted, len(l.latencies), l.degraded, l.quantile(0.5), l.quantile(0.99), l.quantile(1))
	if l.admitted != admitted || l.degraded > 0 {
		t.Errorf("want %d admitted and none degraded", admitted)
	}
}

// atRate sends n requests through the instances in turn. Each starts when it is due, however slow the earlier ones are.
func (f *fleet) atRate(t *testing.T, n, perSecond int, request func(i int) pglimit.Request) *loadTally {
	var tally loadTally
	var wg sync.WaitGroup
	began := time.Now()
	for i := range n {
		time.Sleep(time.Until(began.Add(time.Duration(i) * time.Second / time.Duration(perSecond))))
		wg.Go(func() { tally.send(t, f.limiters[i%len(f.limiters)], request(i)) })
	}
	wg.Wait()
	return &tally
}

// fromCallers has each caller send its share of n requests, one after another.
func (f *fleet) fromCallers(t *testing.T, n, callers int, request func(i int) pglimit.Request) *loadTally {
	var tally loadTally
	var wg sync.WaitGroup
	for caller := range callers {
		wg.Go(func() {
			for i := caller; i < n; i += callers {
				tally.send(t, f.limiters[caller%len(f.limiters)], request(i))
			}
		})
	}
	wg.Wait()
	return &tally
}

func (f *fleet) requireSilence(t *testing.T) {
	t.Helper()
	if lines := f.log.read(); len(lines) > 0 {
		t.Errorf("the log has %d lines, such as %s", len(lines), lines[0])
	}
}

// sized picks the size of a load: that of the docs' figures with -long, or else a small one.
func sized(small, full int) int {
	if *long {
		return full
	}
	return small
}
