package integration_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unicode"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func oneOf[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

func randomRequest(rng *rand.Rand, policies []pglimit.Policy) pglimit.Request {
	r := pglimit.Request{
		Key: oneOf(rng, "a", "b", " c", "acme"), Workspace: oneOf(rng, "acme", "acme", "Zeta"), App: oneOf(rng, "", "", "mail/\n"),
		Plan: oneOf(rng, "", "pro"), Cost: oneOf(rng, 0, 1, 2, 3, 3, 9), Zone: oneOf(rng, "", "utc", "Europe/Berlin"),
		Anchor: oneOf(rng, time.Time{}, time.Date(2030, time.January, 31, 9, 0, 0, 0, time.UTC)),
	}
	for range oneOf(rng, 0, 1, 1, 1, 2, 2, 4) {
		p := oneOf(rng, policies...)
		r.Policies = append(r.Policies, oneOf(rng, p.Name, p.Name, p.Name, "write"))
	}
	if len(r.Policies) > 0 && rng.IntN(5) == 0 {
		r.Costs = map[string]int{r.Policies[0]: rng.IntN(3)}
	}
	if rng.IntN(8) == 0 {
		r.Limits = map[string]int{oneOf(rng, policies...).Name: rng.IntN(12), "retired": 1}
	}
	return r
}

// Two databases get the same requests at the same times, one from Go and one from SQL.
func TestSQLDecidesAndLogsAsGoDoes(t *testing.T) {
	t.Parallel()
	config := pglimit.Config{Policies: sqlPolicies(6), Namespace: "billing"}
	inGo, inSQL := openSQLSite(t, config), openSQLSite(t, config)
	edits := map[int]string{
		60:  `INSERT INTO pglimit.overrides (plan, policy, max_requests) SELECT 'pro', name, 9 FROM pglimit.policies`,
		120: `SELECT pglimit.set_limit('a', 4, 'billing.write'), pglimit.set_limit(workspace => 'Zeta', max_requests => 20, policy => 'billing.monthly')`,
		180: `UPDATE pglimit.policies SET suspended = name IN ('billing.rolling', 'billing.daily')`,
		240: `INSERT INTO pglimit.blocks (key) VALUES ('b')`,
		300: `DELETE FROM pglimit.blocks; UPDATE pglimit.policies SET suspended = false`,
		360: `SELECT pglimit.reset_usage(workspace => 'acme')`,
	}
	rng, seen := rand.New(rand.NewPCG(16, 2)), map[string]bool{}
	for step := range 600 {
		pause := oneOf(rng, 0, 0, 0, 0, 0, 0, 300*time.Millisecond, 2*time.Second)
		if step%70 == 69 {
			pause = oneOf(rng, time.Minute, 13*time.Hour, 80*time.Hour)
		}
		for _, s := range []*sqlSite{inGo, inSQL} {
			if edit, ok := edits[step]; ok {
				s.db.Exec(t, edit)
				pause = time.Second // A remembered denial outlives an edit.
			}
			s.clock.Advance(pause)
		}

		r, function, decide := randomRequest(rng, config.Policies), "allow", inGo.lim.Allow
		if rng.IntN(6) == 0 {
			function, decide = "peek", inGo.lim.Peek
		}
		want, err := decide(t.Context(), r)
		want.ResetAfter = 0
		if got := inSQL.ask(inSQL.pool, function, r); err != nil || got != want {
			t.Fatalf("step %d, %s(%+v):\n got %+v\nwant %+v, %v", step, function, r, got, want, err)
		}
		seen[fmt.Sprint(want.Policy, want.Allowed)] = true
		for name, is := range map[string]bool{"burst": want.Burst, "never": want.NeverFits, "blocked": want.Blocked, "shadow": want.ShadowDenied != ""} {
			seen[name] = seen[name] || is
		}
	}

	kinds := []string{"burst", "never", "blocked", "shadow"}
	for _, p := range config.Policies[:len(config.Policies)-1] {
		kinds = append(kinds, fmt.Sprint(p.Name, true), fmt.Sprint(p.Name, false))
	}
	if missed := slices.DeleteFunc(kinds, func(kind string) bool { return seen[kind] }); len(missed) > 0 {
		t.Errorf("the sequence has no decision of these kinds: %v", missed)
	}
	inGo.lim.Close() // which writes its denials
	if got, want := inSQL.denialLog(), inGo.denialLog(); got != want {
		t.Errorf("the denial log is\n%s\nwant\n%s", got, want)
	}
}

func TestSQLAndGoRacingOnOneKeyAdmitExactlyTheLimit(t *testing.T) {
	t.Parallel()
	const limit, sessions, callsEach = 150, 4, 100
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(limit)})
	s.db.Exec(t, `CREATE TABLE served (key text, allowed boolean); GRANT INSERT ON served TO `+s.role.Name)

	for _, policies := range []string{"default", "rolling", "bucket", "login", "monthly", "write", "weekly,shared,default"} {
		key, want := "key "+policies, limit
		if policies == "write" {
			want = 2 * limit
		}
		script := filepath.Join(t.TempDir(), "race.sql")
		if err := os.WriteFile(script, fmt.Appendf(nil,
			"INSERT INTO served SELECT '%s', allowed FROM pglimit.allow('%[1]s', '{%s}', workspace => '%[1]s');\n", key, policies), 0o600); err != nil {
			t.Fatal(err)
		}
		count := func(condition string) int {
			return testdb.Value[int](t, s.db.Pool, `SELECT count(*) FROM served WHERE key = $1 AND `+condition, key)
		}

		// Go names the policies in the opposite order, and begins once pgbench has.
		r := pglimit.Request{Key: key, Workspace: key, Policies: strings.Split(policies, ",")}
		slices.Reverse(r.Policies)
		var inGo atomic.Int64
		var callers sync.WaitGroup
		callers.Go(func() {
			pgbench := exec.CommandContext(t.Context(), testdb.Program(t, "pgbench"),
				"-n", "-c", fmt.Sprint(sessions), "-t", fmt.Sprint(callsEach), "-f", script, s.role.URL)
			pgbench.Env = append(os.Environ(), "PGOPTIONS=-c lock_timeout=1min")
			if out, err := pgbench.CombinedOutput(); err != nil {
				t.Errorf("pgbench: %v\n%s", err, out)
			}
		})
		awaitCondition(t, 30*time.Second, "pgbench has begun", func() bool { return count("true") > 0 || t.Failed() })
		for range sessions {
			callers.Go(func() {
				for range callsEach {
					if d, err := s.lim.Allow(t.Context(), r); err != nil || d.Degraded {
						t.Errorf("Allow(%+v) = %+v, %v", r, d, err)
					} else if d.Allowed {
						inGo.Add(1)
					}
				}
			})
		}
		callers.Wait()

		inSQL := count("allowed")
		t.Logf("%s: Go admitted %d, and pgbench %d", policies, inGo.Load(), inSQL)
		if got := inSQL + int(inGo.Load()); got != want || count("true") != sessions*callsEach {
			t.Errorf("%s: %d are admitted, want %d; pgbench made %d calls", policies, got, want, count("true"))
		}
	}
	expectValue(t, s.db, fmt.Sprint(2*limit), `SELECT sum(used)::text FROM pglimit.quota_usage`)
}

func TestSQLNamesKeysAsGoDoes(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(5)})
	for _, name := range []string{
		"a", "A", "a b", " a", "a\u00a0", "a\u200bb", "a\tb", " ", "clé", `'"\,{}`, strings.Repeat("é", 128), strings.Repeat("é", 128) + "x",
	} {
		r := pglimit.Request{Key: name, Workspace: name, App: name, Policies: []string{"rolling", "shared"}}
		s.allowInGo(r)
		for _, policy := range r.Policies {
			r.Policies = []string{policy}
			if d := s.allow(r); d.Remaining != 3 {
				t.Errorf("%q has %d left under %s after one request from each side, want 3", name, d.Remaining, policy)
			}
		}
	}

	var inside, atAnEnd []rune
	for r := rune(1); r <= unicode.MaxRune; r++ {
		if unicode.In(r, unicode.Cc, unicode.Cf) {
			inside = append(inside, r)
		}
		if unicode.In(r, unicode.Cc, unicode.Cf, unicode.White_Space) {
			atAnEnd = append(atAnEnd, r)
		}
	}
	const hashed = `
		SELECT array_agg(n ORDER BY n)
		FROM (SELECT generate_series(1, 55295) UNION ALL SELECT generate_series(57344, 131071) UNION ALL SELECT generate_series(917504, 918000)) AS s (n)
		WHERE length(pglimit.counted_name(format($1, chr(n)))) = 64`
	for form, want := range map[string][]rune{"a%sb": inside, "a%s": atAnEnd} {
		if got := testdb.Value[[]rune](t, s.db.Pool, hashed, form); !slices.Equal(got, want) {
			t.Errorf("%s is hashed with %U, want %U", form, got, want)
		}
	}
}

func TestSQLRefusesBadInputAndSpendsNothing(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: append(sqlPolicies(5),
		pglimit.Policy{Name: "exports", Algorithm: pglimit.Concurrent, Limit: 3, Window: time.Minute})})
	for arguments, want := range map[string]string{
		`'a', '{default,wirte}'`:                  `there is no policy "wirte"`,
		`'a', '{default,NULL}'`:                   "there is no policy NULL",
		`'a', namespace => 'billing'`:             `there is no policy "billing.default"`,
		`'a', '{default,exports}'`:                "limits work in progress",
		`''`:                                      "key is empty",
		`NULL, '{shared,default}', 'acme'`:        "key is empty",
		`'a', '{default,shared}'`:                 "workspace is empty",
		`'a', cost => -1`:                         "cost is -1",
		`'a', costs => '{"default": -1}'`:         `costs has -1 for "default"`,
		`'a', costs => '{"default": 1.5}'`:        "must be a whole number",
		`'a', costs => '{"write": 1}'`:            "not among policies",
		`'a', costs => '[1]'`:                     "must be an object",
		`'a', limits => '{"default": "5"}'`:       `limits has "5" for "default"`,
		`'a', limits => '{"default": 1e16}'`:      "must be a whole number",
		`'a', '{daily}', zone => 'CET'`:           `zone is "CET"`,
		`'a', '{daily}', zone => 'Europe/Berln'`:  `zone is "Europe/Berln"`,
		`'a', '{daily}', zone => 'Europe/Rome+2'`: `zone is "Europe/Rome+2"`,
		`'a', '{daily}', anchor => 'infinity'`:    "must be from 1971 to 2199",
	} {
		s.refuses(s.pool, "pglimit.allow("+arguments+")", "22023", want)
		s.refuses(s.pool, "pglimit.peek("+arguments+")", "22023", want)
	}
	expectValue(t, s.db, "0", `SELECT count(*)::text FROM pglimit.counters`)

	for sql, want := range map[string]string{
		`SELECT (pglimit.allow('a')).*`:                                   "true 4 false",
		`SELECT * FROM pglimit.allow('b', cost => 0)`:                     "true 5 false",
		`SELECT * FROM pglimit.allow('c', cost => 9223372036854775807)`:   "false 5 true",
		`SELECT * FROM pglimit.allow(NULL, '{shared}', workspace => 'w')`: "true 4 false",
	} {
		if got := testdb.Value[string](t, s.pool, `SELECT allowed || ' ' || remaining || ' ' || never_fits FROM (`+sql+`) AS d`); got != want {
			t.Errorf("%s gives %q, want %q", sql, got, want)
		}
	}
}

func TestSQLCountsAFloodOfKeysTogether(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(5)})
	tx := s.begin(`SELECT FROM generate_series(1, 1100) AS n, pglimit.allow('key' || n, cost => 6)`)
	s.end(tx.Commit)

	// The session's plans were made for an empty log, and must still read only their own row of it.
	const rowsRead = `SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relid = 'pglimit.denials'::regclass`
	tx, err := tx.Conn().Begin(t.Context())
	testdb.Require(t, err)
	before := testdb.Value[int](t, tx, rowsRead)
	_, err = tx.Exec(t.Context(), `SET CONSTRAINTS ALL IMMEDIATE; SELECT pglimit.allow('key999', cost => 6), pglimit.allow('quiet')`)
	testdb.Require(t, err)
	if read := testdb.Value[int](t, tx, rowsRead) - before; read > 4 {
		t.Errorf("two calls read %d rows of the log", read)
	}
	s.end(tx.Commit)
	expectValue(t, s.db, "1001 100 2", `
		SELECT concat_ws(' ', count(*), sum(denied) FILTER (WHERE key = '(others)'), sum(denied) FILTER (WHERE key = 'key999')) FROM pglimit.denials`)
	expectValue(t, s.db, "0", `SELECT count(*)::text FROM pglimit.pending_denials`)
}

func TestSQLTakesTheFastPathUnderOnePolicy(t *testing.T) {
	t.Parallel()
	s := openSQLSite(t, pglimit.Config{Policies: sqlPolicies(5)})
	s.allow(inAcme("a", "monthly")) // which opens the period
	tx := holdTransaction(t, s.db.AdminURL, `SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET track_functions = pl`)
	for _, policy := range []string{"default", "rolling", "bucket", "monthly"} {
		s.ask(tx, "allow", inAcme("a", policy))
	}
	const called = `SELECT string_agg(funcname, ' ' ORDER BY funcname) FROM pg_stat_xact_user_functions WHERE funcname LIKE '%v2'`
	if got, want := testdb.Value[string](t, tx, called), "spend_fixed_v2 spend_quota_v2 spend_rolling_v2 spend_token_bucket_v2"; got != want {
		t.Errorf("the calls were %q, want %q", got, want)
	}
}
