package httpmw_test

import (
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/httpretry"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func quota(name string, period pglimit.Period, limit int) pglimit.Policy {
	return pglimit.Policy{Name: name, Algorithm: pglimit.Quota, Period: period, Limit: limit}
}

func inZone(r *http.Request) (httpmw.Caller, error) {
	return httpmw.Caller{Key: "k", Zone: r.Header.Get("X-Zone")}, nil
}

func TestAQuotasHeadersDescribeItsOpenPeriod(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 600), quota("monthly", pglimit.Month, 1))
	h := behind(g.middleware(httpmw.Config{Identify: inZone, Also: []string{"monthly"}, IETFHeaders: true}).Handler)
	// Berlin's March lacks an hour, and its October has one more.
	for _, c := range []struct {
		end    time.Time
		window string
	}{{time.Date(2030, 3, 31, 22, 0, 0, 0, time.UTC), "2674800"}, {time.Date(2030, 10, 31, 23, 0, 0, 0, time.UTC), "2682000"}} {
		g.clock.Set(c.end.Add(-10 * 24 * time.Hour))
		headers := []string{
			"X-RateLimit-Limit: 1", "X-RateLimit-Remaining: 0", "X-RateLimit-Window: " + c.window,
			"X-RateLimit-Reset: " + strconv.FormatInt(c.end.Unix(), 10),
			`RateLimit: "monthly";r=0;t=864000`, `RateLimit-Policy: "default";q=600;w=60, "monthly";q=1;w=` + c.window,
		}
		expect(t, send(h, "GET /", "X-Zone: Europe/Berlin"), http.StatusOK, headers...)
		expect(t, send(h, "GET /", "X-Zone: Asia/Tokyo"), http.StatusTooManyRequests, append(headers, "Retry-After: 864000")...)
	}
}

func TestAQuotasMessagesNameItsPeriodAndItsEnd(t *testing.T) {
	t.Parallel()
	g := newRig(t, quota("day", pglimit.Day, 3), quota("week", pglimit.Week, 3), quota("month", pglimit.Month, 3))
	for policy, want := range map[string][4]string{
		"day":   {"a day", "1 January 2030, 23:00", "ביום", "1.1.2030 בשעה 23:00"},
		"week":  {"a week", "6 January 2030, 23:00", "בשבוע", "6.1.2030 בשעה 23:00"},
		"month": {"a month", "31 January 2030, 23:00", "בחודש", "31.1.2030 בשעה 23:00"},
	} {
		mw := g.middleware(httpmw.Config{Identify: inZone, Tier: httpmw.OneTier(policy)})
		h, large := behind(mw.Handler), behind(mw.With(httpmw.Rule{Cost: 4}))
		equal(t, "admitted", admitted(t, 4, h, "GET /", "X-Zone: Europe/Berlin"), 3)
		for _, c := range []struct {
			h                 http.Handler
			language, message string
		}{
			{h, "en", "Quota exceeded: 3 requests " + want[0] + ". It resets on " + want[1] + " UTC."},
			{h, "he", "חריגה מהמכסה: 3 בקשות " + want[2] + ". המכסה תתחדש בתאריך " + want[3] + " UTC."},
			{large, "en", "This request can never fit the quota of 3 requests " + want[0] + ". Waiting will not help."},
			{large, "he", "הבקשה חורגת כשלעצמה מהמכסה: 3 בקשות " + want[2] + ". המתנה לא תועיל."},
		} {
			if body := send(c.h, "GET /", "Accept-Language: "+c.language).Body.String(); !strings.Contains(body, c.message) {
				t.Errorf("got %s, want the message %q", body, c.message)
			}
		}
	}
}

func TestAWrongZoneIsA500WithItsCauseInTheLog(t *testing.T) {
	t.Parallel()
	var log strings.Builder
	g := newRig(t, quota("default", pglimit.Day, 1))
	h := behind(g.middleware(httpmw.Config{Identify: inZone, Logger: slog.New(slog.NewTextHandler(&log, nil))}).Handler)
	expectUnlimited(t, send(h, "GET /", "X-Zone: Europe/Berln"), http.StatusInternalServerError)
	equal(t, "the log names the zone", strings.Contains(log.String(), "Europe/Berln"), true)
	expect(t, send(h, "GET /"), http.StatusOK)
}

func TestAQuotaRecordsTrueCostsAndNoRefundedResponse(t *testing.T) {
	t.Parallel()
	g := newRig(t, quota("default", pglimit.Month, 100))
	r := behind(g.middleware(httpmw.Config{Refund: func(status int) bool { return status >= 500 }}).Handler)
	r.Get("/fails", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
	r.Get("/costs", func(_ http.ResponseWriter, r *http.Request) {
		testdb.Require(t, httpmw.SetCost(r.Context(), "default", 40))
	})
	for _, request := range []string{"GET /", "GET /fails", "GET /costs"} {
		send(r, request)
	}
	equal(t, "used", testdb.Value[int](t, g.db.Pool, "SELECT used FROM pglimit.quota_usage"), 41)
}

func TestAClientNeitherWaitsNorRetriesForAMonth(t *testing.T) {
	t.Parallel()
	g := newRig(t, quota("default", pglimit.Month, 1))
	g.clock.Set(time.Now()) // The client compares the reset with the response's Date.
	mw := g.middleware(httpmw.Config{Identify: func(*http.Request) (httpmw.Caller, error) {
		return httpmw.Caller{Key: "k", Anchor: g.clock.Now()}, nil
	}})
	server := listen(t, behind(mw.Handler), false)
	// The client has no deadline, which would keep it from waiting too.
	server.Client().Transport = &httpretry.Transport{Base: server.Client().Transport, MaxWait: 24 * time.Hour}
	expect(t, fetch(t, server, "GET /", ""), http.StatusOK, "X-RateLimit-Remaining: 0")
	expect(t, fetch(t, server, "GET /", ""), http.StatusTooManyRequests)
	equal(t, "outcomes", g.lim.Stats().Policies[0].Exact, pglimit.Outcomes{Admitted: 1, Denied: 1})
}

// docsQuery runs the SQL under a heading of docs/quotas.md as a support role, and gives its rows in UTC.
func (g *rig) docsQuery(heading string) string {
	g.t.Helper()
	role := g.db.NewRole(g.t)
	g.db.Exec(g.t, "SELECT pglimit.grant_support($1)", role.Name)
	for _, block := range doctest.Blocks(g.t, "docs/quotas.md", "sql") {
		if block.Heading == heading {
			return testdb.Value[string](g.t, testdb.Connect(g.t, role.URL+"&timezone=UTC"),
				"SELECT coalesce(string_agg(q::text, ' '), '') FROM ("+strings.TrimSuffix(block.Code, ";\n")+") AS q")
		}
	}
	g.t.Fatalf("there is no SQL under %q", heading)
	return ""
}

func TestTheQuotasPageSellsAPlan(t *testing.T) {
	t.Parallel()
	doctest.GoBlocksAreTested(t, "docs/quotas.md", "httpmw")
	equal(t, "SQL blocks, all of which are run", len(doctest.Blocks(t, "docs/quotas.md", "sql")), 2)
	type customer struct {
		KeyID, Workspace, Plan, Zone string
		SubscribedAt                 time.Time
	}
	c := customer{"key_123", "acme", "pro", "Europe/Berlin", time.Date(2029, 10, 15, 7, 0, 0, 0, time.UTC)}
	customerOf := func(*http.Request) customer { return c }

	policies := []pglimit.Policy{
		{Name: "default", Limit: 600, Window: time.Minute},
		{Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: 1000, Per: pglimit.PerWorkspace},
	}
	g := newRig(t, policies...)
	ctx, lim, w := t.Context(), g.lim, new(strings.Builder)

	g.db.Exec(t, "SELECT pglimit.set_limit(plan => 'pro', policy => 'monthly', max_requests => 1000000)")
	mw, err := httpmw.New(lim, httpmw.Config{
		Also: []string{"monthly"},
		Identify: func(r *http.Request) (httpmw.Caller, error) {
			c := customerOf(r)
			return httpmw.Caller{Key: c.KeyID, Workspace: c.Workspace, Plan: c.Plan, Zone: c.Zone, Anchor: c.SubscribedAt}, nil
		},
	})
	testdb.Require(t, err)
	expect(t, send(behind(mw.With(httpmw.Rule{Costs: map[string]int{"monthly": 799_999}})), "GET /"), http.StatusOK)
	equal(t, "warned just below 80%", g.docsQuery("Warning at 80%"), "")
	expect(t, send(behind(mw.Handler), "GET /"), http.StatusOK)
	equal(t, "warned at 80%", g.docsQuery("Warning at 80%"), `(acme,"2029-12-15 08:00:00+00",800000,1000000)`)

	d, err := lim.Peek(ctx, pglimit.Request{
		Workspace: c.Workspace, Policies: []string{"monthly"}, Plan: c.Plan, Zone: c.Zone, Anchor: c.SubscribedAt,
	})
	if err != nil {
		panic(err)
	}
	fmt.Fprintf(w, "%d of %d left until %s", d.Remaining, d.Limit, d.Reset.Format(time.RFC3339))
	equal(t, "the customer reads", w.String(), "200000 of 1000000 left until 2030-01-15T08:00:00Z")

	g.clock.Set(d.Reset)
	equal(t, "warned after the period", g.docsQuery("Warning at 80%"), "")
}

func TestTheQuotasPageBillsOverage(t *testing.T) {
	t.Parallel()
	soft := pglimit.Policy{
		Name: "monthly", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: 1000, Per: pglimit.PerWorkspace, Shadow: true,
	}
	g := newRig(t, soft)
	h := behind(g.middleware(httpmw.Config{Tier: httpmw.OneTier("monthly")}).With(httpmw.Rule{Cost: 400}))
	for range 3 {
		expectUnlimited(t, send(h, "GET /"), http.StatusOK)
	}
	g.clock.Set(time.Date(2030, 2, 1, 0, 0, 0, 0, time.UTC))
	send(h, "GET /")
	equal(t, "the invoice as the period ends", g.docsQuery("The invoice"), "")
	g.clock.Advance(time.Hour)
	equal(t, "the invoice", g.docsQuery("The invoice"), `("2030-01-01 00:00:00+00","2030-02-01 00:00:00+00",1200,200)`)
}
