package httpretry

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"
)

// hints are what a response says about when to send again. A header that cannot
// be read counts as absent.
type hints struct {
	denied     bool // the status is 429
	cached     bool // a cache has kept the response, so its limit is out of date
	noRetry    bool // the server says that waiting will not help
	retryAfter time.Duration
	reset      time.Duration
	window     time.Duration
	remaining  int64
	burstLeft  bool
}

func readHints(res *http.Response, now time.Time) hints {
	// Measuring from the server's own date cancels any difference between the clocks.
	if date, err := http.ParseTime(res.Header.Get("Date")); err == nil {
		now = date
	}
	h := hints{reset: unknown, window: unknown, remaining: unknown}
	h.denied = res.StatusCode == http.StatusTooManyRequests
	h.noRetry = strings.EqualFold(strings.TrimSpace(res.Header.Get("X-Should-Retry")), "false")
	h.retryAfter = parseRetryAfter(res.Header.Get("Retry-After"), now)
	// Some caches put an Age of 0 on a response that they have only passed on.
	if h.cached = parseCount(res.Header.Get("Age")) > 0; !h.cached {
		h.readLimit(res.Header, now)
	}
	return h
}

func (h *hints) readLimit(header http.Header, now time.Time) {
	get := func(field string) string {
		return cmp.Or(header.Get("X-Ratelimit-"+field), header.Get("X-Rate-Limit-"+field), header.Get("Ratelimit-"+field))
	}
	rateLimit := header.Values("Ratelimit")
	remaining, reset := parseRateLimit(rateLimit)
	h.remaining = firstKnown(parseCount(get("Remaining")), remaining)
	h.reset = firstKnown(parseDuration(get("Reset-After")), parseReset(get("Reset"), now), reset)
	// Early IETF drafts list the policies after the limit: `100, 100;w=60`.
	h.window = firstKnown(parseDuration(get("Window")),
		parseWindow(header.Values("Ratelimit-Policy"), rateLimit), parseWindow([]string{get("Limit")}, nil))
	h.burstLeft = parseCount(get("Burst-Remaining")) > 0
}

func firstKnown[T ~int64](values ...T) T {
	if i := slices.IndexFunc(values, func(v T) bool { return v != unknown }); i >= 0 {
		return values[i]
	}
	return unknown
}

// retryWait is how long to wait before this request's next attempt. The reset
// applies only to a 429: a 503 can carry one too, but is not caused by the limit.
func (h hints) retryWait(fallback time.Duration) time.Duration {
	switch {
	case h.retryAfter != unknown:
		return h.retryAfter
	case h.denied && h.reset != unknown:
		return h.reset
	}
	return fallback
}

// holdFor is how long other requests should wait, if the response shows that
// nothing remains. After a 429 with something remaining, a cheaper request may fit.
func (h hints) holdFor() (time.Duration, bool) {
	wait := time.Duration(unknown)
	switch {
	case h.cached, h.noRetry, h.burstLeft, h.remaining > 0:
	case h.denied:
		wait = h.retryWait(unknown)
	case h.remaining == 0:
		wait = h.reset
	}
	return wait, wait > 0
}

// trulyExceeds reports whether wait is above maxWait because the limit's window is long.
// A wait that is longer than its window, or has none, may be a server's mistake. A reset
// that agrees proves nothing, because a server derives both from one value. The slack
// covers rounding, and the slots of a rolling window.
func (h hints) trulyExceeds(wait, maxWait time.Duration) bool {
	slack := h.window/60 + 2*time.Second
	return min(wait, h.window) > maxWait && wait-slack <= h.window
}
