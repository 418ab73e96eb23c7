package httpmw_test

import (
	"log/slog"
	"net/http"
	"strings"
	"testing"

	"github.com/go-chi/chi/v5"

	"github.com/pglimit/pglimit/httpmw"
)

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("error = %v, want one with %q", err, want)
	}
}

func TestNewNamesTheMistake(t *testing.T) {
	t.Parallel()
	g := newRig(t, perMinute("default", 1), perMinute("bulk", 1))
	rules := func(rules ...httpmw.Rule) httpmw.Config { return httpmw.Config{Rules: rules} }
	for want, cfg := range map[string]httpmw.Config{
		`Config.Tier names the policy "standard", must name one of the limiter's: `: {Tier: httpmw.MethodTier},
		`Config.Tier names the policy "gold"`:                                       {Tier: httpmw.OneTier("gold")},
		`Config.Also names the policy "Bulk"`:                                       {Also: []string{"Bulk"}},
		`Config.Headers.Limit is "X Limit", must be a header's name`:                {Headers: &httpmw.Headers{Limit: "X Limit"}},
		`Config.Headers.Reset is "x-a", must differ`:                                {Headers: &httpmw.Headers{Limit: "X-A", Reset: "x-a"}},
		`Config.Headers.Window is "Retry-After", must differ`:                       {Headers: &httpmw.Headers{Window: "Retry-After"}},
		`Config.Language is "fr"`:                                                   {Language: "fr"},
		`Config.Language is "Hebrew"`:                                               {Language: "Hebrew"},

		`Rules[0] (POST /a): field Tier names the policy "blk"`: rules(httpmw.Rule{Method: "post", Pattern: "/a", Tier: "blk"}),
		`Rules[0] (/a): field Also names the policy ""`:         rules(httpmw.Rule{Pattern: "/a", Also: []string{""}}),
		`field Pattern is "GET /a"`:                             rules(httpmw.Rule{Pattern: "GET /a", Cost: 2}),
		`field Cost is -1`:                                      rules(httpmw.Rule{Pattern: "/a", Cost: -1}),
		`field Exempt is set`:                                   rules(httpmw.Rule{Pattern: "/a", Cost: 2, Exempt: true}),
		`changes nothing`:                                       rules(httpmw.Rule{Pattern: "/a"}),
		`Rules[1] (/a/): repeats Config.Rules[0]`:               rules(httpmw.Rule{Pattern: "/a", Cost: 2}, httpmw.Rule{Pattern: "/a/", Cost: 3}),
	} {
		cfg.Identify = byHeader
		_, err := httpmw.New(g.lim, cfg)
		expectError(t, err, want)
	}

	_, err := httpmw.New(g.lim, httpmw.Config{})
	expectError(t, err, "Config.Identify is nil")
	_, err = httpmw.New(nil, httpmw.Config{Identify: byHeader})
	expectError(t, err, "the limiter is nil")
	_, err = httpmw.New(newRig(t, httpmw.TierPolicies()...).lim, httpmw.Config{Identify: byHeader})
	expectError(t, err, `Config.Tier names the policy "default"`)
}

func TestCheckNamesEveryIdleRule(t *testing.T) {
	t.Parallel()
	mw := newRig(t).middleware(httpmw.Config{Rules: []httpmw.Rule{
		{Method: "POST", Pattern: "/v1/{app}/export", Cost: 2},
		{Pattern: "/public", Exempt: true},
		{Method: "GET", Pattern: "/v1/{app}/export", Cost: 2},
		{Method: "POST", Pattern: "/{name}/Export", Cost: 2},
		{Pattern: "/v1/sales/export", Cost: 2},
		{Pattern: "/v1/*", Cost: 2},
		{Method: "GET", Pattern: "/public", Cost: 2},
	}})
	r := chi.NewRouter()
	r.Get("/public", ok)
	r.With(mw.Handler).Route("/v1", func(r chi.Router) { r.Post("/{app}/export", ok) })

	expectError(t, mw.Check(nil), "the router is nil")
	const want = `httpmw: Config.Rules[2] (GET /v1/{app}/export): matches no route; the router has POST /v1/{app}/export
httpmw: Config.Rules[3] (POST /{name}/Export): matches no route; the router has POST /v1/{app}/export
httpmw: Config.Rules[4] (/v1/sales/export): matches no route
httpmw: Config.Rules[5] (/v1/*): matches no route
httpmw: Config.Rules[6] (GET /public): its route is not behind this middleware's Handler`
	if err := mw.Check(r); err == nil || err.Error() != want {
		t.Errorf("got:\n%v\nwant:\n%s", err, want)
	}
}

func TestWithoutCheck(t *testing.T) {
	t.Parallel()
	var log strings.Builder
	mw := newRig(t).middleware(httpmw.Config{
		Rules:  []httpmw.Rule{{Pattern: "/files/*", Cost: 100}, {Pattern: "/typo", Cost: 2}},
		Logger: slog.New(slog.NewTextHandler(&log, nil)),
	})
	r := chi.NewRouter()
	r.Use(mw.Handler)
	r.Mount("/files", http.HandlerFunc(ok))
	expect(t, send(r, "GET /files/a/b"), 200, "X-RateLimit-Remaining: 500")
	expect(t, send(r, "GET /files"), 200, "X-RateLimit-Remaining: 400")
	equal(t, "reports of the idle rule", strings.Count(log.String(), "/typo"), 1)

	expect(t, send(mw.Handler(http.HandlerFunc(ok)), "GET /files"), 500)
	equal(t, "log names the remedy", strings.Contains(log.String(), "pass the router to Check"), true)
}
