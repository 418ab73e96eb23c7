package main

import (
	_ "embed"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/go-chi/chi/v5"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/pglimit"
)

const (
	ratePolicy    = "rate"
	monthlyPolicy = "monthly"
	tokensPolicy  = "tokens"
	exportsPolicy = "exports"

	typicalTokens = 600
	exportTime    = 3 * time.Second
)

//go:embed plans.sql
var plansSQL string

// metered is a paid API. The policies' own limits are those of the free plan,
// and plans.sql has those of the pro plan.
func metered() profile {
	return profile{
		name: "metered",
		policies: []pglimit.Policy{
			{Name: ratePolicy, Algorithm: pglimit.TokenBucket, Limit: 10, Window: time.Second},
			{Name: monthlyPolicy, Algorithm: pglimit.Quota, Limit: 500, Period: pglimit.Month, Per: pglimit.PerWorkspace},
			{Name: tokensPolicy, Algorithm: pglimit.Rolling, Limit: 10_000, Window: time.Minute, Per: pglimit.PerWorkspace, Unit: "tokens"},
			{Name: exportsPolicy, Algorithm: pglimit.Concurrent, Limit: 3, Window: 30 * time.Second, Per: pglimit.PerWorkspace, Unit: "exports"},
		},
		plansSQL: plansSQL,
		http: httpmw.Config{
			Tier: httpmw.OneTier(ratePolicy),
			Also: []string{monthlyPolicy},
			Rules: []httpmw.Rule{
				// A cost of 0 admits a completion while any token is left. The handler gives the true cost.
				{Pattern: "/v1/{app}/completions", Also: []string{tokensPolicy}, Costs: map[string]int{tokensPolicy: 0}},
				{Pattern: "/v1/{app}/export", Also: []string{exportsPolicy}},
			},
			// A customer does not pay for the API's own failures.
			Refund: func(status int) bool { return status >= http.StatusInternalServerError },
		},
		routes: func(r chi.Router) {
			r.Post("/{app}/completions", handle(complete))
			r.Post("/{app}/export", handle(exportSlowly))
		},
		examples: []example{
			listCall.under(ratePolicy, monthlyPolicy),
			completeCall.under(tokensPolicy, ratePolicy, monthlyPolicy),
			exportCall.under(exportsPolicy, ratePolicy, monthlyPolicy),
		},
	}
}

// complete stands for a call to a language model, whose cost is known only once it has answered.
func complete(w http.ResponseWriter, r *http.Request) error {
	tokens := typicalTokens/2 + rand.IntN(typicalTokens+1) //nolint:gosec // The number is no secret.
	if err := httpmw.SetCost(r.Context(), tokensPolicy, tokens); err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, map[string]int{"tokens": tokens})
	return nil
}

// exportSlowly stands for long work. It holds one of the workspace's places until it returns.
func exportSlowly(w http.ResponseWriter, r *http.Request) error {
	select {
	case <-time.After(exportTime):
		writeJSON(w, http.StatusOK, map[string]string{"status": "exported"})
		return nil
	case <-r.Context().Done():
		return r.Context().Err()
	}
}
