package memory

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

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
	limit, _ := o.resolve(r, it, at)
	return limit
}

// ClockMargin is how wrong an estimate of the database's time may be when it is taken to show that something has expired.
const ClockMargin = time.Minute

// Certain returns the limit in force, unless that depends on whether an override has expired
// yet, which only the database's clock can tell. at is an estimate of its time.
func (o *Overrides) Certain(r *core.Request, it *core.Item, at core.Time) (limit int64, certain bool) {
	limit, temporary := o.resolve(r, it, at.Add(-ClockMargin))
	return limit, !temporary
}

// resolve also reports whether a temporary override has had a part in the limit.
func (o *Overrides) resolve(r *core.Request, it *core.Item, at core.Time) (limit int64, temporary bool) {
	subjects := [...]string{r.Key, r.Workspace, r.Plan}
	if it.Policy.Per != core.PerKey {
		subjects[0] = ""
	}
	o.mu.RLock()
	defer o.mu.RUnlock()
	for kind, name := range subjects {
		for _, v := range o.of[kind][name] {
			if v.policy != it.Policy.Name || !v.livesAt(at) {
				continue
			}
			if limit, temporary = max(limit, v.limit), temporary || v.temporary; !v.atLeast {
				return limit, temporary
			}
		}
	}
	if it.PlanLimit != core.NoPlan {
		return max(limit, it.PlanLimit), temporary
	}
	return max(limit, it.Policy.Limit), temporary
}
