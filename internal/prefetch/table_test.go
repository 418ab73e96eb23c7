package prefetch

import (
	"strconv"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/fakeclock"
)

func TestAFloodOfKeysIsBoundedAndForgotten(t *testing.T) {
	var clock fakeclock.Clock
	p := New(Config{Clock: &clock})
	policy := core.NewPolicy(0, core.Definition{Name: "default", Algorithm: core.Fixed, Window: time.Minute, LeaseFor: longestLease})
	flood := func(prefix string) (tracked int) {
		for i := range maxCounters + 100 {
			p.track(&core.Item{Counter: core.Counter{Subject: prefix + strconv.Itoa(i), Policy: policy}}, clock.Now())
		}
		for c := range p.all {
			if c.Subject[:1] != prefix {
				t.Fatalf("%s is still tracked", c.Subject)
			}
			tracked++
		}
		return tracked
	}

	for _, prefix := range []string{"a", "b"} {
		if tracked := flood(prefix); tracked != maxCounters {
			t.Errorf("%d counters are tracked, want %d", tracked, maxCounters)
		}
		clock.Advance(forgetAfter)
	}
}
