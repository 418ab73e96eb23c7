package recipes

import (
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestMain(m *testing.M) { testdb.Main(m) }

func TestDocsShowTestedCode(t *testing.T) {
	doctest.GoBlocksAreTested(t, "../docs/recipes.md", ".", "../httpmw")
}

// perMinute is the configuration of a limiter that a busy machine does not degrade.
func perMinute(limit int) pglimit.Config {
	return pglimit.Config{
		Policies: []pglimit.Policy{{Name: pglimit.DefaultPolicy, Limit: limit, Window: time.Minute}},
		Timeout:  20 * time.Second,
	}
}

func newLimiter(t *testing.T, db *testdb.DB, config pglimit.Config) *pglimit.Limiter {
	t.Helper()
	lim, err := pglimit.New(t.Context(), db.Pool, config)
	testdb.Require(t, err)
	t.Cleanup(func() { lim.Close() })
	return lim
}
