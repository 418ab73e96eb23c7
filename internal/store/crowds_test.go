package store

import (
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

func TestACrowdsSubjectAloneIsHeldBackWhileItsWaitsAreLong(t *testing.T) {
	const ms = time.Millisecond
	of := func(subject string) *core.Request {
		return &core.Request{Items: []core.Item{{Counter: core.Counter{Subject: "key"}}, {Counter: core.Counter{Subject: subject}}}}
	}
	cs, now := crowds{longest: 125 * ms}, core.Instant(0)
	call := func(waited, wantPause time.Duration) {
		t.Helper()
		now += 200 * ms
		cs.observe("acme", waited, now)
		if cs.holdsBack(of("acme"), now+wantPause) || wantPause > 0 && !cs.holdsBack(of("acme"), now+wantPause-ms) {
			t.Fatalf("after a wait of %v, the pause is not %v", waited, wantPause)
		}
		if cs.holdsBack(of("globex"), now) {
			t.Fatal("another subject is held back")
		}
	}

	// A stall now and then is no crowd.
	for _, waited := range []time.Duration{0, 40 * ms, 40 * ms, ms, 40 * ms, 40 * ms} {
		call(waited, 0)
	}
	call(20*ms, 40*ms)
	call(6*ms, 80*ms)
	call(6*ms, 125*ms)
	call(ms, 122*ms)
	for range 110 {
		now += ms
		cs.observe("acme", 0, now)
	}
	call(0, 0)
}

func TestAShortTimeoutLeavesNoPause(t *testing.T) {
	cs := crowds{longest: 10 * time.Millisecond}
	for range 10 {
		cs.observe("acme", 15*time.Millisecond, 0)
	}
	if cs.holdsBack(&core.Request{Items: []core.Item{{Counter: core.Counter{Subject: "acme"}}}}, 0) {
		t.Error("the subject is held back")
	}
}
