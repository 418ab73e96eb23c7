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
	entries map[entryID]*entry
	queue   []*entry // the same, oldest first
	lost    int64

	// The write that is under way. It keeps its ID and content until its fate is known.
	id      int64
	writing []*core.Request
}

// An entry is a settlement of one item, which changes the count by its cost less what was paid.
type entry struct {
	*core.Request
	alone bool // its counter may be held, so it shares a write with no other
}

type entryID struct {
	core.Counter
	period     core.Time
	generation int64
}

func idOf(c core.Counter, receipt core.Receipt) entryID {
	return entryID{c, receipt.Period, receipt.Generation}
}

func changeOf(r *core.Request) int64 { return r.Items[0].Cost - r.Receipts[0].Cost }

func (e *entry) add(change int64) {
	sum := min(max(changeOf(e.Request)+change, -core.MaxCount), core.MaxCount)
	e.Items[0].Cost, e.Receipts[0].Cost = max(sum, 0), max(-sum, 0)
}

// New returns an empty backlog.
func New() *Backlog {
	return &Backlog{added: make(chan struct{}, 1), entries: make(map[entryID]*entry)}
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
	if len(b.entries) >= maxEntries && b.entries[idOf(r.Items[i].Counter, receipt)] == nil {
		b.lost++
		return
	}
	b.entryFor(r, i, receipt).add(change)
	select {
	case b.added <- struct{}{}:
	default:
	}
}

// entryFor queues an empty entry if there is none.
func (b *Backlog) entryFor(r *core.Request, i int, receipt core.Receipt) *entry {
	it := r.Items[i]
	e := b.entries[idOf(it.Counter, receipt)]
	if e == nil {
		it.Counter, it.Cost, receipt.Cost = it.Clone(), 0, 0
		e = &entry{Request: &core.Request{
			Op: core.Settle, Workspace: strings.Clone(r.Workspace), Plan: strings.Clone(r.Plan), Calendar: r.Calendar,
			Items: []core.Item{it}, Receipts: []core.Receipt{receipt},
		}}
		b.entries[idOf(it.Counter, receipt)], b.queue = e, append(b.queue, e)
	}
	return e
}

// Next returns settlements to write, or none. It returns the same ones under the same ID
// until [Backlog.Written] or [Backlog.Blocked].
func (b *Backlog) Next() (id int64, requests []*core.Request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.writing) > 0 || len(b.queue) == 0 {
		return b.id, b.writing
	}
	b.id = 1 + rand.Int64N(math.MaxInt64) //nolint:gosec // It only has to differ from the other writes.
	for full := false; !full && len(b.queue) > 0; {
		e := b.queue[0]
		if e.alone && len(b.writing) > 0 {
			break
		}
		delete(b.entries, idOf(e.Items[0].Counter, e.Receipts[0]))
		b.queue[0], b.queue = nil, b.queue[1:]
		if changeOf(e.Request) != 0 {
			b.writing = append(b.writing, e.Request)
			full = e.alone || len(b.writing) == entriesPerWrite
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

// Blocked notes that the current write has met a lock, and is certain to have had no effect.
// Its settlements are queued again one by one, so that a held counter delays only its own.
func (b *Backlog) Blocked() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, r := range b.writing {
		e := b.entryFor(r, 0, r.Receipts[0])
		e.add(changeOf(r))
		e.alone = true
	}
	b.writing = nil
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
