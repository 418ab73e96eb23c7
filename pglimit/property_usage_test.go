package pglimit_test

import (
	"fmt"
	"slices"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/jackc/pgx/v5"
	"pgregory.net/rapid"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
	"github.com/pglimit/pglimit/pglimit"
)

type comparedUsage struct {
	Key, Workspace, Policy, App, Source    string
	Used, Limit, Remaining, BurstRemaining int64
	ResetsAt                               time.Time
	Enforced                               bool
}

// compareUsage checks each row of the view pglimit.usage against the model, and that a
// counter with no row holds nothing.
func (s *scenario) compareUsage(t *rapid.T) {
	s.compareQuotaUsage(t)

	// The view does not say which definition a row belongs to.
	rows, _ := s.db.Pool.Query(t.Context(), `
		SELECT coalesce(key, ''), coalesce(workspace, ''), policy, coalesce(app, ''), source,
		       used, max_requests, remaining, coalesce(burst_remaining, 0), resets_at, enforced
		FROM pglimit.usage WHERE policy <> $1`, s.reshaped)
	usage, err := pgx.CollectRows(rows, pgx.RowToStructByPos[comparedUsage])
	must(t, err)

	shown := map[account]bool{}
	for _, got := range usage {
		r := pglimit.Request{Key: got.Key, Workspace: got.Workspace, App: got.App, Policies: []string{got.Policy}}
		if got.Source != "policy" {
			r.Limits = map[string]int{got.Policy: int(got.Limit)}
		}
		if got.Source == "plan override" {
			r.Plan, r.Limits = "pro", nil
		}
		if diff := cmp.Diff(s.usageInModel(t, r, got), got); diff != "" {
			t.Fatalf("usage differs (-memory +PostgreSQL):\n%s", diff)
		}
		shown[accountOf(s.rules.policies[got.Policy], r)] = true
		s.seen["usage row"]++
	}
	s.eachCounter(func(p pglimit.Policy, r pglimit.Request) {
		if p.Name == s.reshaped || shown[accountOf(p, r)] {
			return
		}
		if used := s.usageInModel(t, r, comparedUsage{}).Used; used != 0 {
			t.Fatalf("usage has no row for %+v, which has used %d", r, used)
		}
	})
}

// usageInModel returns the row with all that a peek at the model can tell of it.
func (s *scenario) usageInModel(t *rapid.T, r pglimit.Request, row comparedUsage) comparedUsage {
	peek, err := s.model.limiter.Resolve(core.Peek, r)
	must(t, err)
	var o core.Outcome
	s.model.store.Do(peek, &o)
	result, it := o.Results[0], &peek.Items[0]
	row.Limit, row.Enforced = result.Limit, !result.Shadow
	switch result.Verdict {
	case core.Fits:
		row.ResetsAt = result.Reset.UTC()
	case core.FromBurst:
		row.ResetsAt, row.BurstRemaining = result.Reset.UTC(), result.Remaining
	case core.Over:
		row.ResetsAt, row.BurstRemaining = result.Reset.UTC(), 0
	case core.Never:
	}

	// A cost that never fits leaves the burst out of the answer.
	it.Cost = core.MaxLimit + 1
	s.model.store.Do(peek, &o)
	row.Used, row.Remaining = memory.Capacity(it.Policy, row.Limit)-o.Results[0].Remaining, max(o.Results[0].Remaining, 0)
	return row
}

// compareQuotaUsage checks pglimit.quota_usage against the ledger, and so against the
// admitted and settled requests alone.
func (s *scenario) compareQuotaUsage(t *rapid.T) {
	rows, _ := s.db.Pool.Query(t.Context(), `
		SELECT format('%s %s %s %s %s %s %s', policy, key, CASE WHEN key IS NULL THEN workspace END, app,
		              pglimit.micros(period_start), pglimit.micros(period_end), used)
		FROM pglimit.quota_usage`)
	got, err := pgx.CollectRows(rows, pgx.RowTo[string])
	must(t, err)

	want := []string{}
	for a, periods := range s.ledger.periods {
		key, workspace := a.subject, ""
		if a.per == pglimit.PerWorkspace {
			key, workspace = workspace, key
		}
		for _, p := range periods {
			want = append(want, fmt.Sprintf("%s %s %s %s %d %d %d", a.policy, key, workspace, a.app, p.start.UnixMicro(), p.end.UnixMicro(), p.used))
		}
	}
	slices.Sort(got)
	slices.Sort(want)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("quota_usage differs (-served +PostgreSQL):\n%s", diff)
	}
	s.seen["quota_usage row"] += len(got)
}
