package migrations_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

// A desk is a support session beside a limiter, each with only its own grant,
// on a clock that stands at noon UTC on 1 March 2030.
type desk struct {
	t            testing.TB
	db           *testdb.DB
	clock        *testdb.Clock
	app, support testdb.Role
	lim          *pglimit.Limiter
	conn         *pgx.Conn
	notices      []string
}

var deskTiers = []pglimit.Policy{
	{Name: "standard", Limit: 10, Window: time.Minute, Algorithm: pglimit.Rolling, PerApp: true, Burst: pglimit.Burst{Factor: 2, For: 10 * time.Second}},
	{Name: "bulk", Limit: 5, Window: time.Minute},
	{Name: "events", Limit: 20, Window: time.Minute, Per: pglimit.PerWorkspace},
}

func newDesk(t testing.TB, policies ...pglimit.Policy) *desk {
	t.Helper()
	d := deskAt(t, testdb.New(t))
	d.startLimiter(policies...)
	return d
}

// deskAt returns a desk with no limiter yet, at a database that has the schema.
func deskAt(t testing.TB, db *testdb.DB) *desk {
	t.Helper()
	d := &desk{t: t, db: db, app: db.NewRole(t), support: db.NewRole(t)}
	d.clock = db.FreezeClock(t, time.Date(2030, time.March, 1, 12, 0, 0, 0, time.UTC))
	db.Exec(t, "SELECT pglimit.grant_app($1), pglimit.grant_support($2)", d.app.Name, d.support.Name)
	return d.as(d.support.URL)
}

func (d *desk) startLimiter(policies ...pglimit.Policy) {
	d.t.Helper()
	lim, err := pglimit.New(d.clock.Context(d.t.Context()), testdb.Connect(d.t, d.app.URL), pglimit.Config{Policies: policies, Timeout: 10 * time.Second})
	if err != nil {
		d.t.Fatal(err)
	}
	d.t.Cleanup(func() { lim.Close() })
	d.lim = lim
}

// as returns the desk with a new session.
func (d desk) as(url string) *desk {
	d.t.Helper()
	config, err := pgx.ParseConfig(url)
	if err != nil {
		d.t.Fatal(err)
	}
	config.RuntimeParams["timezone"] = "UTC"
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	config.OnNotice = func(_ *pgconn.PgConn, n *pgconn.Notice) { d.notices = append(d.notices, n.Message) }
	if d.conn, err = pgx.ConnectConfig(d.t.Context(), config); err != nil {
		d.t.Fatal(err)
	}
	d.t.Cleanup(func() { d.conn.Close(context.Background()) })
	return &d
}

// try returns a statement's rows as psql -At prints them.
func (d *desk) try(sql string, args ...any) (string, error) {
	d.notices = nil
	rows, _ := d.conn.Query(d.t.Context(), sql, args...)
	lines, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (string, error) {
		var cells []string
		for _, cell := range row.RawValues() {
			cells = append(cells, string(cell))
		}
		return strings.Join(cells, "|"), nil
	})
	return strings.Join(lines, "\n"), err
}

func (d *desk) run(sql string, args ...any) string {
	d.t.Helper()
	got, err := d.try(sql, args...)
	if err != nil {
		d.t.Fatalf("%s: %v", sql, err)
	}
	return got
}

func (d *desk) shows(want, sql string, args ...any) {
	d.t.Helper()
	if got := d.run(sql, args...); got != want {
		d.t.Errorf("%s %.200q:\n%s\nwant\n%s", sql, args, got, want)
	}
}

// refuses looks for want in the error's message and hint.
func (d *desk) refuses(want, sql string, args ...any) {
	d.t.Helper()
	_, err := d.try(sql, args...)
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); !ok || !strings.Contains(pgErr.Message+" "+pgErr.Hint, want) {
		d.t.Errorf("%s %.200q: got %v, want an error with %q", sql, args, err, want)
	}
}

// said checks the last statement's notices. An empty want means none.
func (d *desk) said(want string) {
	d.t.Helper()
	if got := strings.Join(d.notices, "\n"); !strings.Contains(got, want) || want == "" && got != "" {
		d.t.Errorf("the notices are %q, want %q", got, want)
	}
}

func (d *desk) allow(r pglimit.Request) pglimit.Decision {
	d.t.Helper()
	decision, err := d.lim.Allow(d.t.Context(), r)
	if err != nil || decision.Degraded {
		d.t.Fatalf("Allow(%+v) = %+v, %v", r, decision, err)
	}
	return decision
}

func bulkRequest(key string) pglimit.Request {
	return pglimit.Request{Key: key, Workspace: "acme", Policies: []string{"bulk"}}
}

const listOverrides = `SELECT key, workspace, policy, max_requests, expires_at, reason FROM pglimit.overrides ORDER BY 1, 2, 3, 5`
