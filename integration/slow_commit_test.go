package integration_test

import (
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// An edit that has its version but has not committed is like one that waits for a standby.
func TestAnEditThatIsSlowToCommitIsNotAskedForAtEveryDecision(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	tap := newWiretap(t, db.URL)
	tap.word = "read_version_v2"
	lim := startLimiterIn(t, core.Environment{}, tap.pool, pglimit.Config{Policies: faultPolicies()})
	r := pglimit.Request{Key: "k", Policies: []string{"ample"}}

	edit := holdTransaction(t, db.URL, "SET CONSTRAINTS ALL IMMEDIATE; SELECT pglimit.set_limit('k', 5000000, 'ample')")
	before, began := tap.matches.Load(), time.Now()
	for range 500 {
		awaitExactDecision(t, lim.Allow, r)
		time.Sleep(time.Millisecond)
	}
	took := time.Since(began)
	if reads, most := tap.matches.Load()-before, 10+int64(took/(200*time.Millisecond)); reads > most {
		t.Errorf("the instance read the version %d times in %v, want at most %d", reads, took, most)
	}

	requireFaultStep(t, edit.Commit(t.Context()))
	if got := awaitExactDecision(t, lim.Allow, r); got.Limit != 5000000 {
		t.Errorf("the limit after the commit is %d", got.Limit)
	}
}
