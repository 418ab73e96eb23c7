package main

import (
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/go-chi/chi/v5"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/pglimit"
)

const officeEvents = "office.events"

// A profile is one way to limit the demo's routes.
type profile struct {
	name     string
	policies []pglimit.Policy
	plansSQL string           // gives the plans their limits, if the profile has plans
	http     httpmw.Config    // all but Identify
	routes   func(chi.Router) // those under /v1 that differ between profiles
	examples []example        // the live page's rows
}

func (p profile) hasPlans() bool { return p.plansSQL != "" }

// flat is what a team gets with no configuration: 600 requests a minute for
// each key.
func flat() profile {
	return profile{
		name:   "flat",
		http:   httpmw.Config{Body: httpmw.EnvelopeBody},
		routes: quickRoutes,
		examples: []example{
			listCall.under(pglimit.DefaultPolicy),
			createCall.under(pglimit.DefaultPolicy),
			deleteCall.under(pglimit.DefaultPolicy),
			exportCall.under(pglimit.DefaultPolicy),
			eventCall.under(pglimit.DefaultPolicy),
		},
	}
}

// tiered limits each key by app and kind of request, and one endpoint by workspace.
func tiered() profile {
	return profile{
		name: "tiered",
		policies: append(httpmw.TierPolicies(),
			pglimit.Policy{Name: officeEvents, Limit: 120, Window: time.Minute, Per: pglimit.PerWorkspace}),
		http: httpmw.Config{
			Tier: httpmw.MethodTier,
			Rules: []httpmw.Rule{
				{Method: http.MethodPost, Pattern: "/v1/{app}/export", Tier: httpmw.TierBulk},
				{Method: http.MethodPost, Pattern: "/v1/office/events", Also: []string{officeEvents}},
			},
		},
		routes: quickRoutes,
		examples: []example{
			listCall.under(httpmw.TierStandard),
			createCall.under(httpmw.TierWrite),
			deleteCall.under(httpmw.TierDestructive),
			exportCall.under(httpmw.TierBulk),
			eventCall.under(officeEvents, httpmw.TierWrite),
		},
	}
}

func quickRoutes(r chi.Router) {
	r.Post("/{app}/export", acknowledge)
	r.Post("/office/events", acknowledge)
}

func profileNamed(name string) (profile, error) {
	for _, p := range []profile{flat(), tiered(), metered()} {
		if strings.EqualFold(strings.TrimSpace(name), p.name) {
			return p, nil
		}
	}
	return profile{}, errors.New("must be flat, tiered or metered")
}
