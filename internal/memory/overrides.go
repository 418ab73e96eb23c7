package memory

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pglimit/pglimit/internal/core"
)

// Overrides is a copy of pglimit.overrides and pglimit.blocks. Its zero value is empty, and
// it is safe for concurrent use.
type Overrides struct {
	mu     sync.RWMutex
	of     [3]map[string][]override // for each kind of subject, in the order of precedence
	size   int
	blocks atomic.Int64
}

// A subject's temporary overrides come before its standing ones.
type override struct {
	policy             string
	limit              int64
	expiresAt          core.Time
	temporary, atLeast bool
}

func (v *override) livesAt(at core.Time) bool { return !v.temporary || at < v.expiresAt }

func subjectOf(id core.OverrideID) (kind int, name string) {
	switch {
	case id.Key != "":
		return 0, id.Key
	case id.Workspace != "":
		return 1, id.Workspace
	}
	return 2, id.Plan
}

func (o *Overrides) index(id core.OverrideID) int {
	kind, name := subjectOf(id)
	return slices.IndexFunc(o.of[kind][name], func(v override) bool { return v.policy == id.Policy && v.temporary == id.Temporary })
}

// Apply adds, changes and deletes overrides, and returns how many there are then.
func (o *Overrides) Apply(changes ...core.Override) int {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, change := range changes {
		kind, name := subjectOf(change.OverrideID)
		if o.of[kind] == nil {
			o.of[kind] = make(map[string][]override)
		}
		all := o.of[kind][name]
		before := len(all)
		if i := o.index(change.OverrideID); i >= 0 {
			all = slices.Delete(all, i, i+1)
		}
		switch v := (override{change.Policy, change.Limit, change.ExpiresAt, change.Temporary, change.AtLeast}); {
		case change.Deleted:
		case change.Temporary:
			all = slices.Insert(all, 0, v)
		default:
			all = append(all, v)
		}

		if o.of[kind][name] = all; len(all) == 0 {
			delete(o.of[kind], name)
		}
		if o.size += len(all) - before; change.IsBlock() {
			o.blocks.Add(int64(len(all) - before))
		}
	}
	return o.size
}

// Has reports whether the copy holds the override.
func (o *Overrides) Has(id core.OverrideID) bool {
	o.mu.RLock()
	defer o.mu.RUnlock()
	return o.index(id) >= 0
}

// Replace takes over the content of another copy, which must not be used again.
func (o *Overrides) Replace(with *Overrides) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.of, o.size = with.of, with.size
	o.blocks.Store(with.blocks.Load())
}

// Blocked is block_in_force: whether the request's key or workspace is blocked.
func (o *Overrides) Blocked(r *core.Request, at core.Time) bool {
	if o.blocks.Load() == 0 {
		return false
	}
	o.mu.RLock()
	defer o.mu.RUnlock()
	isBlock := func(v override) bool { return v.policy == "" && v.livesAt(at) }
	return slices.ContainsFunc(o.of[0][r.Key], isBlock) || slices.ContainsFunc(o.of[1][r.Workspace], isBlock)
}

// InForce is limit_in_force: the override of the key, of its workspace or of its plan, the
// request's own limit, or the policy's. An override that means "at least" only raises what follows it.
func (o *Overrides) InForce(r *core.Request, it *core.Item, at core.Time) int64 {
	limit, _ := o.InForceDuring(r, it, at, at)
	return limit
}

// InForceDuring is InForce at some time from one to the other. It is not certain if an override expires between them.
func (o *Overrides) InForceDuring(r *core.Request, it *core.Item, from, to core.Time) (limit int64, certain bool) {
	subjects := [...]string{r.Key, r.Workspace, r.Plan}
	if it.Policy.Per != core.PerKey {
		subjects[0] = ""
	}
	certain = true
	o.mu.RLock()
	defer o.mu.RUnlock()
	for kind, name := range subjects {
		for _, v := range o.of[kind][name] {
			if v.policy != it.Policy.Name || !v.livesAt(from) {
				continue
			}
			if limit, certain = max(limit, v.limit), certain && v.livesAt(to); !v.atLeast {
				return limit, certain
			}
		}
	}
	if it.PlanLimit != core.NoPlan {
		return max(limit, it.PlanLimit), certain
	}
	return max(limit, it.Policy.Limit), certain
}
