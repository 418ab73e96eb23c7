package httpmw

import (
	"net/http"
	"testing"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

func TestMessagesAgreeInNumber(t *testing.T) {
	for _, c := range []struct {
		limit, wait                      int
		window                           time.Duration
		enLimit, enWait, heLimit, heWait string
	}{
		{1, 1, time.Second, "1 request per second", "1 second", "בקשה אחת בשנייה", "שנייה אחת"},
		{2, 2, 2 * time.Second, "2 requests per 2 seconds", "2 seconds", "שתי בקשות בכל שתי שניות", "שתי שניות"},
		{3, 3, 90 * time.Second, "3 requests per 90 seconds", "3 seconds", "3 בקשות בכל 90 שניות", "3 שניות"},
		{600, 21, time.Minute, "600 requests per minute", "21 seconds", "600 בקשות בדקה", "21 שניות"},
		{11, 120, 2 * time.Minute, "11 requests per 2 minutes", "120 seconds", "11 בקשות בכל שתי דקות", "120 שניות"},
		{5, 10, 15 * time.Minute, "5 requests per 15 minutes", "10 seconds", "5 בקשות בכל 15 דקות", "10 שניות"},
		{5, 10, time.Hour, "5 requests per hour", "10 seconds", "5 בקשות בשעה", "10 שניות"},
		{5, 10, 2 * time.Hour, "5 requests per 2 hours", "10 seconds", "5 בקשות בכל שעתיים", "10 שניות"},
		{5, 10, 24 * time.Hour, "5 requests per 24 hours", "10 seconds", "5 בקשות בכל 24 שעות", "10 שניות"},
	} {
		f := Refusal{Status: http.StatusTooManyRequests, RetryAfter: c.wait, Decision: pglimit.Decision{Limit: c.limit, Window: c.window}}
		never := f
		never.Decision.NeverFits = true
		for got, want := range map[string]string{
			english.message(f, pglimit.Policy{}):     "Rate limit exceeded: " + c.enLimit + ". Try again in " + c.enWait + ".",
			english.message(never, pglimit.Policy{}): "This request can never fit the rate limit of " + c.enLimit + ". Waiting will not help.",
			hebrew.message(f, pglimit.Policy{}):      "חריגה ממגבלת הקצב: " + c.heLimit + ". אפשר לנסות שוב בעוד " + c.heWait + ".",
			hebrew.message(never, pglimit.Policy{}):  "הבקשה חורגת כשלעצמה ממגבלת הקצב: " + c.heLimit + ". המתנה לא תועיל.",
		} {
			if got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
	}
}

func TestEveryFailureHasAMessageInEveryLanguage(t *testing.T) {
	for _, book := range translations {
		for status := range failureCodes {
			if book.message(Refusal{Status: status}, pglimit.Policy{}) == "" {
				t.Errorf("no message for %d in %v", status, book.tag)
			}
		}
	}
}

func TestALongWaitIsRoundedUpToALargerUnit(t *testing.T) {
	end := time.Date(2030, time.March, 4, 23, 59, 1, 0, time.UTC)
	for wait, want := range map[int][2]string{
		121:     {"in 3 minutes", "בעוד 3 דקות"},
		3599:    {"in 1 hour", "בעוד שעה"},
		3601:    {"in 61 minutes", "בעוד 61 דקות"},
		7200:    {"in 2 hours", "בעוד שעתיים"},
		7201:    {"in 3 hours", "בעוד 3 שעות"},
		172_800: {"in 48 hours", "בעוד 48 שעות"},
		172_801: {"after 5 March 2030, 00:00 UTC", "אחרי 5.3.2030 בשעה 00:00 UTC"},
	} {
		if got := [2]string{english.when(wait, end), hebrew.when(wait, end)}; got != want {
			t.Errorf("a wait of %d s is %q, want %q", wait, got, want)
		}
	}
}

func TestMessagesUseTheUnitAsItIsWritten(t *testing.T) {
	f := Refusal{Status: http.StatusTooManyRequests, RetryAfter: 1, Decision: pglimit.Decision{Limit: 2, Window: time.Minute}}
	for got, want := range map[string]string{
		english.message(f, pglimit.Policy{Unit: "#%s"}):                  "Rate limit exceeded: 2 #%s per minute. Try again in 1 second.",
		hebrew.message(f, pglimit.Policy{Unit: "אסימונים"}):              "חריגה ממגבלת הקצב: 2 אסימונים בדקה. אפשר לנסות שוב בעוד שנייה אחת.",
		hebrew.message(f, pglimit.Policy{Algorithm: pglimit.Concurrent}): "חריגה ממגבלת הקצב: שתי בקשות בבת אחת. אפשר לנסות שוב בעוד שנייה אחת.",
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
