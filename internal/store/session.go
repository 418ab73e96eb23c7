package store

import (
	"hash/crc32"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
)

const (
	// A call costs about as much as sending this many requests down the general path.
	worthOwnCall = 4

	maxSlowCounters = 4096
)

// A session turns one lane's batches into calls. It sends what it can down the fast path,
// and the rest down the general one. It keeps its buffers from one batch to the next.
type session struct {
	store   *Store
	clock   core.Clock
	durable bool

	// slow holds counters that the fast path would turn away, because they were full or had spilled.
	slow    map[core.Counter]struct{}
	lockers lockers
	crowds  crowds
	turns   turns

	// zones holds those that the database is known to know. Only the general path checks one.
	zones map[*time.Location]bool

	copy copyView

	spending  *spendCall
	deciding  *decideCall
	adjusting *adjustCall

	// The current batch. Its requests are referred to by their numbers.
	batch                                             []*core.Request
	deliver                                           func(int, *core.Outcome)
	outcome                                           core.Outcome
	skipping                                          bool
	settles, adjusts, fast, general, peeks, contended []int
}

// NewDecider returns a decider for the use of one goroutine. The calls of a durable one wait for the disk.
func (s *Store) NewDecider(durable bool) core.Decider {
	return &session{
		store: s, clock: s.config.Clock, durable: durable, zones: make(map[*time.Location]bool),
		slow: make(map[core.Counter]struct{}), lockers: lockers{seen: make(map[core.Counter]locker)},
		crowds:   crowds{longest: s.config.Timeout * 2 / 5},
		copy:     copyView{overrides: s.config.Overrides, audited: time.Now()},
		spending: newSpendCall(), deciding: newDecideCall(), adjusting: newAdjustCall(),
	}
}

// Decide carries out adjustments first, so that the room which they free serves the batch's decisions.
func (s *session) Decide(batch []*core.Request, deliver func(int, *core.Outcome)) {
	s.batch, s.deliver = batch, deliver
	s.skipping = len(s.lockers.seen) > 0 && s.lockers.skipping(s.clock.Now())
	s.copy.renew(s.store)
	s.route()

	if len(s.settles) > 0 {
		s.settle()
	}
	s.withLocks(s.adjusts, s.adjust)
	// The second attempt is without the requests that made the first one roll back.
	fast := s.fast
	for attempt := 0; attempt < 2 && len(fast) > 0 && !s.skipping && (len(s.general) == 0 || len(fast) > worthOwnCall); attempt++ {
		fast = s.spend(fast)
	}
	s.general = append(s.general, fast...)
	s.withLocks(s.general, s.decide)
	if len(s.peeks) > 0 {
		s.withoutWaiting(s.peeks, s.decide, modePeek)
	}
}

func (s *session) route() {
	s.settles, s.adjusts, s.fast, s.general, s.peeks = s.settles[:0], s.adjusts[:0], s.fast[:0], s.general[:0], s.peeks[:0]
	var now core.Instant
	if len(s.crowds.subjects) > 0 {
		now = s.clock.Now()
	}
	for n, r := range s.batch {
		switch {
		case r.Op == core.Allow && s.crowds.holdsBack(r, now):
			s.fail(n, core.ErrBusy)
		case r.Op == core.Peek:
			s.peeks = append(s.peeks, n)
		case r.Op == core.Settle && s.settlesFast(r):
			s.settles = append(s.settles, n)
		case r.Op != core.Allow:
			s.adjusts = append(s.adjusts, n)
		case s.suitsFastPath(r):
			s.fast = append(s.fast, n)
		default:
			s.general = append(s.general, n)
		}
	}
}

// setSlow records whether the fast path is worth trying for a counter.
func (s *session) setSlow(c core.Counter, slow bool) {
	if _, was := s.slow[c]; was == slow {
		return
	}
	if !slow {
		delete(s.slow, c)
		return
	}
	if len(s.slow) >= maxSlowCounters {
		clear(s.slow)
	}
	s.slow[c.Clone()] = struct{}{}
}

// send makes a call whose common arguments are in c, and starts the outcome that its requests share.
func (s *session) send(c *callArrays, st *statement, mode lockMode) error {
	c.mode, c.lockTimeout, c.cleanVersion = string(mode), s.lockTimeout(), s.store.cleanVersion.Load()
	turn := crc32.ChecksumIEEE([]byte(c.busiest.Subject))
	c.turn = pgtype.Int4{Int32: int32(turn >> 1), Valid: mode == modeWait}
	c.turnTimeout = pgtype.Text{String: s.store.longWait, Valid: s.turns.needsTurn(c)}
	send := s.store.send
	if s.durable {
		send = s.store.sendDurably
	}
	sent := s.clock.Now()
	err := send(st)
	received := s.clock.Now()
	if s.turns.timeCall(received - sent); err != nil || st.rows == 0 {
		return err
	}
	s.store.note(&c.header, sent, received, c.meters.policies)
	s.crowds.observe(c.busiest.Subject, time.Duration(c.waited.Microseconds)*time.Microsecond, sent)
	s.outcome = core.Outcome{Results: s.outcome.Results[:0], At: core.TimeOf(c.decidedAt), Sent: sent, Received: received, Crowded: c.waited.Valid}
	return nil
}

// sendFast makes a call on the fast path. If that meets a lock, it has done nothing, and
// the rest of the batch skips locked counters.
func (s *session) sendFast(c *callArrays, st *statement) (rows int, err error) {
	if err = s.send(c, st, modeWait); IsLockTimeout(err) {
		s.skipping = true
		return 0, nil
	}
	return st.rows, err
}

// answer delivers the current outcome. That shows the request's counters to be free, unless it
// is a peek or a reset, or is blocked, which need no lock.
func (s *session) answer(n int) {
	if len(s.lockers.seen) > 0 && s.batch[n].Op != core.Peek && s.batch[n].Op != core.Reset && !s.outcome.Blocked {
		s.lockers.forget(s.batch[n])
	}
	s.deliver(n, &s.outcome)
}

func (s *session) fail(n int, err error) { s.deliver(n, &core.Outcome{Err: err}) }

// failAll ends the requests of a call, if it failed.
func (s *session) failAll(numbers []int, err error) {
	if err == nil {
		return
	}
	for _, n := range numbers {
		s.fail(n, err)
	}
}
