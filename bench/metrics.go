package main

import (
	"context"
	"fmt"
	"math"
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

// A metric names a figure of a round, in seconds, bytes or plain counts.
type metric string

const (
	rate     metric = "per_second"
	p50      metric = "p50_seconds"
	p99      metric = "p99_seconds"
	dbCalls  metric = "database_calls_per_second"
	dbCPU    metric = "database_cores"
	cpuEach  metric = "database_seconds_each"
	coreRate metric = "per_database_core_second"
	commits  metric = "transactions_per_second"
	walRate  metric = "wal_bytes_per_second"
	walEach  metric = "wal_bytes_each"
)

// A sample is the figures of one round.
type sample map[metric]float64

// A gauge reads a total that only grows. Its metric is the growth a second.
type gauge struct {
	metric metric
	read   func(context.Context) (float64, error)
}

// watch returns how much each gauge grows during work.
func watch(ctx context.Context, gauges []gauge, work func() error) (sample, error) {
	s := sample{}
	add := func(sign float64) error {
		for _, g := range gauges {
			total, err := g.read(ctx)
			if err != nil {
				return fmt.Errorf("read %s: %w", g.metric, err)
			}
			s[g.metric] += sign * total
		}
		return nil
	}
	if err := add(-1); err != nil {
		return nil, err
	}
	if err := work(); err != nil {
		return nil, err
	}
	return s, add(+1)
}

// per turns the totals that watch gave into rates.
func (s sample) per(calls int, elapsed time.Duration) sample {
	if bytes, ok := s[walRate]; ok {
		s[walEach] = bytes / float64(calls)
	}
	if seconds, ok := s[dbCPU]; ok {
		s[cpuEach], s[coreRate] = seconds/float64(calls), float64(calls)/seconds
	}
	s[rate] = float64(calls)
	for _, m := range []metric{rate, dbCalls, dbCPU, commits, walRate} {
		if _, ok := s[m]; ok {
			s[m] /= elapsed.Seconds()
		}
	}
	return s
}

func (m metric) heading() string {
	return map[metric]string{
		rate: "Requests a second", p50: "p50", p99: "p99", dbCalls: "Database calls a second", commits: "Transactions a second",
		dbCPU: "Database CPU, of one core", cpuEach: "Database CPU a decision", coreRate: "Decisions a second for one core",
		walRate: "WAL a day", walEach: "WAL a decision",
	}[m]
}

func (m metric) format(v float64) string {
	switch m {
	case p50, p99, cpuEach:
		return formatSeconds(v)
	case dbCPU:
		return figure(100*v) + "%"
	case walEach:
		return figure(v) + " B"
	case walRate:
		return figure(v*(24*time.Hour).Seconds()/1e9) + " GB"
	default:
		return figure(v)
	}
}

func formatSeconds(v float64) string {
	switch {
	case v < 1e-6:
		return figure(v*1e9) + " ns"
	case v < 1e-3:
		return figure(v*1e6) + " µs"
	}
	return figure(v*1e3) + " ms"
}

var english = message.NewPrinter(language.English)

// figure writes three significant digits, which is more than rounds agree on.
func figure(v float64) string {
	if v == 0 {
		return "0"
	}
	decimals := func() int { return 2 - int(math.Floor(math.Log10(math.Abs(v)))) }
	unit := math.Pow10(-decimals())
	v = math.Round(v/unit) * unit
	return english.Sprintf("%.*f", min(max(decimals(), 0), 2), v)
}
