package httpmw

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/pglimit/pglimit/pglimit"
)

// Headers holds the names of the headers that describe the limit that binds.
// One whose name is empty is not sent. Retry-After and X-Should-Retry are
// instructions to the client, and keep their names. A [pglimit.Concurrent] policy
// has no Reset, ResetAfter or Window.
type Headers struct {
	// Limit is the limit in force for the caller.
	Limit string

	// Remaining is what is left after this request. A token bucket may hold more than Limit.
	Remaining string

	// Reset is when Remaining next rises, or a denial's wait ends, in Unix seconds.
	Reset string

	// ResetAfter is the same moment in seconds from now. It has no default name.
	ResetAfter string

	// Window is the policy's window, or the length of a quota's open period, in seconds.
	Window string

	// BurstRemaining is sent only when a burst paid for the request.
	BurstRemaining string
}

// DefaultHeaders returns the X-RateLimit-* names, which the caller may change.
func DefaultHeaders() *Headers {
	return &Headers{
		Limit:          "X-RateLimit-Limit",
		Remaining:      "X-RateLimit-Remaining",
		Reset:          "X-RateLimit-Reset",
		Window:         "X-RateLimit-Window",
		BurstRemaining: "X-RateLimit-Burst-Remaining",
	}
}

// These are in net/http's canonical case, so that they index an http.Header directly.
const (
	headerIETF        = "Ratelimit"
	headerIETFPolicy  = "Ratelimit-Policy"
	headerRetryAfter  = "Retry-After"
	headerShouldRetry = "X-Should-Retry"
)

// These index headerNames and limitHeaders.values.
const (
	fieldLimit = iota
	fieldRemaining
	fieldReset
	fieldResetAfter
	fieldWindow
	fieldBurstRemaining
	fieldIETF
	fieldIETFPolicy
	fieldCount
)

// headerNames holds each field's canonical name, or "" for a hidden field.
type headerNames [fieldCount]string

var headerToken = regexp.MustCompile("^[-!#$%&'*+.^_`|~0-9A-Za-z]+$") // RFC 9110, section 5.6.2

func (h *Headers) parse() (headerNames, error) {
	names := headerNames{fieldIETF: headerIETF, fieldIETFPolicy: headerIETFPolicy}
	for i, field := range []struct{ label, name string }{
		fieldLimit:          {"Limit", h.Limit},
		fieldRemaining:      {"Remaining", h.Remaining},
		fieldReset:          {"Reset", h.Reset},
		fieldResetAfter:     {"ResetAfter", h.ResetAfter},
		fieldWindow:         {"Window", h.Window},
		fieldBurstRemaining: {"BurstRemaining", h.BurstRemaining},
	} {
		name := http.CanonicalHeaderKey(field.name)
		switch {
		case name == "":
		case !headerToken.MatchString(name):
			return names, fmt.Errorf("httpmw: Config.Headers.%s is %q, must be a header's name, or empty", field.label, field.name)
		case slices.Contains(names.list(), name):
			return names, fmt.Errorf("httpmw: Config.Headers.%s is %q, must differ from the middleware's other headers", field.label, field.name)
		}
		names[i] = name
	}
	return names, nil
}

func (n *headerNames) list() []string {
	list := slices.Concat(n[:], []string{headerRetryAfter, headerShouldRetry})
	return slices.DeleteFunc(list, func(name string) bool { return name == "" })
}

// HeaderNames lists the headers that describe a limit, under their default
// names. A script on another origin can read them only if
// Access-Control-Expose-Headers names them.
func HeaderNames() []string {
	names, _ := DefaultHeaders().parse() // The defaults are valid.
	return names.list()
}

// HeaderNames is like the function [HeaderNames], for the names in [Config.Headers].
func (m *Middleware) HeaderNames() []string { return m.headers.list() }

// limitHeaders is one decision in the form of headers.
type limitHeaders struct {
	names  *headerNames
	values [fieldCount]string // "" for a field that is not sent
	room   room
	now    int64 // in Unix seconds, on the decision's clock
}

// format fills l from a decision. It cuts all values from one string, so that they take
// one allocation. A concurrent policy has no window, and nobody knows when its next
// place will be free, so it gets neither header.
func (l *limitHeaders) format(names *headerNames, d pglimit.Decision, states []pglimit.State, ietf bool, concurrent []string) {
	l.names = names
	if d.Policy == "" {
		return
	}
	wait := int64(seconds(cmp.Or(d.RetryAfter, d.ResetAfter)))
	l.room = roomOf(d)
	l.now = l.room.reset - wait

	timed := !slices.Contains(concurrent, d.Policy)
	omit := [fieldCount]bool{fieldReset: !timed, fieldResetAfter: !timed, fieldWindow: !timed, fieldBurstRemaining: !d.Burst}

	var ends [fieldCount]int
	text := make([]byte, 0, 256)
	for i, n := range [...]int64{
		fieldLimit:          int64(d.Limit),
		fieldRemaining:      int64(d.Remaining),
		fieldReset:          l.room.reset,
		fieldResetAfter:     wait,
		fieldWindow:         int64(seconds(d.Window)),
		fieldBurstRemaining: int64(d.BurstRemaining),
	} {
		if names[i] != "" && !omit[i] {
			text = strconv.AppendInt(text, n, 10)
		}
		ends[i] = len(text)
	}
	if ietf {
		if text = appendItem(text, d.Policy, ";r=", d.Remaining); timed {
			text = strconv.AppendInt(append(text, ";t="...), wait, 10)
		}
	}
	ends[fieldIETF] = len(text)
	for i, s := range states {
		if i > 0 {
			text = append(text, ", "...)
		}
		if text = appendItem(text, s.Policy, ";q=", s.Limit); slices.Contains(concurrent, s.Policy) {
			text = append(text, `;qu="concurrent-requests"`...)
		} else {
			text = strconv.AppendInt(append(text, ";w="...), int64(seconds(s.Window)), 10)
		}
	}
	ends[fieldIETFPolicy] = len(text)

	all, start := string(text), 0
	for i, end := range ends {
		l.values[i], start = all[start:end], end
	}
}

// maxStructuredInteger is the largest integer of a structured field (RFC 9651).
const maxStructuredInteger = 999_999_999_999_999

// appendItem appends an item of an IETF field. A policy's name has no character
// that a structured-field string escapes.
func appendItem(text []byte, policy, amountKey string, amount int) []byte {
	text = append(append(append(text, '"'), policy...), '"')
	return strconv.AppendInt(append(text, amountKey...), min(int64(amount), maxStructuredInteger), 10)
}

func (l *limitHeaders) isEmpty() bool { return l.values == [fieldCount]string{} }

func (l *limitHeaders) showsRemaining() bool {
	return l.values[fieldRemaining] != "" || l.values[fieldIETF] != ""
}

// write makes h describe this limit in place of any other.
func (l *limitHeaders) write(h http.Header) {
	if l.isEmpty() {
		return
	}
	for i, name := range l.names[:fieldIETFPolicy] {
		switch {
		case l.values[i] != "":
			h[name] = l.values[i : i+1 : i+1]
		case i != fieldIETF || len(ietfLimits(h)) > 0: // A RateLimit in another draft's form stays.
			delete(h, name)
		}
	}
	l.listPolicies(h, true)
}

// seconds rounds up, so that a client who waits so long is never early.
func seconds(d time.Duration) int { return int((d + time.Second - 1) / time.Second) }
