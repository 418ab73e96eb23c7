package pglimit_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const minuteLayout = "2006-01-02 15:04"

// utc reads a time such as "2030-03-04 12:00". An empty text is the zero time.
func utc(text string) time.Time {
	if text == "" {
		return time.Time{}
	}
	at, err := time.Parse(minuteLayout, text)
	if err != nil {
		panic(err)
	}
	return at
}

// periodOf gives the period of a quota's decision.
func periodOf(d pglimit.Decision) string {
	return d.Reset.Add(-d.Window).Format(minuteLayout) + " to " + d.Reset.Format(minuteLayout)
}

var calendarPolicies = []pglimit.Policy{
	{Name: "day", Algorithm: pglimit.Quota, Period: pglimit.Day, Limit: 1},
	{Name: "week", Algorithm: pglimit.Quota, Period: pglimit.Week, Limit: 1},
	{Name: "month", Algorithm: pglimit.Quota, Period: pglimit.Month, Limit: 1},
}

func TestPeriodsFollowTheCalendar(t *testing.T) {
	t.Parallel()
	// All times are in UTC, and were worked out from the zones' rules.
	cases := []struct{ name, policy, zone, anchor, start, end string }{
		{"a leap day", "day", "", "", "2032-02-29 00:00", "2032-03-01 00:00"},
		{"a leap February", "month", "", "", "2032-02-01 00:00", "2032-03-01 00:00"},
		{"a week across new year", "week", "", "", "2029-12-31 00:00", "2030-01-07 00:00"},
		{"a day of 23 hours", "day", "Europe/Berlin", "", "2030-03-30 23:00", "2030-03-31 22:00"},
		{"a day of 25 hours", "day", "Europe/Berlin", "", "2030-10-26 22:00", "2030-10-27 23:00"},
		{"a short week", "week", "Europe/Berlin", "", "2030-03-24 23:00", "2030-03-31 22:00"},
		{"a long week", "week", "America/New_York", "", "2030-10-28 04:00", "2030-11-04 05:00"},
		{"a long month", "month", "America/New_York", "", "2030-11-01 04:00", "2030-12-01 05:00"},
		{"summer time after 2038", "month", "America/New_York", "", "2040-03-01 05:00", "2040-04-01 04:00"},
		{"a leap year's last day after 2038", "day", "Australia/Sydney", "", "2040-12-30 13:00", "2040-12-31 13:00"},
		{"45 minutes", "month", "Asia/Kathmandu", "", "2030-02-28 18:15", "2030-03-31 18:15"},
		{"45 minutes and summer time", "day", "Pacific/Chatham", "", "2030-04-06 10:15", "2030-04-07 11:15"},
		{"half an hour of summer time", "day", "Australia/Lord_Howe", "", "2030-10-05 13:30", "2030-10-06 13:00"},
		{"before a skipped midnight", "day", "America/Sao_Paulo", "", "2018-11-03 03:00", "2018-11-04 03:00"},
		{"after a skipped midnight", "day", "America/Sao_Paulo", "", "2018-11-04 03:00", "2018-11-05 02:00"},
		{"a month's skipped midnight", "month", "America/Asuncion", "", "2023-10-01 04:00", "2023-11-01 03:00"},
		{"a repeated last hour", "day", "America/Sao_Paulo", "", "2019-02-16 02:00", "2019-02-17 03:00"},
		{"a repeated midnight", "day", "America/Havana", "", "2020-11-01 04:00", "2020-11-02 05:00"},
		{"before a month's repeated midnight", "month", "America/Havana", "", "2020-10-01 04:00", "2020-11-01 04:00"},
		{"before a skipped day", "day", "Pacific/Apia", "", "2011-12-29 10:00", "2011-12-30 10:00"},
		{"after a skipped day", "day", "Pacific/Apia", "", "2011-12-30 10:00", "2011-12-31 10:00"},

		{"the 31st falls back", "month", "", "2030-01-31 10:00", "2030-01-31 10:00", "2030-02-28 10:00"},
		{"the 31st returns", "month", "", "2030-01-31 10:00", "2030-02-28 10:00", "2030-03-31 10:00"},
		{"the 31st in April", "month", "", "2030-01-31 10:00", "2030-04-30 10:00", "2030-05-31 10:00"},
		{"the 31st in a leap year", "month", "", "2030-01-31 10:00", "2032-02-29 10:00", "2032-03-31 10:00"},
		{"the 30th", "month", "", "2029-11-30 10:00", "2030-02-28 10:00", "2030-03-30 10:00"},
		{"from a leap day", "month", "", "2028-02-29 10:00", "2030-02-28 10:00", "2030-03-29 10:00"},
		{"the 29th in a leap year", "month", "", "2030-01-29 10:00", "2032-01-29 10:00", "2032-02-29 10:00"},
		{"the anchor's day is the zone's", "month", "Europe/Berlin", "2030-02-28 23:30", "2030-03-31 22:30", "2030-04-30 22:30"},
		{"an anchored week", "week", "America/New_York", "2030-01-03 14:00", "2030-03-07 14:00", "2030-03-14 13:00"},
		{"a skipped 02:30", "day", "Europe/Berlin", "2030-01-10 01:30", "2030-03-31 01:30", "2030-04-01 00:30"},
		{"a repeated 02:30", "day", "Europe/Berlin", "2030-01-10 01:30", "2030-10-27 00:30", "2030-10-28 01:30"},
		{"subscribed in a repeated hour", "month", "Europe/Berlin", "2030-10-27 00:30", "2030-10-27 00:30", "2030-11-27 01:30"},
		{"an anchor next week", "week", "Asia/Kathmandu", "2030-03-13 08:00", "2030-02-27 08:00", "2030-03-06 08:00"},
		{"the latest anchor", "month", "", "2199-12-31 23:59", "2030-02-28 23:59", "2030-03-31 23:59"},
		{"the earliest anchor", "month", "", "1971-01-01 00:01", "2030-03-01 00:01", "2030-04-01 00:01"},
	}
	onBothDatabases(t, calendarPolicies, func(t *testing.T, q *quotaRig) {
		for _, c := range cases {
			for _, at := range []time.Time{utc(c.start), utc(c.end).Add(-time.Microsecond)} {
				q.setTime(at)
				d := allow(t, q.Limiter, pglimit.Request{Key: c.name + at.String(), Policies: []string{c.policy}, Zone: c.zone, Anchor: utc(c.anchor)})
				equal(t, fmt.Sprint(c.name, " at ", at), periodOf(d), c.start+" to "+c.end)
			}
		}
	})
}

func TestANewZoneOrAnchorShapesOnlyTheNextPeriod(t *testing.T) {
	t.Parallel()
	type step struct{ at, zone, anchor, period string }
	onBothDatabases(t, calendarPolicies, func(t *testing.T, q *quotaRig) {
		for name, steps := range map[string][]step{
			"month, moving west": {
				{"2030-01-10 00:00", "Asia/Tokyo", "", "2029-12-31 15:00 to 2030-01-31 15:00"},
				{"2030-01-31 14:59", "America/New_York", "", "2029-12-31 15:00 to 2030-01-31 15:00"},
				{"2030-01-31 15:00", "America/New_York", "", "2030-01-31 15:00 to 2030-03-01 05:00"},
				{"2030-03-01 05:00", "America/New_York", "", "2030-03-01 05:00 to 2030-04-01 04:00"},
			},
			"month, moving west while idle": {
				{"2030-01-10 00:00", "Asia/Tokyo", "", "2029-12-31 15:00 to 2030-01-31 15:00"},
				{"2030-02-20 00:00", "America/New_York", "", "2030-01-31 15:00 to 2030-03-01 05:00"},
			},
			"month, moving east": {
				{"2030-01-10 00:00", "America/New_York", "", "2030-01-01 05:00 to 2030-02-01 05:00"},
				{"2030-02-01 05:00", "Asia/Tokyo", "", "2030-02-01 05:00 to 2030-02-28 15:00"},
			},
			"month, with a new anchor": {
				{"2030-01-10 00:00", "", "", "2030-01-01 00:00 to 2030-02-01 00:00"},
				{"2030-01-15 09:00", "", "2030-01-15 09:00", "2030-01-01 00:00 to 2030-02-01 00:00"},
				{"2030-02-02 00:00", "", "2030-01-15 09:00", "2030-02-01 00:00 to 2030-02-15 09:00"},
				{"2030-02-15 09:00", "", "2030-01-17 09:00", "2030-02-15 09:00 to 2030-03-17 09:00"},
			},
			"week, after idle weeks": {
				{"2030-01-10 00:00", "", "", "2030-01-07 00:00 to 2030-01-14 00:00"},
				{"2030-01-22 00:00", "", "", "2030-01-21 00:00 to 2030-01-28 00:00"},
				{"2030-03-05 00:00", "Asia/Tokyo", "", "2030-03-03 15:00 to 2030-03-10 15:00"},
			},
			"day, moving east": {
				{"2030-01-10 12:00", "", "", "2030-01-10 00:00 to 2030-01-11 00:00"},
				{"2030-01-11 00:00", "Asia/Tokyo", "", "2030-01-11 00:00 to 2030-01-12 15:00"},
			},
		} {
			policy, _, _ := strings.Cut(name, ",")
			for _, s := range steps {
				q.setTime(utc(s.at))
				d := allow(t, q.Limiter, pglimit.Request{Key: name, Policies: []string{policy}, Zone: s.zone, Anchor: utc(s.anchor)})
				equal(t, name+" at "+s.at, periodOf(d), s.period)
			}
		}
	})
}

// At the end of each period, the caller moves to the zone in which the next one ends soonest.
func TestChangingZonesEarnsNoExtraQuota(t *testing.T) {
	t.Parallel()
	const periods = 8
	onBothDatabases(t, calendarPolicies, func(t *testing.T, q *quotaRig) {
		for _, c := range []struct{ policy, anchor, earliestEnd string }{
			{"day", "", "2030-03-11 00:00"},
			{"week", "", "2030-04-28 00:00"},
			{"month", "", "2030-10-31 00:00"},
			{"month", "2030-02-28 23:30", "2030-10-28 00:00"}, // the 28th in the west, and the 1st in the east
		} {
			r, end := pglimit.Request{Key: c.policy + c.anchor, Policies: []string{c.policy}, Anchor: utc(c.anchor)}, noon
			for n := range periods {
				q.setTime(end)
				var soonest time.Time
				for offset := -14; offset <= 12; offset += 2 {
					try := r
					try.Zone = fmt.Sprintf("Etc/GMT%+d", offset)
					if reset := q.peek(try).Reset; soonest.IsZero() || reset.Before(soonest) {
						soonest, r.Zone = reset, try.Zone
					}
				}
				d := allow(t, q.Limiter, r)
				if start := d.Reset.Add(-d.Window); !d.Allowed || n > 0 && !start.Equal(end) {
					t.Errorf("%s: after a period that ended at %v comes %+v", r.Key, end, d)
				}
				end = d.Reset
			}
			if end.Before(utc(c.earliestEnd)) {
				t.Errorf("%s: %d quotas are over by %v", r.Key, periods, end)
			}
		}
	})
}

// The times lie in the past, on which old and new time zone databases agree.
func TestSQLAndMemoryAgreeOnPeriodsInManyZones(t *testing.T) {
	t.Parallel()
	names := strings.Fields(`Africa/Cairo Africa/Casablanca America/Asuncion America/Caracas America/Havana America/Los_Angeles
		America/New_York America/Nuuk America/Santiago America/Sao_Paulo America/St_Johns Antarctica/Troll Asia/Amman Asia/Beirut
		Asia/Jerusalem Asia/Kathmandu Asia/Kolkata Asia/Pyongyang Atlantic/Azores Australia/Eucla Australia/Lord_Howe Australia/Sydney
		Etc/GMT+12 Etc/UTC Europe/Berlin Europe/Dublin Europe/Moscow Pacific/Apia Pacific/Chatham Pacific/Kiritimati`)
	random, db := rand.New(rand.NewPCG(15, 1)), testdb.New(t)
	steps := func(most int, step time.Duration) time.Duration {
		return time.Duration(random.IntN(2*most+1)-most) * step
	}

	var queries pgx.Batch
	for range 4000 {
		zone, err := time.LoadLocation(names[random.IntN(len(names))])
		testdb.Require(t, err)
		p := &core.Policy{Definition: core.Definition{Window: []time.Duration{core.Day, core.Week, core.Month}[random.IntN(3)]}}
		near := utc("2015-01-01 00:00").Add(steps(3000, core.Day)).In(zone)
		if change, _ := near.ZoneBounds(); change.Year() > 2005 && random.IntN(4) > 0 {
			near = change
		}
		at := near.Add(steps(100, 15*time.Minute) + steps(1, time.Microsecond))
		lastEnd, calendar := at.Add(-steps(200, p.Window/96).Abs()), core.Calendar{Zone: zone}
		var anchor *time.Time
		if random.IntN(2) == 0 {
			anchor = new(near.AddDate(0, random.IntN(25)-12, 0).Add(steps(8, 15*time.Minute)))
			calendar.Anchor = core.TimeOf(*anchor)
		}

		start, end := memory.NewPeriod(p, calendar, core.TimeOf(lastEnd), core.TimeOf(at))
		queries.Queue(`SELECT * FROM pglimit.new_period(ROW('quota', pglimit.span_of($1), NULL, 1, 1, NULL, NULL, NULL, NULL, $2::text, $3::timestamptz), $4, $5)`,
			p.Window.Microseconds(), zone.String(), anchor, lastEnd, at).QueryRow(func(row pgx.Row) error {
			var gotStart, gotEnd time.Time
			if err := row.Scan(&gotStart, &gotEnd); err != nil {
				return err
			}
			if !gotStart.Equal(start.UTC()) || !gotEnd.Equal(end.UTC()) || gotStart.Before(lastEnd) || gotStart.After(at) || !gotEnd.After(at) {
				return fmt.Errorf("%v in %v from %v, at %v after %v: SQL has %v to %v, and memory %v to %v",
					p.Window, zone, anchor, at, lastEnd, gotStart.UTC(), gotEnd.UTC(), start.UTC(), end.UTC())
			}
			return nil
		})
	}
	testdb.Require(t, db.Pool.SendBatch(t.Context(), &queries).Close())
}

func TestZonesAsPeopleTypeThem(t *testing.T) {
	t.Parallel()
	const form, lacks = `must be UTC or an IANA name in the form "Europe/Berlin"`, "check its spelling"
	onBothDatabases(t, calendarPolicies, func(t *testing.T, q *quotaRig) {
		in := func(zone string) pglimit.Request {
			return pglimit.Request{Key: "k", Policies: []string{"day"}, Zone: zone}
		}
		for zone, end := range map[string]string{
			" Europe/Berlin\n": "23:00", "europe/berlin": "23:00", "AMERICA/NEW_YORK": "05:00", "America/Port-au-Prince": "05:00",
			"america/argentina/buenos_aires": "03:00", "utc": "00:00", "GMT": "00:00", "Etc/UTC": "00:00", " ": "00:00", "Etc/GMT+5": "05:00",
		} {
			equal(t, "the day's end in "+zone, q.peek(in(zone)).Reset.Format("15:04"), end)
		}
		for zone, want := range map[string]string{
			"CET": form, "PST": form, "Local": form, "Berlin": form, "Japan": form, "+02:00": form, "UTC+2": form, "America/New York": form,
			"Europe/Berlin\x00": form, "../Europe/Berlin": form, "Europe/Zürich": form, strings.Repeat("Europe/", 1<<16): form,
			"Europe/Berln": lacks, "America/Argentina": lacks,
		} {
			_, err := q.Allow(t.Context(), in(zone))
			wantError(t, err, want)
			wantError(t, err, fmt.Sprintf("Zone is %.80q", zone))
			equal(t, "is ErrInvalidRequest", errors.Is(err, pglimit.ErrInvalidRequest), true)
		}
	})
}

// Each lane remembers every zone that it has met, so there must be no more of them than exist.
func TestAllSpellingsOfAZoneShareOneValue(t *testing.T) {
	t.Parallel()
	first, err := pglimit.LoadZone("Europe/Lisbon")
	testdb.Require(t, err)
	for _, name := range []string{"europe/lisbon", "EuRoPe/LiSbOn"} {
		zone, err := pglimit.LoadZone(name)
		testdb.Require(t, err)
		equal(t, name+" is the same value", zone == first, true)
	}
}

func TestAWrongCalendarFailsNobodyElse(t *testing.T) {
	t.Parallel()
	pglimit.AddZone(time.FixedZone("Mars/Olympus", 3600))
	f := freeze(t, monthly(100), perMinute(100))
	batcher := pglimit.NewBatcher(f.Limiter)
	good := pglimit.Request{Key: "k", Workspace: "acme", Policies: []string{"monthly"}}
	change := func(zone string, anchor time.Time, policies ...string) pglimit.Request {
		r := good
		r.Zone, r.Anchor, r.Policies = zone, anchor, policies
		return r
	}

	const server = `Zone is "Mars/Olympus", which the database server does not know`
	var calls []func()
	for _, c := range []struct {
		r    pglimit.Request
		want string
	}{
		{change("Mars/Olympus", time.Time{}, "monthly"), server},
		{good, ""},
		{change("Mars/Olympus", time.Time{}, "default", "monthly"), server},
		{change("Europe/Berln", time.Time{}, "default", "monthly"), `Zone is "Europe/Berln"`},
		{change("", time.Unix(0, 0).UTC(), "monthly"), "Anchor is 1970-01-01T00:00:00Z, must be from 1971 to 2199"},
		{change("", utc("9999-12-31 00:00"), "monthly"), "Anchor is 9999-12-31"},
		{change("Europe/Berlin", time.Time{}, "monthly", "default"), ""},
		{change("no zone", time.Time{}, "default"), ""}, // Only a quota reads it.
	} {
		calls = append(calls, func() {
			d, err := f.Allow(t.Context(), c.r)
			if c.want != "" {
				wantError(t, err, c.want)
			}
			equal(t, "is ErrInvalidRequest", errors.Is(err, pglimit.ErrInvalidRequest), c.want != "")
			equal(t, "admitted by the database", d.Allowed && !d.Degraded, c.want == "")
		})
	}
	for range 2 { // The second batch finds an open period.
		_, err := batcher.Together(0, calls)
		testdb.Require(t, err)
	}
	equal(t, "used", f.used(), "default=4 monthly=4")
	equal(t, "the record", rowsOf(t, f.db, "SELECT used FROM pglimit.quota_usage"), "(4)")
}

func TestAWrongQuotaNamesTheField(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	for want, change := range map[string]func(*pglimit.Policy){
		"Window is 1h0m0s, but a Quota has a Period instead": func(p *pglimit.Policy) { p.Window = time.Hour },
		"Window is 720h0m0s, but a Quota has a Period":       func(p *pglimit.Policy) { p.Window, p.Period = 720*time.Hour, 0 },
		"Period is 0, must be Day, Week or Month":            func(p *pglimit.Policy) { p.Period = 0 },
		"Period is 30, must be Day, Week or Month":           func(p *pglimit.Policy) { p.Period = 30 },
		"Period is set, but only a Quota has one":            func(p *pglimit.Policy) { p.Algorithm = pglimit.Fixed },
		"Capacity is set, but only a TokenBucket":            func(p *pglimit.Policy) { p.Capacity = 1 },
		"Lockout is set, but only a Fixed window":            func(p *pglimit.Policy) { p.Lockout = time.Hour },
		"Burst is set, but only a Fixed or Rolling":          func(p *pglimit.Policy) { p.Burst.Factor = 2 },
	} {
		p := monthly(1)
		change(&p)
		_, err := pglimit.New(t.Context(), db.Pool, pglimit.Config{Policies: []pglimit.Policy{p}})
		wantError(t, err, `("monthly"): field `+want)
	}
}
