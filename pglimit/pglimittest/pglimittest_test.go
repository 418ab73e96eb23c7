package pglimittest_test

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/pglimit"
	"github.com/pglimit/pglimit/pglimit/pglimittest"
)

func TestDocsShowTestedCode(t *testing.T) {
	doctest.GoBlocksAreTested(t, "docs/testing.md", "pglimit/pglimittest")
}

func TestAClientIsLimited(t *testing.T) {
	lim, db := pglimittest.New(t, pglimit.Config{
		Policies:    []pglimit.Policy{{Name: "default", Limit: 1, Window: time.Minute}},
		FailureMode: pglimit.FailRefuse,
	})
	mw, err := httpmw.New(lim, httpmw.Config{
		Identify: func(*http.Request) (httpmw.Caller, error) { return httpmw.Caller{Key: "key_123"}, nil },
	})
	if err != nil {
		t.Fatal(err)
	}
	handler := mw.Handler(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	expect := func(status int) {
		t.Helper()
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
		if w.Code != status {
			t.Errorf("got %d, want %d", w.Code, status)
		}
	}

	expect(http.StatusOK)
	expect(http.StatusTooManyRequests)
	db.Advance(time.Minute)
	expect(http.StatusOK)
	db.SetDown(true)
	expect(http.StatusServiceUnavailable)
	db.Block(pglimittest.Key("key_123"))
	expect(http.StatusForbidden)
}

func TestAClientIsLimitedUnderSynctest(t *testing.T) { synctest.Test(t, TestAClientIsLimited) }

var request = pglimit.Request{Key: "k"}

func onePerMinute(t *testing.T, algorithm pglimit.Algorithm, mode pglimit.FailureMode) (*pglimit.Limiter, *pglimittest.DB) {
	return pglimittest.New(t, pglimit.Config{
		Policies: []pglimit.Policy{{Name: "default", Limit: 1, Window: time.Minute, Algorithm: algorithm, FailureMode: mode}},
	})
}

func expectAllowed(t *testing.T, lim *pglimit.Limiter, want bool) pglimit.Decision {
	t.Helper()
	res, err := lim.Reserve(t.Context(), request)
	if err != nil {
		t.Fatal(err)
	}
	if res.Allowed != want || res.Degraded {
		t.Errorf("got %+v, want an exact decision with Allowed %t", res.Decision, want)
	}
	return res.Decision
}

func TestSetTimeMovesTheClockBothWays(t *testing.T) {
	lim, db := onePerMinute(t, pglimit.Fixed, pglimit.FailLocal)
	noon := time.Date(2030, time.March, 4, 12, 0, 0, 0, time.UTC)
	for _, step := range []struct {
		at      time.Time
		allowed bool
	}{{noon, true}, {noon.Add(time.Minute), true}, {noon.Add(-time.Hour), false}} {
		db.SetTime(step.at)
		if d := expectAllowed(t, lim, step.allowed); !db.Now().Equal(step.at) || !d.Reset.Equal(step.at.Add(time.Minute)) {
			t.Errorf("set to %v, the clock shows %v and the window ends at %v", step.at, db.Now(), d.Reset)
		}
	}
}

func TestSetDownFollowsTheFailureMode(t *testing.T) {
	for mode, want := range map[pglimit.FailureMode]struct {
		allowed bool
		err     error
	}{pglimit.FailLocal: {}, pglimit.FailAdmit: {allowed: true}, pglimit.FailRefuse: {err: pglimit.ErrUnavailable}} {
		lim, db := onePerMinute(t, pglimit.Fixed, mode)
		expectAllowed(t, lim, true)
		db.SetDown(true)
		if d, err := lim.Allow(t.Context(), request); d.Allowed != want.allowed || !d.Degraded || !errors.Is(err, want.err) {
			t.Errorf("mode %d: got %+v and error %v, want %+v", mode, d, err, want)
		}
		db.SetDown(false)
		expectAllowed(t, lim, false)
	}
}

func TestAdvanceWakesAWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lim, db := onePerMinute(t, pglimit.TokenBucket, pglimit.FailLocal)
		expectAllowed(t, lim, true)
		done := make(chan error, 1)
		go func() {
			_, err := lim.Wait(t.Context(), request)
			done <- err
		}()
		for _, step := range []time.Duration{time.Minute - time.Microsecond, time.Microsecond} {
			if synctest.Wait(); len(done) > 0 {
				t.Fatal("Wait returned early")
			}
			db.Advance(step)
		}
		if err := <-done; err != nil {
			t.Fatal(err)
		}
		expectAllowed(t, lim, false)
	})
}

func TestPlacesAreKeptAcrossAdvance(t *testing.T) {
	lim, db := onePerMinute(t, pglimit.Concurrent, pglimit.FailLocal)
	res, err := lim.Reserve(t.Context(), request)
	if err != nil {
		t.Fatal(err)
	}
	for _, step := range []time.Duration{time.Second, time.Minute, 24 * time.Hour} {
		db.Advance(step)
		expectAllowed(t, lim, false)
	}
	if err := res.Cancel(t.Context()); err != nil {
		t.Fatal(err)
	}
	expectAllowed(t, lim, true)
}

func TestAQuotaKeepsWhatAnOutageAdmitted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lim, db := pglimittest.New(t, pglimit.Config{
			Policies: []pglimit.Policy{{Name: "default", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: 2}},
		})
		expectAllowed(t, lim, true)
		db.SetDown(true)
		for _, want := range []bool{true, false} {
			if d, err := lim.Allow(t.Context(), request); err != nil || d.Allowed != want || !d.Degraded {
				t.Errorf("got %+v and error %v, want a degraded decision with Allowed %t", d, err, want)
			}
		}
		db.SetDown(false)
		db.Advance(expectAllowed(t, lim, false).RetryAfter)
		if d := expectAllowed(t, lim, true); d.Window != 29*24*time.Hour || d.Remaining != 1 {
			t.Errorf("February 2000 starts with %+v", d)
		}
	})
}

func TestLimitsAndBlocksFollowTheirSubjects(t *testing.T) {
	lim, db := pglimittest.New(t, pglimit.Config{Namespace: "billing"})
	key := strings.Repeat("long", 100)
	expect := func(limit int, blocked bool) {
		t.Helper()
		for _, down := range []bool{false, true} {
			db.SetDown(down)
			d, err := lim.Allow(t.Context(), pglimit.Request{Key: key, Workspace: "acme", Plan: "pro"})
			if err != nil || d.Limit != limit || d.Blocked != blocked {
				t.Errorf("down is %t: got %+v, %v, want the limit %d, and blocked to be %t", down, d, err, limit, blocked)
			}
		}
	}
	for i, s := range []pglimittest.Subject{pglimittest.Plan("pro"), pglimittest.Workspace("acme"), pglimittest.Key(key)} {
		db.SetLimit(s, "default", 100+i)
		expect(100+i, false)
	}
	db.Block(pglimittest.Workspace("acme"))
	expect(0, true)
	db.Unblock(pglimittest.Workspace("acme"))
	db.ClearLimit(pglimittest.Key(key), "default")
	expect(101, false)
}

// A recorder keeps the failures of a test.
type recorder struct {
	testing.TB
	failures string
}

func (r *recorder) Errorf(format string, args ...any) { r.failures += fmt.Sprintf(format, args...) }

func TestAWrongEditFailsTheTest(t *testing.T) {
	r := &recorder{TB: t}
	_, db := pglimittest.New(r, pglimit.Config{Policies: []pglimit.Policy{{Name: "shared", Limit: 1, Window: time.Minute, Per: pglimit.PerWorkspace}}})
	for want, edit := range map[string]func(){
		`no policy "typo"`:        func() { db.SetLimit(pglimittest.Plan("pro"), "typo", 1) },
		"the policy is empty":     func() { db.SetLimit(pglimittest.Key("a"), "", 1) },
		"the limit is -1":         func() { db.SetLimit(pglimittest.Plan("pro"), "shared", -1) },
		"counts whole workspaces": func() { db.SetLimit(pglimittest.Key("a"), "shared", 1) },
		"name is empty":           func() { db.Block(pglimittest.Key("")) },
	} {
		r.failures = ""
		if edit(); !strings.Contains(r.failures, want) {
			t.Errorf("the test failed with %q, want %q", r.failures, want)
		}
	}
}
