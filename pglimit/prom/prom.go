// Package prom exports a limiter's statistics to Prometheus. No label holds a key.
package prom

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pglimit/pglimit/pglimit"
)

var (
	decisions = prometheus.NewDesc("pglimit_decisions_total",
		"Requests by policy and outcome, and by whether the failure mode decided them.",
		[]string{"policy", "outcome", "degraded"}, nil)
	latency = prometheus.NewDesc("pglimit_decision_duration_seconds",
		"Time taken to decide a request, apart from the denials that are answered from the cache.", nil, nil)
	batchSize = prometheus.NewDesc("pglimit_batch_size",
		"Requests in each database call.", nil, nil)
	breakerOpen = prometheus.NewDesc("pglimit_breaker_open",
		"1 while requests go straight to their failure mode.", nil, nil)
	failures = prometheus.NewDesc("pglimit_database_failures_total",
		"Calls to the database that failed.", nil, nil)
	reservations = prometheus.NewDesc("pglimit_reservations_total",
		"Admitted reservations by policy, and by whether they were settled or cancelled.", []string{"policy", "outcome"}, nil)
	inProgress = prometheus.NewDesc("pglimit_in_progress",
		"Places that this instance holds under a concurrent policy.", []string{"policy"}, nil)
	suspended = prometheus.NewDesc("pglimit_policy_suspended",
		"1 while support has switched the policy off, so that it denies nothing.", []string{"policy"}, nil)
	waiting = prometheus.NewDesc("pglimit_waiting",
		"Calls to Wait that are waiting.", nil, nil)
)

// NewCollector returns a collector that reads [pglimit.Limiter.Stats] on each
// scrape. To register several, tell them apart with [prometheus.WrapRegistererWith].
func NewCollector(limiter *pglimit.Limiter) prometheus.Collector { return collector{limiter} }

type collector struct{ limiter *pglimit.Limiter }

func (collector) Describe(ch chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{decisions, latency, batchSize, breakerOpen, failures, reservations, inProgress, suspended, waiting} {
		ch <- desc
	}
}

func (c collector) Collect(ch chan<- prometheus.Metric) {
	stats := c.limiter.Stats()
	for _, p := range stats.Policies {
		collectOutcomes(ch, p.Name, p.Exact, false)
		collectOutcomes(ch, p.Name, p.Degraded, true)
		ch <- prometheus.MustNewConstMetric(reservations, prometheus.CounterValue, float64(p.Settled), p.Name, "settled")
		ch <- prometheus.MustNewConstMetric(reservations, prometheus.CounterValue, float64(p.Cancelled), p.Name, "cancelled")
		ch <- prometheus.MustNewConstMetric(inProgress, prometheus.GaugeValue, float64(p.InProgress), p.Name)
		ch <- flag(suspended, p.Suspended, p.Name)
	}
	ch <- prometheus.MustNewConstMetric(waiting, prometheus.GaugeValue, float64(stats.Waiting))
	ch <- histogram(latency, stats.Latency)
	ch <- histogram(batchSize, stats.BatchSize)
	ch <- flag(breakerOpen, stats.BreakerOpen)
	ch <- prometheus.MustNewConstMetric(failures, prometheus.CounterValue, float64(stats.Failures))
}

func collectOutcomes(ch chan<- prometheus.Metric, policy string, o pglimit.Outcomes, degraded bool) {
	for outcome, n := range map[string]uint64{
		"admitted": o.Admitted, "burst": o.Burst, "denied": o.Denied, "blocked": o.Blocked,
		"shadow_denied": o.ShadowDenied, "refused": o.Refused,
	} {
		ch <- prometheus.MustNewConstMetric(decisions, prometheus.CounterValue, float64(n),
			policy, outcome, strconv.FormatBool(degraded))
	}
}

func flag(desc *prometheus.Desc, set bool, labels ...string) prometheus.Metric {
	value := 0.0
	if set {
		value = 1
	}
	return prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
}

func histogram(desc *prometheus.Desc, h pglimit.Histogram) prometheus.Metric {
	buckets := make(map[float64]uint64, len(h.Buckets))
	for _, b := range h.Buckets {
		buckets[b.UpTo] = b.Count
	}
	return prometheus.MustNewConstHistogram(desc, h.Count, h.Sum, buckets)
}
