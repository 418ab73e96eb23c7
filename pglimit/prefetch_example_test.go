package pglimit_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestPrefetchPage(t *testing.T) { doctest.GoBlocksAreTested(t, "docs/prefetch.md", "pglimit") }

func ExamplePolicy_prefetch() {
	policies := []pglimit.Policy{
		{Name: "default", Limit: 600, Window: time.Minute},
		{Name: "tenant", Limit: 1_000_000, Window: time.Minute, Per: pglimit.PerWorkspace, Prefetch: true},
	}
	lim := newLimiter(testdb.ForExample().Pool, policies...)
	defer lim.Close()

	admitted := 0
	for range 1000 {
		d, err := lim.Allow(context.Background(), pglimit.Request{Key: "key_123", Workspace: "acme", Policies: []string{"default", "tenant"}})
		if err != nil {
			panic(err)
		}
		if d.Allowed {
			admitted++
		}
	}
	fmt.Println(admitted)
	// Output: 600
}
