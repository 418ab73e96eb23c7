package pglimit_test

import (
	"context"
	"fmt"
	"math"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// The model of the property test is a limiter whose database is internal/memory. The store
// outlives the limiter, as PostgreSQL outlives a deploy.
type model struct {
	limiter *pglimit.Limiter
	store   *memory.Store
	clock   *testdb.Clock
	last    core.Outcome
}

func newModel(clock *testdb.Clock) *model {
	m := &model{clock: clock}
	m.store = memory.NewStore(math.MaxInt, m.Now)
	return m
}

func (m *model) Now() core.Time { return core.TimeOf(m.clock.Now()) }
func (m *model) Down() bool     { return false }

func (m *model) Decide(batch []*core.Request, deliver func(int, *core.Outcome)) {
	m.store.Decide(batch, func(n int, o *core.Outcome) {
		m.last.Set(o)
		deliver(n, o)
	})
}

func (m *model) answer(call limiterCall) callAnswer {
	a := call.makeOn(m.limiter, func(b *booking) *pglimit.Reservation { return b.inMemory })
	a.Results = m.last.Results
	return a
}

type callKind string

const (
	allowCall   callKind = "allow"
	peekCall    callKind = "peek"
	reserveCall callKind = "reserve"
	resetCall   callKind = "reset"
	settleCall  callKind = "settle"
	cancelCall  callKind = "cancel"
	renewCall   callKind = "renew"
)

// A limiterCall is one use of the public API.
type limiterCall struct {
	kind      callKind
	request   pglimit.Request
	of        *booking       // that it makes, ends or renews
	trueCosts map[string]int // to settle
}

// A booking is one reservation, as each side and the ledger have it.
type booking struct {
	inPostgres, inMemory *pglimit.Reservation
	request              pglimit.Request
	payments             []payment
}

// A callAnswer is all that a call has shown.
type callAnswer struct {
	Decision pglimit.Decision
	States   []pglimit.State
	Results  []core.Result // also of shadows

	reservation *pglimit.Reservation
	cached      bool
	err         error
}

func (c limiterCall) decides() bool {
	return c.kind == allowCall || c.kind == peekCall || c.kind == reserveCall
}

func (c limiterCall) String() string {
	if c.decides() || c.kind == resetCall {
		return fmt.Sprintf("%s %p %+v", c.kind, c.of, c.request)
	}
	return fmt.Sprintf("%s %p %v", c.kind, c.of, c.trueCosts)
}

func (c limiterCall) makeOn(limiter *pglimit.Limiter, side func(*booking) *pglimit.Reservation) (a callAnswer) {
	ctx, r := context.Background(), c.request
	r.States = &a.States
	switch c.kind {
	case allowCall:
		a.Decision, a.err = limiter.Allow(ctx, r)
	case peekCall:
		a.Decision, a.err = limiter.Peek(ctx, r)
	case reserveCall:
		if a.reservation, a.err = limiter.Reserve(ctx, r); a.err == nil {
			a.Decision = a.reservation.Decision
		}
	case resetCall:
		a.err = limiter.Reset(ctx, r)
	case settleCall:
		a.err = side(c.of).Settle(ctx, c.trueCosts)
	case cancelCall:
		a.err = side(c.of).Cancel(ctx)
	case renewCall:
		side(c.of).Renew()
	}
	return a
}
