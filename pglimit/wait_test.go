package pglimit_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/fakeclock"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

type waited struct {
	pglimit.Decision
	err error
}

// waitInLine calls Wait in the background, and returns once the call is in line.
func (f *frozen) waitInLine(ctx context.Context, r pglimit.Request) <-chan waited {
	f.t.Helper()
	before, result := f.Stats().Waiting, make(chan waited, 1)
	go func() {
		d, err := f.Wait(ctx, r)
		result <- waited{d, err}
	}()
	eventually(f.t, "the call is in line", func() bool { return f.Stats().Waiting > before })
	return result
}

func TestWaitIsFirstComeFirstServed(t *testing.T) {
	t.Parallel()
	f := freeze(t, perMinute(10))
	f.reserve(costing(9))
	var line []<-chan waited
	for _, cost := range []int{4, 1, 3, 1} { // A cost of 1 would fit now.
		line = append(line, f.waitInLine(t.Context(), costing(cost)))
	}
	d, err := f.Wait(t.Context(), pglimit.Request{Key: "another"})
	equal(t, "another key is admitted", err == nil && d.Allowed, true)

	f.advance(time.Minute)
	for i, want := range []int{6, 5, 2, 1} {
		got := <-line[i]
		testdb.Require(t, got.err)
		equal(t, "Remaining", got.Remaining, want)
	}
	stats := f.Stats()
	equal(t, "outcomes", stats.Policies[0].Exact, pglimit.Outcomes{Admitted: 6})
	equal(t, "Waiting", stats.Waiting, 0)
}

func TestAThousandWaitersCostTheDatabaseWhatOneDoes(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	db.FreezeClock(t, noon)
	askedIn5s := func(key string, waiters int) int {
		var local fakeclock.Clock
		limiter, err := pglimit.New(core.WithEnvironment(t.Context(), core.Environment{Clock: &local}), db.Pool, pglimit.Config{
			Policies: []pglimit.Policy{perMinute(1)}, Timeout: time.Minute, SweepInterval: -1, Logger: slog.New(slog.DiscardHandler),
		})
		testdb.Require(t, err)
		defer limiter.Close()
		asked := func() int { return int(limiter.Stats().BatchSize.Sum) }
		r := pglimit.Request{Key: key}
		allow(t, limiter, r)
		(&frozen{Limiter: limiter, t: t}).waitInLine(t.Context(), r)
		before := asked()
		for range waiters - 1 {
			go func() { _, _ = limiter.Wait(t.Context(), r) }()
		}
		eventually(t, "all are in line", func() bool { return limiter.Stats().Waiting == waiters })
		for range 10 {
			local.Advance(500 * time.Millisecond)
			time.Sleep(20 * time.Millisecond)
		}
		eventually(t, "the first has asked again", func() bool { local.Advance(time.Millisecond); return asked() > before })
		return asked() - before
	}
	// A busy machine can only make it ask less often.
	for key, waiters := range map[string]int{"one": 1, "many": 1000} {
		if asked := askedIn5s(key, waiters); asked > 10 {
			t.Errorf("%d waiters asked the database %d times in 5 s, want at most 10", waiters, asked)
		}
	}
}

func TestWaitFailsAtOnceIfWaitingCannotHelp(t *testing.T) {
	t.Parallel()
	f := freeze(t, hourly(bucket(1, 2)))
	f.reserve(costing(2))
	within := func(d time.Duration) context.Context {
		ctx, cancel := context.WithTimeout(t.Context(), d)
		t.Cleanup(cancel)
		return ctx
	}
	fails := func(ctx context.Context, cost int, want error) pglimit.Decision {
		t.Helper()
		d, err := f.Wait(ctx, costing(cost))
		if !errors.Is(err, want) || d.Allowed || d.Policy != "default" {
			t.Errorf("Wait = %+v, %v; want %v", d, err, want)
		}
		return d
	}

	equal(t, "NeverFits", fails(t.Context(), 3, pglimit.ErrNeverFits).NeverFits, true)
	equal(t, "the wait", fails(within(50*time.Minute), 1, context.DeadlineExceeded).RetryAfter.Round(time.Minute), time.Hour)

	// Behind a line, those ahead count too.
	for range 4 {
		f.waitInLine(within(24*time.Hour), costing(1))
	}
	fails(t.Context(), 3, pglimit.ErrNeverFits)
	if wait := fails(within(3*time.Hour), 1, context.DeadlineExceeded).RetryAfter; wait < 3*time.Hour || wait > 5*time.Hour {
		t.Errorf("the wait behind four is %v, and is really 5 h", wait)
	}
	f.waitInLine(within(5*time.Hour+time.Minute), costing(1))
	equal(t, "denied", f.Stats().Policies[0].Exact.Denied, 4)
}

func TestWaitHeedsItsDeadlineBehindARequestThatCostsNothing(t *testing.T) {
	t.Parallel()
	f := freeze(t, hourly(perMinute(1)))
	f.reserve(costing(1))
	f.waitInLine(t.Context(), pglimit.Request{Key: "k", Costs: costs{"default": 0}})
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	_, err := f.Wait(ctx, costing(1))
	wantError(t, err, "would pass the deadline")
}

func TestAWaiterWhoLeavesSpendsNothingAndHoldsUpNobody(t *testing.T) {
	t.Parallel()
	f := freeze(t, perMinute(10))
	f.reserve(costing(9))
	ctx, cancel := context.WithCancel(t.Context())
	first, second, third := f.waitInLine(ctx, costing(5)), f.waitInLine(ctx, costing(5)), f.waitInLine(t.Context(), costing(1))
	cancel()
	equal(t, "the first's error", (<-first).err, context.Canceled)
	equal(t, "the second's error", (<-second).err, context.Canceled)
	testdb.Require(t, (<-third).err)
	equal(t, "used", f.used(), "default=10")
}

func TestAWaiterFeelsAnEdit(t *testing.T) {
	t.Parallel()
	f := freeze(t, hourly(perMinute(1)))
	f.reserve(costing(1))
	raised, stopped := f.waitInLine(t.Context(), costing(1)), f.waitInLine(t.Context(), costing(1))
	f.db.Exec(t, "SELECT pglimit.set_limit('k', 2, 'default')")
	equal(t, "the raised limit", (<-raised).Limit, 2)
	f.db.Exec(t, "SELECT pglimit.set_limit('k', 0, 'default')")
	equal(t, "under a limit of 0", errors.Is((<-stopped).err, pglimit.ErrNeverFits), true)
}

func TestCloseEndsWait(t *testing.T) {
	t.Parallel()
	f := freeze(t, perMinute(1))
	f.reserve(costing(1))
	line := []<-chan waited{f.waitInLine(t.Context(), costing(1)), f.waitInLine(t.Context(), costing(1))}
	f.Close()
	for _, result := range line {
		equal(t, "is ErrUnavailable", errors.Is((<-result).err, pglimit.ErrUnavailable), true)
	}
	equal(t, "Waiting", f.Stats().Waiting, 0)
}
