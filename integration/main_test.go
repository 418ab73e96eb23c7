// Package integration_test checks the promises across real processes, faults
// and tools.
package integration_test

import (
	"testing"

	"github.com/pglimit/pglimit/internal/testdb"
)

func TestMain(m *testing.M) { testdb.MainWith(m, launchContainer) }
