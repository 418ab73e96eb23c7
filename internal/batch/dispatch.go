package batch

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/pglimit/pglimit/internal/core"
)

// A dispatcher chooses a request's lane while both are open.
//
// A request follows others for its subject that are still waiting or in flight, so that they
// merge rather than wait for each other's locks. Any other takes the lane with less to do, which
// is mostly the one that has just answered. The choice takes no lock, and a wrong one only costs a wait.
type dispatcher struct {
	seed    maphash.Seed
	lingers bool

	// By the hash of a subject, twice the number of the batch that it last joined, plus the lane's.
	joined [8192]atomic.Uint64
}

// progress is what a lane tells the dispatcher.
type progress struct {
	begun, ended      atomic.Uint64 // batches
	waiting, inFlight atomic.Int64  // jobs
}

func (p *progress) jobs() int64 { return p.waiting.Load() + p.inFlight.Load() }

func (d *dispatcher) choose(r *core.Request, lanes *[2]*lane) *lane {
	slot := d.slotOf(r)
	last := slot.Load()
	ln := lanes[last%2]
	switch {
	case r.Holder != 0:
		// What frees a holder's places must not overtake the request that takes them, whose
		// caller may have left. Only the first lane is always open.
		ln = lanes[0]
	case last/2 > ln.progress.ended.Load():
	case d.lingers:
		// The lane with less to do has only begun to linger, so it would leave later.
		ln = lanes[d.hashOf(r)%2]
	case lanes[1].progress.jobs() < lanes[0].progress.jobs():
		ln = lanes[1]
	default:
		ln = lanes[0]
	}
	if next := ln.nextBatch(); next != last {
		slot.Store(next)
	}
	return ln
}

// keep holds the request's subject in the lane for one more batch.
func (d *dispatcher) keep(r *core.Request, ln *lane) { d.slotOf(r).Store(ln.nextBatch()) }

func (ln *lane) nextBatch() uint64 { return 2*(ln.progress.begun.Load()+1) + ln.number }

func (d *dispatcher) slotOf(r *core.Request) *atomic.Uint64 {
	return &d.joined[d.hashOf(r)%uint64(len(d.joined))]
}

func (d *dispatcher) hashOf(r *core.Request) uint64 { return maphash.String(d.seed, subjectOf(r)) }

// subjectOf returns the subject that the request is likeliest to share with others.
func subjectOf(r *core.Request) string {
	for i := range r.Items {
		if r.Items[i].Policy.Per == core.PerWorkspace {
			return r.Workspace
		}
	}
	return r.Key
}
