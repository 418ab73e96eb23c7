package memory

import (
	"sync"

	"github.com/pglimit/pglimit/internal/core"
)

// Overrides is a copy of pglimit.overrides. Its zero value is empty, and it is safe for concurrent use.
type Overrides struct {
	mu  sync.RWMutex
	all map[core.OverrideID]override
}

type override struct {
	limit     int64
	expiresAt core.Time
}

// Apply adds, changes and deletes overrides, and returns how many there are then.
func (o *Overrides) Apply(changes ...core.Override) int {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.all == nil {
		o.all = make(map[core.OverrideID]override)
	}
	for _, change := range changes {
		if change.Deleted {
			delete(o.all, change.OverrideID)
		} else {
			o.all[change.OverrideID] = override{change.Limit, change.ExpiresAt}
		}
	}
	return len(o.all)
}

// Has reports whether the copy holds the override.
func (o *Overrides) Has(id core.OverrideID) bool {
	o.mu.RLock()
	defer o.mu.RUnlock()
	_, ok := o.all[id]
	return ok
}

// Replace takes over the content of another copy, which must not be used again.
func (o *Overrides) Replace(with *Overrides) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.all = with.all
}

// InForce is limit_in_force: the key's override, its workspace's, the caller's plan, or the policy's limit.
func (o *Overrides) InForce(r *core.Request, it *core.Item, at core.Time) int64 {
	p, key := it.Policy, r.Key
	if p.Per != core.PerKey {
		key = ""
	}
	o.mu.RLock()
	defer o.mu.RUnlock()
	for _, id := range [...]core.OverrideID{
		{Key: key, Policy: p.Name, Temporary: true},
		{Key: key, Policy: p.Name},
		{Workspace: r.Workspace, Policy: p.Name, Temporary: true},
		{Workspace: r.Workspace, Policy: p.Name},
	} {
		if found, ok := o.all[id]; ok && (!id.Temporary || at < found.expiresAt) {
			return found.limit
		}
	}
	if it.PlanLimit != core.NoPlan {
		return it.PlanLimit
	}
	return p.Limit
}
