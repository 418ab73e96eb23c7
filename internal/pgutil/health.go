package pgutil

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// maxUnwritten bounds the lines that wait for a blocked log handler. An outage
// that begins beyond it is logged only if it still lasts when there is room.
const maxUnwritten = 64

// Health logs an outage and its end once each, however many calls meet it. Its
// methods never wait for the log handler. Lines keep their order, and no
// goroutine remains once they are written. It is safe for concurrent use.
type Health struct {
	handler            slog.Handler
	level              slog.Level
	failing, recovered string

	down atomic.Bool // changes only under mu

	mu        sync.Mutex
	since     time.Time
	unwritten []slog.Record // a goroutine is writing the first of these
}

// NewHealth returns a Health that logs failing at level, and recovered at Info.
// If recovered is "", the end of an outage is not logged.
func NewHealth(log *slog.Logger, level slog.Level, failing, recovered string) *Health {
	return &Health{handler: log.Handler(), level: level, failing: failing, recovered: recovered}
}

// Failed notes a failure, and logs it if it begins an outage. The line has err
// as its attribute "error", unless err is nil.
func (h *Health) Failed(err error) {
	if h.down.Load() {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.unwritten) >= maxUnwritten || h.down.Swap(true) {
		return
	}
	h.since = time.Now()
	line := slog.NewRecord(h.since, h.level, h.failing, 0)
	if err != nil {
		line.AddAttrs(slog.Any("error", err))
	}
	h.enqueue(line)
}

// Succeeded notes a success, and logs it if it ends an outage. The line has the
// outage's length as its attribute "after".
func (h *Health) Succeeded() {
	if !h.down.Load() {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.down.Swap(false) || h.recovered == "" {
		return
	}
	line := slog.NewRecord(time.Now(), slog.LevelInfo, h.recovered, 0)
	line.AddAttrs(slog.Duration("after", line.Time.Sub(h.since).Round(time.Millisecond)))
	h.enqueue(line)
}

// enqueue is called with mu held.
func (h *Health) enqueue(line slog.Record) {
	h.unwritten = append(h.unwritten, line)
	if len(h.unwritten) == 1 {
		go h.writeFrom(line)
	}
}

func (h *Health) writeFrom(line slog.Record) {
	ctx := context.Background()
	for more := true; more; line, more = h.next() {
		if h.handler.Enabled(ctx, line.Level) {
			_ = h.handler.Handle(ctx, line) // slog.Logger drops this error too
		}
	}
}

// next removes the line that has been written, and returns the one after it.
func (h *Health) next() (line slog.Record, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.unwritten = h.unwritten[1:]; len(h.unwritten) == 0 {
		return slog.Record{}, false
	}
	return h.unwritten[0], true
}
