// Package backlog holds quota usage that the database has yet to hear of: what was admitted
// or settled during an outage, and what is given back for callers who left. It knows no SQL.
package backlog

import (
	"math"
	"math/rand/v2"
	"strings"
	"sync"

	"github.com/pglimit/pglimit/internal/core"
)

const (
	// maxEntries bounds the backlog. There is one for each subject and period.
	maxEntries = 200_000

	entriesPerWrite = 100
)

// A Backlog is safe for concurrent use.
type Backlog struct {
	added chan struct{}

	mu      sync.Mutex
	entries map[entryID]*core.Request
	lost    int64

	// The write that is under way. It keeps its ID and content until it is known to have taken effect.
	id      int64
	writing []*core.Request
}

type entryID struct {
	core.Counter
	period     core.Time
	generation int64
}

// New returns an empty backlog.
func New() *Backlog {
	return &Backlog{added: make(chan struct{}, 1), entries: make(map[entryID]*core.Request)}
}

// Added signals that there is something to write.
func (b *Backlog) Added() <-chan struct{} { return b.added }

// Add changes what the quota of item i has used, in the period that the receipt names.
func (b *Backlog) Add(r *core.Request, i int, receipt core.Receipt, change int64) {
	if change == 0 {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	it := r.Items[i]
	id := entryID{it.Counter, receipt.Period, receipt.Generation}
	entry := b.entries[id]
	if entry == nil {
		if len(b.entries) >= maxEntries {
			b.lost++
			return
		}
		it.Counter, it.Cost, receipt.Cost = it.Clone(), 0, 0
		entry = &core.Request{
			Op: core.Settle, Workspace: strings.Clone(r.Workspace), Calendar: r.Calendar,
			Items: []core.Item{it}, Receipts: []core.Receipt{receipt},
		}
		id.Counter = it.Counter
		b.entries[id] = entry
	}

	// A settlement changes the count by its cost less what was paid.
	cost, paid := &entry.Items[0].Cost, &entry.Receipts[0].Cost
	sum := min(max(*cost-*paid+change, -1000*core.MaxLimit), 1000*core.MaxLimit)
	if *cost, *paid = max(sum, 0), max(-sum, 0); sum == 0 {
		delete(b.entries, id)
	}
	select {
	case b.added <- struct{}{}:
	default:
	}
}

// Next returns settlements to write, or none. It returns the same ones under the same ID until [Backlog.Written].
func (b *Backlog) Next() (id int64, requests []*core.Request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.writing) == 0 && len(b.entries) > 0 {
		b.id = 1 + rand.Int64N(math.MaxInt64) //nolint:gosec // It only has to differ from the other writes.
		for id, entry := range b.entries {
			delete(b.entries, id)
			if b.writing = append(b.writing, entry); len(b.writing) == entriesPerWrite {
				break
			}
		}
	}
	return b.id, b.writing
}

// Written notes that the write with that ID has taken effect.
func (b *Backlog) Written(id int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if id == b.id {
		b.writing = nil
	}
}

// Len is the number of entries that are not written.
func (b *Backlog) Len() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.entries) + len(b.writing)
}

// TakeLost returns how many changes have found the backlog full since the last call.
func (b *Backlog) TakeLost() (changes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	changes, b.lost = b.lost, 0
	return changes
}
