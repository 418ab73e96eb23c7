package pgutil_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pglimit/pglimit/internal/pgutil"
)

// repeat runs step under a until the test ends. The function that it returns
// gives the times at which step has been called, counted from now.
func repeat(t *testing.T, a *pgutil.Activity, interval time.Duration, step func() bool) func() []time.Duration {
	var mu sync.Mutex
	var calls []time.Duration
	start := time.Now()
	go a.Repeat(t.Context(), interval, func(context.Context) bool {
		mu.Lock()
		calls = append(calls, time.Since(start))
		mu.Unlock()
		return step()
	})
	return func() []time.Duration {
		synctest.Wait()
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(calls)
	}
}

func finished() bool { return false }

func TestRepeatKeepsAJitteredIntervalWhileThereAreRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := pgutil.NewActivity(pgutil.IdleAfter)
		calls := repeat(t, a, 20*time.Second, finished)
		for range 60 {
			time.Sleep(time.Minute)
			a.Touch()
		}
		gaps := map[time.Duration]bool{}
		var last time.Duration
		for _, at := range calls() {
			if gap := at - last; gap < 15*time.Second || gap > 25*time.Second {
				t.Errorf("a gap of %v", gap)
			}
			gaps[at-last], last = true, at
		}
		if len(gaps) < 100 {
			t.Errorf("%d different gaps in an hour", len(gaps))
		}
	})
}

func TestRepeatsStopWhenIdleAndResumeOnARequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := pgutil.NewActivity(pgutil.IdleAfter)
		often, hourly := repeat(t, a, time.Second, finished), repeat(t, a, time.Hour, finished)
		time.Sleep(time.Minute)
		a.Touch()
		time.Sleep(time.Second)
		a.Touch()
		time.Sleep(24 * time.Hour)
		before := often()
		if quiet := before[len(before)-1] - 61*time.Second; (quiet - pgutil.IdleAfter).Abs() > 2*time.Second {
			t.Errorf("the last call came %v after the last request", quiet)
		}
		if got := hourly(); len(got) != 0 {
			t.Errorf("hourly work ran while idle, at %v", got)
		}

		a.Touch()
		time.Sleep(time.Second)
		if len(often()) != len(before)+1 || len(hourly()) != 1 {
			t.Errorf("a second after a request: %v and %v", often()[len(before):], hourly())
		}
	})
}

func TestUnfinishedWorkRestsAndGoesOnWhenIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		work := []time.Duration{time.Second, time.Hour, 2 * time.Second, 0}
		calls := repeat(t, pgutil.NewActivity(pgutil.IdleAfter), time.Minute, func() bool {
			time.Sleep(work[0])
			work = work[1:]
			return len(work) > 0
		})
		time.Sleep(24 * time.Hour)
		at := calls()
		want := []time.Duration{5 * time.Second, time.Hour + time.Minute, 10 * time.Second}
		if len(at) != 4 || !slices.Equal([]time.Duration{at[1] - at[0], at[2] - at[1], at[3] - at[2]}, want) {
			t.Errorf("calls at %v, want gaps of %v", at, want)
		}
	})
}
