package pglimit

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/pglimit/pglimit/internal/backlog"
	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
)

// A backend is where a limiter's requests go: PostgreSQL, or what stands for it in a unit test.
type backend interface {
	// do sets the job's outcome, unless it returns ctx's error.
	do(ctx context.Context, j *batch.Job) error

	// now is the database's time, or an estimate of it.
	now() core.Time

	failing() bool
	failures() uint64
	close()
}

// inProcess is the backend of pglimittest. Its database never blocks, so it needs no queue and
// no cache, and with no goroutine it works inside and outside a testing/synctest bubble alike.
type inProcess struct {
	database core.Database
	backlog  *backlog.Backlog
	learn    func(*core.Request, *core.Outcome)

	mu     sync.Mutex // keeps what is learned in the order of the decisions
	failed atomic.Uint64
}

func (b *inProcess) do(_ context.Context, j *batch.Job) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for id, late := b.backlog.Next(); len(late) > 0 && !b.database.Down(); id, late = b.backlog.Next() {
		b.database.Decide(late, func(int, *core.Outcome) {})
		b.backlog.Written(id)
	}
	b.database.Decide([]*core.Request{&j.Request}, func(_ int, o *core.Outcome) { j.Outcome.Set(o) })
	if j.Outcome.Err != nil {
		b.failed.Add(1)
	} else {
		j.Outcome.Sent, j.Outcome.Received = j.Start, j.Start
		b.learn(&j.Request, &j.Outcome)
	}
	return nil
}

func (b *inProcess) now() core.Time   { return b.database.Now() }
func (b *inProcess) failing() bool    { return b.database.Down() }
func (b *inProcess) failures() uint64 { return b.failed.Load() }
func (b *inProcess) close()           {}

// takeEdit is the [core.Editor] that pglimittest edits through. It checks what PostgreSQL's triggers would.
func (l *Limiter) takeEdit(o core.Override) (core.Override, error) {
	o.Key, o.Workspace, o.Plan = storedName(o.Key), storedName(o.Workspace), storedName(o.Plan)
	switch p := l.byName[o.Policy]; {
	case o.Key+o.Workspace+o.Plan == "":
		return o, errors.New("the subject's name is empty")
	case o.IsBlock():
	case p == nil:
		return o, fmt.Errorf("the limiter has no policy %q", o.Policy)
	case o.Limit < 0 || o.Limit > int64(p.highestLimit()):
		return o, fmt.Errorf("the limit is %d, must be from 0 to %d", o.Limit, p.highestLimit())
	case o.Key != "" && p.Per == PerWorkspace:
		return o, fmt.Errorf("policy %q counts whole workspaces, so a key cannot have a limit of its own", o.Policy)
	default:
		o.Policy = p.core.Name
	}
	l.fallback.Overrides.Apply(o)
	return o, nil
}
