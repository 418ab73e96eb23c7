package store

import (
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
)

// A spendCall is an algorithm's fast path: requests under one policy each, merged by counter.
type spendCall struct {
	callArrays
	algorithm core.Algorithm
	statement *statement

	numbers []int   // of the requests
	groups  [][]int // the same, by counter

	key, meter pgtype.DriverBytes
	row        spentRow
	spent      numbered[spentRow]
}

type spentRow struct {
	limit, remaining, generation int64
	total                        pgtype.Int8
	resetsAt                     time.Time
	state                        []int64
}

// newSpendCalls lists the algorithms that have a fast path. Any other takes the general one.
func newSpendCalls() []*spendCall {
	return []*spendCall{newSpendCall(core.Fixed), newSpendCall(core.Rolling), newSpendCall(core.TokenBucket, "capacities"), newSpendCall(core.Quota)}
}

func newSpendCall(algorithm core.Algorithm, ownArgs ...string) *spendCall {
	c := &spendCall{algorithm: algorithm}
	c.statement = newStatement("spend_"+string(algorithm)+"_v2",
		c.args(append(ownArgs, "meters", "policies", "per_key", "spans", "limits", "keys", "meter_of", "workspaces", "plan_limits", "costs")...),
		c.columns(),
		[]column{
			{"key", &c.key}, {"meter", &c.meter}, {"max_requests", &c.row.limit}, {"remaining", &c.row.remaining},
			{"resets_at", &c.row.resetsAt}, {"generation", &c.row.generation}, {"total", &c.row.total}, {"state", &c.row.state},
		},
		func() { c.spent.put(c.findRow(), c.row) })
	return c
}

func (s *session) spenderOf(p *core.Policy) *spendCall {
	for _, c := range s.spenders {
		if c.algorithm == p.Algorithm && p.Lockout == 0 {
			return c
		}
	}
	return nil
}

// findRow returns the position, from 1, of the counter that the current row names.
// RETURNING promises no order, and an INSERT cannot return its source's number.
func (c *spendCall) findRow() int32 {
	i, _ := slices.BinarySearch(c.keys, string(c.key))
	for ; i < len(c.keys) && c.keys[i] == string(c.key); i++ {
		if c.meters.names[c.meterOf[i]-1] == string(c.meter) {
			return int4(i + 1)
		}
	}
	return 0
}

// spend answers the requests whose counters hold all that is asked of them, and passes the
// others on to the general path.
func (s *session) spend(c *spendCall) {
	s.general = c.group(s.batch, s.general)
	c.spent.expect(len(c.groups))
	rows, err := s.sendFast(&c.callArrays, c.statement)
	if err == nil {
		s.store.config.Decided(len(c.numbers))
	}
	for i, group := range c.groups {
		switch {
		case err != nil:
			s.failAll(group, err)
		case rows == 0 || !c.spent.seen[i]:
			s.general = append(s.general, group...)
		default:
			s.admitGroup(c, group, &c.spent.rows[i], c.costs[i])
		}
	}
}

// admitGroup answers requests that were spent together as if each had come after the other.
func (s *session) admitGroup(c *spendCall, group []int, row *spentRow, later int64) {
	result := core.Result{
		Shadow: c.isShadow(s.batch[group[0]].Items[0].Policy), Limit: row.limit,
		Reset: core.TimeOf(row.resetsAt), Generation: row.generation, State: unpack(row.state),
	}
	if c.algorithm == core.Quota {
		start := core.TimeOf(time.UnixMicro(row.total.Int64))
		result.State = &core.State{
			WindowStart: start, NewestAt: start, Span: result.Reset.Sub(start),
			Limit: row.limit, Count: row.limit - row.remaining, Generation: row.generation,
		}
	}
	s.outcome.Admitted = true
	for _, n := range group {
		later -= s.batch[n].Items[0].Cost
		result.Remaining, result.Total = row.remaining+later, row.total.Int64-later
		s.outcome.Results = append(s.outcome.Results[:0], result)
		s.answer(n)
	}
}

// group sorts the requests into one group for each counter. A request whose limit may differ
// from its group's cannot be merged, and is added to rest.
func (c *spendCall) group(batch []*core.Request, rest []int) []int {
	c.clear()
	c.groups = c.groups[:0]
	numbers := c.numbers
	slices.SortFunc(numbers, func(a, b int) int { return batch[a].Items[0].Compare(batch[b].Items[0].Counter) })
	for len(numbers) > 0 {
		first := batch[numbers[0]]
		it, group, cost := &first.Items[0], numbers[:0], int64(0)
		for ; len(numbers) > 0 && batch[numbers[0]].Items[0].Counter == it.Counter; numbers = numbers[1:] {
			if r := batch[numbers[0]]; r.Items[0].PlanLimit == it.PlanLimit && r.Workspace == first.Workspace {
				group, cost = append(group, numbers[0]), cost+r.Items[0].Cost
			} else {
				rest = append(rest, numbers[0])
			}
		}
		c.groups = append(c.groups, group)
		c.addCounter(it.Counter, len(group))
		c.addItem(first, it, cost)
	}
	return rest
}
