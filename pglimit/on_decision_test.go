package pglimit_test

import (
	"context"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

type hookKey struct{}

// hooked returns a context whose request makes OnDecision call hook.
func hooked(t *testing.T, hook func()) context.Context {
	return context.WithValue(t.Context(), hookKey{}, hook)
}

func startHooked(t *testing.T, policies ...pglimit.Policy) *frozen {
	t.Helper()
	db := testdb.New(t)
	clock := db.FreezeClock(t, noon)
	return &frozen{startWith(t, db, pglimit.Config{
		Policies: policies, Timeout: 30 * time.Second,
		OnDecision: func(ctx context.Context, _ pglimit.Request, _ pglimit.Decision) {
			if hook, ok := ctx.Value(hookKey{}).(func()); ok {
				hook()
			}
		},
	}), t, db, clock}
}

func TestASlowHookHoldsUpOnlyItsOwnRequest(t *testing.T) {
	t.Parallel()
	f := startHooked(t, perMinute(3))
	stuck := make(chan struct{})
	slow := hooked(t, func() { stuck <- struct{}{}; <-t.Context().Done() })

	go func() { _, _ = f.Allow(slow, costing(1)) }()
	<-stuck
	equal(t, "admitted meanwhile", admitted(t, f.Limiter, 3, costing(1)), 2)

	// One waiter's hook hears that it is admitted, and another's that it has given up.
	f.waitInLine(slow, costing(1))
	hurried, cancel := context.WithTimeout(slow, 30*time.Second)
	defer cancel()
	go func() { _, _ = f.Wait(hurried, costing(1)) }()
	<-stuck
	patient, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	last := f.waitInLine(patient, costing(1))
	f.advance(time.Minute)
	<-stuck
	eventually(t, "the last waiter is admitted", func() bool { return len(last) == 1 })
}

func TestAPanickingHookLeaksNoPlaceAndBlocksNoLine(t *testing.T) {
	t.Parallel()
	f := startHooked(t, perMinute(2), atATime("exports", 1))
	ctx := hooked(t, func() { panic("bug") })
	panics := func(call func()) {
		defer func() { equal(t, "the panic", recover(), "bug") }()
		call()
	}

	panics(func() { _, _ = f.Reserve(ctx, pglimit.Request{Key: "k", Policies: []string{"default", "exports"}}) })
	equal(t, "used", f.used(), "")
	equal(t, "InProgress", f.Stats().Policies[1].InProgress, 0)

	panics(func() { _, _ = f.Allow(ctx, costing(2)) })
	done := make(chan struct{})
	go func() {
		defer close(done)
		panics(func() { _, _ = f.Wait(ctx, costing(1)) })
	}()
	eventually(t, "the call is in line", func() bool { return f.Stats().Waiting == 1 })
	next := f.waitInLine(t.Context(), costing(1))
	f.advance(time.Minute)
	testdb.Require(t, (<-next).err)
	<-done
}
