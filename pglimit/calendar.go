package pglimit

import (
	"regexp"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/pglimit/pglimit/internal/core"
)

// zones holds the zones that have been loaded, by their own names, so that all spellings of one
// share its value. It has room for all there are.
var zones, _ = lru.New[string, *time.Location](2048) // It fails only for a size below 1.

// zoneName leaves out abbreviations such as CET, which PostgreSQL reads as having no summer
// time while Go does not, and names such as "Local" that mean something else on each machine.
var zoneName = regexp.MustCompile(`^[A-Za-z_]{2,20}(/[A-Za-z0-9_+-]{1,30}){1,2}$`)

// readCalendar checks the request's zone and anchor.
func (r *Request) readCalendar(c *core.Calendar) (err error) {
	if !r.Anchor.IsZero() {
		if year := r.Anchor.Year(); year < 1971 || year > 2199 {
			return invalid("Anchor is %s, must be from 1971 to 2199, or the zero time for none", r.Anchor.Format(time.RFC3339))
		}
		c.Anchor = core.TimeOf(r.Anchor)
	}
	c.Zone, err = loadZone(r.Zone)
	return err
}

// loadZone returns nil for UTC.
func loadZone(given string) (*time.Location, error) {
	name := strings.TrimSpace(given)
	if name == "" || strings.EqualFold(name, "UTC") || strings.EqualFold(name, "GMT") {
		return nil, nil
	}
	if zone, ok := zones.Peek(name); ok {
		return zone, nil
	}
	if !zoneName.MatchString(name) {
		return nil, invalid(`Zone is %.80q, must be UTC or an IANA name in the form "Europe/Berlin"`, given)
	}
	usual := capitalized(name)
	if zone, ok := zones.Peek(usual); ok {
		return zone, nil
	}
	zone, err := time.LoadLocation(usual)
	if err != nil {
		zone, err = time.LoadLocation(strings.Clone(name))
	}
	if err != nil {
		return nil, invalid("Zone is %q, which this machine's time zone database lacks; check its spelling, or import time/tzdata", given)
	}
	zones.Add(zone.String(), zone)
	return zone, nil
}

// capitalized writes a name such as "america/new_york" as nearly all zones are written.
func capitalized(name string) string {
	letters := []byte(strings.ToLower(name))
	for i, letter := range letters {
		if 'a' <= letter && letter <= 'z' && (i == 0 || strings.IndexByte("/_-", letters[i-1]) >= 0) {
			letters[i] -= 'a' - 'A'
		}
	}
	return string(letters)
}
