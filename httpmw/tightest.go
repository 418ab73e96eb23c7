package httpmw

import (
	"cmp"
	"math"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/dunglas/httpsfv"

	"github.com/pglimit/pglimit/internal/httpspec"
	"github.com/pglimit/pglimit/pglimit"
)

// Several limiters may write headers to one response: stacked middlewares, calls
// to Admit, and an upstream server behind a proxy. This file keeps the tightest.

// A room is what a limit leaves a caller. Other servers may write fractions.
type room struct {
	remaining, burstRemaining float64
	reset                     int64 // in Unix seconds, rounded up
}

func roomOf(d pglimit.Decision) room {
	return room{float64(d.Remaining), float64(d.BurstRemaining), d.Reset.Add(time.Second - 1).Unix()}
}

// less reports whether a leaves the caller less than b, or as little for longer.
func (a room) less(b room) bool {
	return cmp.Or(
		cmp.Compare(a.remaining, b.remaining),
		cmp.Compare(a.burstRemaining, b.burstRemaining),
		cmp.Compare(b.reset, a.reset),
	) < 0
}

// tighter reports whether a leaves less room than b. A decision with no policy
// sets no bound.
func tighter(a, b pglimit.Decision) bool { return a.Policy != "" && roomOf(a).less(roomOf(b)) }

// writeIfTighter writes the headers unless h already shows a limit as tight.
func (l *limitHeaders) writeIfTighter(h http.Header) {
	if l.isEmpty() {
		return
	}
	if shown, ok := l.keepTightestIn(h); ok && !l.room.less(shown) {
		l.listPolicies(h, false)
	} else {
		l.write(h)
	}
}

// reconcile leaves h with the headers of one limit, if the handler has added
// another's. On a 429 that is the other limit, which denied the request.
// Otherwise it is the tighter. Headers that the handler has deleted stay deleted,
// unless restore is set.
func (l *limitHeaders) reconcile(h http.Header, status int, restore bool) {
	if l.isEmpty() || !restore && !l.othersIn(h, fieldCount) {
		return
	}
	first := l.comesFirstIn(h)
	for i, name := range l.names {
		if values := h[name]; l.isOwn(i, values) {
			delete(h, name)
		} else if first && len(values) > 1 && values[0] == l.values[i] {
			h[name] = values[1:] // Header.Add has copied our value.
		}
	}
	other, readable := l.keepTightestIn(h)
	otherBinds := readable && other.less(l.room) ||
		l.othersIn(h, fieldIETFPolicy) && (status == http.StatusTooManyRequests || !readable && !l.showsRemaining())
	if otherBinds {
		l.listPolicies(h, false)
	} else {
		l.write(h)
	}
}

// isOwn reports whether values is the very slice that write stored for a field.
// Another limiter's value may be equal to ours.
func (l *limitHeaders) isOwn(field int, values []string) bool {
	return len(values) == 1 && &values[0] == &l.values[field]
}

// comesFirstIn reports whether each of our fields that has several values starts with
// ours. One such field proves nothing, because stacked limits often share a window.
func (l *limitHeaders) comesFirstIn(h http.Header) bool {
	for i, name := range l.names[:fieldIETFPolicy] {
		if values := h[name]; l.values[i] != "" && len(values) > 1 && values[0] != l.values[i] {
			return false
		}
	}
	return true
}

// othersIn reports whether any field before end has a value that is not ours.
func (l *limitHeaders) othersIn(h http.Header, end int) bool {
	for i, name := range l.names[:end] {
		if values := h[name]; len(values) > 0 && !l.isOwn(i, values) {
			return true
		}
	}
	return false
}

// keepTightestIn drops all but the tightest of the limits that h shows, and
// returns its room. It reports false if h does not say what remains.
func (l *limitHeaders) keepTightestIn(h http.Header) (shown room, ok bool) {
	if limits := ietfLimits(h); len(limits) > 0 {
		tightest := slices.MinFunc(limits, func(a, b httpsfv.Item) int { return cmp.Compare(param(a, "r"), param(b, "r")) })
		if text, err := httpsfv.Marshal(tightest); err == nil && len(limits) > 1 {
			h[headerIETF] = []string{text}
		}
		shown, ok = room{remaining: float64(param(tightest, "r")), reset: l.now + param(tightest, "t")}, true
	}

	remaining := h[l.names[fieldRemaining]]
	least, at := math.Inf(1), -1
	for i, text := range remaining {
		if n, err := strconv.ParseFloat(text, 64); err == nil && n < least {
			least, at = n, i
		}
	}
	if at < 0 {
		return shown, ok
	}
	var numbers [fieldIETF]float64
	for i, name := range l.names[:fieldIETF] {
		values := h[name]
		if len(values) != len(remaining) {
			delete(h, name) // There is no telling which limit it describes.
			continue
		}
		if len(values) > 1 {
			h[name] = values[at : at+1 : at+1]
		}
		numbers[i], _ = strconv.ParseFloat(values[at], 64) // What is not a number counts as 0.
	}
	return room{least, numbers[fieldBurstRemaining], max(int64(numbers[fieldReset]), l.now+int64(numbers[fieldResetAfter]))}, true
}

// ietfLimits returns the items of h's RateLimit field that say what remains.
func ietfLimits(h http.Header) []httpsfv.Item {
	return slices.DeleteFunc(httpspec.ListItems(h[headerIETF]), func(item httpsfv.Item) bool {
		remaining, _ := item.Params.Get("r")
		_, isInteger := remaining.(int64)
		return !isInteger
	})
}

// listPolicies adds our policies to those in h's RateLimit-Policy. Of two with
// one name, the list keeps that of the limiter that binds.
func (l *limitHeaders) listPolicies(h http.Header, binds bool) {
	own, others := l.values[fieldIETFPolicy:], h[headerIETFPolicy]
	if own[0] == "" {
		return
	}
	if len(others) == 0 {
		h[headerIETFPolicy] = own
		return
	}
	first, second := httpspec.ListItems(others), httpspec.ListItems(own)
	if binds {
		first, second = second, first
	}
	var list httpsfv.List
	listed := map[string]bool{}
	for _, item := range slices.Concat(first, second) {
		if name, isNamed := item.Value.(string); !isNamed || !listed[name] {
			list, listed[name] = append(list, item), true
		}
	}
	if text, err := httpsfv.Marshal(list); err == nil {
		h[headerIETFPolicy] = []string{text}
	}
}

// param returns an item's integer parameter, or 0.
func param(item httpsfv.Item, key string) int64 {
	value, _ := item.Params.Get(key)
	n, _ := value.(int64)
	return n
}
