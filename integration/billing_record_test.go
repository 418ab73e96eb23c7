package integration_test

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const pendingAdditions = "SELECT count(*) FROM pglimit.quota_additions"

// requireRoom has a new instance spend all that is left of a key's quota.
func requireRoom(t *testing.T, db *testdb.DB, limit int, key string, want int) {
	t.Helper()
	limiters := startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: billingPolicies(limit)})
	requireExactRace(t, limiters, billed(key), want+5, want)
	limiters[0].Close()
}

func restoreDump(t *testing.T, db *testdb.DB, flags ...string) *testdb.DB {
	t.Helper()
	restored, archive := testdb.Empty(t), filepath.Join(t.TempDir(), "dump")
	for _, command := range [][]string{
		append([]string{"pg_dump", "--format=custom", "--file=" + archive, "--dbname=" + db.URL}, flags...),
		{"pg_restore", "--exit-on-error", "--no-owner", "--no-acl", "--dbname=" + restored.URL, archive},
	} {
		if out, err := exec.CommandContext(t.Context(), testdb.Program(t, command[0]), command[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", command[0], err, out)
		}
	}
	return restored
}

func TestBillingUnderASnapshot(t *testing.T) {
	t.Parallel()
	const limit = 1_000_000
	_, db := testdb.NewServer(t, nil)
	db.FreezeClock(t, endOfMarch.Add(-time.Hour))
	limiters := startPatientLimiters(t, 2, db.Pool, pglimit.Config{Policies: billingPolicies(limit), SweepInterval: 20 * time.Millisecond})
	used := 0
	spend := func() {
		requireExactRace(t, limiters, billed("key_123"), 10, 10)
		settleQuota(t, reserveQuota(t, limiters[0], "key_123", 9, false), 4)
		used += 14
		expectValue(t, db, used, totalUsed)
	}
	spill := func() (release func()) {
		snapshot := holdTransaction(t, db.URL, openSnapshot)
		ageSnapshots(t, db)
		awaitCondition(t, faultPatience, "additions", func() bool {
			spend()
			return testdb.Value[int](t, db.Pool, pendingAdditions) > 20
		})
		return func() { requireFaultStep(t, snapshot.Rollback(t.Context())) }
	}

	release := spill()
	for _, flags := range [][]string{nil, {"--exclude-table-data=pglimit.counters", "--exclude-table-data=pglimit.counter_versions"}} {
		restored := restoreDump(t, db, flags...)
		requireRoom(t, restored, used+7, "key_123", 7)
		expectValue(t, restored, used+7, totalUsed)
	}

	// The reset is itself an addition.
	requireFaultStep(t, limiters[0].Reset(t.Context(), billed("key_123")))
	forgiven := used
	spend()
	release()
	awaitCondition(t, faultPatience, "the sweep", func() bool {
		spend()
		return testdb.Value[int](t, db.Pool, pendingAdditions) == 0
	})
	db.Exec(t, "TRUNCATE pglimit.counters")
	requireRoom(t, db, used-forgiven+7, "key_123", 7)
}

func TestBillingOutlivesUnloggedCounters(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	db.FreezeClock(t, endOfMarch.Add(-time.Hour))
	db.Exec(t, "ALTER TABLE pglimit.counters SET UNLOGGED")
	requireRoom(t, db, 13, "key_123", 13)
	requireFaultStep(t, server.Crash())
	requireFaultStep(t, server.Restart(t.Context()))
	db.Pool.Reset()

	expectValue(t, db, 0, "SELECT count(*) FROM pglimit.counters")
	requireRoom(t, db, 20, "key_123", 7)
	expectValue(t, db, "20", usedBy("key_123"))
}

func TestBillingKeepsUsageThroughAReset(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"Reset", "'key_123'", "workspace => 'acme'"} {
		for _, truncate := range []bool{false, true} {
			t.Run(fmt.Sprint(how, ", truncated: ", truncate), func(t *testing.T) {
				t.Parallel()
				db, _ := newBillingDB(t)
				lim := startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: billingPolicies(20), SweepInterval: 20 * time.Millisecond})[0]
				earlier := reserveQuota(t, lim, "key_123", 20, false)
				loseCounters := func() {
					if truncate {
						db.Exec(t, "TRUNCATE pglimit.counters")
					}
				}

				loseCounters()
				if how == "Reset" {
					requireFaultStep(t, lim.Reset(t.Context(), billed("key_123")))
				} else {
					expectValue(t, db, 1, "SELECT pglimit.reset_usage("+how+")")
					awaitValue(t, db, 0, "SELECT count(*) FROM pglimit.resets")
				}
				loseCounters()
				expectValue(t, db, "20", usedBy("key_123"))
				requireRoom(t, db, 20, "key_123", 20)

				// This corrects the record, but its room has been given back already.
				settleQuota(t, earlier, 15)
				loseCounters()
				requireRoom(t, db, 20, "key_123", 0)
				expectValue(t, db, "35", usedBy("key_123"))
			})
		}
	}
}

func TestAnOpenPeriodThatIsDeletedStartsAgain(t *testing.T) {
	t.Parallel()
	db, _ := newBillingDB(t)
	requireRoom(t, db, 20, "key_123", 20)
	db.Exec(t, "DELETE FROM pglimit.quota_periods")
	requireRoom(t, db, 20, "key_123", 20)
	expectValue(t, db, "20", usedBy("key_123"))
}

func TestBillingAfterOldPeriodsAreDeleted(t *testing.T) {
	t.Parallel()
	db, clock := newBillingDB(t)
	requireRoom(t, db, 20, "key_123", 20)
	db.Exec(t, `INSERT INTO pglimit.quota_additions (key, meter, period_start, used, counted)
		SELECT key, meter, period_start, 1, 1 FROM pglimit.quota_periods`)
	db.Exec(t, "INSERT INTO pglimit.late_writes VALUES (1, pglimit.clock()), (2, pglimit.clock() + interval '10 days')")
	clock.Advance(15 * 24 * time.Hour)
	db.Exec(t, "DELETE FROM pglimit.quota_periods WHERE period_end < pglimit.clock()")
	requireRoom(t, db, 5, "key_123", 5)

	startPatientLimiters(t, 1, db.Pool, pglimit.Config{SweepInterval: 20 * time.Millisecond})
	awaitValue(t, db, 0, pendingAdditions)
	awaitValue(t, db, "2", "SELECT string_agg(id::text, ' ') FROM pglimit.late_writes")
	expectValue(t, db, "5", usedBy("key_123"))
}
