package store

import (
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
)

// callArrays holds a batch as the parallel arrays that the entry points take, and the header of their reply.
type callArrays struct {
	lockTimeout, mode string
	turnTimeout       pgtype.Text
	cleanVersion      int64
	copyVersion       pgtype.Int8
	copyTimes         pgtype.Range[time.Time]
	turn              pgtype.Int4

	// The counter that the call asks most often for, and how often.
	busiest core.Counter
	asked   int

	meters meterArrays

	// For each counter.
	keys    []string
	meterOf []int32

	// For each item. On the fast path, an item is all that the batch asks of one counter.
	counterOf, burstOf []int32
	workspaces, plans  sparse[pgtype.Text]
	planLimits         sparse[pgtype.Int8]
	holders            sparse[pgtype.Int8]
	zones              sparse[pgtype.Text]
	anchors            sparse[pgtype.Timestamptz]
	costs              []int64
	maxRequests        []pgtype.Int8 // the limit in force, if it is known

	// For each request, its key and its last item.
	requestKeys []string
	ends        []int32

	counters, bursts []core.Counter
	header
	waited pgtype.Interval // for its turn
}

// columns are those that every row of a reply repeats.
func (c *callArrays) columns() []column {
	return append(c.header.columns(), column{"waited", &c.waited})
}

// args returns the arguments of the given names, after those that every call has.
func (c *callArrays) args(names ...string) []arg {
	m := &c.meters
	all := []arg{
		{"mode", pgtype.TextOID, &c.mode},
		{"copy_version", pgtype.Int8OID, &c.copyVersion},
		{"copy_times", pgtype.TstzrangeOID, &c.copyTimes},
		{"meters", pgtype.TextArrayOID, &m.names},
		{"policies", pgtype.TextArrayOID, &m.policyNames},
		{"per_key", pgtype.BoolArrayOID, &m.perKey},
		{"spans", pgtype.IntervalArrayOID, &m.spans},
		{"limits", pgtype.Int8ArrayOID, &m.limits},
		{"capacities", pgtype.Int8ArrayOID, &m.capacities.values},
		{"algorithms", pgtype.TextArrayOID, &m.algorithms},
		{"lockouts", pgtype.IntervalArrayOID, &m.lockouts.values},
		{"shadow", pgtype.BoolArrayOID, &m.shadow},
		{"burst_factors", pgtype.Int4ArrayOID, &m.burstFactors},
		{"keys", pgtype.TextArrayOID, &c.keys},
		{"meter_of", pgtype.Int4ArrayOID, &c.meterOf},
		{"counter_of", pgtype.Int4ArrayOID, &c.counterOf},
		{"burst_of", pgtype.Int4ArrayOID, &c.burstOf},
		{"workspaces", pgtype.TextArrayOID, &c.workspaces.values},
		{"plans", pgtype.TextArrayOID, &c.plans.values},
		{"max_requests", pgtype.Int8ArrayOID, &c.maxRequests},
		{"plan_limits", pgtype.Int8ArrayOID, &c.planLimits.values},
		{"holders", pgtype.Int8ArrayOID, &c.holders.values},
		{"zones", pgtype.TextArrayOID, &c.zones.values},
		{"anchors", pgtype.TimestamptzArrayOID, &c.anchors.values},
		{"costs", pgtype.Int8ArrayOID, &c.costs},
		{"request_keys", pgtype.TextArrayOID, &c.requestKeys},
		{"ends", pgtype.Int4ArrayOID, &c.ends},
	}
	args := []arg{
		{"lock_timeout", pgtype.TextOID, &c.lockTimeout}, {"clean_version", pgtype.Int8OID, &c.cleanVersion},
		{"turn", pgtype.Int4OID, &c.turn}, {"turn_timeout", pgtype.TextOID, &c.turnTimeout},
	}
	for _, name := range names {
		args = append(args, all[slices.IndexFunc(all, func(a arg) bool { return a.name == name })])
	}
	return args
}

func (c *callArrays) clear() {
	c.meters.clear()
	c.asked = 0
	c.keys, c.meterOf, c.costs, c.ends = c.keys[:0], c.meterOf[:0], c.costs[:0], c.ends[:0]
	c.counterOf, c.burstOf, c.counters, c.bursts = c.counterOf[:0], c.burstOf[:0], c.counters[:0], c.bursts[:0]
	c.maxRequests, c.requestKeys = c.maxRequests[:0], c.requestKeys[:0]
	c.workspaces.clear()
	c.plans.clear()
	c.planLimits.clear()
	c.holders.clear()
	c.zones.clear()
	c.anchors.clear()
}

// addCounter takes the number of requests that ask for the counter. Among equals, a
// workspace's counter is likelier than a key's to be wanted by other instances too.
func (c *callArrays) addCounter(counter core.Counter, asked int) {
	if asked > c.asked || asked == c.asked && counter.Policy.Per == core.PerWorkspace && c.busiest.Policy.Per == core.PerKey {
		c.busiest, c.asked = counter, asked
	}
	c.keys, c.meterOf = append(c.keys, counter.Subject), append(c.meterOf, c.meters.add(counter))
}

func (c *callArrays) addItem(r *core.Request, it *core.Item, cost int64) {
	c.costs = append(c.costs, cost)
	c.workspaces.add(pgtype.Text{String: r.Workspace, Valid: true}, r.Workspace != "")
	c.plans.add(pgtype.Text{String: r.Plan, Valid: true}, r.Plan != "")
	c.planLimits.add(pgtype.Int8{Int64: it.PlanLimit, Valid: true}, it.PlanLimit != core.NoPlan)
	c.holders.add(pgtype.Int8{Int64: r.Holder, Valid: true}, r.Holder != 0)
}

// fill lays out the numbered requests for the general path: each counter once and in the
// order of locking, with the bursts last, and then the items, which point at those.
func (c *callArrays) fill(batch []*core.Request, numbers []int) {
	c.clear()
	for _, n := range numbers {
		for i := range batch[n].Items {
			c.counters = append(c.counters, batch[n].Items[i].Counter)
			if burst, ok := burstOf(batch[n], i); ok {
				c.bursts = append(c.bursts, burst)
			}
		}
	}
	c.counters, c.bursts = c.addCounters(c.counters), c.addCounters(c.bursts)

	for _, n := range numbers {
		r := batch[n]
		for i := range r.Items {
			burstAt := 0
			if burst, ok := burstOf(r, i); ok {
				burstAt = len(c.counters) + position(c.bursts, burst)
			}
			c.counterOf, c.burstOf = append(c.counterOf, int4(position(c.counters, r.Items[i].Counter))), append(c.burstOf, int4(burstAt))
			c.addItem(r, &r.Items[i], r.Items[i].Cost)
			c.zones.add(pgtype.Text{String: r.Calendar.Zone.String(), Valid: true}, r.Calendar.Zone != nil)
			c.anchors.add(pgtype.Timestamptz{Time: r.Calendar.Anchor.UTC(), Valid: true}, r.Calendar.Anchor != 0)
		}
		c.requestKeys, c.ends = append(c.requestKeys, r.Key), append(c.ends, int4(len(c.costs)))
	}
}

// burstOf returns the burst that item i may draw on, or that has paid for it.
func burstOf(r *core.Request, i int) (core.Counter, bool) {
	burst, ok := r.BurstOf(&r.Items[i])
	return burst, ok && (r.Op.Decides() || r.Op == core.Settle && r.Receipts[i].Burst)
}

// addCounters adds each of the counters once, and returns them in that order.
func (c *callArrays) addCounters(counters []core.Counter) []core.Counter {
	slices.SortFunc(counters, core.Counter.Compare)
	first := 0
	for i, counter := range counters {
		if i == len(counters)-1 || counters[i+1] != counter {
			c.addCounter(counter, i+1-first)
			first = i + 1
		}
	}
	return slices.Compact(counters)
}

// position counts from 1, as SQL arrays do.
func position(set []core.Counter, c core.Counter) int {
	i, _ := slices.BinarySearchFunc(set, c, core.Counter.Compare)
	return i + 1
}

func int4(n int) int32 { return int32(n) } //nolint:gosec // Positions are bounded by the size of a batch.

// meterArrays holds the definitions of the meters that one call uses.
type meterArrays struct {
	position map[core.Counter]int32 // of a policy and app, with no subject
	policies []*core.Policy

	names, policyNames, algorithms []string
	perKey, shadow                 []bool
	spans                          []time.Duration
	limits                         []int64
	burstFactors                   []int32
	capacities                     sparse[pgtype.Int8]
	lockouts                       sparse[pgtype.Interval]
}

func (m *meterArrays) clear() {
	if m.position == nil {
		m.position = make(map[core.Counter]int32)
	}
	clear(m.position)
	m.policies, m.names, m.policyNames, m.algorithms = m.policies[:0], m.names[:0], m.policyNames[:0], m.algorithms[:0]
	m.perKey, m.shadow, m.spans, m.limits, m.burstFactors = m.perKey[:0], m.shadow[:0], m.spans[:0], m.limits[:0], m.burstFactors[:0]
	m.capacities.clear()
	m.lockouts.clear()
}

// add returns the position, from 1, of the counter's meter.
func (m *meterArrays) add(c core.Counter) int32 {
	c.Subject = ""
	if n, ok := m.position[c]; ok {
		return n
	}
	p := c.Policy
	m.policies = append(m.policies, p)
	m.names = append(m.names, c.Meter())
	m.policyNames = append(m.policyNames, p.Name)
	m.algorithms = append(m.algorithms, string(p.Algorithm))
	m.perKey = append(m.perKey, p.Per == core.PerKey)
	m.shadow = append(m.shadow, p.Shadow)
	m.spans = append(m.spans, p.Span())
	m.limits = append(m.limits, p.Limit)
	m.burstFactors = append(m.burstFactors, int4(p.BurstFactor))
	m.capacities.add(pgtype.Int8{Int64: p.Capacity, Valid: true}, p.Capacity > 0)
	m.lockouts.add(pgtype.Interval{Microseconds: p.Lockout.Microseconds(), Valid: true}, p.Lockout > 0)
	m.position[c] = int4(len(m.policies))
	return m.position[c]
}

// A sparse array leaves out the NULLs at its end, because SQL reads NULL past the end of an array.
type sparse[T any] struct {
	values []T
	length int
}

func (s *sparse[T]) clear() { s.values, s.length = s.values[:0], 0 }

func (s *sparse[T]) add(value T, present bool) {
	if s.length++; present {
		s.values = append(append(s.values, make([]T, s.length-1-len(s.values))...), value)
	}
}

// numbered keeps the rows of a reply by their item, so that nothing depends on their order.
type numbered[T any] struct {
	rows []T
	seen []bool
}

var errIncomplete = errors.New("the database's reply lacks a row")

func (n *numbered[T]) expect(items int) {
	n.rows, n.seen = slices.Grow(n.rows[:0], items)[:items], zeroed(n.seen, items)
}

// zeroed returns n zero values, in the memory of s.
func zeroed[T any](s []T, n int) []T { return append(s[:0], make([]T, n)...) }

// put takes an item's number from 1.
func (n *numbered[T]) put(item int32, row T) {
	if item >= 1 && int(item) <= len(n.rows) {
		n.rows[item-1], n.seen[item-1] = row, true
	}
}

func (n *numbered[T]) complete() error {
	if slices.Contains(n.seen, false) {
		return errIncomplete
	}
	return nil
}

// unpack reads what pglimit.packed has written, or nil.
func unpack(packed []int64) *core.State {
	const fixedPart = 8
	if len(packed) < fixedPart {
		return nil
	}
	at := func(micros int64) core.Time { return core.TimeOf(time.UnixMicro(micros)) }
	s := &core.State{
		WindowStart: at(packed[0]), NewestAt: at(packed[1]), Span: time.Duration(packed[2]) * time.Microsecond,
		Limit: packed[3], Count: packed[4], Total: packed[5], Credit: packed[6], Generation: packed[7],
		Slots: make([]core.Slot, (len(packed)-fixedPart)/2),
	}
	for i := range s.Slots {
		s.Slots[i] = core.Slot{At: at(packed[fixedPart+2*i]), Value: packed[fixedPart+2*i+1]}
	}
	return s
}
