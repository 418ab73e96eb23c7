package memory

import (
	"sync"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/pglimit/pglimit/internal/core"
)

// A Store keeps counters in memory and decides from them, as the database would. It is
// safe for concurrent use.
type Store struct {
	// Overrides are the overrides that it decides under.
	Overrides Overrides

	now func() core.Time

	mu          sync.Mutex
	counters    *simplelru.LRU[counterID, *entry]
	generations int64
	inUse       atomic.Bool
}

// A counterID is the same for every policy that counts in one meter.
type counterID struct{ subject, meter, app string }

func idOf(c core.Counter) counterID {
	return counterID{c.Subject, core.Counter{Policy: c.Policy}.Meter(), c.App}
}

type entry struct {
	core.State
	spentHere bool // it holds costs that the database has not counted
}

// NewStore returns a store on the given clock. Beyond size counters, it forgets the least recently used.
func NewStore(size int, now func() core.Time) *Store {
	counters, _ := simplelru.NewLRU[counterID, *entry](size, nil) // It fails only for a size below 1.
	return &Store{now: now, counters: counters}
}

// Decide implements [core.Decider].
func (s *Store) Decide(batch []*core.Request, deliver func(int, *core.Outcome)) {
	var o core.Outcome
	for n, r := range batch {
		s.Do(r, &o)
		deliver(n, &o)
	}
}

// Do carries out one request.
func (s *Store) Do(r *core.Request, o *core.Outcome) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch at := s.now(); {
	case !r.Op.Decides():
		s.adjust(r, at, o)
	case s.Overrides.Blocked(r, at):
		o.Block(r, at)
	default:
		s.decide(r, at, o)
	}
}

func (s *Store) decide(r *core.Request, at core.Time, o *core.Outcome) {
	spend, standings := r.Op == core.Allow, make([]Standing, len(r.Items))
	for i := range r.Items {
		it, st := &r.Items[i], &standings[i]
		st.Limit, st.Shadow = s.Overrides.InForce(r, it, at), it.Policy.Shadow || it.Policy.SuspendedAt(at)
		st.State = s.take(it.Counter, spend, at)
		if it.IsQuota() {
			// It works on a copy, because a request that is denied opens no period.
			st.State = new(*st.State)
			openPeriod(st.State, it.Policy, r.Calendar, at)
		}

		// Like the database, it touches a burst only for a cost that the key's own counter cannot hold.
		if burst, ok := r.BurstOf(it); ok {
			var alone core.Result
			if judge(it, st, at, &alone); alone.Verdict == core.Over {
				st.Burst = s.take(burst, spend, at)
			}
		}
	}

	Decide(r, standings, at, spend, o)
	for i, st := range standings {
		result := &o.Results[i]
		isQuota := r.Items[i].IsQuota()
		if isQuota && spend && o.Admitted {
			*s.take(r.Items[i].Counter, true, at) = *st.State
		}
		if isQuota || !o.Admitted || result.Verdict != core.Fits || halfSpent(st.State, st.terms(&r.Items[i], 0), at) {
			result.State = new(*st.State)
		}
		if st.Burst != nil {
			result.BurstState = new(*st.Burst)
		}
	}
}

func (s *Store) adjust(r *core.Request, at core.Time, o *core.Outcome) {
	o.Set(&core.Outcome{At: at, Results: make([]core.Result, len(r.Items))})
	for i := range r.Items {
		it := &r.Items[i]
		state := s.take(it.Counter, true, at)
		var burst *core.State
		if counter, _ := r.BurstOf(it); r.Op == core.Settle && r.Receipts[i].Burst {
			burst = s.take(counter, true, at)
		}
		if adjust(r, i, state, burst, at); state.Count > 0 || it.IsQuota() {
			o.Results[i].State = new(*state)
		}
	}
}

func halfSpent(s *core.State, t terms, at core.Time) bool {
	return 2*algorithmOf(t.policy).used(s, t, at) >= t.capacity
}

// take returns a counter's state to change or, without forUpdate, a copy.
func (s *Store) take(c core.Counter, forUpdate bool, at core.Time) *core.State {
	e, ok := s.counters.Get(idOf(c))
	if !ok {
		// Clearing a counter raises its generation by one, so each gets a range of its own.
		s.generations -= 1 << 24
		e = &entry{State: core.State{Span: c.Policy.Window, Generation: s.generations}}
	}
	switch {
	case !forUpdate:
		e = new(*e)
	case !ok:
		s.add(c, e)
	}
	e.spentHere = true
	if c.Policy.Algorithm != core.Quota {
		rewind(&e.State, at)
	}
	return &e.State
}

func (s *Store) add(c core.Counter, e *entry) {
	s.counters.Add(idOf(c.Clone()), e)
	s.inUse.Store(true)
}

// Learn keeps what the database has said of item i of a request, to start from in an outage.
func (s *Store) Learn(r *core.Request, i int, result *core.Result, at core.Time) {
	if result.State == nil && !s.inUse.Load() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.learn(r.Items[i].Counter, result.State, r.Op == core.Reset, at)
	if burst, _ := r.BurstOf(&r.Items[i]); result.BurstState != nil {
		s.learn(burst, result.BurstState, false, at)
	}
}

// learn lets a higher count of its own stand. Otherwise a database that comes and goes
// would hand out the same room again in each outage.
func (s *Store) learn(c core.Counter, state *core.State, cleared bool, at core.Time) {
	used := func(state *core.State) int64 {
		if state == nil {
			return 0
		}
		return algorithmOf(c.Policy).used(state, terms{policy: c.Policy}, max(at, state.NewestAt))
	}
	e, ok := s.counters.Get(idOf(c))
	if ok && state != nil && c.Policy.Algorithm == core.Quota && e.Generation > 0 && e.Generation != state.Generation {
		cleared = true // A count that support has reset would otherwise stand for the rest of the period.
	}
	switch {
	case ok && e.spentHere && !cleared && used(&e.State) > used(state):
	case ok && state != nil:
		*e = entry{State: *state}
	case ok:
		s.counters.Remove(idOf(c))
	case state != nil && (state.Count > 0 || c.Policy.Algorithm == core.Quota):
		s.add(c, &entry{State: *state})
	}
}
