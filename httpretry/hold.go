package httpretry

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/http"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2/simplelru"
)

// maxHolds bounds memory. Forgetting a hold costs only a 429.
const maxHolds = 4096

// A holdKey identifies the requests that are sure to count against the same limits.
// It is a hash, so that no secret outlives its request.
type holdKey [sha256.Size]byte

func (t *Transport) holdKeyOf(req *http.Request) holdKey {
	parts := []string{cmp.Or(req.Method, http.MethodGet), req.URL.Host, cmp.Or(req.Host, req.URL.Host), req.URL.Path}
	if t.Credential != nil {
		parts = append(parts, t.Credential(req))
	} else {
		for _, name := range []string{"Authorization", "X-Api-Key", "Api-Key", "Cookie"} {
			parts = append(parts, headerValue(req.Header, name))
		}
	}
	return sha256.Sum256(fmt.Appendf(nil, "%q", parts))
}

// updateHold makes key's requests wait when a response shows that nothing remains.
// If that wait is truly above MaxWait, they are sent, to get their 429 at once.
//
// A response with requests remaining lifts no hold, since it may be older than the
// one that set it. A response from a burst does: a burst follows the limit's end.
func (t *Transport) updateHold(key holdKey, h hints, now time.Time) {
	if wait, ok := h.holdFor(); ok && !h.trulyExceeds(wait, t.maxWait()) {
		t.holds.extend(key, now.Add(min(wait, t.maxWait())))
	} else if h.burstLeft {
		t.holds.lift(key)
	}
}

// holds remembers until when each key's requests wait.
type holds struct {
	mu     sync.Mutex
	resets *lru.LRU[holdKey, time.Time] // nil until the first hold
}

// until returns the end of key's hold, or the zero time if it is not held.
func (h *holds) until(key holdKey) time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.resets != nil {
		if reset, _ := h.resets.Get(key); reset.After(time.Now()) {
			return reset
		}
	}
	return time.Time{}
}

func (h *holds) extend(key holdKey, reset time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.resets == nil {
		h.resets, _ = lru.NewLRU[holdKey, time.Time](maxHolds, nil) // fails only for a size below 1
	}
	if known, _ := h.resets.Peek(key); reset.After(known) {
		h.resets.Add(key, reset)
	}
}

func (h *holds) lift(key holdKey) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.resets != nil {
		h.resets.Remove(key)
	}
}
