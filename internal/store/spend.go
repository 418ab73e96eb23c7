package store

import (
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
)

// fastAlgorithms have a fast path, unless the policy has a lock-out. Any other takes the general one.
var fastAlgorithms = []core.Algorithm{core.Fixed, core.Rolling, core.TokenBucket, core.Quota}

// A spendCall is the fast path: requests that are merged by counter.
type spendCall struct {
	callArrays

	// alone spends from each counter that holds its cost, for requests under one policy of one
	// algorithm. together takes any requests, and spends from all their counters or from none.
	alone    map[core.Algorithm]*statement
	together *statement

	items     []askedItem // sorted by counter
	firstItem []int       // by request, where its items begin in positions
	positions []int       // of the counter of each item, from 0
	unmerged  []bool      // by request

	key, meter pgtype.DriverBytes
	row        spentRow
	spent      numbered[spentRow]
	found      int // the position of the last row's counter
}

// An askedItem is item i of request n.
type askedItem struct {
	*core.Item
	n, i int
}

type spentRow struct {
	limit, remaining, generation int64
	total                        pgtype.Int8
	resetsAt                     time.Time
	packed                       []int64
	state                        *core.State
}

func newSpendCall() *spendCall {
	c := &spendCall{alone: make(map[core.Algorithm]*statement)}
	args := c.args("copy_version", "copy_times", "meters", "policies", "per_key", "spans", "limits", "capacities", "algorithms",
		"keys", "meter_of", "workspaces", "plans", "plan_limits", "max_requests", "costs")
	columns := []column{
		{"key", &c.key}, {"meter", &c.meter}, {"max_requests", &c.row.limit}, {"remaining", &c.row.remaining},
		{"resets_at", &c.row.resetsAt}, {"generation", &c.row.generation}, {"total", &c.row.total}, {"state", &c.row.packed},
	}
	c.together = newStatement("spend_together_v2", args, c.columns(), columns, c.keepRow)
	for _, algorithm := range fastAlgorithms {
		c.alone[algorithm] = newStatement("spend_"+string(algorithm)+"_v2", args, c.columns(), columns, c.keepRow)
	}
	return c
}

// keepRow files the current row under the counter that it names, because an INSERT cannot
// return its source's number. Rows need not come in order, but they mostly do.
func (c *spendCall) keepRow() {
	for range c.keys {
		c.found = (c.found + 1) % len(c.keys)
		m := c.meterOf[c.found] - 1
		if c.keys[c.found].String != string(c.key) || c.meters.names[m] != string(c.meter) {
			continue
		}
		row := &c.row
		if row.state = unpack(row.packed); c.meters.policies[m].Algorithm == core.Quota {
			start := core.TimeOf(time.UnixMicro(row.total.Int64))
			row.state = &core.State{
				WindowStart: start, NewestAt: start, Span: core.TimeOf(row.resetsAt).Sub(start),
				Limit: row.limit, Count: row.limit - row.remaining, Generation: row.generation,
			}
		}
		c.spent.put(int4(c.found+1), *row)
		return
	}
}

// suitsFastPath reports whether a request to spend is worth sending there.
func (s *session) suitsFastPath(r *core.Request) bool {
	for i := range r.Items {
		it := &r.Items[i]
		if _, slow := s.slow[it.Counter]; slow || it.Cost == 0 || it.Policy.Lockout > 0 || !slices.Contains(fastAlgorithms, it.Policy.Algorithm) {
			return false
		}
	}
	return !s.skipping && (r.Calendar.Zone == nil || s.zones[r.Calendar.Zone]) && s.copy.showsUnblocked(r)
}

// spend answers the requests whose counters hold all that is asked of them, and passes the
// others on to the general path. It returns those that would have fitted, but were rolled back with the rest.
func (s *session) spend(numbers []int) (rolledBack []int) {
	c := s.spending
	numbers, s.general = c.merge(s.batch, numbers, s.general, &s.copy)
	if len(numbers) == 0 {
		return nil
	}
	st := c.alone[c.items[0].Policy.Algorithm]
	if len(c.items) > len(numbers) || c.items[0].Policy.Algorithm != c.items[len(c.items)-1].Policy.Algorithm {
		st = c.together
	}
	c.spent.expect(len(c.keys))
	c.found = -1
	rows, err := s.sendFast(&c.callArrays, st)
	if err != nil {
		s.failAll(numbers, err)
		return nil
	}
	s.store.config.Decided(len(numbers))

	missing := func(position int) bool { return !c.spent.seen[position] }
	rolledBack = numbers[:0]
	for _, n := range numbers {
		positions := c.positions[c.firstItem[n]:][:len(s.batch[n].Items)]
		switch {
		case rows == 0 || slices.ContainsFunc(positions, missing):
			s.general = append(s.general, n)
		case st == c.together && rows < len(c.keys):
			rolledBack = append(rolledBack, n)
		default:
			s.admit(n, positions)
		}
	}
	return rolledBack
}

// admit answers the next of the requests that were spent together, as if each had come after the other.
func (s *session) admit(n int, positions []int) {
	c, o := s.spending, &s.outcome
	o.Admitted, o.Results = true, o.Results[:0]
	for i, position := range positions {
		it, row := &s.batch[n].Items[i], &c.spent.rows[position]
		c.costs[position] -= it.Cost
		later := c.costs[position]
		o.Results = append(o.Results, core.Result{
			Shadow: c.isShadow(it.Policy), Limit: row.limit, Remaining: row.remaining + later, Reset: core.TimeOf(row.resetsAt),
			Generation: row.generation, Total: row.total.Int64 - later, State: row.state,
		})
	}
	s.answer(n)
}

// merge lays out each counter once, with the sum of its costs. A request whose limit may differ
// from that of another on the same counter cannot be merged, and is moved to rest.
func (c *spendCall) merge(batch []*core.Request, numbers, rest []int, known *copyView) (merged, _ []int) {
	c.items = c.items[:0]
	c.firstItem, c.unmerged = zeroed(c.firstItem, len(batch)), zeroed(c.unmerged, len(batch))
	for _, n := range numbers {
		c.firstItem[n] = len(c.items)
		for i := range batch[n].Items {
			c.items = append(c.items, askedItem{&batch[n].Items[i], n, i})
		}
	}
	c.positions = zeroed(c.positions, len(c.items))
	slices.SortFunc(c.items, func(a, b askedItem) int { return a.Compare(b.Counter) })

	for run := range c.byCounter {
		first := batch[run[0].n]
		for _, it := range run[1:] {
			if r := batch[it.n]; !c.unmerged[it.n] && (it.PlanLimit != run[0].PlanLimit || r.Workspace != first.Workspace || r.Plan != first.Plan) {
				c.unmerged[it.n], rest = true, append(rest, it.n)
			}
		}
	}
	c.items = slices.DeleteFunc(c.items, func(it askedItem) bool { return c.unmerged[it.n] })

	c.clear()
	known.passTo(&c.callArrays)
	for run := range c.byCounter {
		cost := int64(0)
		for _, it := range run {
			cost, c.positions[c.firstItem[it.n]+it.i] = cost+it.Cost, len(c.keys)
		}
		c.addCounter(run[0].Counter, len(run))
		c.addItem(batch[run[0].n], run[0].Item, cost)
		c.maxRequests = append(c.maxRequests, known.limit(batch[run[0].n], run[0].Item))
	}
	return slices.DeleteFunc(numbers, func(n int) bool { return c.unmerged[n] }), rest
}

// byCounter yields the items of each counter.
func (c *spendCall) byCounter(yield func([]askedItem) bool) {
	for items := c.items; len(items) > 0; {
		n := 1
		for n < len(items) && items[n].Counter == items[0].Counter {
			n++
		}
		if !yield(items[:n]) {
			return
		}
		items = items[n:]
	}
}
