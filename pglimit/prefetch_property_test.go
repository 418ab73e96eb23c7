package pglimit_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

const (
	raceWindow = 10 * time.Second

	// raceSpan is the longest that a rolling window may hold a cost: a lease's time more, and one slot.
	raceSpan = (raceWindow + 500*time.Millisecond) * 61 / 60
)

// A leaseRace sends random requests for one counter, and keeps its own record of those that were admitted.
type leaseRace struct {
	*fleet
	policy pglimit.Policy
	random *rand.Rand
	alive  []*member

	admitted []admission
	opened   []time.Time // the starts of the fixed windows
}

type admission struct {
	at   time.Time
	cost int
}

func eachLeaseRace(t *testing.T, run func(*leaseRace)) {
	for name, algorithm := range map[string]pglimit.Algorithm{"fixed": pglimit.Fixed, "rolling": pglimit.Rolling} {
		for seed := range uint64(2) {
			t.Run(fmt.Sprint(name, seed), func(t *testing.T) {
				t.Parallel()
				r := &leaseRace{
					fleet: newFleet(t), random: rand.New(rand.NewPCG(seed, 17)),
					policy: pglimit.Policy{Name: pglimit.DefaultPolicy, Algorithm: algorithm, Limit: million, Window: raceWindow},
				}
				run(r)
				var asked uint64
				for _, m := range r.members {
					asked += m.asked()
				}
				if int(asked) > len(r.admitted)*2/3 {
					t.Errorf("%d requests asked the database and %d were admitted, so the leases were hardly tested", asked, len(r.admitted))
				}
			})
		}
	}
}

// rounds calls step at random moments, in clusters about one window apart, where leases meet the window's edge.
func (r *leaseRace) rounds(step func(filling bool)) {
	for range 16 {
		filling := r.random.IntN(2) == 0
		for range 12 {
			step(filling)
			r.advance(r.upTo(150 * time.Millisecond))
		}
		r.advance(raceWindow - r.upTo(1800*time.Millisecond))
	}
}

func (r *leaseRace) upTo(d time.Duration) time.Duration {
	return time.Duration(r.random.Int64N(int64(d))).Truncate(time.Microsecond)
}

// start adds an instance, some of whose leases are slow to arrive.
func (r *leaseRace) start() *member {
	m, slow := r.join(prefetched(r.policy)), rand.New(rand.NewPCG(r.random.Uint64(), 0))
	m.WatchLeases(func(fetch bool) {
		if !fetch {
			return
		}
		if r.noteWindow(); slow.IntN(12) == 0 {
			r.clock.Advance(time.Duration(slow.IntN(600)) * time.Millisecond)
		}
	})
	return m
}

func (r *leaseRace) noteWindow() {
	if r.policy.Algorithm != pglimit.Fixed {
		return
	}
	start := testdb.Value[time.Time](r.t, r.db.Pool, "SELECT (counter).window_start FROM pglimit.current_counters")
	if !slices.ContainsFunc(r.opened, start.Equal) {
		r.opened = append(r.opened, start)
	}
}

func (r *leaseRace) send(m *member, cost int) bool {
	at, asked := r.clock.Now(), m.asked()
	d := m.ask(pglimit.Request{Key: "k", Cost: cost})
	if d.Allowed {
		r.admitted = append(r.admitted, admission{at, cost})
		if m.asked() != asked {
			r.noteWindow()
		}
	}
	return d.Allowed
}

// spent sums the costs that were admitted from one time up to, but not including, another.
func (r *leaseRace) spent(from, until time.Time) (sum int) {
	for _, a := range r.admitted {
		if !a.at.Before(from) && a.at.Before(until) {
			sum += a.cost
		}
	}
	return sum
}

func (r *leaseRace) checkLimit() {
	starts := r.opened
	for i, a := range r.admitted {
		inWindow := func(start time.Time) bool { return !a.at.Before(start) && a.at.Before(start.Add(raceWindow)) }
		switch {
		case i > 0 && a.at.Equal(r.admitted[i-1].at):
		case r.policy.Algorithm == pglimit.Rolling:
			starts = append(starts, a.at)
		case !slices.ContainsFunc(r.opened, inWindow):
			r.t.Fatalf("a request was admitted at %v, when no window was open", a.at.Sub(noon))
		}
	}
	most := 0
	for _, start := range starts {
		if most = max(most, r.spent(start, start.Add(raceWindow))); most > million {
			r.t.Fatalf("%d were admitted in the window from %v", most, start.Sub(noon))
		}
	}
	if most < million*99/100 {
		r.t.Errorf("the fullest window held %d, so the limit was never tested", most)
	}
}

func TestPrefetchNeverPassesTheLimit(t *testing.T) {
	eachLeaseRace(t, func(r *leaseRace) {
		// An instance that does not prefetch makes the counter, and later takes all that the database has left.
		exact := r.join(r.policy)
		r.send(exact, 1)
		r.alive = []*member{r.start(), r.start(), r.start()}

		r.rounds(func(filling bool) {
			n := r.random.IntN(len(r.alive))
			m := r.alive[n]
			switch r.random.IntN(40) {
			case 0: // It dies with all that it holds.
				m.stalled.Store(true)
				r.alive[n] = r.start()
			case 1, 2, 3, 4:
				m.stalled.Store(!m.stalled.Load())
			}
			for range 1 + r.random.IntN(30) {
				r.send(r.alive[n], 1+r.random.IntN(3))
			}
			if left := million - r.counted("k", r.policy.Name); filling && left > 0 && r.random.IntN(2) == 0 {
				exact.ForgetDenials()
				r.send(exact, left)
			}
		})
		r.checkLimit()
	})
}

func TestPrefetchGivesALoneInstanceItsWholeLimit(t *testing.T) {
	eachLeaseRace(t, func(r *leaseRace) {
		m := r.start()
		left := func() int {
			now := r.clock.Now()
			from := now.Add(-raceSpan)
			if r.policy.Algorithm == pglimit.Fixed {
				if len(r.opened) == 0 || !now.Before(r.opened[len(r.opened)-1].Add(raceWindow)) {
					return million
				}
				from = r.opened[len(r.opened)-1]
			}
			return million - r.spent(from, now.Add(1))
		}
		send := func(cost int) {
			if left := left(); !r.send(m, cost) && cost <= left {
				r.t.Fatalf("a cost of %d was denied at %v, with %d left", cost, m.Now(), left)
			}
		}

		r.rounds(func(filling bool) {
			for range 1 + r.random.IntN(30) {
				send(1 + r.random.IntN(3))
			}
			if left := left(); filling && left > 0 && r.random.IntN(8) == 0 {
				send(left)
			}
		})
		r.checkLimit()
	})
}
