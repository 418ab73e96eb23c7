package store

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
)

// A Version describes the last committed change.
type Version struct {
	Number  int64
	Follows bool // the changes since the copy's version lead to it
	Clean   bool // no reset is pending and no policy is suspended, both of which end with no new version

	// InFlux means that the last reply told of another version, as it does while a change is committing.
	InFlux bool

	// Suspended has the end of each suspension among the store's policies, or 0 if it has none.
	Suspended map[string]core.Time
}

// ReadVersion takes the version that the copy has.
func (s *Store) ReadVersion(ctx context.Context, copied int64) (v Version, err error) {
	var h header
	var hasResets bool
	var ends []pgtype.Timestamptz
	sent := s.config.Clock.Now()
	err = s.upkeep(ctx, "read_version_v2", []arg{s.lockTimeoutArg(), {"copy_version", pgtype.Int8OID, copied}},
		append(h.columns(), column{"has_resets", &hasResets}, column{"follows", &v.Follows}, column{"suspended_until", &ends}), nil)
	if err != nil {
		return v, err
	}
	v.Suspended = s.markEnds(h.suspended, ends)
	v.InFlux = s.version.Swap(h.version) != h.version
	s.note(&h, sent, s.config.Clock.Now(), s.config.Policies)
	if v.Number, v.Clean = h.version, !hasResets && len(h.suspended) == 0; v.Clean {
		s.cleanVersion.Store(h.version)
	} else {
		s.cleanVersion.Store(-1)
	}
	return v, nil
}

// markEnds gives each policy the end of its suspension, which only read_version_v2 tells.
func (s *Store) markEnds(names []string, ends []pgtype.Timestamptz) map[string]core.Time {
	suspended := make(map[string]core.Time)
	for _, p := range s.config.Policies {
		var until core.Time
		if i := slices.Index(names, p.Name); i >= 0 {
			if ends[i].Valid {
				until = expiryOf(ends[i].Time)
			}
			suspended[p.Name] = until
		}
		p.SuspendedUntil.Store(int64(until))
	}
	return suspended
}

// lastMicro, in the year 2262, is the latest time that a core.Time holds. An expiry may be later.
const lastMicro = math.MaxInt64 / int64(time.Microsecond)

func expiryOf(t time.Time) core.Time {
	return core.TimeOf(time.UnixMicro(min(t.UnixMicro(), lastMicro)))
}

// OverridesPage is the most overrides, or steps of their history, that one call reads.
const OverridesPage = 1000

// A Part is some of the overrides: see read_overrides_v2.
type Part string

// The parts, from the most needed to the least.
const (
	Blocks Part = "blocks"
	First  Part = "first"
	Rest   Part = "rest"
)

// ReadOverrides returns a page of one part after the given ID, and the last ID in it.
func (s *Store) ReadOverrides(ctx context.Context, part Part, after int64) (page []core.Override, last int64, err error) {
	page, err = s.readOverrides(ctx, "read_overrides_v2", column{"id", &last},
		arg{"part", pgtype.TextOID, string(part)}, arg{"after", pgtype.Int8OID, after})
	return page, last, err
}

// ReadChanges returns the overrides that have changed after a version, and whether those are all.
func (s *Store) ReadChanges(ctx context.Context, after int64) (changes []core.Override, all bool, err error) {
	var steps int64
	changes, err = s.readOverrides(ctx, "read_changes_v2", column{"steps", &steps}, arg{"version", pgtype.Int8OID, after})
	return changes, steps < OverridesPage, err
}

func (s *Store) readOverrides(ctx context.Context, function string, first column, args ...arg) (overrides []core.Override, err error) {
	var policies []string
	shared := make(map[string]string) // so that the copy keeps each policy's name once
	for _, p := range s.config.Policies {
		policies, shared[p.Name] = append(policies, p.Name), p.Name
	}
	var (
		key, workspace, plan, policy pgtype.Text
		temporary, atLeast           pgtype.Bool
		limit                        pgtype.Int8
		expiresAt                    pgtype.Timestamptz
	)
	err = s.upkeep(ctx, function,
		append(args, s.lockTimeoutArg(), arg{"policies", pgtype.TextArrayOID, policies}, arg{"rows", pgtype.Int4OID, OverridesPage}),
		[]column{
			first, {"key", &key}, {"workspace", &workspace}, {"plan", &plan}, {"policy", &policy}, {"temporary", &temporary},
			{"max_requests", &limit}, {"at_least", &atLeast}, {"expires_at", &expiresAt},
		},
		func() {
			o := core.Override{Limit: limit.Int64, AtLeast: atLeast.Bool, Deleted: !limit.Valid}
			o.Key, o.Workspace, o.Plan, o.Policy, o.Temporary = key.String, workspace.String, plan.String, shared[policy.String], temporary.Bool
			if expiresAt.Valid {
				o.ExpiresAt = expiryOf(expiresAt.Time)
			}
			overrides = append(overrides, o)
		})
	return overrides, err
}
