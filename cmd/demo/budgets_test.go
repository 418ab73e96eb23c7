package main

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/doctest"
)

func readOverview(t *testing.T, demo *demotest.Demo, secret string) (o overview) {
	t.Helper()
	demo.Do(t, demotest.Request{Path: "/demo/budgets", Secret: secret}).Decode(t, &o)
	if len(o.Routes) == 0 {
		t.Fatalf("no routes in %+v", o)
	}
	return o
}

func readBudget(t *testing.T, demo *demotest.Demo, secret, policy string) budget {
	t.Helper()
	budgets := readOverview(t, demo, secret).Budgets
	i := slices.IndexFunc(budgets, func(b budget) bool { return b.Policy == policy })
	if i < 0 {
		t.Fatalf("no budget for %s in %+v", policy, budgets)
	}
	return budgets[i]
}

func TestBudgetsAgreeWithHeaders(t *testing.T) {
	t.Parallel()
	for _, profile := range []string{"flat", "tiered"} {
		db, demo := start(t, profile)
		db.FreezeClock(t, time.Now())
		secret := demo.NewKey(t, "key_123", "acme")
		for _, route := range readOverview(t, demo, secret).Routes {
			r := demo.Do(t, request(route.call, secret))
			b := readBudget(t, demo, secret, route.Policies[0])
			limit, remaining := r.Int(t, "X-RateLimit-Limit"), r.Int(t, "X-RateLimit-Remaining")
			if r.Status >= 300 || b.Limit != limit || b.Remaining != remaining || route.Flood <= limit {
				t.Errorf("%s: %+v has the budget %+v after a %d with %d of %d remaining", profile, route, b, r.Status, remaining, limit)
			}
		}
	}
}

func TestBurstIsFoundForAnyWorkspace(t *testing.T) {
	t.Parallel()
	db, demo := start(t, "tiered")
	db.FreezeClock(t, time.Now())

	for i, workspace := range oddNames {
		key := fmt.Sprint("key_", i)
		db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests) VALUES ($1, 'standard', 3)`, key)
		secret := demo.NewKey(t, key, workspace)
		demo.Flood(t, 4, request(listCall, secret))
		want := burst{Size: 3, Seconds: 10, Left: 2, ClosesAfterMS: 10_000, NextAfterMS: 70_000}
		if got := *readBudget(t, demo, secret, "standard").Burst; got != want {
			t.Errorf("the burst of %q is %+v, want %+v", workspace, got, want)
		}
	}
}

var oddNames = []string{"key_123", `<b>'x"`, `back\slash\'`, "מפתח", " padded\u00a0", "two\nlines", "\u200fmarked", strings.Repeat("k", 300)}

func TestRaiseSQLWorksForAnyKey(t *testing.T) {
	t.Parallel()
	db, demo := start(t, "tiered")

	for _, id := range oddNames {
		secret := demo.NewKey(t, id, id)
		for times := 2; times <= 3; times++ {
			before := readBudget(t, demo, secret, "bulk")
			db.Exec(t, before.SQL)
			if got := readBudget(t, demo, secret, "bulk").Limit; got != times*10 {
				t.Errorf("the limit is %d after %s, want %d", got, before.SQL, times*10)
			}
		}
		sql := readBudget(t, demo, secret, officeEvents).SQL
		db.Exec(t, sql)
		if got := readBudget(t, demo, secret, officeEvents).Limit; got != 240 {
			t.Errorf("the limit is %d after %s, want 240", got, sql)
		}
	}
}

func TestBlockSQLWorksForAnyKey(t *testing.T) {
	t.Parallel()
	db, demo := start(t, "flat")

	for _, id := range oddNames {
		secret := demo.NewKey(t, id, "acme")
		for _, want := range []int{http.StatusForbidden, http.StatusOK} {
			db.Exec(t, readOverview(t, demo, secret).BlockSQL)
			eventually(t, "the page shows the edit", func() bool { return readOverview(t, demo, secret).Blocked == (want != http.StatusOK) })
			eventually(t, "requests obey it", func() bool { return demo.Do(t, request(exportCall, secret)).Status == want })
		}
	}
}

func TestBlockSQLLiftsTheBlockThatHolds(t *testing.T) {
	t.Parallel()
	for _, profile := range []string{"flat", "tiered", "metered"} {
		t.Run(profile, func(t *testing.T) {
			t.Parallel()
			db, demo := start(t, profile)
			secret := demo.NewKey(t, "key_123", "o'neill")
			db.Exec(t, `SELECT pglimit.block('key_123'), pglimit.block(workspace => 'o''neill')`)
			for _, subject := range []string{`key => 'key_123'`, `workspace => 'o''neill'`} {
				want := "SELECT * FROM pglimit.unblock(" + subject + ");"
				eventually(t, "the page offers "+want, func() bool { return readOverview(t, demo, secret).BlockSQL == want })
				db.Exec(t, want)
			}
			eventually(t, "the key is served", func() bool { return demo.Do(t, request(listCall, secret)).Status == http.StatusOK })
		})
	}
}

func TestManualShowsThePagesSQL(t *testing.T) {
	t.Parallel()
	db, demo := start(t, "metered")
	secret := demo.NewKey(t, sample.key, sample.workspace)

	lines := strings.Split(strings.TrimSpace(doctest.Blocks(t, "docs/demo.md", "sql")[0].Code), "\n")
	run := func(line int, shown string) {
		t.Helper()
		if shown != lines[line] {
			t.Errorf("the page shows %s, and the manual %s", shown, lines[line])
		}
		db.Exec(t, lines[line])
	}
	run(0, readBudget(t, demo, secret, ratePolicy).SQL)
	if limit := demo.Do(t, request(listCall, secret)).Int(t, "X-RateLimit-Limit"); limit != 20 {
		t.Errorf("the limit is %d, want 20", limit)
	}
	run(1, readOverview(t, demo, secret).BlockSQL)
	eventually(t, "the key is blocked", func() bool { return demo.Do(t, request(listCall, secret)).Status == http.StatusForbidden })
	run(2, readOverview(t, demo, secret).BlockSQL)
	eventually(t, "the key is served", func() bool { return demo.Do(t, request(listCall, secret)).Status == http.StatusOK })
}
