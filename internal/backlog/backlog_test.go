package backlog

import (
	"strconv"
	"testing"

	"github.com/pglimit/pglimit/internal/core"
)

var policy = core.NewPolicy(0, core.Definition{Name: "monthly", Algorithm: core.Quota, Window: core.Month})

func add(b *Backlog, subject int, change int64) {
	counter := core.Counter{Policy: policy, Subject: strconv.Itoa(subject)}
	b.Add(&core.Request{Items: []core.Item{{Counter: counter}}}, 0, core.Receipt{}, change)
}

func TestAFullBacklogTurnsAwayOnlyNewSubjects(t *testing.T) {
	b := New()
	for subject := range maxEntries + 3 {
		add(b, subject, 1)
	}
	add(b, 0, 10)
	add(b, 1, -1)

	// A write that is put back is never turned away, and merges with what has come since.
	b.Next()
	add(b, 0, 100)
	b.Blocked()

	var sum int64
	for id, requests := b.Next(); len(requests) > 0; id, requests = b.Next() {
		for _, r := range requests {
			sum += changeOf(r)
		}
		b.Written(id)
	}
	if lost := b.TakeLost(); sum != maxEntries+109 || lost != 3 || b.Len() != 0 {
		t.Errorf("%d written, %d lost and %d left; want %d, 3 and 0", sum, lost, b.Len(), maxEntries+109)
	}
}
