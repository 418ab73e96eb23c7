package pglimit_test

import (
	"cmp"
	"slices"
	"time"

	"pgregory.net/rapid"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/pglimit"
)

// batch mixes every kind of call.
func (s *scenario) batch(t *rapid.T) {
	calls := make([]limiterCall, oneOf(t, "calls", 1, 1, 2, 3, 5, 8, 16))
	for i := range calls {
		switch n := evenly(t, "call", 40); {
		case n == 39:
			calls[i] = limiterCall{kind: resetCall, request: s.drawRequest(t)}
		case n >= 34:
			calls[i] = limiterCall{kind: peekCall, request: s.drawRequest(t)}
		case n >= 28 && len(s.open) > 0:
			calls[i] = s.drawEnding(t)
		default:
			calls[i] = s.spending(s.drawRequest(t), n >= 12)
		}
	}
	s.sendAndKeepRenewed(t, calls)
}

func (s *scenario) sendAndKeepRenewed(t *rapid.T, calls []limiterCall) {
	s.send(t, calls...)
	for _, call := range calls {
		if call.kind == renewCall {
			s.open = append(s.open, call.of)
		}
	}
}

// endReservations ends several in one batch, and then looks at what that has left.
func (s *scenario) endReservations(t *rapid.T) {
	if len(s.open) == 0 {
		s.batch(t)
		return
	}
	var endings, peeks []limiterCall
	for range min(oneOf(t, "endings", 1, 1, 2, 4, 8), len(s.open)) {
		call := s.drawEnding(t)
		endings, peeks = append(endings, call), append(peeks, limiterCall{kind: peekCall, request: call.of.request})
	}
	s.sendAndKeepRenewed(t, endings)
	s.send(t, peeks...)
}

// waitOut is a lone client that runs into a limit, and waits as it is told to.
func (s *scenario) waitOut(t *rapid.T) {
	r, reserve := s.drawRequest(t), rapid.Bool().Draw(t, "reserve")
	calls := make([]limiterCall, 8)
	for i := range calls {
		calls[i] = s.spending(r, reserve)
	}
	s.send(t, calls...)
	last := s.send(t, s.spending(r, reserve))
	d, denied := last.Decision, s.clock.Now()
	if d.Allowed || d.NeverFits || d.Blocked || d.ResetAfter > longestTestedWait || last.cached && s.mayBeStale() {
		return
	}
	s.setClock(t, denied.Add(oneOf(t, "wait", d.RetryAfter, d.ResetAfter)))
	for _, p := range s.rules.policiesOf(r) {
		if p.Algorithm == pglimit.Concurrent || s.rules.limit(p, r, denied) != s.rules.limit(p, r, s.clock.Now()) {
			return
		}
	}
	if !s.send(t, s.spending(r, reserve)).Decision.Allowed {
		t.Fatal("broken promise: a lone client waited as it was told to, and is denied")
	}
}

// steadyRun sends a request in nearly every slot. The first one of a rolling
// policy lasts two windows, which fills all slots and drops old ones twice.
func (s *scenario) steadyRun(t *rapid.T) {
	p, r, ticks := s.drawPolicy(t), s.drawRequest(t), 10
	if p.Algorithm == pglimit.Rolling && !s.ranLong {
		ticks, s.ranLong = 125, true
	}
	r.Workspace, r.Costs, r.Limits = cmp.Or(r.Workspace, "w2"), nil, map[string]int{}
	r.Policies = oneOf(t, "beside the run's policy", []string{p.Name}, []string{p.Name}, append([]string{p.Name}, r.Policies...))
	for _, name := range s.names {
		r.Limits[name] = oneOf(t, "plan", 1000, 100, 80)
	}
	pace := slotOf(p.Window) + oneOf(t, "pace", 0, 0, -time.Microsecond, time.Microsecond, slotOf(p.Window)/3)
	costs := oneOf(t, "costs", []int{1}, []int{1, 2}, []int{1, 1, 3, 1, 2, 1, 1})
	reserve := rapid.Bool().Draw(t, "reserve")
	for tick := range ticks {
		s.setClock(t, s.clock.Now().Add(pace))
		r.Cost = costs[tick%len(costs)]
		calls := []limiterCall{s.spending(r, reserve)}
		if tick%8 == 7 { // The wait for a large cost ends deep among the slots.
			large := limiterCall{kind: peekCall, request: r}
			large.request.Cost = r.Limits[p.Name] - tick%60
			calls = append(calls, large)
		}
		if reserve && tick%8 == 3 && len(s.open) > 0 {
			calls = append(calls, s.drawEnding(t))
		}
		s.sendAndKeepRenewed(t, calls)
	}
	s.sent = append(s.sent, r)
}

func (s *scenario) deleteOverride(t *rapid.T, id core.OverrideID) {
	s.exec(t, "DELETE FROM pglimit.overrides WHERE (key = $1 OR workspace = $2 OR plan = $3) AND policy = $4 AND (expires_at IS NOT NULL) = $5",
		id.Key, id.Workspace, id.Plan, id.Policy, id.Temporary)
	s.forget(id)
}

func (s *scenario) forget(id core.OverrideID) {
	delete(s.rules.overrides, id)
	s.model.store.Overrides.Apply(core.Override{OverrideID: id, Deleted: true})
	s.outdate()
}

func (s *scenario) clearOverride(t *rapid.T) { s.deleteOverride(t, s.drawOverrideID(t)) }

func (s *scenario) setOverride(t *rapid.T) { s.putOverride(t, s.drawOverrideID(t)) }

func (s *scenario) putOverride(t *rapid.T, id core.OverrideID) {
	p := s.rules.policies[id.Policy]
	o := override{limit: drawLimit(t, p), atLeast: id.Plan == "" && oneIn(t, "at least", 3)}
	var expires *time.Time
	if id.Temporary {
		o.expires = s.clock.Now().Add(oneOf(t, "lasts", time.Microsecond, p.Window/4, p.Window/2, p.Window, 3*p.Window))
		expires = &o.expires
	}
	s.deleteOverride(t, id)
	s.exec(t, `INSERT INTO pglimit.overrides (key, workspace, plan, policy, max_requests, at_least, expires_at)
		VALUES (nullif($1, ''), nullif($2, ''), nullif($3, ''), $4, $5, $6, $7)`, id.Key, id.Workspace, id.Plan, id.Policy, o.limit, o.atLeast, expires)
	s.remember(id, o)
	s.batch(t)
}

func (s *scenario) remember(id core.OverrideID, o override) {
	s.rules.overrides[id] = o
	s.model.store.Overrides.Apply(core.Override{OverrideID: id, Limit: int64(o.limit), AtLeast: o.atLeast, ExpiresAt: core.TimeOf(o.expires)})
	s.outdate()
}

// block stops a key or a workspace for a few batches, during which the block may expire.
func (s *scenario) block(t *rapid.T) {
	id, o := core.OverrideID{Key: oneOf(t, "key", s.keys...), Temporary: rapid.Bool().Draw(t, "temporary")}, override{}
	if oneIn(t, "workspace", 3) {
		id.Key, id.Workspace = "", "w1"
	}
	var expires *time.Time
	if id.Temporary {
		o.expires = s.clock.Now().Add(oneOf(t, "lasts", time.Microsecond, time.Second, time.Hour))
		expires = &o.expires
	}
	s.exec(t, "INSERT INTO pglimit.blocks (key, workspace, expires_at) VALUES (nullif($1, ''), nullif($2, ''), $3)", id.Key, id.Workspace, expires)
	s.remember(id, o)
	for range 3 {
		s.batch(t)
		s.moveClock(t)
	}
	s.exec(t, "DELETE FROM pglimit.blocks")
	s.forget(id)
}

// suspend leaves policies enforced for most of the time.
func (s *scenario) suspend(t *rapid.T) {
	name := s.drawPolicy(t).Name
	for range oneOf(t, "switches", 2, 2, 2, 1) {
		suspended := !s.rules.suspended[name]
		s.exec(t, "UPDATE pglimit.policies SET suspended = $2 WHERE name = $1", name, suspended)
		s.rules.suspended[name] = suspended
		s.model.limiter.SetSuspended(name, suspended)
		s.outdate()
		s.batch(t)
	}
}

// resetUsage clears a key or the workspace w1, whose keys never name another, under one policy or all.
func (s *scenario) resetUsage(t *rapid.T) {
	key, workspace, policy := oneOf(t, "key", s.keys...), "", oneOf(t, "policy", "", s.drawPolicy(t).Name)
	if oneIn(t, "workspace", 2) {
		key, workspace = "", "w1"
	}
	s.exec(t, "SELECT pglimit.reset_usage(nullif($1, ''), nullif($2, ''), nullif($3, ''))", key, policy, workspace)
	s.eachCounter(func(p pglimit.Policy, r pglimit.Request) {
		if policy != "" && policy != p.Name || r.Workspace != workspace && (r.Key != key || p.Per == pglimit.PerWorkspace) {
			return
		}
		reset, err := s.model.limiter.Resolve(core.Reset, r)
		must(t, err)
		s.ledger.clear(accountOf(p, r))
		if burst, ok := reset.BurstOf(&reset.Items[0]); ok && workspace != "" {
			reset.Items = append(reset.Items, core.Item{Counter: burst})
			s.ledger.clear(burstAccountOf(p, r))
		}
		s.model.store.Do(reset, new(core.Outcome))
	})
	s.outdate()
	s.raiseFloor() // It leaves expired counters alone, where the model clears them too.
	if oneIn(t, "sweep first", 3) {
		s.sweep(t)
	} else {
		s.batch(t)
	}
}

// eachCounter visits a request for each counter that the scenario can have, some more than once.
func (s *scenario) eachCounter(visit func(pglimit.Policy, pglimit.Request)) {
	for _, name := range s.names {
		for _, key := range s.keys {
			for _, app := range scenarioApps {
				visit(s.rules.policies[name], pglimit.Request{Key: key, Workspace: cmp.Or(workspaceOf[key], "w2"), App: app, Policies: []string{name}})
			}
		}
	}
}

func (s *scenario) raiseFloor() { s.floor = s.clock.Now() }

// sweep is nothing to the model, because no decision depends on it.
func (s *scenario) sweep(t *rapid.T) {
	t.Log("sweep")
	must(t, s.limiter.Sweep(t.Context()))
	s.raiseFloor()
	s.batch(t)
}

// deploy changes one part of a policy, under a key override that may outlive its
// use. A new limiter is slow to start, so a scenario has one deploy at most.
func (s *scenario) deploy(t *rapid.T) {
	if s.deployed {
		s.batch(t)
		return
	}
	s.deployed = true
	before := s.drawPolicy(t)
	p := before
	if p.Per == pglimit.PerKey {
		s.putOverride(t, core.OverrideID{Key: "w1", Policy: p.Name})
	}
	switch oneOf(t, "change", "limit", "limit", "window", "algorithm", "algorithm", "scope", "scope", "app", "shadow") {
	case "limit":
		if p.Limit = drawLimit(t, p); p.Limit == 0 {
			p.Capacity = 0
		}
	case "window":
		if p.Algorithm == pglimit.Quota {
			p = withPeriod(p, p.Period%pglimit.Month+1)
			break
		}
		p.Window = (p.Window / 2).Round(time.Second)
		p.Burst.For = min(p.Burst.For, p.Window)
	case "algorithm":
		p = drawAlgorithm(t, p)
	case "scope":
		p.Per, p.Burst = pglimit.PerWorkspace-p.Per, pglimit.Burst{}
	case "app":
		p.PerApp = !p.PerApp
	case "shadow":
		p.Shadow = !p.Shadow
	}
	if p.Window != before.Window || p.Algorithm != before.Algorithm || p.Per != before.Per || p.PerApp != before.PerApp || p.Burst != before.Burst {
		s.reshaped = p.Name
	}
	s.rules.policies[p.Name] = p
	s.sent = slices.DeleteFunc(s.sent, func(r pglimit.Request) bool {
		return r.Workspace == "" || p.Algorithm == pglimit.Concurrent && r.Limits[p.Name] > 1000
	})
	s.open = nil // Their process has gone.
	s.limiter.Close()
	s.startLimiters(t)
	s.batch(t)
}

// changeSnapshot opens an old snapshot, closes it, or lets a younger one take its place. The
// model knows nothing of it.
func (s *scenario) changeSnapshot(t *rapid.T) {
	if !s.snapshots {
		s.batch(t)
		return
	}
	switch change := oneOf(t, "snapshot", "stays", "stays", "is replaced", "closes"); {
	case !s.oldSnapshot || change == "is replaced":
		s.exec(t, "SELECT setval('pglimit.horizon', pg_current_xact_id()::xid::text::bigint)")
		s.oldSnapshot = true
	case change == "closes":
		s.exec(t, "SELECT setval('pglimit.horizon', 0)")
		s.oldSnapshot = false
	}
	if s.oldSnapshot { // The rows have taken nearly all of the updates that they may.
		s.exec(t, "UPDATE pglimit.counters SET revision = $1 WHERE revision < $1", oneOf(t, "revision", 100, 99, 97))
	}
	s.batch(t)
	s.batch(t)

	var spilled, movedBack int
	must(t, s.db.Pool.QueryRow(t.Context(), `
		SELECT count(*) FILTER (WHERE pglimit.is_spilled(c.revision)), count(*) FILTER (WHERE pglimit.is_in_place(c.revision))
		FROM pglimit.counters c
		WHERE (c.key, c.meter) IN (SELECT key, meter FROM pglimit.counter_versions)`).Scan(&spilled, &movedBack))
	s.seen["spilled"] += spilled
	s.seen["moved back"] += movedBack
}
