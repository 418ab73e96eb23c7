package integration_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/migrations"
)

var (
	invoiceMonths   = flag.Int("invoice.months", 25, "months of 400,000 rows each that BenchmarkInvoice searches")
	invoiceDatabase = flag.String("invoice.database", "", "URL of a scratch database in which BenchmarkInvoice keeps its rows from run to run")
)

// addMonth gives each of $2 workspaces a period for each of its four keys. Months are added
// in turn, so a workspace's rows lie as far apart as they do in real use.
const addMonth = `
	INSERT INTO pglimit.quota_periods (key, meter, workspace, period_start, period_end, max_requests, used, counted)
	SELECT 'key_' || lpad(n::text, 16, '0'), 'monthly/key/quota/2592000/', 'workspace_' || n % $2, start, start + interval '1 month', 1000000, n, n
	FROM generate_series(1, 4 * $2::integer) AS n, LATERAL (SELECT timestamptz '2024-01-01 UTC' + $1::integer * interval '1 month') AS m (start)`

const invoiceQuery = `SELECT period_start, period_end, used, max_requests FROM pglimit.quota_usage WHERE workspace = $1 AND policy = 'monthly'`

// BenchmarkInvoice reads every period of a workspace that it picks at random.
func BenchmarkInvoice(b *testing.B) {
	const workspaces = 100_000
	var pool *pgxpool.Pool
	if *invoiceDatabase == "" {
		_, db := testdb.NewServer(b, map[string]string{"max_wal_size": "8GB"})
		pool = db.Pool
	} else {
		pool = testdb.Connect(b, *invoiceDatabase)
		testdb.Require(b, migrations.Up(b.Context(), pool))
	}
	for month := testdb.Value[int](b, pool, "SELECT count(*) FROM pglimit.quota_periods WHERE workspace = 'workspace_1'") / 4; month < *invoiceMonths; month++ {
		_, err := pool.Exec(b.Context(), addMonth, month, workspaces)
		testdb.Require(b, err)
	}
	_, err := pool.Exec(b.Context(), "ANALYZE pglimit.quota_periods")
	testdb.Require(b, err)

	random := rand.New(rand.NewPCG(1, 2))
	var times []time.Duration
	for b.Loop() {
		began := time.Now()
		// Each is planned afresh, as one typed into psql is.
		tag, err := pool.Exec(b.Context(), invoiceQuery, pgx.QueryExecModeSimpleProtocol, fmt.Sprint("workspace_", random.IntN(workspaces)))
		if err != nil || tag.RowsAffected() != int64(4**invoiceMonths) {
			b.Fatalf("got %d rows and error %v", tag.RowsAffected(), err)
		}
		times = append(times, time.Since(began))
	}
	slices.Sort(times)
	b.ReportMetric(times[len(times)*99/100].Seconds()*1000, "p99-ms")
	size := testdb.Value[float64](b, pool, "SELECT pg_total_relation_size('pglimit.quota_periods')::float8")
	b.ReportMetric(size/float64(4*workspaces**invoiceMonths), "B/row")
}

// The benchmark's figure rests on this: the view reads only the rows that it is asked for.
func TestBillingReadsOnlyOneCustomersRows(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	for month := range 3 {
		db.Exec(t, addMonth, month, 1000)
	}
	db.Exec(t, "ANALYZE pglimit.quota_periods")
	conn := openSession(t, db.URL)
	for _, sql := range []string{
		"SELECT * FROM pglimit.quota_usage WHERE workspace = 'workspace_7' AND policy = 'monthly'",
		"SELECT * FROM pglimit.quota_usage WHERE key = 'key_0000000000000007'",
		"SELECT pglimit.reset_usage(workspace => 'workspace_7'), pglimit.reset_usage('key_0000000000000007')",
	} {
		inTransaction(t, conn, func(tx pgx.Tx) {
			rows, _ := rowsRead(t, tx, sql)
			expectAtMost(t, "rows read by "+sql, rows, 100)
		})
	}
}
