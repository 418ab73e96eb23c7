package denials

import (
	"strings"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/pglimit/pglimit/internal/core"
)

// blocks is the part of the cache that remembers who is blocked. A leaked key is likely to keep sending.
type blocks struct {
	callers *lru.Cache[caller, block]
	until   atomic.Int64 // the instant at which the newest entry ends
}

type caller struct{ key, workspace string }

type block struct {
	at              core.Time
	received, until core.Instant
}

func newCallers() *lru.Cache[caller, block] {
	callers, _ := lru.New[caller, block](maxSubjects) // It fails only for a size below 1.
	return callers
}

func (bs *blocks) add(r *core.Request, o *core.Outcome) {
	b := block{at: o.At, received: o.Received, until: o.Sent + MaxAge}
	bs.callers.Add(caller{strings.Clone(r.Key), strings.Clone(r.Workspace)}, b)
	bs.until.Store(max(bs.until.Load(), int64(b.until)))
}

func (bs *blocks) deny(r *core.Request, now core.Instant, o *core.Outcome) bool {
	if core.Instant(bs.until.Load()) <= now {
		return false
	}
	b, ok := bs.callers.Peek(caller{r.Key, r.Workspace})
	if !ok || b.until <= now {
		return false
	}
	o.Block(r, b.at.Add(max(now-b.received, 0)))
	o.Sent, o.Received, o.Cached = now, now, true
	return true
}
