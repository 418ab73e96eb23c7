package memory

import (
	"math/big"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// tokenBucket lacked Count tokens at NewestAt, less Credit. Amounts below one token are
// counted in parts, and a token has as many parts as the window has microseconds. A limit
// of n then refills exactly n parts a microsecond. Products of parts need more than 64 bits.
type tokenBucket struct{}

// maxWait keeps the end of any debt within the range of a time.
const maxWait = 3650 * 24 * time.Hour

func product(a, b int64) *big.Int {
	n := big.NewInt(a)
	return n.Mul(n, big.NewInt(b))
}

// divideUp returns n / d, rounded up, and at most ceiling.
func divideUp(n *big.Int, d, ceiling int64) int64 {
	q := new(big.Int).Add(n, big.NewInt(d-1))
	if q.Quo(q, big.NewInt(d)); !q.IsInt64() {
		return ceiling
	}
	return min(q.Int64(), ceiling)
}

func (tokenBucket) capacity(p *core.Policy, limit int64) int64 {
	if p.Capacity == 0 || limit == 0 {
		return limit
	}
	scaled := product(p.Capacity, limit)
	if scaled.Quo(scaled, big.NewInt(p.Limit)); !scaled.IsInt64() {
		return core.MaxLimit
	}
	return min(max(scaled.Int64(), 1), core.MaxLimit)
}

// A higher limit refills at once, and a lower one from the next admitted request on.
func refillRate(s *core.State, t terms) int64 { return max(s.Limit, t.limit) }

// lack is the parts that the bucket lacks.
func lack(s *core.State, t terms, at core.Time) *big.Int {
	parts := product(s.Count, s.Span.Microseconds())
	parts.Sub(parts, big.NewInt(s.Credit))
	if parts.Sub(parts, product(at.Sub(s.NewestAt).Microseconds(), refillRate(s, t))); parts.Sign() < 0 {
		return parts.SetInt64(0)
	}
	return parts
}

func setLack(s *core.State, parts *big.Int, at core.Time) {
	s.Count = divideUp(parts, s.Span.Microseconds(), 1<<62)
	s.Credit = parts.Sub(product(s.Count, s.Span.Microseconds()), parts).Int64()
	s.WindowStart, s.NewestAt = at, at
}

func (tokenBucket) used(s *core.State, t terms, at core.Time) int64 {
	return divideUp(lack(s, t, at), s.Span.Microseconds(), s.Count)
}

func (tokenBucket) fallsTo(s *core.State, t terms, keep int64, _ core.Time) core.Time {
	parts := product(s.Count-keep, s.Span.Microseconds())
	wait := divideUp(parts.Sub(parts, big.NewInt(s.Credit)), refillRate(s, t), maxWait.Microseconds())
	return s.NewestAt.Add(time.Duration(wait) * time.Microsecond)
}

func (tokenBucket) charge(s *core.State, t terms, cost int64, at core.Time) {
	setLack(s, lack(s, t, at), at)
	s.Count += cost
	s.Total, s.Limit = wrapped(s.Total+cost), t.limit
}

// Tokens that have refilled cannot be given back as well. What the bucket has lacked ever
// since the payment is at least what it lacks now less all later costs, and at least the
// payment less the refill since.
func (tokenBucket) refund(s *core.State, t terms, r *core.Receipt, amount int64, at core.Time) {
	token, now := s.Span.Microseconds(), lack(s, t, at)
	refund := new(big.Int).Sub(now, product(wrapped(s.Total-r.Total), token))
	own := product(r.Cost, token)
	if own.Sub(own, product(at.Sub(r.PaidAt).Microseconds(), refillRate(s, t))); own.Cmp(refund) > 0 {
		refund = own
	}
	for _, most := range []*big.Int{product(amount, token), now} {
		if most.Cmp(refund) < 0 {
			refund = most
		}
	}
	if s.Generation == r.Generation && refund.Sign() > 0 {
		setLack(s, now.Sub(now, refund), at)
	}
}
