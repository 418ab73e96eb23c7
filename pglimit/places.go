package pglimit

import (
	"context"
	"math"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// renewalsPerWindow lets a place outlast a renewal that fails or comes late.
const renewalsPerWindow = 3

// places is a reservation's hold on its [Concurrent] policies.
type places struct {
	every                  time.Duration
	stopRenewal, stopWatch func() bool
}

// eachPlace visits the items that hold places.
func (res *Reservation) eachPlace(visit func(p *policy, places int64)) {
	for i, receipt := range res.request.Receipts {
		if it := &res.request.Items[i]; it.TakesPlaces() && receipt.Cost > 0 {
			visit(res.limiter.policyOf(it), receipt.Cost)
		}
	}
}

// holdPlaces keeps the reservation's places until it or ctx ends.
func (res *Reservation) holdPlaces(ctx context.Context) {
	every := time.Duration(math.MaxInt64)
	res.eachPlace(func(p *policy, n int64) {
		every = min(every, p.Window/renewalsPerWindow)
		p.tally.places.Add(n)
	})
	if every == math.MaxInt64 {
		return
	}
	res.mu.Lock()
	defer res.mu.Unlock()
	res.places = &places{every: every, stopWatch: context.AfterFunc(ctx, res.Release)}
	res.scheduleRenewal()
}

func (res *Reservation) scheduleRenewal() {
	clock := res.limiter.clock
	res.places.stopRenewal = clock.AfterFunc(clock.Now()+res.places.every, res.renewPlaces)
}

// renewPlaces holds the lock while it is in flight, so that it cannot bring back a place that has been freed.
func (res *Reservation) renewPlaces() {
	res.mu.Lock()
	defer res.mu.Unlock()
	if res.places != nil && !res.limiter.closed.Load() {
		res.scheduleRenewal()
		res.adjustPlaces(core.Renew)
	}
}

// Release frees the reservation's places before it ends, so its costs can still be settled.
// Work whose costs are known needs only [Reservation.Settle].
func (res *Reservation) Release() {
	res.mu.Lock()
	defer res.mu.Unlock()
	if res.dropPlaces() {
		res.adjustPlaces(core.Settle)
	}
}

// adjustPlaces has nobody to report a failure to. A place that is not freed ends with its
// window, and one that is not renewed comes back with the next renewal.
func (res *Reservation) adjustPlaces(op core.Op) {
	_ = res.adjust(context.Background(), op, func(it *core.Item, paid int64) (int64, bool) { return 0, it.TakesPlaces() && paid > 0 })
}

// dropPlaces stops holding the places, and reports whether there were any. The caller has the lock.
func (res *Reservation) dropPlaces() bool {
	if res.places == nil {
		return false
	}
	res.places.stopRenewal()
	res.places.stopWatch()
	res.places = nil
	res.eachPlace(func(p *policy, n int64) { p.tally.places.Add(-n) })
	return true
}

// freeUnclaimedPlaces is for a request that got no answer from the database, which may
// have given it places all the same.
func (res *Reservation) freeUnclaimedPlaces() {
	if res.request.Holder == 0 || res.limiter.backend.failing() {
		return
	}
	unclaimed := &Reservation{limiter: res.limiter, request: res.request, doubt: res.doubt}
	unclaimed.request.Receipts = nil
	for _, it := range res.request.Items {
		unclaimed.request.Receipts = append(unclaimed.request.Receipts, core.Receipt{Cost: it.Cost, Capacity: it.Policy.Limit})
	}
	go unclaimed.adjustPlaces(core.Settle)
}
