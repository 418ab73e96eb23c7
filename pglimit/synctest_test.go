package pglimit_test

import (
	"testing"
	"testing/synctest"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestALimiterOnPostgreSQLDecidesUnderSynctest(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	synctest.Test(t, func(t *testing.T) {
		equal(t, "admitted", admitted(t, start(t, db, perMinute(3)), 5, pglimit.Request{Key: "k"}), 3)
	})
}
