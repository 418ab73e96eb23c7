package integration_test

import (
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestCloseAbandonsWorkThatLosesNothing(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		speedup int
		sweep   time.Duration
	}{
		"sweeping":  {1, 20 * time.Millisecond},
		"declaring": {100, -1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, db := testdb.NewServer(t, nil)
			tap := newWiretap(t, db.URL)
			var log stateLog
			lim := startLimiterIn(t, core.Environment{Speedup: c.speedup}, tap.pool,
				pglimit.Config{Timeout: 500 * time.Millisecond, SweepInterval: c.sweep, Logger: log.logger()})
			logins := tap.logins.Load()
			requireFaultStep(t, server.Freeze())
			defer func() { requireFaultStep(t, server.Thaw()) }()
			awaitCondition(t, faultPatience, "a call to hang", func() bool { return tap.logins.Load() > logins })

			began := time.Now()
			lim.Close()
			took := time.Since(began).Round(time.Millisecond)
			if t.Logf("Close took %v", took); took > 2*promisedDecision+decisionSlack {
				t.Error("Close waited for the call to time out")
			}
			if lines := log.read(); len(lines) > 0 {
				t.Errorf("the log has %q", lines)
			}
		})
	}
}

func TestCloseWaitsForASlowWriteOfTheDenialLog(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	lim := startLimiterIn(t, core.Environment{Speedup: 20}, db.Pool, pglimit.Config{Policies: faultPolicies(), Timeout: 2 * time.Second})
	db.Exec(t, `
		CREATE FUNCTION public.stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(2); RETURN NULL; END';
		CREATE TRIGGER stall BEFORE INSERT ON pglimit.denials EXECUTE FUNCTION public.stall()`)
	requireExactRace(t, []*pglimit.Limiter{lim}, pglimit.Request{Key: "key_123"}, faultLimit+1, faultLimit)
	awaitValue(t, db, true, `SELECT count(*) > 0`+limiterSessions+` AND wait_event = 'PgSleep'`)
	lim.Close()
	expectValue(t, db, 1, `SELECT coalesce(sum(denied), 0)::bigint FROM pglimit.denials`)
}
