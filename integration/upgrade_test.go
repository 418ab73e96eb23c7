package integration_test

import (
	"context"
	"crypto/rand"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/migrations"
)

// firstRelease is the commit of 0.1.0.
const firstRelease = "f569bc3"

func buildFirstRelease(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	cmd := exec.CommandContext(t.Context(), "sh", "-ec",
		`git -C "$1" archive --output "$PWD/source.tar" "$2"; tar -xf source.tar; go build -buildvcs=false -o demo ./cmd/demo`,
		"sh", doctest.Root(t), firstRelease)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("build the demo of commit %s, which a shallow clone lacks: %v\n%s", firstRelease, err, out)
	}
	return filepath.Join(dir, "demo")
}

// A rollout is two demos under steady load, behind a balancer that drains one before it is replaced.
type rollout struct {
	t     *testing.T
	slots [2]struct {
		sync.RWMutex
		demo *demotest.Demo
	}
	served, created atomic.Int64
	degraded        int // decisions of the demos that have been retired
}

// load reads, writes and exports until stop is called. Any answer but a success fails the test.
func (d *rollout) load(secret string) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var callers sync.WaitGroup
	for i := range 6 {
		callers.Go(func() {
			slot := &d.slots[i%2]
			for ctx.Err() == nil {
				r := []demotest.Request{
					{Path: "/v1/office/documents", Secret: secret},
					{Method: http.MethodPost, Path: "/v1/office/export", Secret: secret},
					createOnce(secret, rand.Text()),
				}[i%3]
				slot.RLock()
				response, err := slot.demo.Send(context.Background(), r)
				slot.RUnlock()
				if err != nil || response.Status >= 300 {
					d.t.Errorf("%s %s got %d %s, %v", r.Method, r.Path, response.Status, response.Body, err)
				}
				if d.served.Add(1); response.Status == http.StatusCreated {
					d.created.Add(1)
				}
			}
		})
	}
	stop = func() {
		cancel()
		callers.Wait()
	}
	d.t.Cleanup(stop)
	return stop
}

func createOnce(secret, idempotencyKey string) demotest.Request {
	return demotest.Request{
		Method: http.MethodPost, Path: "/v1/office/documents", Secret: secret, Body: `{"title":"Plan"}`,
		Header: http.Header{"Idempotency-Key": {idempotencyKey}},
	}
}

// carryOn waits until the load has met the rollout as it now is.
func (d *rollout) carryOn() {
	d.t.Helper()
	goal := d.served.Load() + 300
	awaitCondition(d.t, 20*time.Second, "300 more requests", func() bool { return d.served.Load() >= goal })
}

// replace retires the demo in a slot. Its successor is nil once the load has stopped.
func (d *rollout) replace(i int, successor *demotest.Demo) {
	d.t.Helper()
	slot := &d.slots[i]
	slot.Lock()
	retired := slot.demo
	slot.demo = successor
	slot.Unlock()

	metrics := retired.Do(d.t, demotest.Request{Path: "/metrics"}).Body
	for _, m := range regexp.MustCompile(`(?m)^pglimit_decisions_total\{degraded="true".* (\d+)$`).FindAllStringSubmatch(metrics, -1) {
		n, err := strconv.Atoi(m[1])
		testdb.Require(d.t, err)
		d.degraded += n
	}
	retired.Stop(d.t)
}

// The test follows the steps under "Upgrading from 0.1.0" in CHANGELOG.md.
func TestDemoUpgradesUnderLoad(t *testing.T) {
	if !*long {
		t.Skip("builds 0.1.0 from the git history; run with -long")
	}
	released := buildFirstRelease(t)
	t.Run("default timeout", func(t *testing.T) { upgradeUnderLoad(t, released, 0) })
	t.Run("no decision times out", func(t *testing.T) { upgradeUnderLoad(t, released, 30*time.Second) })
}

func upgradeUnderLoad(t *testing.T, released string, timeout time.Duration) {
	db := testdb.Empty(t)
	current := demotest.Options{DatabaseURL: db.URL, Profile: "tiered", Timeout: timeout, Binary: demotest.Binary(t)}
	old := current
	old.Binary = released
	fleet := demotest.StartFleet(t, old, old)
	d := &rollout{t: t}
	d.slots[0].demo, d.slots[1].demo = fleet[0], fleet[1]

	// One key is busy throughout. The other spends before the upgrade, within the minute that its counts last.
	busy, resting := fleet[0].NewKey(t, "busy", "globex"), fleet[0].NewKey(t, "resting", "acme")
	db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests) SELECT 'busy', name, 1000000 FROM pglimit.policies WHERE per = 'key'`)
	db.Exec(t, `SELECT pglimit.set_limit('resting', 12, 'bulk', reason => 'contract')`)
	export := demotest.Request{Method: http.MethodPost, Path: "/v1/office/export", Secret: resting}
	event := demotest.Request{Method: http.MethodPost, Path: "/v1/office/events", Secret: resting}
	floodAdmits(t, fleet, export, 7, 7, http.StatusOK)
	floodAdmits(t, fleet, event, 100, 100, http.StatusOK)
	stored := fleet[0].Do(t, createOnce(resting, "before"))
	const ownView = `CREATE VIEW public.spent AS SELECT key, used, max_requests FROM pglimit.usage`
	db.Exec(t, ownView)

	stopLoad := d.load(busy)
	d.carryOn()

	db.Exec(t, `DROP VIEW public.spent`)
	testdb.Require(t, migrations.Up(t.Context(), db.Pool))
	d.carryOn()
	for i := range fleet {
		fleet[i] = demotest.Start(t, current)
		d.replace(i, fleet[i])
		d.carryOn()
	}
	db.Exec(t, ownView)
	stopLoad()

	floodAdmits(t, fleet, export, 10, 12-7, http.StatusOK)
	floodAdmits(t, fleet, event, 30, 120-100, http.StatusOK)
	if retry := fleet[1].Do(t, createOnce(resting, "before")); retry.Body != stored.Body || retry.Header.Get("Idempotent-Replayed") != "true" {
		t.Errorf("a retry of a write to 0.1.0 got %d %s, want a replay of %s", retry.Status, retry.Body, stored.Body)
	}
	if n := testdb.Value[int64](t, db.Pool, `SELECT count(*) FROM demo.documents WHERE workspace = 'globex'`); n != d.created.Load() {
		t.Errorf("%d documents after %d writes", n, d.created.Load())
	}

	// The database has every request but those that the failure mode decided.
	// One of those that timed out may have been counted all the same.
	d.replace(0, nil)
	d.replace(1, nil)
	served, counted := int(d.served.Load()), testdb.Value[int](t, db.Pool, `SELECT sum(used)::integer FROM public.spent WHERE key = 'busy'`)
	t.Logf("%d requests served, %d of them by the failure mode, and %d counted", served, d.degraded, counted)
	if exact := served - d.degraded; counted < exact || counted > served || timeout > 0 && counted != exact {
		t.Errorf("the database has counted %d requests, and decided %d", counted, exact)
	}

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	restart := exec.CommandContext(ctx, released, "-addr", "127.0.0.1:0")
	restart.Env = append(os.Environ(), "DATABASE_URL="+db.URL)
	if out, err := restart.CombinedOutput(); err == nil || strings.Contains(string(out), "serving on") {
		t.Errorf("0.1.0 started on the upgraded database, which the changelog says it cannot: %v\n%s", err, out)
	}
}
