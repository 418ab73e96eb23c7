package pglimit_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

//nolint:paralleltest // It looks at all of the process's goroutines.
func TestCloseAnswersEveryCallerAndLeaksNothing(t *testing.T) {
	db := testdb.New(t)
	sessions(t, db)
	before := goleak.IgnoreCurrent()
	limiter := startWith(t, db, pglimit.Config{Timeout: 30 * time.Second, SweepInterval: 10 * time.Millisecond})

	var wg sync.WaitGroup
	for i := range 50 {
		wg.Go(func() {
			for {
				d, err := limiter.Allow(t.Context(), pglimit.Request{Key: fmt.Sprint(i % 10)})
				if err != nil || d.Degraded {
					equal(t, "the end is ErrUnavailable", errors.Is(err, pglimit.ErrUnavailable), true)
					return
				}
			}
		})
	}
	eventually(t, "some were decided", func() bool { return limiter.Stats().BatchSize.Count > 20 })
	if n := sessions(t, db); n < 1 || n > 4 {
		t.Errorf("the limiter has %d sessions", n)
	}
	limiter.Close()
	limiter.Close()
	wg.Wait()

	goleak.VerifyNone(t, before)
	eventually(t, "its sessions have ended", func() bool { return sessions(t, db) == 0 })
	equal(t, "counted", testdb.Value[uint64](t, db.Pool, "SELECT sum(used)::bigint FROM pglimit.usage"),
		limiter.Stats().Policies[0].Exact.Admitted)
}

func TestTheSweeperKeepsWhatIsLive(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	db.FreezeClock(t, noon)
	db.Exec(t, `INSERT INTO pglimit.counters (key, meter, span, max_requests, window_start, newest_at, count)
		SELECT 'old' || n, 'default/key/fixed/60/', '60 s', 10, $1, $1, 1
		FROM generate_series(1, 10000) n`, noon.Add(-2*time.Minute))
	db.Exec(t, `INSERT INTO pglimit.denials
		SELECT $1::timestamptz - n * interval '1 minute', 'k', '', 'default', false, 1 FROM generate_series(0, 2500) n`,
		noon.Add(-14*24*time.Hour))
	limiter := startWith(t, db, pglimit.Config{
		Timeout: 30 * time.Second, SweepInterval: 10 * time.Millisecond, Policies: []pglimit.Policy{perMinute(1_000_000)},
	})

	rounds := 0
	eventually(t, "only live rows remain", func() bool {
		rounds++
		race(t, []*pglimit.Limiter{limiter}, 10, func(i int) pglimit.Request { return pglimit.Request{Key: fmt.Sprint(i)} })
		return testdb.Value[bool](t, db.Pool, "SELECT (SELECT count(*) FROM pglimit.counters) = 10 AND count(*) = 1 FROM pglimit.denials")
	})
	equal(t, "intact counters", testdb.Value[int](t, db.Pool, "SELECT count(*) FROM pglimit.usage WHERE used = $1", rounds), 10)
}

func TestLingerSharesTransactions(t *testing.T) {
	t.Parallel()
	limiter := startWith(t, testdb.New(t), pglimit.Config{Timeout: 30 * time.Second, Linger: time.Second})
	var wg sync.WaitGroup
	for range 10 {
		wg.Go(func() { allow(t, limiter, pglimit.Request{Key: "k"}) })
		time.Sleep(5 * time.Millisecond)
	}
	wg.Wait()

	stats := limiter.Stats()
	equal(t, "requests in batches", stats.BatchSize.Sum, 10)
	equal(t, "timed decisions", stats.Latency.Count, 10)
	if stats.BatchSize.Count > 2 {
		t.Errorf("10 requests took %d calls", stats.BatchSize.Count)
	}
}
