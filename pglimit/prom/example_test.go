package prom_test

import (
	"context"
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
	"github.com/pglimit/pglimit/pglimit/prom"
)

func ExampleNewCollector() {
	limiter, err := pglimit.New(context.Background(), testdb.ForExample().Pool, pglimit.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	registry := prometheus.NewRegistry()
	registry.MustRegister(prom.NewCollector(limiter))

	families, _ := registry.Gather()
	for _, family := range families {
		fmt.Println(family.GetName())
	}
	// Output:
	// pglimit_batch_size
	// pglimit_breaker_open
	// pglimit_database_failures_total
	// pglimit_decision_duration_seconds
	// pglimit_decisions_total
	// pglimit_in_progress
	// pglimit_policy_suspended
	// pglimit_reservations_total
	// pglimit_waiting
}
