package integration_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
)

// The test follows the page as a new user would, in a module outside the checkout.
func TestThePaidAPIPageSellsTokens(t *testing.T) {
	t.Parallel()
	const page = "docs/paid-api.md"
	files, commands, queries := doctest.Blocks(t, page, "go"), doctest.Blocks(t, page, "sh"), doctest.Blocks(t, page, "sql")
	if len(files) != 2 || len(commands) != 2 || len(queries) != 2 {
		t.Fatalf("%s has %d Go, %d shell and %d SQL blocks, but two of each are run", page, len(files), len(commands), len(queries))
	}
	testdb.Program(t, "curl")
	u := becomeNewUser(t, "PGLIMIT_CHECKOUT="+doctest.Root(t), "no_proxy=127.0.0.1")
	local := strings.NewReplacer("127.0.0.1:8080", u.addr).Replace
	for i, name := range []string{"main.go", "main_test.go"} {
		testdb.Require(t, os.WriteFile(filepath.Join(u.dir, name), []byte(local(files[i].Code)), 0o600))
	}
	u.follow("From a checkout")
	expect := func(what, got, want string) {
		t.Helper()
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want it to hold %q", what, got, want)
		}
	}
	expect("the unit test", u.sh("go test -v . && go build -o service ."), "--- PASS: TestTheQuotaRunsOutAndRenews")

	db := testdb.New(t)
	clock := db.FreezeClock(t, time.Date(2030, 3, 4, 12, 0, 0, 0, time.UTC))
	u.serve(db, filepath.Join(u.dir, "service"))("/usage")
	expect("three requests", u.sh(local(commands[0].Code)),
		"hello\nhello\n"+`{"error":{"code":"RATE_LIMIT_EXCEEDED","message":"Quota exceeded: 1000 tokens a month.`)

	db.Exec(t, queries[0].Code)
	time.Sleep(time.Second)
	expect("after the plan's change", u.sh(local(commands[1].Code)), "3800 of 5000 tokens left\n")

	invoice := "SELECT concat_ws(' ', workspace, used, max_requests, billable) FROM (" + strings.TrimSuffix(queries[1].Code, ";\n") + ") AS q"
	expect("the open month", testdb.Value[string](t, db.Pool, invoice), "acme 1200 5000 f")
	clock.Set(time.Date(2030, 4, 1, 1, 0, 0, 0, time.UTC))
	// An ended period has the limit of its last request, which came before the plan changed.
	expect("the ended month", testdb.Value[string](t, db.Pool, invoice), "acme 1200 1000 t")
}
