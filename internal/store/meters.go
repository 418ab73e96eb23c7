package store

import (
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
)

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
