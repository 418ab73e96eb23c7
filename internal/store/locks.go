package store

import (
	"errors"
	"log/slog"
	"maps"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/pgutil"
)

// A locked counter is either contended or held.
//
// A contended counter passes from one short transaction to the next. Instances that crowd
// on one take turns (see take_turn), so their waits for the row itself are short. Where
// that is not enough, only a call that waits gets the counter, so such a call waits longer.
//
// A held counter stays with one open transaction. That must cost only its own requests,
// so the session skips locked counters for a while, and those requests are sent again
// until the same transaction has held the counter for half the timeout. A lock on the
// row of a quota's period counts as one on its counter.
//
// A call first waits only briefly. If that fails, it skips locked counters and learns who
// has locked them. A locker that has changed by the next call means contention. A request
// waits again only if all of its locked counters are contended, because a call that waits
// for a held one keeps the others locked meanwhile.

// A lockMode says how a call takes its counters.
type lockMode string

const (
	modeWait lockMode = "wait"
	modeSkip lockMode = "skip"
	modePeek lockMode = "peek"
)

const (
	// rememberLocker is how long a locker is remembered after it was last seen.
	rememberLocker = time.Second

	maxLockers = 4096
)

var errHeld = errors.New("another transaction holds the counter")

// lockers is what a session knows of who has locked its counters.
type lockers struct {
	seen          map[core.Counter]locker // a burst's goes by its item's own counter
	onlyContended bool                    // the call in progress has only requests that have met contention
}

type locker struct {
	xid         int64
	first, last core.Instant
}

// skipping reports whether a counter may be held.
func (l *lockers) skipping(now core.Instant) bool {
	maps.DeleteFunc(l.seen, func(_ core.Counter, lk locker) bool { return now-lk.last > rememberLocker })
	return len(l.seen) > 0
}

// observe notes that a counter was skipped, and returns for how long its locker has been the
// same. It reports contention if the locker has changed.
func (l *lockers) observe(c core.Counter, xid int64, now core.Instant) (heldFor time.Duration, contended bool) {
	lk, known := l.seen[c]
	switch {
	case known && lk.xid != xid:
		return 0, true
	case !known && len(l.seen) >= maxLockers:
		return 0, false
	case !known:
		lk = locker{xid: xid, first: now}
	}
	lk.last = now
	l.seen[c.Clone()] = lk
	return now - lk.first, false
}

func (l *lockers) forget(r *core.Request) {
	for i := range r.Items {
		delete(l.seen, r.Items[i].Counter)
	}
}

// lockTimeout is how long the session's next call may wait for each row.
func (s *session) lockTimeout() string {
	if s.lockers.onlyContended {
		return s.store.longWait
	}
	return s.store.briefWait
}

// A generalCall carries out the numbered requests, or none of them if it fails. It passes
// each request that it has skipped to session.skipped.
type generalCall func(numbers []int, mode lockMode) error

// withLocks sees each of the numbered requests to an outcome.
func (s *session) withLocks(numbers []int, call generalCall) {
	if len(numbers) == 0 {
		return
	}
	if !s.skipping {
		err := call(numbers, modeWait)
		if !IsLockTimeout(err) {
			s.failAll(numbers, err)
			return
		}
	}

	s.contended = s.contended[:0]
	s.withoutWaiting(numbers, call, modeSkip)
	if len(s.contended) == 0 {
		return
	}
	for _, n := range s.contended {
		s.lockers.forget(s.batch[n])
	}
	s.lockers.onlyContended = true
	err := call(s.contended, modeWait)
	s.lockers.onlyContended = false
	if IsLockTimeout(err) {
		err = core.ErrBusy
	}
	s.failAll(s.contended, err)
}

// withoutWaiting makes a call that waits for no row.
func (s *session) withoutWaiting(numbers []int, call generalCall, mode lockMode) {
	err := call(numbers, mode)
	if IsLockTimeout(err) {
		// Quotas have tables that no other request needs.
		breaker := s.store.breaker
		if s.durable {
			breaker = s.store.durable
		}
		breaker.trip(tableIsLocked(err))
	}
	s.failAll(numbers, err)
}

// tableIsLocked is for a lock timeout of a call that waits for no row. That stops every key.
func tableIsLocked(err error) error {
	return errors.New("a table of pglimit is locked: " + err.Error())
}

// skipped takes a request that a call has passed over. lockerOf is NULL for an item that was not locked.
func (s *session) skipped(n int, lockerOf func(item int) pgtype.Int8) {
	now, longest, allContended := s.clock.Now(), time.Duration(0), true
	for i, it := range s.batch[n].Items {
		if xid := lockerOf(i); xid.Valid {
			heldFor, contended := s.lockers.observe(it.Counter, xid.Int64, now)
			longest, allContended = max(longest, heldFor), allContended && contended
		}
	}
	switch {
	case allContended:
		s.contended = append(s.contended, n)
	case longest >= s.store.config.Timeout/2:
		s.store.held.note(now)
		s.fail(n, errHeld)
	default:
		s.fail(n, core.ErrBusy)
	}
}

// A heldLog reports a held counter, and reports the next one only after a minute without any.
type heldLog struct {
	health *pgutil.Health
	last   *atomic.Int64
}

func newHeldLog(log *slog.Logger) heldLog {
	const line = "pglimit: an open transaction holds a counter; its requests are decided by their failure mode"
	return heldLog{pgutil.NewHealth(log, slog.LevelWarn, line, ""), new(atomic.Int64)}
}

func (h heldLog) note(now core.Instant) {
	if now-core.Instant(h.last.Swap(int64(now))) > time.Minute {
		h.health.Succeeded()
	}
	h.health.Failed(nil)
}
