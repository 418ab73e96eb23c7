package httpmw

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"golang.org/x/text/language"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
	"github.com/pglimit/pglimit/pglimit"
)

// maxAcceptLanguage is several times what a browser sends. A longer header is
// ignored, so that a denial stays cheap.
const maxAcceptLanguage = 512

// A translation is everything that the middleware says in one language.
type translation struct {
	tag       language.Tag
	exceeded  string // takes the amount, the window and the wait
	neverFits string // takes the amount and the window
	failures  map[int]string

	// These take the amount and the period, and the first also the date of its end.
	quotaExceeded, neverFitsQuota string
	periods                       map[pglimit.Period]string

	atATime    string // stands for the window where there is none
	in, after  string // take a length of time, and a date
	dateLayout string

	requests, seconds, minutes, hours noun
	perSecond, perMinute, perHour     noun
}

// A noun is a phrase in the singular, the dual and the plural, where # stands
// for the number.
type noun struct{ one, two, many string }

func (n noun) count(number int) string {
	switch {
	case number == 1:
		return n.one
	case number == 2 && n.two != "":
		return n.two
	}
	return strings.Replace(n.many, "#", strconv.Itoa(number), 1)
}

var english = &translation{
	tag:       language.English,
	exceeded:  "Rate limit exceeded: %s %s. Try again %s.",
	neverFits: "This request can never fit the rate limit of %s %s. Waiting will not help.",
	failures: map[int]string{
		http.StatusUnauthorized:        "Authentication is required.",
		http.StatusForbidden:           "Access has been blocked. Contact support.",
		http.StatusInternalServerError: "The server could not handle the request.",
		http.StatusServiceUnavailable:  "The service is temporarily unavailable. Try again shortly.",
	},

	quotaExceeded:  "Quota exceeded: %s %s. It resets on %s UTC.",
	neverFitsQuota: "This request can never fit the quota of %s %s. Waiting will not help.",
	periods:        map[pglimit.Period]string{pglimit.Day: "a day", pglimit.Week: "a week", pglimit.Month: "a month"},

	atATime:    "at a time",
	in:         "in %s",
	after:      "after %s UTC",
	dateLayout: "2 January 2006, 15:04",
	requests:   noun{one: "1 request", many: "# requests"},
	seconds:    noun{one: "1 second", many: "# seconds"},
	minutes:    noun{one: "1 minute", many: "# minutes"},
	hours:      noun{one: "1 hour", many: "# hours"},
	perSecond:  noun{one: "per second", many: "per # seconds"},
	perMinute:  noun{one: "per minute", many: "per # minutes"},
	perHour:    noun{one: "per hour", many: "per # hours"},
}

var hebrew = &translation{
	tag:       language.Hebrew,
	exceeded:  "חריגה ממגבלת הקצב: %s %s. אפשר לנסות שוב %s.",
	neverFits: "הבקשה חורגת כשלעצמה ממגבלת הקצב: %s %s. המתנה לא תועיל.",
	failures: map[int]string{
		http.StatusUnauthorized:        "נדרשת הזדהות.",
		http.StatusForbidden:           "הגישה נחסמה. יש לפנות לתמיכה.",
		http.StatusInternalServerError: "השרת לא הצליח לטפל בבקשה.",
		http.StatusServiceUnavailable:  "השירות אינו זמין כרגע. אפשר לנסות שוב בקרוב.",
	},

	quotaExceeded:  "חריגה מהמכסה: %s %s. המכסה תתחדש בתאריך %s UTC.",
	neverFitsQuota: "הבקשה חורגת כשלעצמה מהמכסה: %s %s. המתנה לא תועיל.",
	periods:        map[pglimit.Period]string{pglimit.Day: "ביום", pglimit.Week: "בשבוע", pglimit.Month: "בחודש"},

	atATime:    "בבת אחת",
	in:         "בעוד %s",
	after:      "אחרי %s UTC",
	dateLayout: "2.1.2006 בשעה 15:04",
	requests:   noun{one: "בקשה אחת", two: "שתי בקשות", many: "# בקשות"},
	seconds:    noun{one: "שנייה אחת", two: "שתי שניות", many: "# שניות"},
	minutes:    noun{one: "דקה אחת", two: "שתי דקות", many: "# דקות"},
	hours:      noun{one: "שעה", two: "שעתיים", many: "# שעות"},
	perSecond:  noun{one: "בשנייה", two: "בכל שתי שניות", many: "בכל # שניות"},
	perMinute:  noun{one: "בדקה", two: "בכל שתי דקות", many: "בכל # דקות"},
	perHour:    noun{one: "בשעה", two: "בכל שעתיים", many: "בכל # שעות"},
}

var (
	translations = []*translation{english, hebrew}
	matcher      = language.NewMatcher([]language.Tag{english.tag, hebrew.tag})
)

// message describes a refusal. p is the policy behind a 429.
func (t *translation) message(f Refusal, p pglimit.Policy) string {
	if f.Status != http.StatusTooManyRequests {
		return t.failures[f.Status]
	}
	d := f.Decision
	limit, window := d.Limit, t.per(d.Window)
	// What a request can never fit is a bucket's capacity, not its rate.
	if capacity := capacityOf(p, limit); p.Algorithm == pglimit.Concurrent || d.NeverFits && capacity != limit {
		limit, window = capacity, t.atATime
	}
	amount := t.requests.count(limit)
	if p.Unit != "" {
		amount = strconv.Itoa(limit) + " " + p.Unit
	}
	switch isQuota := p.Algorithm == pglimit.Quota; {
	case isQuota && d.NeverFits:
		return fmt.Sprintf(t.neverFitsQuota, amount, t.periods[p.Period])
	case isQuota:
		return fmt.Sprintf(t.quotaExceeded, amount, t.periods[p.Period], t.date(d.Reset))
	case d.NeverFits:
		return fmt.Sprintf(t.neverFits, amount, window)
	}
	return fmt.Sprintf(t.exceeded, amount, window, t.when(f.RetryAfter, d.Reset))
}

// capacityOf returns the highest cost that a policy admits under a limit.
func capacityOf(p pglimit.Policy, limit int) int {
	if p.Capacity == 0 {
		return limit
	}
	bucket := core.Definition{Algorithm: core.TokenBucket, Limit: int64(p.Limit), Capacity: int64(p.Capacity)}
	return int(min(memory.Capacity(&core.Policy{Definition: bucket}, int64(limit)), pglimit.MaxLimit))
}

// when says how long a wait of so many seconds is or, beyond two days, when it
// ends. It rounds up, so that a reader is never early.
func (t *translation) when(wait int, end time.Time) string {
	minutes := (wait + 59) / 60
	switch hours := (minutes + 59) / 60; {
	case wait <= 120:
		return fmt.Sprintf(t.in, t.seconds.count(wait))
	case minutes < 120 && minutes != 60:
		return fmt.Sprintf(t.in, t.minutes.count(minutes))
	case hours <= 48:
		return fmt.Sprintf(t.in, t.hours.count(hours))
	}
	return fmt.Sprintf(t.after, t.date(end))
}

// date gives a moment in UTC, rounded up to the minute.
func (t *translation) date(at time.Time) string {
	return at.Add(time.Minute - 1).UTC().Format(t.dateLayout)
}

// per names a window in the largest unit that divides it.
func (t *translation) per(window time.Duration) string {
	switch {
	case window%time.Hour == 0:
		return t.perHour.count(int(window / time.Hour))
	case window%time.Minute == 0:
		return t.perMinute.count(int(window / time.Minute))
	}
	return t.perSecond.count(seconds(window))
}

// match returns the translation for a list of languages in the syntax of
// Accept-Language, or nil if the list is malformed or asks for none of them.
func match(list string) *translation {
	tags, _, err := language.ParseAcceptLanguage(list)
	if err != nil {
		return nil
	}
	_, i, confidence := matcher.Match(tags...)
	if confidence == language.No {
		return nil
	}
	return translations[i]
}

func parseLanguage(name string) (*translation, error) {
	if t := match(name); t != nil {
		return t, nil
	}
	return nil, fmt.Errorf(`httpmw: Config.Language is %q, must be "en" or "he"`, name)
}

func negotiate(r *http.Request, fallback *translation) *translation {
	if list := strings.Join(r.Header.Values("Accept-Language"), ","); list != "" && len(list) <= maxAcceptLanguage {
		if t := match(list); t != nil {
			return t
		}
	}
	return fallback
}
