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
			english.message(f):     "Rate limit exceeded: " + c.enLimit + ". Try again in " + c.enWait + ".",
			english.message(never): "This request can never fit the rate limit of " + c.enLimit + ". Waiting will not help.",
			hebrew.message(f):      "חריגה ממגבלת הקצב: " + c.heLimit + ". אפשר לנסות שוב בעוד " + c.heWait + ".",
			hebrew.message(never):  "הבקשה חורגת כשלעצמה ממגבלת הקצב: " + c.heLimit + ". המתנה לא תועיל.",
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
			if book.message(Refusal{Status: status}) == "" {
				t.Errorf("no message for %d in %v", status, book.tag)
			}
		}
	}
}
