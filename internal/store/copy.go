package store

import (
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/memory"
)

// An instance's copy of the overrides and blocks spares its calls their look-ups. Each call
// carries the copy's version, and the database relies on the copy only while that is the last.
//
// Rows that are loaded with the triggers off bring no new version. So now and then a batch does
// without the copy, and if the answers differ from what it holds, it is reloaded.
const auditEvery = 10 * time.Second

// Only the database's clock tells when an override or block expires. A call may take it from the copy
// unless its expiry is this close to the estimated time, and the database checks that estimate.
const clockMargin = 2 * time.Second

// A CopyLabel describes the copy, which holds every block.
type CopyLabel struct {
	Version  int64
	Complete bool // it holds every override too
}

// LabelCopy lets calls rely on the copy, which must be at least as new as the label says. nil ends that.
func (s *Store) LabelCopy(label *CopyLabel) { s.label.Store(label) }

// DropWrongCopy reports whether an audit has found the copy to differ from the database.
// If so, calls do without it until it gets a new label.
func (s *Store) DropWrongCopy() bool {
	if !s.copyIsWrong.Load() {
		return false
	}
	s.label.Store(nil)
	s.copyIsWrong.Store(false)
	return true
}

// currentLabel returns nil unless the copy is as new as the last reply, and not known to be wrong.
func (s *Store) currentLabel() *CopyLabel {
	if label := s.label.Load(); label != nil && label.Version == s.version.Load() && !s.copyIsWrong.Load() {
		return label
	}
	return nil
}

// MayBeBlocked is false if the copy shows that the caller had no block at the last reply.
func (s *Store) MayBeBlocked(r *core.Request) bool {
	return s.currentLabel() == nil || s.config.Overrides.Blocked(r, s.Now())
}

// A copyView is what one batch may take from the copy.
type copyView struct {
	overrides *memory.Overrides
	label     *CopyLabel  // nil unless the copy is current
	version   pgtype.Int8 // NULL unless the batch relies on it
	from, to  core.Time   // between which the database's time should be
	audited   time.Time
}

// renew begins a batch.
func (v *copyView) renew(s *Store) {
	now := s.Now()
	v.label, v.version, v.from, v.to = s.currentLabel(), pgtype.Int8{}, now.Add(-clockMargin), now.Add(clockMargin)
	switch {
	case v.label == nil:
	case time.Since(v.audited) > s.config.Scale(auditEvery):
		v.audited = time.Now()
	default:
		v.version = pgtype.Int8{Int64: v.label.Version, Valid: true}
	}
}

// passTo lets a call rely on the copy.
func (v *copyView) passTo(c *callArrays) {
	c.copyVersion = v.version
	c.copyTimes = pgtype.Range[time.Time]{Lower: v.from.UTC(), Upper: v.to.UTC(), LowerType: pgtype.Inclusive, UpperType: pgtype.Inclusive, Valid: true}
}

// showsUnblocked reports whether the database need not look for a block.
func (v *copyView) showsUnblocked(r *core.Request) bool {
	return v.version.Valid && !v.overrides.Blocked(r, v.from)
}

// limit returns the limit in force, or NULL if the database has to look it up.
func (v *copyView) limit(r *core.Request, it *core.Item) (limit pgtype.Int8) {
	if v.version.Valid && v.label.Complete {
		limit.Int64, limit.Valid = v.overrides.InForceDuring(r, it, v.from, v.to)
	}
	return limit
}

// audit compares the copy with an outcome that the database has worked out at the given version.
func (v *copyView) audit(s *Store, r *core.Request, o *core.Outcome, version int64) {
	if v.version.Valid || v.label == nil || v.label.Version != version {
		return
	}
	wrong := v.overrides.Blocked(r, o.At) != o.Blocked
	for i := 0; i < len(r.Items) && v.label.Complete && !o.Blocked; i++ {
		wrong = wrong || v.overrides.InForce(r, &r.Items[i], o.At) != o.Results[i].Limit
	}
	if wrong {
		s.copyIsWrong.Store(true)
		signal(s.changed)
	}
}
