package pglimit_test

import "testing"

// When it is asked for again, the request needs the lease that first paid for its other policy too.
func TestPrefetchGivesALoneInstanceTheLastOfTwoLimits(t *testing.T) {
	f := newFleet(t)
	m := f.join(large, shared)
	r := under(large.Name, shared.Name)
	n := m.warm(r)

	r.Costs = map[string]int{large.Name: 0, shared.Name: million - f.counted("w", shared.Name)}
	m.admit(1, r)
	equal(t, "the workspace's count with its lease", f.counted("w", shared.Name), million)

	r.Costs = map[string]int{large.Name: million - n, shared.Name: 1}
	m.admit(1, r)
}
