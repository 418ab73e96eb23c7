package integration_test

import (
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

var snapshotFor = flag.Duration("snapshot.for", 40*time.Second, "how long TestLoadUnderASnapshot holds its snapshot with -long")

const openSnapshot = "SELECT count(*) FROM pglimit.policies"

func appendedStates(t *testing.T, db *testdb.DB) int {
	t.Helper()
	return testdb.Value[int](t, db.Pool, "SELECT count(*) FROM pglimit.counter_versions")
}

// ageSnapshots uses up so many transaction IDs that open snapshots count as old.
func ageSnapshots(t *testing.T, db *testdb.DB) {
	t.Helper()
	db.Exec(t, "DO $$ BEGIN FOR n IN 1 .. 1100 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$")
}

// holdOldSnapshot opens a snapshot that the very next call knows to be old.
func holdOldSnapshot(t *testing.T, db *testdb.DB) {
	t.Helper()
	holdTransaction(t, db.URL, openSnapshot)
	ageSnapshots(t, db)
	db.Exec(t, "SELECT pglimit.measure_horizon()")
}

// One workspace sends 1,500 requests a second, and a thousand other tenants 200 between them.
func TestLoadUnderASnapshot(t *testing.T) {
	for name, policies := range crowdLoads {
		t.Run(name, func(t *testing.T) {
			n := sized(3000, int(1500*snapshotFor.Seconds()))
			_, db := testdb.NewServer(t, nil)
			f := startFleet(t, db, sized(5, 45), 0, keyPolicy, teamPolicy(n*11/12))
			run := func(n int, workspace string) (busy, others *loadTally) {
				var wg sync.WaitGroup
				wg.Go(func() {
					others = f.atRate(t, n*2/15, 200, func(i int) pglimit.Request {
						return pglimit.Request{Key: fmt.Sprint("key_", i%1000), Workspace: fmt.Sprint("tenant_", i%1000), Policies: policies}
					})
				})
				busy = f.atRate(t, n, 1500, func(i int) pglimit.Request {
					r := fromAcme(policies...)(i)
					r.Workspace = workspace
					return r
				})
				wg.Wait()
				return busy, others
			}

			baseline := sized(300, 15_000)
			_, others := run(baseline, "earlier")
			others.require(t, "other tenants, with no snapshot", baseline*2/15)

			holdTransaction(t, db.URL, openSnapshot)
			if !*long {
				ageSnapshots(t, db)
			}
			busy, others := run(n, "acme")
			busy.require(t, "the workspace", n*11/12)
			others.require(t, "other tenants", n*2/15)
			f.requireSilence(t)
			if *long && appendedStates(t, db) == 0 {
				t.Error("no counter has spilled")
			}
		})
	}
}

// Under a snapshot, a look-up reads every page that holds a version of its row. So the test
// bounds the number of those pages, and logs the times.
func TestLoadOnOneKeyCostsTheSameUnderASnapshot(t *testing.T) {
	for _, policy := range []pglimit.Policy{
		{Name: "fixed", Limit: pglimit.MaxLimit, Window: time.Hour},
		{Name: "rolling", Limit: pglimit.MaxLimit, Window: time.Minute, Algorithm: pglimit.Rolling},
		{Name: "bucket", Limit: 1, Capacity: pglimit.MaxLimit, Window: time.Hour, Algorithm: pglimit.TokenBucket},
		{Name: "concurrent", Limit: 3, Window: time.Hour, Algorithm: pglimit.Concurrent},
		{Name: "reset", Limit: 5, Window: time.Hour, Lockout: time.Hour},
		{Name: "quota", Limit: pglimit.MaxLimit, Period: pglimit.Month, Algorithm: pglimit.Quota},
	} {
		t.Run(policy.Name, func(t *testing.T) {
			_, db := testdb.NewServer(t, map[string]string{"autovacuum": "off"})
			cfg := pglimit.Config{Policies: []pglimit.Policy{policy}, SweepInterval: time.Duration(sized(100, 30_000)) * time.Millisecond}
			lim := startPatientLimiters(t, 1, db.Pool, cfg)[0]
			timeEach := func(n int) time.Duration {
				began := time.Now()
				for range n {
					updateCounter(t, lim, policy)
				}
				return (time.Since(began) / time.Duration(n)).Round(time.Microsecond)
			}
			pages := func() int {
				return testdb.Value[int](t, db.Pool, "SELECT pglimit.pages('pglimit.counters') + pglimit.pages('pglimit.quota_periods')")
			}

			sample := sized(50, 5000)
			timeEach(sample)
			before := timeEach(sample)
			snapshot := holdTransaction(t, db.URL, openSnapshot)
			ageSnapshots(t, db)
			awaitCondition(t, faultPatience, "the counter to spill", func() bool {
				timeEach(50)
				return appendedStates(t, db) > 0
			})
			spilledAt, updates := pages(), sized(300, 200_000)
			if policy.Name == "concurrent" || policy.Name == "reset" {
				updates /= 2
			}
			if policy.Name == "quota" {
				updates = min(updates, 30_000) // Each waits for the disk.
			}
			timeEach(updates)
			during := timeEach(sample)
			if got := pages(); got > spilledAt {
				t.Errorf("the tables have grown from %d pages to %d since the counter spilled", spilledAt, got)
			}

			requireFaultStep(t, snapshot.Rollback(t.Context()))
			back := awaitCondition(t, time.Minute, "the counter to move back", func() bool {
				timeEach(10)
				return testdb.Value[bool](t, db.Pool, "SELECT pglimit.is_in_place(revision) FROM pglimit.counters")
			})
			after := timeEach(sample)
			swept := awaitCondition(t, 2*time.Minute, "the sweep", func() bool { return appendedStates(t, db) == 0 })
			t.Logf("%v before, %v under the snapshot and %v after; moved back in %v, and swept %v later",
				before, during, after, back.Round(time.Millisecond), swept.Round(time.Second))
		})
	}
}

// updateCounter does what a policy's typical request does to its counter.
func updateCounter(t *testing.T, lim *pglimit.Limiter, policy pglimit.Policy) {
	t.Helper()
	r := pglimit.Request{Key: "key_123", Policies: []string{policy.Name}}
	res, err := lim.Reserve(t.Context(), r)
	if err != nil || !res.Allowed || res.Degraded {
		t.Fatalf("got %+v and error %v, want an exact admission", res, err)
	}
	requireFaultStep(t, res.Settle(t.Context(), nil))
	if policy.Lockout > 0 {
		requireFaultStep(t, lim.Reset(t.Context(), r))
	}
}

// The dump is taken while the counter is spilled, so its row alone would give a stale count.
func TestLoadSurvivesADumpAndItsRestore(t *testing.T) {
	t.Parallel()
	const limit = 1_000_000
	db, restored := testdb.New(t), testdb.Empty(t)
	policies := []pglimit.Policy{keyPolicy, teamPolicy(limit)}
	f := startFleet(t, db, 3, 0, policies...)
	request := fromAcme("default", "team")
	holdTransaction(t, db.URL, openSnapshot)
	ageSnapshots(t, db)
	sent := 0
	send := func() {
		if tally := f.fromCallers(t, 30, 3, request); tally.admitted != 30 || tally.degraded > 0 {
			t.Fatalf("%d of 30 admitted, and %d degraded", tally.admitted, tally.degraded)
		}
		sent += 30
	}
	awaitCondition(t, faultPatience, "the counter to spill", func() bool {
		send()
		return appendedStates(t, db) > 30
	})

	pgDump, pgRestore := testdb.Program(t, "pg_dump"), testdb.Program(t, "pg_restore")
	run := func(program string, args ...string) error {
		if out, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", program, err, out)
		}
		return nil
	}
	archive, before := filepath.Join(t.TempDir(), "dump"), sent
	dumped := make(chan error, 1)
	go func() { dumped <- run(pgDump, "--format=custom", "--file="+archive, db.URL) }()
	for len(dumped) == 0 {
		send()
	}
	testdb.Require(t, <-dumped)
	testdb.Require(t, run(pgRestore, "--exit-on-error", "--dbname="+restored.URL, archive))

	limiters := startPatientLimiters(t, 2, restored.Pool, pglimit.Config{Policies: policies})
	used := limit - awaitExactDecision(t, limiters[0].Peek, request(0)).Remaining
	ofKeys := testdb.Value[int](t, restored.Pool, "SELECT sum(used)::integer FROM pglimit.usage WHERE policy = 'default'")
	if used < before || used > sent || used != ofKeys {
		t.Errorf("the workspace has used %d and its keys %d, want the same from %d to %d", used, ofKeys, before, sent)
	}
	restored.Exec(t, "SELECT pglimit.set_limit(workspace => 'acme', policy => 'team', max_requests => $1)", used+20)
	requireExactRace(t, limiters, request(0), 60, 20)
}
