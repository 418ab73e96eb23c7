package httpmw

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"golang.org/x/text/language"
)

// maxAcceptLanguage is several times what a browser sends. A longer header is
// ignored, so that a denial stays cheap.
const maxAcceptLanguage = 512

// A translation is everything that the middleware says in one language.
type translation struct {
	tag       language.Tag
	exceeded  string // takes the requests, the window and the wait
	neverFits string // takes the requests and the window
	failures  map[int]string

	requests, seconds             noun
	perSecond, perMinute, perHour noun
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
	exceeded:  "Rate limit exceeded: %s %s. Try again in %s.",
	neverFits: "This request can never fit the rate limit of %s %s. Waiting will not help.",
	failures: map[int]string{
		http.StatusUnauthorized:        "Authentication is required.",
		http.StatusInternalServerError: "The server could not handle the request.",
		http.StatusServiceUnavailable:  "The service is temporarily unavailable. Try again shortly.",
	},
	requests:  noun{one: "1 request", many: "# requests"},
	seconds:   noun{one: "1 second", many: "# seconds"},
	perSecond: noun{one: "per second", many: "per # seconds"},
	perMinute: noun{one: "per minute", many: "per # minutes"},
	perHour:   noun{one: "per hour", many: "per # hours"},
}

var hebrew = &translation{
	tag:       language.Hebrew,
	exceeded:  "חריגה ממגבלת הקצב: %s %s. אפשר לנסות שוב בעוד %s.",
	neverFits: "הבקשה חורגת כשלעצמה ממגבלת הקצב: %s %s. המתנה לא תועיל.",
	failures: map[int]string{
		http.StatusUnauthorized:        "נדרשת הזדהות.",
		http.StatusInternalServerError: "השרת לא הצליח לטפל בבקשה.",
		http.StatusServiceUnavailable:  "השירות אינו זמין כרגע. אפשר לנסות שוב בקרוב.",
	},
	requests:  noun{one: "בקשה אחת", two: "שתי בקשות", many: "# בקשות"},
	seconds:   noun{one: "שנייה אחת", two: "שתי שניות", many: "# שניות"},
	perSecond: noun{one: "בשנייה", two: "בכל שתי שניות", many: "בכל # שניות"},
	perMinute: noun{one: "בדקה", two: "בכל שתי דקות", many: "בכל # דקות"},
	perHour:   noun{one: "בשעה", two: "בכל שעתיים", many: "בכל # שעות"},
}

var (
	translations = []*translation{english, hebrew}
	matcher      = language.NewMatcher([]language.Tag{english.tag, hebrew.tag})
)

func (t *translation) message(f Refusal) string {
	if f.Status != http.StatusTooManyRequests {
		return t.failures[f.Status]
	}
	requests, window := t.requests.count(f.Decision.Limit), t.per(f.Decision.Window)
	if f.Decision.NeverFits {
		return fmt.Sprintf(t.neverFits, requests, window)
	}
	return fmt.Sprintf(t.exceeded, requests, window, t.seconds.count(f.RetryAfter))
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
