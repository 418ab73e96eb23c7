package httpretry

import (
	"errors"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/dunglas/httpsfv"

	"github.com/pglimit/pglimit/internal/httpspec"
)

const (
	// unknown stands for a wait or a count that a response does not give.
	unknown = -1

	// firstTimestamp, in 2001, divides the two kinds of number that servers send
	// as a reset: seconds to wait, and Unix time.
	firstTimestamp = 1e9

	// maxSeconds, in the year 2255 as a timestamp, still fits a Duration.
	maxSeconds = 9e9
)

// parseRetryAfter reads seconds, or a date.
func parseRetryAfter(value string, now time.Time) time.Duration {
	if date, ok := parseDate(value); ok {
		return max(date.Sub(now), 0)
	}
	return parseDuration(value)
}

// parseReset also reads Unix time, in seconds or in milli-, micro- or nanoseconds.
func parseReset(value string, now time.Time) time.Duration {
	unix := parseNumber(value)
	if unix < firstTimestamp {
		return parseRetryAfter(value, now)
	}
	for i := 0; i < 3 && unix >= 1000*firstTimestamp; i++ {
		unix /= 1000
	}
	return max(time.Unix(0, 0).Add(seconds(unix)).Sub(now), 0)
}

// parseDate reads an HTTP date, or an ISO 8601 one with or without its seconds.
func parseDate(value string) (time.Time, bool) {
	value = strings.TrimSpace(value)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04Z07:00"} {
		if date, err := time.Parse(layout, value); err == nil {
			return date, true
		}
	}
	date, err := http.ParseTime(value)
	return date, err == nil
}

// parseDuration reads seconds, or a duration with units such as 1m30s.
func parseDuration(value string) time.Duration {
	if d, err := time.ParseDuration(strings.TrimSpace(value)); err == nil && d >= 0 {
		return d
	}
	return seconds(parseNumber(value))
}

// parseNumber reads a plain decimal number, which may have a fraction.
func parseNumber(value string) float64 {
	value = strings.TrimSpace(value)
	if strings.Trim(value, "0123456789.") != "" {
		return unknown
	}
	n, err := strconv.ParseFloat(value, 64)
	if err != nil && !errors.Is(err, strconv.ErrRange) {
		return unknown
	}
	return n
}

// parseCount reads what remains. Some servers count on below zero, and some
// count in fractions, of which only whole requests can be sent.
func parseCount(value string) int64 {
	digits, negative := strings.CutPrefix(strings.TrimSpace(value), "-")
	count := parseNumber(digits)
	if negative && count != unknown {
		return 0
	}
	return int64(min(count, math.MaxInt64/2))
}

func seconds[N int64 | float64](n N) time.Duration {
	if n == unknown {
		return unknown
	}
	return time.Duration(min(float64(n), maxSeconds) * float64(time.Second))
}

// parseRateLimit reads the IETF field, such as `"standard";r=80;t=45`, or the
// seventh draft's `limit=100, remaining=80, reset=45`.
func parseRateLimit(fields []string) (remaining int64, reset time.Duration) {
	if limit, ok := tightestLimit(fields); ok {
		return intParam(limit, "r"), seconds(intParam(limit, "t"))
	}
	members, err := httpsfv.UnmarshalDictionary(fields)
	if err != nil || intMember(members, "remaining") == unknown {
		return unknown, unknown
	}
	return intMember(members, "remaining"), seconds(intMember(members, "reset"))
}

// tightestLimit returns the limit with the least remaining, and then the longest wait.
func tightestLimit(fields []string) (tightest httpsfv.Item, found bool) {
	var remaining, reset int64
	for _, limit := range httpspec.ListItems(fields) {
		r, t := intParam(limit, "r"), intParam(limit, "t")
		if r != unknown && (!found || r < remaining || r == remaining && t > reset) {
			tightest, found, remaining, reset = limit, true, r, t
		}
	}
	return tightest, found
}

// parseWindow reads the window from a list of policies, such as
// `"standard";q=100;w=60`. It takes the policy that the RateLimit field names as
// the tightest, or the longest window if that field names none.
func parseWindow(policies, rateLimit []string) time.Duration {
	limit, _ := tightestLimit(rateLimit)
	name, named := limit.Value.(string)
	window := int64(unknown)
	for _, policy := range httpspec.ListItems(policies) {
		if !named || policy.Value == name {
			window = max(window, intParam(policy, "w"))
		}
	}
	return seconds(window)
}

func intParam(item httpsfv.Item, name string) int64 {
	param, _ := item.Params.Get(name)
	if n, ok := param.(int64); ok && n >= 0 {
		return n
	}
	return unknown
}

func intMember(members *httpsfv.Dictionary, name string) int64 {
	member, _ := members.Get(name)
	item, _ := member.(httpsfv.Item)
	if n, ok := item.Value.(int64); ok && n >= 0 {
		return n
	}
	return unknown
}
