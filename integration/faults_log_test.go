package integration_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const (
	outageBegins = `level=WARN msg="pglimit: the database is failing; requests are decided by their failure mode"`
	outageEnds   = `level=INFO msg="pglimit: counting exactly again"`
)

// A stateLog keeps the lines of a text handler, without their times.
type stateLog struct {
	mu    sync.Mutex
	lines []string
}

func (l *stateLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_, untimed, _ := strings.Cut(string(line), " ")
	l.lines = append(l.lines, untimed)
	return len(line), nil
}

func (l *stateLog) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func (l *stateLog) read() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.lines)
}

// require checks that the log holds just these lines of the manual, and no key.
func (l *stateLog) require(t *testing.T, want ...string) {
	t.Helper()
	awaitCondition(t, faultPatience, "the log", func() bool { return len(l.read()) >= len(want) })
	got := l.read()
	if !slices.EqualFunc(got, want, strings.HasPrefix) || strings.Contains(fmt.Sprint(got), "caller_") {
		t.Fatalf("the log is\n%swant\n%s", strings.Join(got, ""), strings.Join(want, "\n"))
	}
	for _, line := range want {
		if !slices.ContainsFunc(doctest.Blocks(t, operationsPage, "text"), func(b doctest.Block) bool { return strings.Contains(b.Code, line) }) {
			t.Errorf("%s does not show the line %s", operationsPage, line)
		}
	}
}

func TestLogReportsEachOutageOnce(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	proxy := startFaultProxy(t, db)
	var log stateLog
	lim := startPatientLimiters(t, 1, testdb.Connect(t, proxy.url), pglimit.Config{Logger: log.logger(), SweepInterval: -1})[0]
	traffic := startSteadyTraffic(t, lim)

	var want []string
	for range 2 {
		proxy.Stop()
		failures := lim.Stats().Failures
		awaitCondition(t, faultPatience, "several failed probes", func() bool { return lim.Stats().Failures > failures+5 })
		want = append(want, outageBegins)
		log.require(t, want...)
		if !lim.Stats().BreakerOpen {
			t.Error("Stats does not show the outage")
		}

		proxy.open(t)
		awaitCondition(t, faultPatience, "exact counting", func() bool { return traffic.tally().exactInARow >= 50 })
		want = append(want, outageEnds)
		log.require(t, want...)
	}

	tally := traffic.stop()
	stats := lim.Stats()
	ample := stats.Policies[2]
	if stats.BreakerOpen || ample.Exact.Admitted != uint64(tally.exact) || ample.Degraded.Admitted != uint64(tally.degraded) {
		t.Errorf("Stats has %+v and BreakerOpen %v, want %d exact, %d degraded and false", ample, stats.BreakerOpen, tally.exact, tally.degraded)
	}
	lim.Close()
	log.require(t, want...)
}

// The server answers and takes connections, but can write no counter.
func TestLogReportsAFullDiskOnce(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	var log stateLog
	lim := startFaultLimiter(t, db.Pool, pglimit.Config{Logger: log.logger(), SweepInterval: -1})
	db.Exec(t, `
		CREATE FUNCTION public.disk_full() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
		CREATE TRIGGER disk_full BEFORE INSERT ON pglimit.counters FOR EACH ROW EXECUTE FUNCTION public.disk_full()`)
	startSteadyTraffic(t, lim)
	log.require(t, outageBegins)
	time.Sleep(leastOutage)
	log.require(t, outageBegins)

	db.Exec(t, "DROP TRIGGER disk_full ON pglimit.counters")
	awaitExactDecision(t, lim.Allow, pglimit.Request{Key: "late"})
	log.require(t, outageBegins, outageEnds)
}

func TestLogReportsAHeldCounterOnce(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	var log stateLog
	lim := startFaultLimiter(t, db.Pool, pglimit.Config{Logger: log.logger(), Timeout: 2 * time.Second})
	req := pglimit.Request{Key: "caller_1"}
	awaitExactDecision(t, lim.Allow, req)
	holdTransaction(t, db.URL, "SELECT FROM pglimit.counters FOR UPDATE")

	var wg sync.WaitGroup
	for range 10 {
		wg.Go(func() {
			if d, err := lim.Allow(context.Background(), req); err != nil || !d.Degraded {
				t.Errorf("got %+v and error %v, want a degraded decision", d, err)
			}
		})
	}
	wg.Wait()
	log.require(t, `level=WARN msg="pglimit: an open transaction holds a counter; its requests are decided by their failure mode"`)
}

func TestLogReportsAFailingSweepOnce(t *testing.T) {
	t.Parallel()
	const failing = `level=WARN msg="pglimit: sweeping is failing"`
	db := testdb.New(t)
	var log stateLog
	tx := holdTransaction(t, db.URL, "LOCK TABLE pglimit.denials")
	startPatientLimiters(t, 1, db.Pool, pglimit.Config{Logger: log.logger(), SweepInterval: 10 * time.Millisecond})
	log.require(t, failing)
	time.Sleep(500 * time.Millisecond) // Several more sweeps fail.
	log.require(t, failing)
	requireFaultStep(t, tx.Rollback(t.Context()))
	log.require(t, failing, `level=INFO msg="pglimit: sweeping works again"`)
}

// A stuckWriter takes no line until it is released.
type stuckWriter struct {
	reached  atomic.Bool
	released chan struct{}
}

func (w *stuckWriter) Write(line []byte) (int, error) {
	w.reached.Store(true)
	<-w.released
	return len(line), nil
}

func TestLogHandlerThatBlocksHoldsUpNoRequest(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	proxy, stuck := startFaultProxy(t, db), &stuckWriter{released: make(chan struct{})}
	defer close(stuck.released)
	lim := startFaultLimiter(t, testdb.Connect(t, proxy.url), pglimit.Config{Logger: slog.New(slog.NewTextHandler(stuck, nil)), Timeout: 3 * time.Second})
	held := pglimit.Request{Key: "held"}
	awaitExactDecision(t, lim.Allow, held)
	holdTransaction(t, db.URL, "SELECT FROM pglimit.counters FOR UPDATE")
	awaitCondition(t, faultPatience, "a line about the held counter", func() bool {
		_, err := lim.Allow(t.Context(), held)
		return err == nil && stuck.reached.Load()
	})
	requireExactRace(t, []*pglimit.Limiter{lim}, pglimit.Request{Key: "free"}, 2*faultLimit, faultLimit)

	proxy.Stop()
	expectLocalAdmissions(t, lim, pglimit.Request{Key: "local"}, faultLimit)
	proxy.open(t)
	awaitExactDecision(t, lim.Allow, pglimit.Request{Key: "late"})
	lim.Close()
}
