package integration_test

import (
	"testing"

	"github.com/pglimit/pglimit/pglimit"
)

func TestAWorkspaceFindsAKeyThatSpilledBeforeItHadOne(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(10)})
	s.allow(pglimit.Request{Key: "a"})
	spillUnderASnapshot(t, s.db)
	for range 3 {
		s.allow(pglimit.Request{Key: "a"})
	}
	s.allow(inAcme("a"))
	expectValue(t, s.db, 5, "SELECT coalesce(sum(used), 0)::bigint FROM pglimit.usage WHERE workspace = 'acme'")
	expectValue(t, s.db, 1, "SELECT pglimit.reset_usage(workspace => 'acme')")
	if d := s.allow(inAcme("a")); d.Remaining != 9 {
		t.Errorf("%d remain after the reset, want 9", d.Remaining)
	}
}
