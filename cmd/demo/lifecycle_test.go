//go:build unix

package main

import (
	"errors"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/testdb"
)

func printed(t *testing.T, demo *demotest.Demo, pattern string) []string {
	t.Helper()
	m := regexp.MustCompile(pattern).FindStringSubmatch(demo.Output())
	if m == nil {
		t.Fatalf("the demo printed nothing like %s", pattern)
	}
	return m[1:]
}

func TestThrowawayDatabaseServesAndLeavesNothing(t *testing.T) {
	t.Parallel()
	// Under root the server runs as another user, who cannot enter t.TempDir.
	tmp, err := os.MkdirTemp("", "pglimit-demo-")
	if err := errors.Join(err, os.Chmod(tmp, 0o755)); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(tmp) })
	demo := demotest.Start(t, demotest.Options{Timeout: generous, Env: []string{"TMPDIR=" + tmp}})

	curl := printed(t, demo, `curl -i `+regexp.QuoteMeta(demo.URL)+`(\S+) -H 'X-API-Key: (\S+)'`)
	expect(t, demo.Do(t, demotest.Request{Path: curl[0], Secret: curl[1]}), http.StatusOK, "documents")
	pool := testdb.Connect(t, printed(t, demo, `psql '(\S+)'`)[0])
	if left := testdb.Value[int](t, pool, `SELECT remaining FROM pglimit.usage WHERE key = 'key_123'`); left != 599 {
		t.Errorf("the printed database shows %d remaining, want 599", left)
	}
	pidFile, err := os.ReadFile(filepath.Join(testdb.Value[string](t, pool, `SHOW data_directory`), "postmaster.pid"))
	if err != nil {
		t.Fatal(err)
	}
	postmaster, err := strconv.Atoi(strings.Fields(string(pidFile))[0])
	if files, _ := os.ReadDir(tmp); err != nil || len(files) == 0 {
		t.Fatalf("the server has no process ID (%v), or no folder in %s", err, tmp)
	}

	if err := syscall.Kill(demo.PID(), syscall.SIGINT); err != nil {
		t.Fatal(err)
	}
	demo.Stop(t) // Its signal comes during the clean-up.
	if err := syscall.Kill(postmaster, 0); !errors.Is(err, syscall.ESRCH) {
		t.Errorf("PostgreSQL, process %d, is still there: %v", postmaster, err)
	}
	if files, err := os.ReadDir(tmp); err != nil || len(files) > 0 {
		t.Errorf("left behind: %v, %v", files, err)
	}
}

func TestShutdownFinishesRequestsInFlight(t *testing.T) {
	t.Parallel()
	db, demo := start(t, "flat")
	create := request(createCall, demo.NewKey(t, "key_123", "acme"))
	lock, err := db.Pool.Begin(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer lock.Rollback(t.Context())
	if _, err := lock.Exec(t.Context(), `LOCK demo.documents`); err != nil {
		t.Fatal(err)
	}

	status := make(chan int, 1)
	go func() {
		response, _ := demo.Send(t.Context(), create)
		status <- response.Status
	}()
	eventually(t, "the request waits for the table", func() bool {
		return testdb.Value[bool](t, db.Pool, `SELECT count(*) > 0 FROM pg_locks WHERE NOT granted AND pid IN (SELECT pid FROM pg_stat_activity WHERE datname = current_database())`)
	})
	if err := syscall.Kill(demo.PID(), syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the demo stops listening", func() bool {
		conn, err := net.Dial("tcp", demo.Addr)
		return err != nil || conn.Close() != nil
	})
	if err := lock.Commit(t.Context()); err != nil {
		t.Fatal(err)
	}
	if got := <-status; got != http.StatusCreated {
		t.Errorf("the request in flight got %d, want 201", got)
	}
}

func TestSeveralStartAtOnce(t *testing.T) {
	t.Parallel()
	for name, urlOf := range map[string]func(*testing.T, *testdb.DB) string{
		"serializable": func(t *testing.T, db *testdb.DB) string {
			db.Exec(t, `ALTER DATABASE `+db.Name+` SET default_transaction_isolation = serializable`)
			return db.URL
		},
		"PgBouncer with a plain URL": func(t *testing.T, db *testdb.DB) string {
			return strings.Replace(db.PgBouncer(t), "default_query_exec_mode=exec", "application_name=demo", 1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			opts := demotest.Options{DatabaseURL: urlOf(t, testdb.Empty(t)), Profile: "tiered", Timeout: generous}
			fleet := demotest.StartFleet(t, opts, opts, opts)
			create := request(createCall, fleet[0].NewKey(t, "key_123", "acme"))
			if n := fleet.Flood(t, 310, create).Count(http.StatusCreated); n != 300 {
				t.Errorf("%d of 310 writes with one instance's key succeeded, want 300", n)
			}
		})
	}
}

func TestStartUpErrorsNameTheCause(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	db := testdb.New(t)

	for _, c := range []struct{ url, args, want string }{
		{db.URL, "-profile gold", "must be flat, tiered or metered"},
		{db.URL, "tiered", `unexpected argument "tiered"`},
		{db.URL, "-addr " + taken.Addr().String(), "choose another address with -addr"},
		{db.URL, "-timeout 1ms", "Timeout is 1ms, must be from 10ms"},
		{"postgres://app:hunter2@127.0.0.1:port/app", "", "DATABASE_URL"},
	} {
		cmd := exec.CommandContext(t.Context(), demotest.Binary(t), strings.Fields("-addr 127.0.0.1:0 "+c.args)...)
		cmd.Env = append(os.Environ(), "DATABASE_URL="+c.url)
		out, err := cmd.CombinedOutput()
		if err == nil || !strings.Contains(string(out), c.want) || strings.Contains(string(out), "hunter2") {
			t.Errorf("demo %s: %v, %s; want a failure with %q and no password", c.args, err, out, c.want)
		}
	}
}
