package upkeep

import (
	"context"
	"time"

	"github.com/pglimit/pglimit/internal/store"
)

// ownConnectionFrom is the size of the tables, in pages, from which a pass gets a connection
// of its own. Below it, a pass is too short to be worth a login.
const ownConnectionFrom = 1024

// A Sweeper makes passes over the tables, in small steps.
type Sweeper struct {
	upkeep *Upkeep
	pause  time.Duration
	next   store.SweepPosition
	grown  bool

	// Err is why the last step failed.
	Err error
}

// NewSweeper returns a sweeper that begins a pass only if no instance has swept within pause.
func (u *Upkeep) NewSweeper(pause time.Duration) *Sweeper {
	return &Sweeper{upkeep: u, pause: pause, next: store.SweepPosition{Stage: store.SweepStart}}
}

// Step reports whether the pass has more to do. After a failure, the next pass starts afresh.
func (s *Sweeper) Step(ctx context.Context) (more bool) {
	db := s.upkeep.Store
	if db.Failing() {
		s.Err = store.ErrFailing
		return s.end()
	}
	var pages int64
	s.next, pages, s.Err = db.Sweep(ctx, s.next, s.pause)
	switch {
	case ctx.Err() != nil:
		return s.end()
	case s.Err != nil || s.next.Stage == store.SweepDone:
		report(s.upkeep.sweeping, s.Err)
		return s.end()
	case s.next.Stage == store.SweepTaken:
		return s.end()
	case pages >= ownConnectionFrom:
		db.Grow(1)
		s.grown = true
	}
	return true
}

func (s *Sweeper) end() (more bool) {
	if s.grown {
		s.upkeep.Store.Grow(-1)
	}
	s.next, s.grown = store.SweepPosition{Stage: store.SweepStart}, false
	return false
}
