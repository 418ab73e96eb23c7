package migrations_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const firstRelease = 20270102000030

// released returns a database that has the schema of 0.1.0.
func released(t *testing.T) *testdb.DB {
	t.Helper()
	db := testdb.Empty(t)
	if _, err := newProvider(t, db.URL).UpTo(t.Context(), firstRelease); err != nil {
		t.Fatal(err)
	}
	return db
}

// releasedDesk returns a desk at a database that 0.1.0 has filled. It is 12:00:25,
// in the middle of windows that opened at noon.
func releasedDesk(t *testing.T) *desk {
	t.Helper()
	d := deskAt(t, released(t))
	fill := func(name string, then time.Duration) {
		script, err := os.ReadFile("testdata/v0.1.0/" + name)
		if err != nil {
			t.Fatal(err)
		}
		d.db.Exec(t, string(script))
		d.clock.Advance(then)
	}
	fill("start.sql", 20*time.Second)
	fill("later.sql", 5*time.Second)
	return d
}

// upgrade migrates, and freezes the clock again, since the migration replaces it.
func (d *desk) upgrade(t *testing.T) {
	t.Helper()
	up(t, d.db.Pool)
	d.clock = d.db.FreezeClock(t, d.clock.Now())
}

func upgradedDesk(t *testing.T) *desk {
	t.Helper()
	d := releasedDesk(t)
	d.upgrade(t)
	d.startLimiter(deskTiers...)
	return d
}

func standardRequest(key, workspace string, cost int) pglimit.Request {
	return pglimit.Request{Key: key, Workspace: workspace, App: "office", Policies: []string{"standard"}, Cost: cost}
}

func (d *desk) admits(r pglimit.Request, remaining int) {
	d.t.Helper()
	if got := d.allow(r); !got.Allowed || got.Remaining != remaining {
		d.t.Errorf("%s got %+v, want it admitted with %d left", r.Key, got, remaining)
	}
}

func (d *desk) denies(r pglimit.Request, wait time.Duration) {
	d.t.Helper()
	if got := d.allow(r); got.Allowed || got.RetryAfter != wait {
		d.t.Errorf("%s got %+v, want it denied for %v", r.Key, got, wait)
	}
}

// supportsView is what support can read, in the columns that 0.1.0 has.
func (d *desk) supportsView() string {
	d.t.Helper()
	var pages []string
	for _, query := range []string{
		`SELECT key, workspace, policy, app, used, max_requests, remaining, burst_remaining, resets_at, window_seconds, source, override_id, enforced
		 FROM pglimit.usage ORDER BY 1, 2, 3, 4`,
		`SELECT name, max_requests, window_seconds, algorithm, per, per_app, burst_factor, burst_seconds, shadow, suspended
		 FROM pglimit.policies ORDER BY 1`,
		`SELECT id, key, workspace, policy, max_requests, expires_at, reason FROM pglimit.overrides ORDER BY 1`,
		`SELECT change_id, step, changed_at, changed_by, action, override_id, key, workspace, policy,
		        old_max_requests, new_max_requests, old_expires_at, new_expires_at, old_reason, new_reason
		 FROM pglimit.override_history ORDER BY step`,
		`SELECT minute, key, workspace, policy, shadow, denied FROM pglimit.denials ORDER BY 1, 2`,
		`SELECT policy, max_requests, source, expires_at, reason, enforced FROM pglimit.limits_for('raised', 'globex')`,
	} {
		page := d.run(query)
		if page == "" {
			d.t.Fatalf("%s: no rows", query)
		}
		pages = append(pages, page)
	}
	return strings.Join(pages, "\n\n")
}

func TestUpgradeKeepsWhatSupportSees(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	d.shows("bursting|10|7\nfixed|3|\nplanned|6|\nrolling|10|10\n|20|", `SELECT key, used, burst_remaining FROM pglimit.usage ORDER BY 1`)
	before := d.supportsView()
	d.upgrade(t)
	expectSame(t, before, d.supportsView())
	d.startLimiter(deskTiers...)
	expectSame(t, before, d.supportsView())
}

func TestUpgradeKeepsOpenWindows(t *testing.T) {
	t.Parallel()
	d := upgradedDesk(t)
	d.admits(bulkRequest("fixed"), 1)
	d.admits(bulkRequest("fixed"), 0)
	d.denies(bulkRequest("fixed"), 35*time.Second)
	d.admits(bulkRequest("forgiven"), 4)

	// The 4 from noon are released at 12:01:00, and the other 6 at 12:01:20. Without a workspace there is no burst.
	d.denies(standardRequest("rolling", "", 4), 35*time.Second)
	d.denies(standardRequest("rolling", "", 5), 55*time.Second)
	d.clock.Advance(35 * time.Second)
	d.admits(standardRequest("rolling", "", 3), 1)
}

func TestUpgradeKeepsAnOpenBurst(t *testing.T) {
	t.Parallel()
	d := upgradedDesk(t)
	if got := d.allow(standardRequest("bursting", "initech", 2)); !got.Burst || got.BurstRemaining != 5 {
		t.Errorf("got %+v, want a burst with 5 left", got)
	}
	d.clock.Advance(5 * time.Second)
	d.denies(standardRequest("bursting", "initech", 1), 50*time.Second)
}

func TestUpgradeKeepsOverridesAndSuspensionsInForce(t *testing.T) {
	t.Parallel()
	d := upgradedDesk(t)
	d.admits(bulkRequest("raised"), 69)
	d.admits(bulkRequest("expired"), 4)
	d.admits(standardRequest("any", "globex", 1), 2147483646)
	if got := d.allow(pglimit.Request{Workspace: "acme", Policies: []string{"events"}}); !got.Allowed || got.ShadowDenied != "events" {
		t.Errorf("got %+v, want the spent but suspended policy to admit", got)
	}
}

func TestUpgradeKeepsHistoryThatCanBeUndone(t *testing.T) {
	t.Parallel()
	d := upgradedDesk(t)
	d.refuses("has since changed", undoChange, 1)
	d.shows("1", undoChange, 2)
	d.shows("50|contract", `SELECT max_requests, reason FROM pglimit.overrides WHERE key = 'raised' AND expires_at IS NULL`)
	d.run(undoChange, 1)
	d.shows("", listOverrides)
	d.admits(bulkRequest("raised"), 4)
}

func TestUpgradeKeepsIdempotencyRecords(t *testing.T) {
	t.Parallel()
	d := upgradedDesk(t)
	keys, err := idempotency.New(t.Context(), testdb.Connect(t, d.app.URL), idempotency.Config{Scope: func(*http.Request) string { return "acme" }})
	if err != nil {
		t.Fatal(err)
	}
	defer keys.Close()

	retry := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/orders", strings.NewReader(`{"item":7}`))
	retry.Header.Set("Content-Type", "application/json")
	retry.Header.Set(idempotency.KeyHeader, "order-1")
	w := httptest.NewRecorder()
	keys.AtMostOnce(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the handler ran again") })).ServeHTTP(w, retry)
	if w.Code != http.StatusCreated || w.Body.String() != "order 1" || w.Header().Get("Location") != "/orders/1" {
		t.Errorf("got %d %v %q, want the stored response", w.Code, w.Header(), w.Body)
	}
}

func TestUpgradedDatabaseEqualsAFreshOne(t *testing.T) {
	t.Parallel()
	d, fresh := releasedDesk(t), testdb.New(t)
	up(t, d.db.Pool)
	fresh.Exec(t, "SELECT pglimit.grant_app($1), pglimit.grant_support($2)", d.app.Name, d.support.Name)
	expectSame(t, describe(t, fresh, inSchema, nothing), describe(t, d.db, inSchema, nothing))
}

func TestDownReturnsAFilledDatabaseToTheRelease(t *testing.T) {
	t.Parallel()
	d := releasedDesk(t)
	objects, data := describe(t, d.db, inSchema, nothing), d.supportsView()
	up(t, d.db.Pool)
	if _, err := newProvider(t, d.db.URL).DownTo(t.Context(), firstRelease); err != nil {
		t.Fatal(err)
	}
	d.db.FreezeClock(t, d.clock.Now())
	expectSame(t, objects, describe(t, d.db, inSchema, nothing))
	expectSame(t, data, d.supportsView())
}
