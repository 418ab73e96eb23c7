package store

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
)

func TestOnlyALargeCallOfFixedWindowsAfterQuickOnesSkipsItsTurn(t *testing.T) {
	call := func(counters int, algorithm core.Algorithm) *callArrays {
		policy := core.NewPolicy(0, core.Definition{Algorithm: algorithm})
		return &callArrays{keys: make(array[pgtype.Text], counters), meters: meterArrays{policies: []*core.Policy{policy}}}
	}
	var ts turns
	large := call(largeCall, core.Fixed)
	for range enoughQuickCalls {
		if !ts.needsTurn(large) {
			t.Fatal("it skips its turn before it can know that there is no crowd")
		}
		ts.timeCall(time.Millisecond)
	}
	if ts.needsTurn(large) || !ts.needsTurn(call(largeCall-1, core.Fixed)) || !ts.needsTurn(call(largeCall, core.Rolling)) {
		t.Error("after quick calls, the large call of fixed windows is not the only one to skip its turn")
	}
	if ts.timeCall(20 * time.Millisecond); !ts.needsTurn(large) {
		t.Error("it skips its turn after a slow call")
	}
}
