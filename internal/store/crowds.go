package store

import (
	"maps"
	"strings"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// When more calls want one subject than can take their turns, each waits for all the others,
// and so does every other request in its batch or behind it. So a session that keeps waiting
// long for a subject's turn leaves a pause between that subject's calls. Its requests then
// wait here, in larger batches, and other subjects' requests pass them.
const (
	// A wait is long if it is above the longest pause divided by this: 5 ms by default.
	longWaitDivisor  = 40
	shortestLongWait = 5 * time.Millisecond

	// A few long waits in a row tell a crowd from a stall of the machine.
	longWaitsToPause = 3

	forgetCrowd = time.Second
)

type crowds struct {
	longest  time.Duration // pause
	subjects map[string]*crowd
}

type crowd struct {
	longWaits int
	pause     time.Duration
	sent      core.Instant // the last call
}

// observe takes a call's wait for its turn. The pause doubles after a long wait, and shrinks slowly otherwise.
func (cs *crowds) observe(subject string, waited time.Duration, sent core.Instant) {
	long := max(cs.longest/longWaitDivisor, shortestLongWait)
	if len(cs.subjects) == 0 && (waited <= long || cs.longest < 4*long) {
		return // A short timeout has no room for a pause.
	}
	maps.DeleteFunc(cs.subjects, func(_ string, c *crowd) bool { return sent-c.sent > c.pause+forgetCrowd })

	c := cs.subjects[subject]
	switch {
	case c == nil && waited <= long:
		return
	case c == nil:
		if cs.subjects == nil {
			cs.subjects = make(map[string]*crowd)
		}
		c = new(crowd)
		cs.subjects[strings.Clone(subject)] = c
	}
	c.sent = sent
	if waited <= long {
		if c.pause -= c.pause / 32; c.pause < long {
			delete(cs.subjects, subject)
		}
	} else if c.longWaits++; c.longWaits >= longWaitsToPause {
		c.pause = min(2*max(c.pause, waited), cs.longest)
	}
}

// holdsBack reports whether one of the request's subjects is in its pause.
func (cs *crowds) holdsBack(r *core.Request, now core.Instant) bool {
	if len(cs.subjects) == 0 {
		return false
	}
	for i := range r.Items {
		if c := cs.subjects[r.Items[i].Subject]; c != nil && now < c.sent+c.pause {
			return true
		}
	}
	return false
}
