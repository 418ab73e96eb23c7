package pglimit

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
)

// A Reservation is a decision whose cost can be corrected afterwards, and which holds the
// request's places under [Concurrent] policies. Its methods are safe for concurrent use.
type Reservation struct {
	Decision

	limiter *Limiter
	request core.Request // with a receipt for each item
	local   bool         // it was admitted in memory
	doubt   *doubt       // for one with a quota that the database has not answered: see decideAndBill

	mu     sync.Mutex
	ended  bool
	places *places // nil if it holds none
}

// newReservation makes room for the usual number of items in the same allocation. Every
// request through the middleware pays for it, so it is no larger than it has to be.
func newReservation(items int) *Reservation {
	type with[Items, Receipts any] struct {
		Reservation
		items    Items
		receipts Receipts
	}
	switch items {
	case 1:
		r := new(with[[1]core.Item, [1]core.Receipt])
		return r.using(r.items[:0], r.receipts[:0])
	case 2:
		r := new(with[[2]core.Item, [2]core.Receipt])
		return r.using(r.items[:0], r.receipts[:0])
	default:
		r := new(with[[4]core.Item, [4]core.Receipt])
		return r.using(r.items[:0], r.receipts[:0])
	}
}

func (res *Reservation) using(items []core.Item, receipts []core.Receipt) *Reservation {
	res.request.Items, res.request.Receipts = items, receipts
	return res
}

// notCounted is the receipt of an item that paid nothing and owes nothing: a shadow that would have denied.
var notCounted = core.Receipt{Cost: -1}

// Reserve decides a request as [Limiter.Allow] does, and takes its costs as estimates. End an
// admitted reservation with [Reservation.Settle] or [Reservation.Cancel]. One that never ends
// keeps its estimates.
//
// A place under a [Concurrent] policy also ends when ctx does. Until then the limiter renews
// it, however long the work takes.
//
// The reservation is nil only with an error.
func (l *Limiter) Reserve(ctx context.Context, r Request) (*Reservation, error) {
	j, err := l.newJob(core.Allow, &r)
	if err != nil {
		return nil, err
	}
	defer l.recycle(j)
	if slices.ContainsFunc(j.Request.Items, func(it core.Item) bool { return it.TakesPlaces() }) {
		if err := ctx.Err(); err != nil {
			return nil, err // Nothing is sent, so there is no place to free.
		}
		j.Request.Holder = 1 + rand.Int64N(math.MaxInt64) //nolint:gosec // It only has to differ from the other holders.
	}

	res := newReservation(len(j.Request.Items))
	res.limiter = l
	var binding int
	binding, res.doubt, err = l.decide(ctx, j, &r, &res.Decision)
	res.keep(j)
	if res.Allowed {
		res.holdPlaces(ctx)
	} else if err != nil || res.Degraded {
		res.freeUnclaimedPlaces()
	}

	reported := false
	defer func() {
		if !reported { // The hook has panicked, so the caller never gets the reservation.
			_ = res.Cancel(ctx)
		}
	}()
	l.report(ctx, j, &r, &res.Decision, binding, err)
	if reported = true; err != nil {
		return nil, err
	}
	return res, nil
}

// keep copies the job's request, and writes a receipt for each item if it was admitted.
func (res *Reservation) keep(j *batch.Job) {
	res.request.Items = append(res.request.Items, j.Request.Items...)
	items, receipts := res.request.Items, res.request.Receipts
	res.request, res.local, res.ended = j.Request, res.Degraded, !res.Allowed
	res.request.Items, res.request.Receipts = items, receipts
	for i, it := range j.Request.Items {
		receipt := notCounted
		// FailAdmit admits any number of places, and a renewal would make the database write them all.
		tooMany := it.TakesPlaces() && it.Cost > memory.MaxPlaces
		if res.Allowed && (!j.Outcome.Results[i].Verdict.Denies() || it.IsQuota()) && !tooMany {
			receipt = receiptOf(&j.Request, i, &j.Outcome)
		}
		res.request.Receipts = append(res.request.Receipts, receipt)
	}
}

// receiptOf is for item i of an admitted request.
func receiptOf(r *core.Request, i int, o *core.Outcome) core.Receipt {
	it, result := &r.Items[i], &o.Results[i]
	receipt := core.Receipt{
		Cost: it.Cost, PaidAt: cmp.Or(result.PaidAt, o.At), Generation: result.Generation, Total: result.Total,
		Limit: result.Limit, Capacity: memory.Capacity(it.Policy, result.Limit), Burst: result.Verdict == core.FromBurst,
	}
	if it.IsQuota() {
		if result.State != nil {
			receipt.Period = result.State.WindowStart
		} else { // It was admitted under FailAdmit.
			receipt.Period, _ = memory.NewPeriod(it.Policy, r.Calendar, 0, o.At)
		}
		// If the clock has stepped back, the period that paid starts later than that.
		receipt.PaidAt = max(o.At, receipt.Period)
	}
	return receipt
}

// Settle replaces the estimates with the true costs, by policy, and frees the reservation's
// places. A policy that is left out keeps its estimate.
//
// A higher cost is never refused, even past the limit, and later requests wait for it. The
// difference to a lower one goes back only to the window that paid, while that still counts.
//
// Only the first Settle or Cancel counts, and neither does anything to a denied reservation.
// Both go ahead even if ctx has ended. They wait for at most [Config.Timeout], and as long
// again for a renewal that is in flight. While the database fails they follow the
// [FailureMode], so the error wraps [ErrUnavailable] only under [FailRefuse] or after
// [Limiter.Close]. After one that wraps [ErrInvalidRequest], the reservation is still open.
func (res *Reservation) Settle(ctx context.Context, costs map[string]int) error {
	l := res.limiter
	for name, cost := range costs {
		i := slices.IndexFunc(res.request.Items, func(it core.Item) bool { return l.policyOf(&it).Name == name })
		switch {
		case i < 0:
			return invalid("Settle names the policy %q, which was not reserved", name)
		case res.request.Items[i].TakesPlaces():
			return invalid("Settle names the policy %q, which is Concurrent and has no cost to settle", name)
		case cost < 0:
			return invalid("Settle's cost for %q is %d, must not be negative", name, cost)
		}
	}
	return res.end(ctx, func(p *policy, estimate int64) int64 {
		p.tally.settled.Add(1)
		if cost, ok := costs[p.Name]; ok {
			return min(int64(cost), core.MaxLimit)
		}
		return estimate
	})
}

// Cancel gives back all that the reservation has spent, as a [Reservation.Settle] with costs of 0 would.
func (res *Reservation) Cancel(ctx context.Context) error {
	return res.end(ctx, func(p *policy, _ int64) int64 {
		p.tally.cancelled.Add(1)
		return 0
	})
}

// end settles each item at the cost that trueCost gives it, and frees the places.
func (res *Reservation) end(ctx context.Context, trueCost func(p *policy, estimate int64) int64) error {
	res.mu.Lock()
	defer res.mu.Unlock()
	if res.ended {
		return nil
	}
	res.ended = true
	heldPlaces := res.dropPlaces()
	return res.adjust(ctx, core.Settle, func(it *core.Item, paid int64) (int64, bool) {
		cost := trueCost(res.limiter.policyOf(it), paid)
		if it.TakesPlaces() {
			return 0, heldPlaces && paid > 0
		}
		return cost, cost != paid
	})
}

// adjust sends the counted items for which pick returns a cost and true.
func (res *Reservation) adjust(ctx context.Context, op core.Op, pick func(it *core.Item, paid int64) (int64, bool)) error {
	l, j := res.limiter, res.limiter.emptyJob()
	defer l.recycle(j)
	r := &j.Request
	*r = core.Request{
		Op: op, Key: res.request.Key, Workspace: res.request.Workspace, Plan: res.request.Plan,
		Holder: res.request.Holder, Calendar: res.request.Calendar,
		Items: r.Items[:0], Receipts: r.Receipts[:0],
	}
	for i, receipt := range res.request.Receipts {
		if receipt == notCounted {
			continue
		}
		if cost, ok := pick(&res.request.Items[i], receipt.Cost); ok {
			r.Items, r.Receipts = append(r.Items, res.request.Items[i]), append(r.Receipts, receipt)
			r.Items[len(r.Items)-1].Cost = cost
		}
	}

	// The database has not counted what was admitted in memory. But it must know of work
	// that is still in progress when it is back.
	if res.local {
		if r.Durable() {
			if err := l.settleLocalQuotas(r, res.doubt); err != nil {
				return err
			}
		}
		l.inMemory(r, &j.Outcome)
		*r = *only(r, (*core.Item).TakesPlaces)
	}
	if len(r.Items) == 0 {
		return nil
	}
	if res.doubt != nil {
		res.doubt.await(l.config.Timeout) // The request is in the other queue, and what frees its places must not overtake it.
	}
	send := l.send
	if r.Durable() {
		send = l.settleAndBill
	}
	if err := send(context.WithoutCancel(ctx), j); err != nil {
		return err
	}
	cause := j.Outcome.Err
	if cause == nil || res.local {
		return nil
	}
	if l.inMemory(r, &j.Outcome); l.refusing(r) >= 0 {
		return unavailable(cause)
	}
	return nil
}
