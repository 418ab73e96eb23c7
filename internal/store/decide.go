package store

import (
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pglimit/pglimit/internal/core"
)

// A decideCall is the general path: any requests, decided one after another.
type decideCall struct {
	callArrays
	statement *statement
	burstRows int32

	item    int32
	verdict pgtype.DriverBytes
	row     decidedRow
	decided numbered[decidedRow]
}

// A decidedRow is busy if its request was skipped, and then has a locker if its own item was locked.
type decidedRow struct {
	verdict                                     core.Verdict
	limit, remaining, generation, total, locker pgtype.Int8
	resetsAt                                    pgtype.Timestamptz
	state, burstState                           []int64
	spilled                                     pgtype.Bool
	busy, badZone, blocked                      bool
}

var verdicts = map[string]core.Verdict{"fits": core.Fits, "burst": core.FromBurst, "over": core.Over, "never": core.Never}

func newDecideCall() *decideCall {
	c := new(decideCall)
	args := c.args("mode", "meters", "policies", "per_key", "spans", "limits", "capacities", "algorithms", "lockouts", "shadow",
		"burst_factors", "keys", "meter_of", "counter_of", "burst_of", "workspaces", "plans", "plan_limits", "costs", "holders", "zones", "anchors",
		"request_keys", "ends", "copy_version", "copy_times", "max_requests")
	c.statement = newStatement("decide_v2", append(args, arg{"bursts", pgtype.Int4OID, &c.burstRows}), c.columns(),
		[]column{
			{"item", &c.item}, {"verdict", &c.verdict}, {"max_count", &c.row.limit}, {"remaining", &c.row.remaining},
			{"resets_at", &c.row.resetsAt}, {"generation", &c.row.generation}, {"total", &c.row.total},
			{"state", &c.row.state}, {"burst_state", &c.row.burstState}, {"spilled", &c.row.spilled}, {"locker", &c.row.locker},
		},
		func() {
			verdict, decided := verdicts[string(c.verdict)]
			c.row.verdict, c.row.busy = verdict, !decided
			c.row.badZone, c.row.blocked = string(c.verdict) == "zone", string(c.verdict) == "blocked"
			c.decided.put(c.item, c.row)
		})
	return c
}

// decide is a generalCall.
func (s *session) decide(numbers []int, mode lockMode) error {
	c := s.deciding
	c.fill(s.batch, numbers)
	c.burstRows = int4(len(c.bursts))
	s.copy.passTo(&c.callArrays)
	for _, n := range numbers {
		r := s.batch[n]
		c.copyVersion.Valid = c.copyVersion.Valid && s.copy.showsUnblocked(r)
		for i := range r.Items {
			c.maxRequests = append(c.maxRequests, s.copy.limit(r, &r.Items[i]))
		}
	}
	c.decided.expect(len(c.costs))
	if err := s.send(&c.callArrays, c.statement, mode); err != nil {
		return err
	}
	if err := c.decided.complete(); err != nil {
		return err
	}
	s.store.config.Decided(len(numbers))

	rest := c.decided.rows
	for _, n := range numbers {
		r := s.batch[n]
		rows := rest[:len(r.Items)]
		switch rest = rest[len(rows):]; {
		case rows[0].blocked:
			s.outcome.Block(r, s.outcome.At)
		case rows[0].badZone:
			s.fail(n, core.ErrUnknownZone)
			continue
		case rows[0].busy:
			s.skipped(n, func(i int) pgtype.Int8 { return rows[i].locker })
			continue
		default:
			s.readDecision(r, rows)
		}
		s.copy.audit(s.store, r, &s.outcome, c.version)
		s.answer(n)
	}
	return nil
}

// readDecision sets the outcome, and notes what the fast path can do with the request's like.
func (s *session) readDecision(r *core.Request, rows []decidedRow) {
	o := &s.outcome
	o.Admitted, o.Blocked, o.Results = true, false, o.Results[:0]
	for i := range rows {
		row := &rows[i]
		shadow := s.deciding.isShadow(r.Items[i].Policy)
		o.Admitted = o.Admitted && (shadow || !row.verdict.Denies())
		o.Results = append(o.Results, core.Result{
			Verdict: row.verdict, Shadow: shadow, Limit: row.limit.Int64, Remaining: row.remaining.Int64,
			Reset: core.TimeOf(row.resetsAt.Time), Generation: row.generation.Int64, Total: row.total.Int64,
			State: unpack(row.state), BurstState: unpack(row.burstState),
		})
		if r.Op == core.Allow {
			s.setSlow(r.Items[i].Counter, row.spilled.Bool || row.verdict != core.Fits)
		}
	}
	if r.Calendar.Zone != nil {
		s.zones[r.Calendar.Zone] = true
	}
}
