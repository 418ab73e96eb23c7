package main

import (
	"context"
	"encoding/xml"
	"errors"
	"io"
	"log/slog"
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
			if s.name == costScenario.name && runtime.GOOS != "linux" {
				t.Skip("the database's CPU time is read from Linux's /proc")
			}
			r, err := b.runRace(t.Context(), s.races(b)[0])
			if err != nil {
				t.Fatal(err)
			}
			for _, series := range r.Series {
				for _, m := range s.metrics {
					if v, ok := series.spread(m); !ok || v.median < 0 {
						t.Errorf("%s has no %s: %v", series.Name, m, series.Rounds)
					}
				}
			}
			for _, target := range r.Targets {
				if _, ok := r.measured(target); !ok {
					t.Errorf("no figure for the target %+v", target)
				}
			}
		})
	}
}

func TestPrefilledRollingCountersUseAllTheirSlots(t *testing.T) {
	b := startTestBench(t)
	if err := b.fill(t.Context(), rolling, usualTrial(1, keyspace{size: 100}).under(rolling)); err != nil {
		t.Fatal(err)
	}
	var keys []string
	err := b.db.pool.QueryRow(t.Context(), `SELECT array_agg(key ORDER BY key) FROM pglimit.counters c
		WHERE pglimit.rolling_used(c, newest_at) = 60 AND pglimit.rolling_used(c, newest_at + span / 2) = 30`).Scan(&keys)
	if err != nil {
		t.Fatal(err)
	}
	if len(keys) != 100 || keys[99] != string(appendKey(nil, 99)) {
		t.Errorf("the keys with a request in each slot are %v, want all 100", keys)
	}
}

func TestARoundFailsOnAWrongDecision(t *testing.T) {
	b := startTestBench(t)

	t.Run("denied", func(t *testing.T) {
		tight := usualTrial(1, oneKey)
		tight.policies = slices.Clone(tight.policies)
		tight.policies[0].Limit = 1
		for _, contender := range contenderNames {
			_, err := b.runTrial(t.Context(), contender, tight.under(contender))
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
		_, err := b.withInstances(t.Context(), fixed, load, func(in []instance) (sample, error) {
			if err := b.postgres.Freeze(); err != nil {
				return nil, err
			}
			s, err := window{duration: time.Minute}.closedLoop(t.Context(), 1, load.call(in))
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

func TestTargetsCompareMediansWithTheFasterPeer(t *testing.T) {
	r := row{
		Series: []series{
			{fixed, []sample{{rate: 900}, {rate: 100}, {rate: 300}}},
			{ulule, []sample{{rate: 100}}},
			{redisRate, []sample{{rate: 150}, {rate: 250}}},
		},
		Targets: []target{faster(fixed, 2, ulule, redisRate), faster(fixed, 3, ulule), faster(fixed, 1, ulule, pipelined)},
	}
	want := [][]string{
		{"pglimit ÷ ulule or redis_rate, the faster", "1.50×", "≥ 2.00×", "**no**"},
		{"pglimit ÷ ulule", "3.00×", "≥ 3.00×", "yes"},
	}
	if got := r.verdicts(); !slices.EqualFunc(got, want, slices.Equal) {
		t.Errorf("got %q, want %q", got, want)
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
