package integration_test

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// expectLocalAdmissions sends a request until it is denied, while the database is down.
func expectLocalAdmissions(t *testing.T, lim *pglimit.Limiter, req pglimit.Request, want int) {
	t.Helper()
	admitted := 0
	for ; admitted <= want; admitted++ {
		res, err := lim.Reserve(t.Context(), req)
		if err != nil || res.Allowed && !res.Degraded {
			t.Fatalf("%+v: got %+v and error %v, want a degraded decision", req, res, err)
		}
		if !res.Allowed {
			break
		}
	}
	if admitted != want {
		t.Errorf("%+v: %d admitted in the outage, want %d", req, admitted, want)
	}
}

// denialLifetime outlasts the cache of denials, which would hide what an outage starts from.
const denialLifetime = 600 * time.Millisecond

func TestAnOutageStartsFromTheLastKnownCounts(t *testing.T) {
	t.Parallel()
	const limit = 10
	db := testdb.New(t)
	proxy := startFaultProxy(t, db)
	policies := []pglimit.Policy{
		{Name: "fixed", Limit: limit, Window: time.Hour},
		{Name: "lockout", Limit: limit, Window: time.Hour, Lockout: 2 * time.Hour},
		{Name: "rolling", Limit: limit, Window: time.Hour, Algorithm: pglimit.Rolling},
		{Name: "bucket", Limit: limit, Window: 24 * time.Hour, Algorithm: pglimit.TokenBucket},
		{Name: "places", Limit: limit, Window: time.Hour, Algorithm: pglimit.Concurrent},
		{Name: "team", Limit: limit, Window: time.Hour, Per: pglimit.PerWorkspace},
	}
	lim := startPatientLimiters(t, 1, testdb.Connect(t, proxy.url), pglimit.Config{Policies: policies})[0]
	other := startPatientLimiters(t, 1, db.Pool, pglimit.Config{Policies: policies})[0]

	histories := map[string]struct {
		elsewhere, here []int // costs
		left            int
	}{
		"spent":                 {nil, []int{5, 5}, 0},
		"half spent":            {nil, []int{5}, 5},
		"denied a cost of 2":    {[]int{10}, []int{2}, 0},
		"denied with room left": {[]int{9}, []int{2}, 1},
		"denied when little":    {[]int{2}, []int{9}, 8},
		"never fitted":          {[]int{10}, []int{11}, 0},
		"mostly elsewhere":      {[]int{7}, []int{1}, 2},
	}
	forEach := func(visit func(req pglimit.Request, elsewhere, here []int, left int)) {
		for _, p := range policies {
			for name, h := range histories {
				visit(pglimit.Request{Key: name, Workspace: name, Policies: []string{p.Name}}, h.elsewhere, h.here, h.left)
			}
		}
	}
	spend := func(lim *pglimit.Limiter, req pglimit.Request, costs []int) {
		for _, cost := range costs {
			req.Costs = map[string]int{req.Policies[0]: cost}
			if res, err := lim.Reserve(t.Context(), req); err != nil || res.Degraded {
				t.Fatalf("%+v: got %+v and error %v", req, res, err)
			}
		}
	}
	forEach(func(req pglimit.Request, elsewhere, here []int, _ int) {
		spend(other, req, elsewhere)
		spend(lim, req, here)
	})
	proxy.Stop()
	time.Sleep(denialLifetime)
	forEach(func(req pglimit.Request, _, _ []int, left int) { expectLocalAdmissions(t, lim, req, left) })
}

// A copyDrill edits overrides, and reads a limiter's copy of them by cutting its database off.
type copyDrill struct {
	t     *testing.T
	db    *testdb.DB
	proxy *faultProxy
	tap   *wiretap
	lim   *pglimit.Limiter
}

// startCopyDrill runs the SQL before the limiter starts. Its wiretap counts the pages of whole reloads.
func startCopyDrill(t *testing.T, sql string) *copyDrill {
	t.Helper()
	d := &copyDrill{t: t, db: testdb.New(t)}
	startPatientLimiters(t, 1, d.db.Pool, pglimit.Config{})[0].Close()
	d.db.Exec(t, sql)
	d.proxy = startFaultProxy(t, d.db)
	d.tap = newWiretap(t, d.proxy.url+"&default_query_exec_mode=exec")
	d.tap.word = "read_overrides"
	d.lim = startPatientLimiters(t, 1, d.tap.pool, pglimit.Config{Logger: slog.New(slog.DiscardHandler)})[0]
	return d
}

// awaitCopy ends in an outage, in which each caller has the given limit. The database decides
// no request of theirs, and the limiter hears of changes from another key's.
func (d *copyDrill) awaitCopy(want map[[2]string]int) {
	d.t.Helper()
	wait := 100 * time.Millisecond
	for began := time.Now(); ; wait *= 2 {
		_ = d.proxy.Start() // It fails if it is running.
		awaitExactDecision(d.t, d.lim.Peek, pglimit.Request{Key: "bystander"})
		// A reload that is cut off starts again, so let it end, however slow the machine is.
		for pages := int64(-1); pages != d.tap.matches.Load(); time.Sleep(wait) {
			pages = d.tap.matches.Load()
		}
		d.proxy.Stop()

		var wrong []string
		for caller, limit := range want {
			got, err := d.lim.Peek(d.t.Context(), pglimit.Request{Key: caller[0], Workspace: caller[1]})
			if err != nil || !got.Degraded || got.Limit != limit {
				wrong = append(wrong, fmt.Sprintf("\n%v: got %+v and error %v, want the limit %d", caller, got, err, limit))
			}
		}
		if len(wrong) == 0 {
			return
		}
		if time.Since(began) > faultPatience {
			d.t.Fatal("in the outage:", wrong)
		}
	}
}

func TestAnOutageKnowsOverridesThatItNeverMet(t *testing.T) {
	t.Parallel()
	d := startCopyDrill(t, `INSERT INTO pglimit.overrides (key, workspace, policy, max_requests)
		VALUES ('raised', NULL, 'default', 30), ('stopped', NULL, 'default', 0), (NULL, 'acme', 'default', 4), ('rolling', NULL, 'rolling', 1)`)
	d.proxy.Stop()
	for caller, want := range map[[2]string]int{{"raised", "acme"}: 30, {"stopped"}: 0, {"member", "acme"}: 4, {"rolling"}: faultLimit} {
		expectLocalAdmissions(t, d.lim, pglimit.Request{Key: caller[0], Workspace: caller[1]}, want)
	}

	pages := d.tap.matches.Load()
	d.db.Exec(t, `
		SELECT pglimit.set_limit('new', 2, 'default'), pglimit.clear_limit('stopped', 'default');
		SELECT pglimit.set_limit(workspace => 'acme', policy => 'default', max_requests => 6, expires_at => now() + interval '1 day');
		UPDATE pglimit.overrides SET key = 'renamed' WHERE key = 'raised'`)
	d.awaitCopy(map[[2]string]int{{"new"}: 2, {"stopped"}: faultLimit, {"k", "acme"}: 6, {"raised"}: faultLimit, {"renamed"}: 30})
	d.db.Exec(t, `SELECT pglimit.undo((SELECT max(change_id) FROM pglimit.override_history))`)
	d.awaitCopy(map[[2]string]int{{"new"}: faultLimit, {"stopped"}: 0, {"k", "acme"}: 4, {"raised"}: 30, {"renamed"}: faultLimit})
	d.db.Exec(t, `TRUNCATE pglimit.overrides`)
	d.awaitCopy(map[[2]string]int{{"stopped"}: faultLimit, {"k", "acme"}: faultLimit})
	expectAtMost(t, "pages reloaded for small edits", d.tap.matches.Load()-pages, 0)

	d.db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests) SELECT 'key_' || n, 'default', n FROM generate_series(1, 1200) n`)
	d.awaitCopy(map[[2]string]int{{"key_1"}: 1, {"key_1001"}: 1001, {"key_1200"}: 1200})
}

func TestAnOutageKeepsExpiries(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	clock, proxy := db.FreezeClock(t, time.Date(2030, time.March, 4, 12, 0, 0, 0, time.UTC)), startFaultProxy(t, db)
	startPatientLimiters(t, 1, db.Pool, pglimit.Config{})[0].Close()
	db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests, expires_at) VALUES
		('before', 'default', 0, pglimit.clock() + '1 minute'),
		('during', 'default', 0, pglimit.clock() + '1 hour 1 second'), ('during', 'default', 3, NULL),
		('after',  'default', 0, pglimit.clock() + '2 hours')`)
	lim := startPatientLimiters(t, 1, testdb.Connect(t, proxy.url), pglimit.Config{})[0]
	requireExactRace(t, []*pglimit.Limiter{lim}, pglimit.Request{Key: "before"}, 1, 0)

	clock.Advance(time.Hour)
	awaitExactDecision(t, lim.Allow, pglimit.Request{Key: "bystander"})
	proxy.Stop()
	time.Sleep(1100 * time.Millisecond)
	for key, want := range map[string]int{"before": faultLimit, "during": 3, "after": 0} {
		expectLocalAdmissions(t, lim, pglimit.Request{Key: key}, want)
	}
}

// fillOverrides passes over the triggers, which would take seconds for so many rows.
func fillOverrides(n int) string {
	return fmt.Sprintf(`ALTER TABLE pglimit.overrides DISABLE TRIGGER USER;
		INSERT INTO pglimit.overrides (key, policy, max_requests)
		SELECT 'key_' || n, 'default', 5 FROM generate_series(1, %d) n;
		ALTER TABLE pglimit.overrides ENABLE TRIGGER USER;`, n)
}

func TestTheCopyOfOverridesIsBoundedWithZerosFirst(t *testing.T) {
	t.Parallel()
	d := startCopyDrill(t, fillOverrides(120_010)+`SELECT pglimit.set_limit('stopped', 0, 'default')`)
	d.awaitCopy(map[[2]string]int{{"stopped"}: 0, {"key_119999"}: 5, {"key_120000"}: faultLimit})

	pages := d.tap.matches.Load()
	d.db.Exec(t, `SELECT pglimit.set_limit(key, n, 'default') FROM (VALUES ('key_1', 6), ('key_120005', 0), ('late', 7)) AS edits (key, n)`)
	d.awaitCopy(map[[2]string]int{{"key_1"}: 6, {"key_120005"}: 0, {"late"}: faultLimit})
	expectAtMost(t, "pages reloaded for a small edit", d.tap.matches.Load()-pages, 0)

	// Small edits make room for those that were left out.
	for _, from := range []int{1, 601} {
		d.db.Exec(t, `DELETE FROM pglimit.overrides WHERE id BETWEEN $1 AND $1 + 599`, from)
		d.awaitCopy(map[[2]string]int{{fmt.Sprint("key_", from)}: faultLimit})
	}
	d.awaitCopy(map[[2]string]int{{"key_120000"}: 5, {"late"}: 7})
}

func TestColleaguesEditsDoNotWaitForEachOther(t *testing.T) {
	t.Parallel()
	d := startCopyDrill(t, "SELECT")
	insertCounters(t, d.db, "acme", 2)
	edit := func(key string, limit int) pgx.Tx {
		return holdTransaction(t, d.db.URL, fmt.Sprintf(
			`SET lock_timeout = '1s'; SELECT pglimit.set_limit('%s', %d, 'default'), pglimit.reset_usage('%[1]s')`, key, limit))
	}
	first, second, abandoned := edit("acme_1", 1), edit("acme_2", 2), edit("acme_3", 3)

	// The edit that began first commits last, after the copy has passed the other.
	requireFaultStep(t, second.Commit(t.Context()))
	d.awaitCopy(map[[2]string]int{{"acme_1"}: faultLimit, {"acme_2"}: 2})
	requireFaultStep(t, abandoned.Rollback(t.Context()))
	requireFaultStep(t, first.Commit(t.Context()))
	d.awaitCopy(map[[2]string]int{{"acme_1"}: 1, {"acme_2"}: 2, {"acme_3"}: faultLimit})
}
