package pglimit

import "time"

// AddZone makes a zone known to Go, as a newer time zone database than the server's would.
func AddZone(zone *time.Location) { zones.Add(zone.String(), zone) }

// LoadZone returns the zone that a request with that name gets.
var LoadZone = loadZone
