package store

import (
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
	keys    array[pgtype.Text]
	meterOf []int32

	// For each item. On the fast path, an item is all that the batch asks of one counter.
	counterOf, burstOf []int32
	workspaces, plans  sparse[pgtype.Text]
	planLimits         sparse[pgtype.Int8]
	holders            sparse[pgtype.Int8]
	zones              sparse[pgtype.Text]
	anchors            sparse[pgtype.Timestamptz]
	costs              []int64
	maxRequests        array[pgtype.Int8] // the limit in force, if it is known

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
	c.keys, c.meterOf = append(c.keys, pgtype.Text{String: counter.Subject, Valid: true}), append(c.meterOf, c.meters.add(counter))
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

// An array hands pgx pointers to its elements. For a plain slice, pgx allocates a copy of each.
type array[T any] []T

func (a array[T]) Dimensions() []pgtype.ArrayDimension { return pgtype.FlatArray[T](a).Dimensions() }
func (a array[T]) Index(i int) any                     { return &a[i] }
func (a array[T]) IndexType() any                      { return new(T) }

// A sparse array leaves out the NULLs at its end, because SQL reads NULL past the end of an array.
type sparse[T any] struct {
	values array[T]
	length int
}

func (s *sparse[T]) clear() { s.values, s.length = s.values[:0], 0 }

func (s *sparse[T]) add(value T, present bool) {
	if s.length++; present {
		s.values = append(append(s.values, make([]T, s.length-1-len(s.values))...), value)
	}
}

// zeroed returns n zero values, in the memory of s.
func zeroed[T any](s []T, n int) []T { return append(s[:0], make([]T, n)...) }
