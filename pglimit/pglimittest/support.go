package pglimittest

import "github.com/pglimit/pglimit/internal/core"

// A Subject can have a limit of its own. It is a [Key], a [Workspace] or a [Plan].
type Subject interface{ id() core.OverrideID }

// A Caller can be blocked. It is a [Key] or a [Workspace].
type Caller interface {
	Subject
	caller()
}

// A Key is the Key of a [pglimit.Request].
type Key string

// A Workspace is the Workspace of a [pglimit.Request].
type Workspace string

// A Plan is the Plan of a [pglimit.Request].
type Plan string

func (k Key) id() core.OverrideID       { return core.OverrideID{Key: string(k)} }
func (w Workspace) id() core.OverrideID { return core.OverrideID{Workspace: string(w)} }
func (p Plan) id() core.OverrideID      { return core.OverrideID{Plan: string(p)} }

func (Key) caller()       {}
func (Workspace) caller() {}

// SetLimit gives the subject a standing override, as pglimit.set_limit does in SQL. The policy's
// name is the one in the config, with no namespace. An edit that SQL would refuse fails the test.
func (db *DB) SetLimit(s Subject, policy string, limit int) {
	db.t.Helper()
	db.edit(s, policy, core.Override{Limit: int64(limit)})
}

// ClearLimit removes what [DB.SetLimit] has set.
func (db *DB) ClearLimit(s Subject, policy string) {
	db.t.Helper()
	db.edit(s, policy, core.Override{Deleted: true})
}

func (db *DB) edit(s Subject, policy string, o core.Override) {
	db.t.Helper()
	if policy == "" {
		db.t.Errorf("pglimittest: the policy is empty, must be one of the limiter's")
		return
	}
	o.OverrideID = s.id()
	o.Policy = policy
	db.apply(o)
}

// Block denies the caller under every policy, as pglimit.block does in SQL.
func (db *DB) Block(c Caller) {
	db.t.Helper()
	db.apply(core.Override{OverrideID: c.id()})
}

// Unblock lifts a block.
func (db *DB) Unblock(c Caller) {
	db.t.Helper()
	db.apply(core.Override{OverrideID: c.id(), Deleted: true})
}

func (db *DB) apply(o core.Override) {
	db.t.Helper()
	stored, err := db.tellLimiter(o)
	if err != nil {
		db.t.Errorf("pglimittest: %v", err)
		return
	}
	db.db.store.Overrides.Apply(stored)
}
