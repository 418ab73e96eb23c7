package main

import (
	"context"
	"encoding/xml"
	"errors"
	"io"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
)

func startTestBench(t *testing.T) *bench {
	t.Helper()
	opts, err := parseOptions([]string{"-rounds=1", "-duration=300ms", "-warmup=0", "-many-keys=20000", "-upsert-conns=4"}, t.Output())
	if err != nil {
		t.Fatal(err)
	}
	b, err := startBench(t.Context(), opts, t.Output())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := b.close(); err != nil {
			t.Error(err)
		}
	})
	return b
}

func TestEveryScenarioFillsItsTable(t *testing.T) {
	b := startTestBench(t)
	for _, s := range scenarios {
		t.Run(s.name, func(t *testing.T) {
			if slices.Contains(s.layout.Metrics, dbCPU) && runtime.GOOS != "linux" {
				t.Skip("the database's CPU time is read from Linux's /proc")
			}
			r, err := b.runRace(t.Context(), s.races(b)[0])
			if err != nil {
				t.Fatal(err)
			}
			for _, series := range r.Series {
				for _, m := range s.layout.Metrics {
					if v, ok := series.Rounds[0][m]; !ok || v < 0 {
						t.Errorf("%s has no %s: %v", series.Name, m, series.Rounds)
					}
				}
			}
			for _, q := range s.layout.Ratios {
				if !slices.ContainsFunc(r.Series, func(of series) bool { _, ok := r.ratio(of, q); return ok }) {
					t.Errorf("no figure for %s", q.Heading)
				}
			}
		})
	}
}

func TestPrefilledRollingCountersUseAllTheirSlots(t *testing.T) {
	b := startTestBench(t)
	if err := b.fill(t.Context(), library, usualTrial(1, keyspace{size: 100}).under(rollingWindow)); err != nil {
		t.Fatal(err)
	}
	var keys []string
	err := b.db.pool.QueryRow(t.Context(), `SELECT array_agg(key ORDER BY key) FROM pglimit.counters c
		WHERE pglimit.rolling_used(c, newest_at) = 60 AND pglimit.rolling_used(c, newest_at + span / 2) = 30`).Scan(&keys)
	if err != nil {
		t.Fatal(err)
	}
	if len(keys) != 100 || keys[99] != subjectOf(99).key {
		t.Errorf("the keys with a request in each slot are %v, want all 100", keys)
	}
}

func TestRequestsHaveAWorkspaceAndMeetOverridesAndPlans(t *testing.T) {
	b := startTestBench(t)
	load := usualTrial(256, evenKeys).under(fixedWindow, workspaceWindow)
	load.plan, load.overrides = paidPlan, 1000
	_, err := b.withInstances(t.Context(), library, load, func(in []instance) (sample, error) {
		return nil, eachKey(t.Context(), in[0], load.keys.size)
	})
	if err != nil {
		t.Fatal(err)
	}
	var got map[string]int
	err = b.db.pool.QueryRow(t.Context(), `SELECT jsonb_object_agg(kind, n) FROM (
		SELECT concat_ws(', ', u.policy, u.source, CASE WHEN o.expires_at IS NOT NULL THEN 'temporary' END), count(*)
		FROM pglimit.usage u LEFT JOIN pglimit.overrides o ON o.id = u.override_id
		WHERE u.used = CASE WHEN u.key IS NULL THEN 11 ELSE 2 END GROUP BY 1) AS kinds (kind, n)`).Scan(&got)
	want := map[string]int{
		"default, plan override": 8500, "default, key override": 400, "default, key override, temporary": 100,
		"default, workspace override": 800, "default, workspace override, temporary": 200,
		"workspace, policy": 900, "workspace, workspace override": 80, "workspace, workspace override, temporary": 20,
	}
	if err != nil || !maps.Equal(got, want) {
		t.Errorf("the limits come from %v, with the error %v, want %v", got, err, want)
	}
	var overrides int
	if err := b.db.pool.QueryRow(t.Context(), "SELECT count(*) FROM pglimit.overrides").Scan(&overrides); err != nil || overrides != load.overrides {
		t.Errorf("there are %d overrides, with the error %v, want %d", overrides, err, load.overrides)
	}
}

func TestARoundFailsOnAWrongDecision(t *testing.T) {
	b := startTestBench(t)

	t.Run("denied", func(t *testing.T) {
		tight := usualTrial(1, oneKey)
		tight.policies[0].Limit = 1
		for _, contender := range contenderNames {
			_, err := b.runTrial(t.Context(), contender, tight)
			if err == nil || !strings.Contains(err.Error(), "allowed is false") {
				t.Errorf("%s: got %v, want a wrong answer", contender, err)
			}
			if err := errors.Join(b.db.empty(t.Context()), b.redis.empty(t.Context())); err != nil {
				t.Fatal(err)
			}
		}
	})

	t.Run("degraded", func(t *testing.T) {
		defer slog.SetDefault(slog.Default())
		slog.SetDefault(slog.New(slog.DiscardHandler))
		load := usualTrial(1, oneKey)
		_, err := b.withInstances(t.Context(), library, load, func(in []instance) (sample, error) {
			if err := b.postgres.Freeze(); err != nil {
				return nil, err
			}
			b.duration = time.Minute
			s, err := b.measure(t.Context(), load, in)
			return s, errors.Join(err, b.postgres.Thaw())
		})
		if !errors.Is(err, errDegraded) {
			t.Errorf("got %v, want %v", err, errDegraded)
		}
	})
}

func TestSavedResultsGiveTheSameTablesAndAChart(t *testing.T) {
	saved, chart := filepath.Join(t.TempDir(), "results.json"), filepath.Join(t.TempDir(), "chart.svg")
	var measured, loaded strings.Builder
	args := []string{"-scenarios= Main", "-rows=^1 caller", "-contenders=pglimit,ulule", "-rounds=2", "-duration=200ms", "-warmup=0", "-out", saved}
	if err := run(t.Context(), args, &measured, t.Output()); err != nil {
		t.Fatal(err)
	}
	if err := run(t.Context(), []string{"-load", saved, "-chart", chart}, &loaded, t.Output()); err != nil {
		t.Fatal(err)
	}
	if measured.String() != loaded.String() {
		t.Errorf("measured:\n%s\nloaded:\n%s", &measured, &loaded)
	}
	data, err := os.ReadFile(chart)
	if err != nil {
		t.Fatal(err)
	}
	var svg struct {
		Bars []struct{} `xml:"g>g>rect"`
	}
	if err := xml.Unmarshal(data, &svg); err != nil || len(svg.Bars) != 2 {
		t.Errorf("the chart has %d bars and the error %v, want 2 bars", len(svg.Bars), err)
	}
}

func TestTablesCompareMediansWithTheFasterPeer(t *testing.T) {
	ours := series{library, []sample{{rate: 900}, {rate: 100}, {rate: 300}}}
	plain, piped := series{ulule, []sample{{rate: 100}}}, series{pipelined, []sample{{rate: 150}, {rate: 250}}}
	got := table{
		layout: layout{Metrics: []metric{rate}, Ratios: overRedis, Wide: true},
		Rows:   []row{{"all", []series{ours, plain, piped}}, {"one peer", []series{ours, piped}}},
	}.markdown()
	want := `
| Load | pglimit ÷ the faster ulule | pglimit | ulule | ulule-pipelined |
|---|--:|--:|--:|--:|
| all | 1.50 | 300 (100–900) | 100 (100–100) | 200 (150–250) |
| one peer |  | 300 (100–900) |  | 200 (150–250) |
`
	if !strings.HasSuffix(got, want) {
		t.Errorf("got:%s\nwant:%s", got, want)
	}
}

func TestSamplesSpanTheWholeRound(t *testing.T) {
	const calls = 1_000_000
	s := newSampler()
	for call := range calls {
		if s.due(call) {
			s.add(time.Duration(call))
		}
	}
	if median := quantile(s.latencies, 0.5); (median-calls/2).Abs() > calls/100 || len(s.latencies) > samplerSize {
		t.Errorf("the median of %d samples is call %d of %d", len(s.latencies), median, calls)
	}
}

func TestBadFlagsNameTheirCause(t *testing.T) {
	for arg, want := range map[string]string{
		"-scenarios=mian": `"mian" is not one of main,`,
		"-contenders=":    `"" is not one of pglimit,`,
		"-rounds=0":       "-rounds is 0, must be at least 1",
		"-rows=(":         "missing closing )",
		"main":            `unexpected argument "main"`,
	} {
		if err := run(context.Background(), []string{arg}, io.Discard, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", arg, err, want)
		}
	}
}
