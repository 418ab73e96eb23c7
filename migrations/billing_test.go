package migrations_test

import (
	"strings"
	"testing"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func spendQuota(d *desk) {
	d.t.Helper()
	d.startLimiter(pglimit.Policy{Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: 10, Per: pglimit.PerWorkspace})
	d.allow(pglimit.Request{Workspace: "acme", Policies: []string{"monthly"}, Cost: 4})
	d.lim.Close()
}

func TestSupportReadsQuotaUsage(t *testing.T) {
	t.Parallel()
	upgraded := releasedDesk(t)
	upgraded.upgrade(t)
	for _, d := range []*desk{deskAt(t, testdb.New(t)), upgraded} {
		spendQuota(d)
		d.run(`SELECT pglimit.set_limit(workspace => 'acme', policy => 'monthly', max_requests => 50)`)
		d.shows("|acme|monthly||2030-03-01 00:00:00+00|2030-04-01 00:00:00+00|4|50", `SELECT * FROM pglimit.quota_usage`)
		d.refuses("permission denied", `UPDATE pglimit.quota_periods SET used = 0`)
		d.as(d.app.URL).refuses("permission denied", `SELECT * FROM pglimit.quota_usage`)
	}
}

func TestDownKeepsTheRecordOfQuotaUsage(t *testing.T) {
	t.Parallel()
	d := deskAt(t, testdb.New(t))
	spendQuota(d)
	provider := newProvider(t, d.db.URL)
	const remedy = "TRUNCATE pglimit.quota_periods"
	if _, err := provider.DownTo(t.Context(), firstRelease); err == nil || !strings.Contains(err.Error(), remedy) {
		t.Fatalf("got %v, want an error that names %s", err, remedy)
	}
	d.shows("4", `SELECT used FROM pglimit.quota_usage`)

	d.db.Exec(t, remedy)
	if _, err := provider.DownTo(t.Context(), firstRelease); err != nil {
		t.Fatal(err)
	}
}
