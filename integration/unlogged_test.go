package integration_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/devdb"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// The runbook's sections that switch the table.
const (
	makeUnlogged = "Make the counters unlogged"
	makeLogged   = "Make the counters logged again"
)

const unloggedRelations = `SELECT coalesce(string_agg(relname, ' '), '') FROM pg_class
	WHERE relnamespace = 'pglimit'::regnamespace AND relkind IN ('r', 'S') AND relpersistence = 'u' AND relname <> 'pending_denials'`

// followRunbook runs a section's SQL as the schema's owner.
func followRunbook(t *testing.T, db *testdb.DB, heading string) error {
	t.Helper()
	blocks := doctest.Blocks(t, operationsPage, "sql")
	conn, err := pgx.Connect(t.Context(), db.URL)
	requireFaultStep(t, err)
	defer conn.Close(t.Context())
	_, err = conn.Exec(t.Context(), blocks[slices.IndexFunc(blocks, func(b doctest.Block) bool { return b.Heading == heading })].Code)
	return err
}

func expectCode(t *testing.T, err error, code string) {
	t.Helper()
	if got, ok := errors.AsType[*pgconn.PgError](err); !ok || got.Code != code {
		t.Errorf("got the error %v, want SQLSTATE %s", err, code)
	}
}

// newUnloggedServer returns a server of its own, whose clock stands still so that nothing expires or refills.
func newUnloggedServer(t *testing.T) (*devdb.Server, *testdb.DB, *testdb.Clock) {
	t.Helper()
	server, db := testdb.NewServer(t, nil)
	clock := db.FreezeClock(t, endOfMarch.Add(-time.Hour))
	requireFaultStep(t, followRunbook(t, db, makeUnlogged))
	return server, db, clock
}

// startStandby returns a standby of the primary, and db as it is there.
func startStandby(t *testing.T, primary *devdb.Server, db *testdb.DB) (*devdb.Server, *testdb.DB) {
	t.Helper()
	standby, err := primary.StartStandby(t.Context())
	testdb.Require(t, err)
	t.Cleanup(func() { requireFaultStep(t, standby.Close()) })
	url := db.URLAt(standby.Addr())
	return standby, &testdb.DB{URL: url, Pool: testdb.Connect(t, url)}
}

func crashAndRestart(t *testing.T, server *devdb.Server, db *testdb.DB) {
	t.Helper()
	ageCounts(t, db.Pool, db.Pool, "pg_current_wal_flush_lsn()")
	requireFaultStep(t, server.Crash())
	requireFaultStep(t, server.Restart(t.Context()))
	db.Pool.Reset()
}

// A tableLoss prepares an event that empties an unlogged table. It returns the URL
// for a limiter, and a function that causes the event and returns the primary after it.
type tableLoss func(*testing.T, *devdb.Server, *testdb.DB) (url string, lose func() *testdb.DB)

var tableLosses = map[string]tableLoss{
	"crash": func(t *testing.T, server *devdb.Server, db *testdb.DB) (string, func() *testdb.DB) {
		return db.URL, func() *testdb.DB {
			crashAndRestart(t, server, db)
			return db
		}
	},
	"failover": func(t *testing.T, primary *devdb.Server, db *testdb.DB) (string, func() *testdb.DB) {
		standby, copied := startStandby(t, primary, db)
		return db.URLAt(primary.Addr()+","+standby.Addr()) + "&target_session_attrs=read-write", func() *testdb.DB {
			ageCounts(t, db.Pool, copied.Pool, "pg_last_wal_replay_lsn()")
			requireFaultStep(t, primary.Crash())
			requireFaultStep(t, standby.Promote(t.Context()))
			return copied
		}
	},
}

// lastingRecords is the contents of what no crash may lose.
func lastingRecords(t *testing.T, db *testdb.DB) string {
	t.Helper()
	var all strings.Builder
	for _, table := range []string{"quota_usage", "overrides", "blocks", "override_history", "denials"} {
		// A table with no rows gives NULL, which fails the test.
		fmt.Fprintln(&all, testdb.Value[string](t, db.Pool, "SELECT string_agg(r::text, ' ' ORDER BY r::text) FROM pglimit."+table+" r"))
	}
	return all.String()
}

func TestUnloggedCountersLoseOnlyOpenWindows(t *testing.T) {
	t.Parallel()
	config := pglimit.Config{Policies: append(billingPolicies(faultLimit),
		pglimit.Policy{Name: "bucket", Algorithm: pglimit.TokenBucket, Limit: faultLimit, Window: time.Hour},
		pglimit.Policy{Name: "login", Limit: faultLimit, Window: time.Hour, Lockout: 24 * time.Hour},
	)}
	windows := []string{"default", "rolling", "bucket", "login"}
	under := func(key, policy string) pglimit.Request {
		return pglimit.Request{Key: key, Workspace: "acme", Policies: []string{policy}}
	}
	for name, prepare := range tableLosses {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, db, _ := newUnloggedServer(t)
			url, lose := prepare(t, server, db)

			setup := startPatientLimiters(t, 1, db.Pool, config)
			db.Exec(t, "SELECT pglimit.set_limit('raised', 30, 'default')")
			db.Exec(t, "INSERT INTO pglimit.blocks (key) VALUES ('leaked')")
			for _, policy := range windows {
				requireExactRace(t, setup, under("spent", policy), faultLimit+5, faultLimit)
			}
			requireExactRace(t, setup, billed("billed"), 13, 13)
			setup[0].Close() // It writes the denial log.

			limiters := startPatientLimiters(t, 1, testdb.Connect(t, url), config)
			lim := limiters[0]
			reserve := func(key, policy string, cost int) *pglimit.Reservation {
				req := under(key, policy)
				req.Cost = cost
				res, err := lim.Reserve(t.Context(), req)
				if err != nil || !res.Allowed || res.Degraded {
					t.Fatalf("%+v: got %+v and error %v, want an exact admission", req, res, err)
				}
				return res
			}
			cancelled, dearer := map[string]*pglimit.Reservation{}, map[string]*pglimit.Reservation{}
			for _, policy := range windows {
				cancelled[policy], dearer[policy] = reserve("cancels", policy, 8), reserve("settles", policy, 8)
			}
			quota := reserve("billed", "monthly", 4)

			before := lastingRecords(t, db)
			db = lose()
			expectValue(t, db, 0, "SELECT count(*) FROM pglimit.usage")
			if after := lastingRecords(t, db); after != before {
				t.Errorf("the records were\n%sand are now\n%s", before, after)
			}

			awaitExactDecision(t, lim.Allow, pglimit.Request{Key: "early"})
			awaitExactDecision(t, lim.Allow, billed("early"))
			requireExactRace(t, limiters, under("raised", "default"), 35, 30)
			for _, policy := range windows {
				requireExactRace(t, limiters, under("spent", policy), faultLimit+5, faultLimit)

				// The clock has not moved, so only the counter's generation tells the two windows apart.
				requireExactRace(t, limiters, under("cancels", policy), 15, 15)
				requireFaultStep(t, cancelled[policy].Cancel(t.Context()))
				requireExactRace(t, limiters, under("cancels", policy), faultLimit, faultLimit-15)

				requireFaultStep(t, dearer[policy].Settle(t.Context(), map[string]int{policy: 8 + 3}))
				requireExactRace(t, limiters, under("settles", policy), faultLimit, faultLimit-3)
			}

			settleQuota(t, quota, 1)
			expectValue(t, db, "14", usedBy("billed"))
			requireExactRace(t, limiters, billed("billed"), faultLimit, faultLimit-13-4)
			expectValue(t, db, "counters", unloggedRelations)
		})
	}
}

func TestUnloggedPlacesComeBackWithTheirRenewal(t *testing.T) {
	t.Parallel()
	server, db, clock := newUnloggedServer(t)
	exports := pglimit.Policy{Name: "default", Algorithm: pglimit.Concurrent, Limit: 3, Window: time.Minute}
	lim, err := pglimit.New(clock.Context(t.Context()), db.Pool, pglimit.Config{Policies: []pglimit.Policy{exports}, Timeout: faultPatience})
	requireFaultStep(t, err)
	t.Cleanup(lim.Close)
	req := pglimit.Request{Key: "key_123"}
	for range 2 {
		_, err := lim.Reserve(t.Context(), req)
		requireFaultStep(t, err)
	}

	crashAndRestart(t, server, db)
	if d := awaitExactDecision(t, lim.Peek, req); d.Remaining != 3 {
		t.Fatalf("%d places are free after the crash, want all 3", d.Remaining)
	}
	clock.Advance(exports.Window / 3)
	awaitCondition(t, faultPatience, "both renewals", func() bool { return awaitExactDecision(t, lim.Peek, req).Remaining == 1 })
}

// The table counter_versions and its sequence stay logged, so they outlive the counter that they belong to.
func TestUnloggedCounterIgnoresItsOldVersions(t *testing.T) {
	t.Parallel()
	for name, prepare := range tableLosses {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, db, _ := newUnloggedServer(t)
			url, lose := prepare(t, server, db)
			limiters := startPatientLimiters(t, 1, testdb.Connect(t, url), pglimit.Config{SweepInterval: -1})
			req := pglimit.Request{Key: "busy", Policies: []string{"ample"}}
			spill := func() (snapshot pgx.Tx) {
				snapshot = holdTransaction(t, db.URL, openSnapshot)
				ageSnapshots(t, db)
				sent, earlier := 0, appendedStates(t, db)
				awaitCondition(t, faultPatience, "appended states", func() bool {
					for range 10 {
						sent++
						if d, err := limiters[0].Allow(t.Context(), req); err != nil || d.Degraded || d.Remaining != pglimit.MaxLimit-sent {
							t.Fatalf("request %d got %+v and error %v", sent, d, err)
						}
					}
					return appendedStates(t, db) > earlier+20
				})
				return snapshot
			}

			spill()
			db = lose()
			if appendedStates(t, db) == 0 {
				t.Fatal("no version outlived the counter")
			}
			awaitExactDecision(t, limiters[0].Peek, req)
			requireFaultStep(t, spill().Rollback(t.Context()))

			startFaultLimiter(t, db.Pool, pglimit.Config{SweepInterval: 20 * time.Millisecond})
			awaitCondition(t, faultPatience, "the sweep", func() bool {
				awaitExactDecision(t, limiters[0].Allow, req)
				return appendedStates(t, db) == 0
			})
		})
	}
}

func TestUnloggedCountersLeavePendingResetsInForce(t *testing.T) {
	t.Parallel()
	server, db, _ := newUnloggedServer(t)
	config := pglimit.Config{Policies: billingPolicies(faultLimit), SweepInterval: -1}
	setup := startPatientLimiters(t, 1, db.Pool, config)
	requireExactRace(t, setup, billed("key_123", "default"), 13, 13)
	setup[0].Close()
	db.Exec(t, "SELECT pglimit.reset_usage('key_123')")

	crashAndRestart(t, server, db)
	expectValue(t, db, 2, "SELECT count(*) FROM pglimit.resets")
	requireExactRace(t, startPatientLimiters(t, 2, db.Pool, config), billed("key_123", "default"), faultLimit+5, faultLimit)
	expectValue(t, db, fmt.Sprint(13+faultLimit), usedBy("key_123"))
	expectValue(t, db, 0, "SELECT count(*) FROM pglimit.resets")
}

func TestUnloggedSwitchKeepsTheCounts(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	limiters, req := startPatientLimiters(t, 2, db.Pool, pglimit.Config{}), pglimit.Request{Key: "key_123"}
	spent := 0
	spendMore := func(after string) {
		t.Helper()
		for _, lim := range limiters {
			if d := awaitExactDecision(t, lim.Peek, req); d.Remaining != faultLimit-spent {
				t.Fatalf("after %s, %d remain, want %d", after, d.Remaining, faultLimit-spent)
			}
		}
		requireExactRace(t, limiters, req, 3, 3)
		spent += 3
	}
	spendMore("the start")

	reader := holdTransaction(t, db.URL, "SELECT count(*) FROM pglimit.counters")
	expectCode(t, followRunbook(t, db, makeUnlogged), pgerrcode.LockNotAvailable)
	requireFaultStep(t, reader.Rollback(t.Context()))
	requireFaultStep(t, followRunbook(t, db, makeUnlogged))
	spendMore("the switch")

	requireFaultStep(t, server.Restart(t.Context()))
	db.Pool.Reset()
	spendMore("a clean restart")

	restored := restoreDump(t, db)
	expectValue(t, restored, "counters", unloggedRelations)
	expectValue(t, restored, spent, "SELECT used FROM pglimit.usage")

	requireFaultStep(t, followRunbook(t, db, makeLogged))
	spendMore("the switch back")
	crashAndRestart(t, server, db)
	spendMore("a crash of the logged table")
}

func TestUnloggedCountersOnAStandby(t *testing.T) {
	t.Parallel()
	primary, db, _ := newUnloggedServer(t)
	requireRoom(t, db, 13, "key_123", 13)
	_, copied := startStandby(t, primary, db)

	for _, relation := range []string{"counters", "usage", "limits_for('key_123')"} {
		_, err := copied.Pool.Exec(t.Context(), "SELECT * FROM pglimit."+relation)
		if err == nil || !strings.Contains(err.Error(), "cannot access temporary or unlogged relations during recovery") {
			t.Errorf("reading %s gives the error %v", relation, err)
		}
	}
	expectValue(t, copied, "13", usedBy("key_123"))
	expectValue(t, copied, 5, "SELECT sum(denied) FROM pglimit.denials")
	requireRoom(t, restoreDump(t, copied), 20, "key_123", 7)
}

func TestUnloggedCountersAndPublications(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	db.ExecAsAdmin(t, "CREATE PUBLICATION everything FOR ALL TABLES; CREATE PUBLICATION named FOR TABLE pglimit.counters")
	expectCode(t, followRunbook(t, db, makeUnlogged), pgerrcode.ObjectNotInPrerequisiteState)

	db.ExecAsAdmin(t, "ALTER PUBLICATION named DROP TABLE pglimit.counters")
	requireFaultStep(t, followRunbook(t, db, makeUnlogged))
	expectValue(t, db, "overrides", "SELECT string_agg(tablename, ' ') FROM pg_publication_tables WHERE tablename IN ('counters', 'overrides')")
	requireExactRace(t, startPatientLimiters(t, 2, db.Pool, pglimit.Config{}), pglimit.Request{Key: "key_123"}, faultLimit+5, faultLimit)
}
