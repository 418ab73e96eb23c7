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

func TestOnlyALargeCallOfFixedWindowsAfterQuickOnesSkipsItsTurn(t *testing.T) {
	call := func(counters int, algorithm core.Algorithm) *callArrays {
		policy := core.NewPolicy(0, core.Definition{Algorithm: algorithm})
		return &callArrays{keys: make([]string, counters), meters: meterArrays{policies: []*core.Policy{policy}}}
	}
	var cs crowds
	large := call(largeCall, core.Fixed)
	for range enoughQuickCalls {
		if !cs.needsTurn(large) {
			t.Fatal("it skips its turn before it can know that there is no crowd")
		}
		cs.timeCall(time.Millisecond)
	}
	if cs.needsTurn(large) || !cs.needsTurn(call(largeCall-1, core.Fixed)) || !cs.needsTurn(call(largeCall, core.Rolling)) {
		t.Error("after quick calls, the large call of fixed windows is not the only one to skip its turn")
	}
	if cs.timeCall(20 * time.Millisecond); !cs.needsTurn(large) {
		t.Error("it skips its turn after a slow call")
	}
}
