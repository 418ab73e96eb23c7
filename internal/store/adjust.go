package store

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
)

// An adjustCall settles, renews and resets. Settling a single item also has a fast path.
type adjustCall struct {
	callArrays
	fast, general *statement
	writeID       pgtype.Int8

	// For each item.
	actions                                               []string
	limits, capacities, paid, paidAt, generations, totals []int64

	item     int32
	row      adjustedRow
	adjusted numbered[adjustedRow]
}

type adjustedRow struct {
	state  []int64
	locker pgtype.Int8
}

var actions = [...]string{core.Settle: "settle", core.Renew: "renew", core.Reset: "reset"}

func newAdjustCall() *adjustCall {
	c := new(adjustCall)
	shared := []string{"meters", "spans", "algorithms", "lockouts", "keys", "meter_of", "workspaces", "plans", "plan_limits", "costs", "holders"}
	receipts := []arg{
		{"max_requests", pgtype.Int8ArrayOID, &c.limits}, {"max_counts", pgtype.Int8ArrayOID, &c.capacities},
		{"paid", pgtype.Int8ArrayOID, &c.paid}, {"paid_at", pgtype.Int8ArrayOID, &c.paidAt},
		{"generations", pgtype.Int8ArrayOID, &c.generations}, {"totals", pgtype.Int8ArrayOID, &c.totals},
	}
	columns := []column{{"item", &c.item}, {"state", &c.row.state}}
	keep := func() { c.adjusted.put(c.item, c.row) }

	c.fast = newStatement("settle_v2", slices.Concat(c.args(shared...), receipts), c.columns(), columns, keep)
	c.general = newStatement("adjust_v2",
		slices.Concat(c.args(append(shared, "mode", "counter_of", "burst_of", "zones", "anchors", "ends")...), receipts,
			[]arg{{"actions", pgtype.TextArrayOID, &c.actions}, {"write_id", pgtype.Int8OID, &c.writeID}}),
		c.columns(), append(columns, column{"locker", &c.row.locker}), keep)
	return c
}

func (c *adjustCall) fillReceipts(batch []*core.Request, numbers []int) {
	c.actions, c.limits, c.capacities = c.actions[:0], c.limits[:0], c.capacities[:0]
	c.paid, c.paidAt, c.generations, c.totals = c.paid[:0], c.paidAt[:0], c.generations[:0], c.totals[:0]
	for _, n := range numbers {
		r := batch[n]
		for i := range r.Items {
			var receipt core.Receipt
			if r.Op != core.Reset {
				receipt = r.Receipts[i]
			}
			c.actions, c.limits, c.capacities = append(c.actions, actions[r.Op]), append(c.limits, receipt.Limit), append(c.capacities, receipt.Capacity)
			c.paid, c.paidAt = append(c.paid, receipt.Cost), append(c.paidAt, receipt.PaidAt.UTC().UnixMicro())
			c.generations, c.totals = append(c.generations, receipt.Generation), append(c.totals, receipt.Total)
		}
	}
	c.adjusted.expect(len(c.actions))
}

func (s *session) settlesFast(r *core.Request) bool {
	_, slow := s.slow[r.Items[0].Counter]
	return len(r.Items) == 1 && !slow && !s.skipping && !r.Receipts[0].Burst && !r.Items[0].IsQuota()
}

// settle sends s.settles down the fast path, which changes each counter once. Those that
// share a counter go on to the general path. But if they are few among many, the next batch
// is about to follow, and waiting for it costs less than another call.
func (s *session) settle() {
	slices.SortFunc(s.settles, func(a, b int) int { return s.batch[a].Items[0].Compare(s.batch[b].Items[0].Counter) })
	if rest := s.settleEachCounter(s.settles); len(rest) <= worthOwnCall && len(s.settles) > 4*worthOwnCall {
		s.failAll(rest, core.ErrBusy)
	} else {
		s.adjusts = append(s.adjusts, rest...)
	}
}

// settleEachCounter sends the first of the sorted requests for each counter, and returns the others.
func (s *session) settleEachCounter(sorted []int) (rest []int) {
	c := s.adjusting
	c.clear()
	numbers := sorted[:0]
	for _, n := range sorted {
		r := s.batch[n]
		if len(numbers) > 0 && s.batch[numbers[len(numbers)-1]].Items[0].Counter == r.Items[0].Counter {
			rest = append(rest, n)
			continue
		}
		numbers = append(numbers, n)
		c.addCounter(r.Items[0].Counter, 1)
		c.addItem(r, &r.Items[0], r.Items[0].Cost)
	}
	c.fillReceipts(s.batch, numbers)

	rows, err := s.sendFast(&c.callArrays, c.fast)
	for i, n := range numbers {
		switch {
		case err != nil:
			s.fail(n, err)
		case rows == 0 || !c.adjusted.seen[i]:
			s.adjusts = append(s.adjusts, n)
		default:
			s.answerAdjusted(n, c.adjusted.rows[i:i+1])
		}
	}
	return rest
}

// adjust is a generalCall.
func (s *session) adjust(numbers []int, mode lockMode) error {
	c := s.adjusting
	c.fill(s.batch, numbers)
	c.fillReceipts(s.batch, numbers)
	if err := s.send(&c.callArrays, c.general, mode); err != nil {
		return err
	}
	if err := c.adjusted.complete(); err != nil {
		return err
	}
	rest := c.adjusted.rows
	for _, n := range numbers {
		rows := rest[:len(s.batch[n].Items)]
		if rest = rest[len(rows):]; slices.ContainsFunc(rows, func(row adjustedRow) bool { return row.locker.Valid }) {
			s.skipped(n, func(i int) pgtype.Int8 { return rows[i].locker })
		} else {
			s.answerAdjusted(n, rows)
		}
	}
	return nil
}

func (s *session) answerAdjusted(n int, rows []adjustedRow) {
	s.outcome.Results = s.outcome.Results[:0]
	for _, row := range rows {
		s.outcome.Results = append(s.outcome.Results, core.Result{State: unpack(row.state)})
	}
	s.answer(n)
}

// WriteLate settles quotas for requests that have long been answered. However often it is
// called with one id, it takes effect once. While only durable commits fail, a limiter that is
// closing does without one, because the usage is safer in the database than lost.
func (s *Store) WriteLate(id int64, requests []*core.Request, closing bool) error {
	noFlush := s.FailingDurably()
	if s.Failing() || noFlush && !closing {
		return ErrFailing
	}
	numbers := make([]int, len(requests))
	for n := range numbers {
		numbers[n] = n
	}
	c := newAdjustCall()
	c.fill(requests, numbers)
	c.fillReceipts(requests, numbers)
	c.mode, c.lockTimeout, c.cleanVersion, c.writeID = string(modeWait), s.briefWait, -1, pgtype.Int8{Int64: id, Valid: true}
	c.general.background = true
	if noFlush {
		return s.call(context.Background(), upkeepTimeout, c.general)
	}
	_, err := s.callDurably(context.Background(), c.general)
	return err
}
