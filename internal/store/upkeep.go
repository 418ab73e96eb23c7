package store

import (
	"context"
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/denials"
)

// These calls serve no request. They share the connection with decisions, so each is short
// and waits only briefly for a lock, and their failure does not open the breaker.

const (
	upkeepTimeout = 5 * time.Second

	// leastUpkeepTime is how long a call may keep the connection before requests get another,
	// however short their timeout is. Less would cause logins on a healthy database.
	leastUpkeepTime = 250 * time.Millisecond
)

// upkeepTime is how long a call may keep the connection before it counts as stuck.
func (s *Store) upkeepTime() time.Duration { return max(s.config.Timeout/2, leastUpkeepTime) }

// upkeep gives a call time to finish after ctx has ended, because one that is cut short costs its connection.
func (s *Store) upkeep(ctx context.Context, function string, args []arg, columns []column, row func()) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	lasting, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(s.upkeepTime(), abandon) })()

	st := newStatement(function, args, nil, columns, row)
	st.background = true
	return s.call(lasting, upkeepTimeout, st)
}

func (s *Store) lockTimeoutArg() arg { return arg{"lock_timeout", pgtype.TextOID, s.briefWait} }

// A definition is a row of pglimit.policies.
type definition struct {
	MaxRequests    int64          `json:"max_requests"`
	WindowSeconds  int64          `json:"window_seconds,omitzero"`
	Period         string         `json:"period,omitzero"`
	Algorithm      core.Algorithm `json:"algorithm"`
	Per            core.Scope     `json:"per"`
	PerApp         bool           `json:"per_app"`
	BurstFactor    int            `json:"burst_factor,omitzero"`
	BurstSeconds   int64          `json:"burst_seconds,omitzero"`
	Shadow         bool           `json:"shadow"`
	Capacity       int64          `json:"capacity,omitzero"`
	LockoutSeconds int64          `json:"lockout_seconds,omitzero"`
	Unit           string         `json:"unit,omitzero"`
}

var periodNames = map[time.Duration]string{core.Day: "day", core.Week: "week", core.Month: "month"}

// Declare records that this instance, which started uptime ago, uses its policies. It returns
// the names of those that have long had another definition in use too.
func (s *Store) Declare(ctx context.Context, uptime time.Duration) (conflicts []string, err error) {
	definitions := make(map[string]definition, len(s.config.Policies))
	for _, p := range s.config.Policies {
		d := definition{
			MaxRequests: p.Limit, WindowSeconds: int64(p.Window / time.Second), Algorithm: p.Algorithm, Per: p.Per, PerApp: p.PerApp,
			BurstFactor: p.BurstFactor, BurstSeconds: int64(p.BurstFor / time.Second), Shadow: p.Shadow,
			Capacity: p.Capacity, LockoutSeconds: int64(p.Lockout / time.Second), Unit: p.Unit,
		}
		if p.Algorithm == core.Quota {
			d.WindowSeconds, d.Period = 0, periodNames[p.Window]
		}
		definitions[p.Name] = d
	}
	document, err := json.Marshal(definitions)
	if err != nil {
		return nil, err
	}
	var name string
	err = s.upkeep(ctx, "declare_v2",
		[]arg{s.lockTimeoutArg(), {"definitions", pgtype.JSONBOID, document}, {"uptime", pgtype.IntervalOID, uptime}},
		[]column{{"conflict", &name}}, func() { conflicts = append(conflicts, name) })
	return conflicts, err
}

// LogDenials adds the counts to pglimit.denials. It ignores the end of ctx, which would lose them.
func (s *Store) LogDenials(ctx context.Context, counts []denials.Count) error {
	var (
		minutes                          []time.Time
		keys, workspaces, policies, apps []string
		shadow                           []bool
		limits, denied                   []int64
	)
	for _, c := range counts {
		minutes, keys, workspaces = append(minutes, c.Minute.UTC()), append(keys, c.Key), append(workspaces, c.Workspace)
		policies, apps, shadow = append(policies, c.Policy.Name), append(apps, c.App), append(shadow, c.Shadow)
		limits, denied = append(limits, c.Limit), append(denied, c.Denied)
	}
	return s.upkeep(context.WithoutCancel(ctx), "log_denials_v2", []arg{
		s.lockTimeoutArg(), {"minutes", pgtype.TimestamptzArrayOID, minutes}, {"keys", pgtype.TextArrayOID, keys},
		{"workspaces", pgtype.TextArrayOID, workspaces}, {"policies", pgtype.TextArrayOID, policies}, {"apps", pgtype.TextArrayOID, apps},
		{"shadow", pgtype.BoolArrayOID, shadow}, {"limits", pgtype.Int8ArrayOID, limits}, {"denied", pgtype.Int8ArrayOID, denied},
	}, []column{{"written", nil}}, nil)
}

// A SweepPosition is how far a pass of the sweep has come.
type SweepPosition struct {
	Stage    string
	Position int64
}

// The stages that begin and end a pass. It is taken if another instance has lately swept.
const (
	SweepStart = "start"
	SweepDone  = "done"
	SweepTaken = "taken"
)

// Sweep takes one step of a pass. A pass starts only if nobody has swept within pause, and
// its first step returns the size of the tables.
func (s *Store) Sweep(ctx context.Context, from SweepPosition, pause time.Duration) (next SweepPosition, pages int64, err error) {
	err = s.upkeep(ctx, "sweep_v2",
		[]arg{{"stage", pgtype.TextOID, from.Stage}, {"position", pgtype.Int8OID, from.Position}, {"pause", pgtype.IntervalOID, pause}},
		[]column{{"stage", &next.Stage}, {"next_position", &next.Position}, {"pages", &pages}}, nil)
	return next, pages, err
}
