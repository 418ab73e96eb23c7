package main

import (
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/pglimit"
)

const officeEvents = "office.events"

// A profile is one way to limit the demo's routes.
type profile struct {
	name     string
	policies []pglimit.Policy
	http     httpmw.Config // all but Identify
	examples []example     // the live page's rows
}

// flat is what a team gets with no configuration: 600 requests a minute for
// each key.
func flat() profile {
	return profile{
		name: "flat",
		http: httpmw.Config{Body: httpmw.EnvelopeBody},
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
		examples: []example{
			listCall.under(httpmw.TierStandard),
			createCall.under(httpmw.TierWrite),
			deleteCall.under(httpmw.TierDestructive),
			exportCall.under(httpmw.TierBulk),
			eventCall.under(officeEvents, httpmw.TierWrite),
		},
	}
}

func profileNamed(name string) (profile, error) {
	for _, p := range []profile{flat(), tiered()} {
		if strings.EqualFold(strings.TrimSpace(name), p.name) {
			return p, nil
		}
	}
	return profile{}, errors.New("must be flat or tiered")
}
