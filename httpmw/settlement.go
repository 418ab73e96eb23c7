package httpmw

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/pglimit/pglimit/pglimit"
)

// A settlement is the part of an admission that ends with the handler.
//
// An admission that serves a request is the host of those that Admit makes in its
// handler, and ends them with its own.
type settlement struct {
	reservation *pglimit.Reservation // nil for an exempt request
	hasPlaces   bool

	mu        sync.Mutex
	trueCosts map[string]int
	guests    []*admission
	ended     bool
}

type hostKey struct{}

func hostIn(ctx context.Context) *admission {
	a, _ := ctx.Value(hostKey{}).(*admission)
	return a
}

// reserve decides the request.
func (a *admission) reserve(req pglimit.Request) (err error) {
	if a.hasPlaces = slices.ContainsFunc(a.charged, a.m.isConcurrent); !a.hasPlaces {
		a.reservation, err = a.m.reserve(a.Context, req)
		return err
	}
	if err := a.Err(); err != nil {
		return err
	}
	// A place would end with the request's context, but a handler may work on after its client has left.
	if a.reservation, err = a.m.reserve(context.WithoutCancel(a.Context), req); err != nil {
		return err
	}
	if err = a.Err(); err != nil {
		a.end(true)
	}
	return err
}

// adopt makes a the host of guest. It reports false if a's handler has already ended.
func (a *admission) adopt(guest *admission) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ended {
		return false
	}
	if a.guests = append(a.guests, guest); guest.hasPlaces {
		a.writer.holdFor(a)
	}
	return true
}

// withGuests returns a and its guests, in the order in which they were decided.
func (a *admission) withGuests() []*admission {
	a.mu.Lock()
	defer a.mu.Unlock()
	return append([]*admission{a}, a.guests...)
}

// SetCost gives the true cost of the request under one of its policies, in place
// of what it spent to be admitted. Call it from the handler, with the request's
// context. The last call counts, and the cost is settled when the handler ends, as
// by [pglimit.Reservation.Settle]. If stacked middlewares or calls to
// [Middleware.Admit] have spent from the policy, it corrects the latest of them.
//
// It does nothing for a request that is exempt or has met no middleware. The error,
// which is also logged, wraps [pglimit.ErrInvalidRequest]: the cost is negative, the
// policy is Concurrent or not one of the request's, or the handler has ended.
func SetCost(ctx context.Context, policy string, cost int) error {
	host := hostIn(ctx)
	if host == nil {
		return nil
	}
	mistake := host.setCost(policy, cost)
	if mistake == nil {
		return nil
	}
	err := fmt.Errorf("%w: SetCost for the policy %q: %w", pglimit.ErrInvalidRequest, policy, mistake)
	host.m.log(ctx, slog.LevelError, "httpmw: SetCost changed nothing", err.Error())
	return err
}

func (a *admission) setCost(policy string, cost int) error {
	if cost < 0 {
		return fmt.Errorf("the cost is %d, must not be negative", cost)
	}
	exempt := false
	for host := a; host != nil; host = hostIn(host.Context) {
		for _, each := range slices.Backward(host.withGuests()) {
			if slices.Contains(each.charged, policy) {
				return each.spreadCost(policy, cost)
			}
		}
		exempt = exempt || host.exempt
	}
	if exempt {
		return nil
	}
	return errors.New("the request has not spent from it")
}

// spreadCost divides a true cost among the decisions in which one Middleware has
// spent from the policy. The latest is the first to be corrected.
func (a *admission) spreadCost(policy string, cost int) error {
	if a.m.isConcurrent(policy) {
		return errors.New("it is Concurrent, and has no cost to settle")
	}
	for each := a; each != nil; each = each.outer.payer(a.origin, policy) {
		before, _ := each.outer.spentFrom(a.origin, policy)
		if !each.keepCost(policy, max(cost-before, 0)) && each == a {
			return errors.New("the handler has already ended")
		}
		cost = min(cost, before)
	}
	return nil
}

func (a *admission) keepCost(policy string, cost int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ended {
		return false
	}
	if a.trueCosts == nil {
		a.trueCosts = make(map[string]int)
	}
	a.trueCosts[policy] = cost
	return true
}

// finish runs when the handler has returned or panicked.
func (a *admission) finish(status int) {
	refund := false
	defer func() { a.end(refund) }() // Config.Refund may panic too.
	refund = a.m.cfg.Refund != nil && !a.exempt && !errors.Is(a.Err(), context.Canceled) && a.m.cfg.Refund(status)
}

// end settles the reservation and those of the guests. One with nothing to change is left as it is.
func (a *admission) end(refund bool) {
	a.mu.Lock()
	a.ended = true // So the other fields stay as they are.
	a.mu.Unlock()

	var err error
	switch {
	case refund:
		err = a.reservation.Cancel(a.Context)
	case a.hasPlaces || a.trueCosts != nil:
		err = a.reservation.Settle(a.Context, a.trueCosts)
	}
	if err != nil {
		a.m.log(a.Context, slog.LevelWarn, "httpmw: a request could not be settled, and keeps what it has spent", err.Error())
	}
	for _, guest := range a.guests {
		guest.end(false)
	}
}

// releasePlaces leaves the costs to be settled when the handler ends.
func (a *admission) releasePlaces() {
	for _, each := range a.withGuests() {
		if each.hasPlaces {
			each.reservation.Release()
		}
	}
}
