package main

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/testdb"
)

var midMonth = time.Date(2030, time.March, 15, 12, 0, 0, 0, time.UTC)

// keyOn returns the secret of a key whose ID and workspace are its plan's name.
func keyOn(t *testing.T, demo *demotest.Demo, plan string) string {
	t.Helper()
	var key struct{ Secret string }
	demo.Do(t, request(call{http.MethodPost, "/demo/keys", fmt.Sprintf(`{"id":%q,"plan":%[1]q}`, plan)}, "")).Decode(t, &key)
	return key.Secret
}

func expectLimits(t *testing.T, demo *demotest.Demo, plan string, want map[string]int) {
	t.Helper()
	got := map[string]int{}
	for _, b := range readOverview(t, demo, keyOn(t, demo, plan)).Budgets {
		got[b.Policy] = b.Limit
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("limits of the plan %s (-want +got):\n%s", plan, diff)
	}
}

func TestPlansAreWrittenOnceAndKeepTheirEdits(t *testing.T) {
	t.Parallel()
	db := testdb.Empty(t)
	opts := demotest.Options{DatabaseURL: db.URL, Profile: "metered", Timeout: generous}
	fleet := demotest.StartFleet(t, opts, opts, opts)
	expectLimits(t, fleet[0], "free", map[string]int{"rate": 10, "monthly": 500, "tokens": 10_000, "exports": 3})
	expectLimits(t, fleet[1], "pro", map[string]int{"rate": 100, "monthly": 100_000, "tokens": 200_000, "exports": 3})

	db.Exec(t, `SELECT pglimit.set_limit(plan => 'pro', policy => 'rate', max_requests => 70)`)
	db.Exec(t, `SELECT pglimit.clear_limit(plan => 'pro', policy => 'tokens')`)
	expectLimits(t, demotest.Start(t, opts), "pro", map[string]int{"rate": 70, "monthly": 100_000, "tokens": 10_000, "exports": 3})
}

func TestMeteredAdmitsByPlanAndBillsWhatItServed(t *testing.T) {
	t.Parallel()
	db, demo := start(t, "metered")
	clock := db.FreezeClock(t, midMonth)
	admits := func(plan string, sent, want int) {
		t.Helper()
		responses := demo.Flood(t, sent, request(listCall, keyOn(t, demo, plan)))
		if got := responses.Count(http.StatusOK); got != want || responses.Count(http.StatusTooManyRequests) != sent-want {
			t.Errorf("%d of %d requests on the plan %s were admitted, want %d and a 429 for the rest", got, sent, plan, want)
		}
	}
	admits("free", 15, 10)
	admits("pro", 110, 100)

	clock.Advance(time.Second)
	db.Exec(t, `SELECT pglimit.set_limit(plan => 'free', policy => 'monthly', max_requests => 14)`)
	time.Sleep(time.Second) // An instance remembers a denial in real time.
	db.Exec(t, `ALTER TABLE demo.documents RENAME TO missing`)
	expect(t, demo.Do(t, request(listCall, keyOn(t, demo, "free"))), http.StatusServiceUnavailable, "")
	db.Exec(t, `ALTER TABLE demo.missing RENAME TO documents`)
	admits("free", 10, 4)
	if used := testdb.Value[int](t, db.Pool, `SELECT used FROM pglimit.quota_usage WHERE workspace = 'free'`); used != 14 {
		t.Errorf("the bill is for %d requests, want 14", used)
	}
}

func TestCompletionsAreChargedByTheirTokens(t *testing.T) {
	t.Parallel()
	db, demo := start(t, "metered")
	db.FreezeClock(t, midMonth)
	db.Exec(t, `SELECT pglimit.set_limit(plan => 'pro', policy => 'tokens', max_requests => 2000)`)
	secret := keyOn(t, demo, "pro")

	for spent := 0; spent < 2000; {
		var reply struct{ Tokens int }
		demo.Do(t, request(completeCall, secret)).Decode(t, &reply)
		spent += reply.Tokens
		if left := readBudget(t, demo, secret, tokensPolicy).Remaining; reply.Tokens == 0 || left != max(2000-spent, 0) {
			t.Fatalf("%d tokens are left after a reply of %d, and %d in all", left, reply.Tokens, spent)
		}
	}
	expect(t, demo.Do(t, request(completeCall, secret)), http.StatusTooManyRequests, "2000 tokens")
	expect(t, demo.Do(t, request(listCall, secret)), http.StatusOK, "documents")

	expect(t, demo.Do(t, demotest.Request{Method: http.MethodPost, Path: completeCall.Path, Token: demo.NewSession(t)}), http.StatusOK, "tokens")
}

func TestThreeExportsRunAtATime(t *testing.T) {
	t.Parallel()
	_, demo := start(t, "metered")
	secret := keyOn(t, demo, "pro")

	responses := demo.Flood(t, 5, request(exportCall, secret))
	if done, denied := responses.Count(http.StatusOK), responses.Count(http.StatusTooManyRequests); done != 3 || denied != 2 {
		t.Errorf("%d exports ran and %d were denied, want 3 and 2", done, denied)
	}
	eventually(t, "the places are free", func() bool { return readBudget(t, demo, secret, exportsPolicy).Remaining == 3 })
}
