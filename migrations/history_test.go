package migrations_test

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/migrations"
)

// newService returns a role that has a schema of its own, and so would keep a version table of its own.
func newService(t *testing.T, db *testdb.DB) (testdb.Role, *pgxpool.Pool) {
	t.Helper()
	role := db.NewRole(t)
	db.ExecAsAdmin(t, "GRANT CREATE ON DATABASE "+db.Name+" TO "+role.Name+"; CREATE SCHEMA AUTHORIZATION "+role.Name)
	return role, testdb.Connect(t, role.URL)
}

func expectCurrentSchema(t *testing.T, db *testdb.DB) {
	t.Helper()
	expectSame(t, describe(t, testdb.New(t), inSchema, nothing), describe(t, db, inSchema, nothing))
}

func TestTwoServicesStartAtOnce(t *testing.T) {
	t.Parallel()
	db := testdb.Empty(t)
	var services errgroup.Group
	for range 2 {
		_, pool := newService(t, db)
		for range 2 {
			services.Go(func() error { return migrations.Up(t.Context(), pool) })
		}
	}
	if err := services.Wait(); err != nil {
		t.Fatal(err)
	}
	if got := testdb.Value[int](t, db.Pool, "SELECT count(*) FROM pg_class WHERE relname = 'pglimit_goose_version'"); got != 1 {
		t.Errorf("there are %d version tables, want the owner's alone", got)
	}
}

func TestOnlyTheOwningServiceUpgrades(t *testing.T) {
	t.Parallel()
	db := released(t)
	role, second := newService(t, db)
	db.Exec(t, "SELECT pglimit.grant_app($1)", role.Name)
	expectUpToFail(t, second, "belongs to the role "+db.Owner+": migrate as that role")

	up(t, db.Pool)
	up(t, second)
	d := &desk{t: t, app: role, clock: db.FreezeClock(t, time.Now())}
	d.startLimiter(deskTiers...)
	d.admits(bulkRequest("a"), 4)
}

func TestServicesThatShareTheOwnersRightsKeepTwoHistoriesInStep(t *testing.T) {
	t.Parallel()
	db := released(t)
	role, second := newService(t, db)
	db.ExecAsAdmin(t, "GRANT "+db.Owner+" TO "+role.Name+"; ALTER ROLE "+role.Name+" SET search_path = "+role.Name)

	up(t, second)
	up(t, db.Pool)
	expectEachFileAppliedOnce(t, db)
	expectCurrentSchema(t, db)
}

func TestUpRebuildsALostHistory(t *testing.T) {
	t.Parallel()
	for name, db := range map[string]*testdb.DB{"current": testdb.New(t), "released": released(t)} {
		t.Run(name, func(t *testing.T) {
			db.Exec(t, "SELECT pglimit.idempotency_claim_v1(sha256('a'), 'b', '1h', '24h')")
			db.ExecAsAdmin(t, "DROP SCHEMA public CASCADE; CREATE SCHEMA public AUTHORIZATION "+db.Owner)
			up(t, db.Pool)
			expectEachFileAppliedOnce(t, db)
			expectCurrentSchema(t, db)
			if testdb.Value[int](t, db.Pool, "SELECT count(*) FROM pglimit.idempotency_keys") != 1 {
				t.Error("the data is gone")
			}
			if _, err := newProvider(t, db.URL).DownTo(t.Context(), 0); err != nil {
				t.Errorf("goose cannot use the rebuilt history: %v", err)
			}
		})
	}
}

func TestUpWithNowhereToKeepItsHistory(t *testing.T) {
	t.Parallel()
	current, old := testdb.New(t), released(t)
	current.ExecAsAdmin(t, "DROP SCHEMA public CASCADE")
	up(t, current.Pool)

	old.ExecAsAdmin(t, "DROP SCHEMA public CASCADE")
	expectUpToFail(t, old.Pool, "run CREATE SCHEMA public")
	old.Exec(t, "CREATE SCHEMA public")
	up(t, old.Pool)
	expectCurrentSchema(t, old)
}

func TestUpCatchesUpASchemaThatIsOlderThanItsHistory(t *testing.T) {
	t.Parallel()
	db := released(t)
	for _, source := range newProvider(t, db.URL).ListSources() {
		db.Exec(t, "INSERT INTO pglimit_goose_version (version_id, is_applied) SELECT $1::bigint, true WHERE $1 > $2::bigint", source.Version, firstRelease)
	}
	up(t, db.Pool)
	expectEachFileAppliedOnce(t, db)
	expectCurrentSchema(t, db)
}

func TestUpSaysWhatToDoWithAnIncompleteSchema(t *testing.T) {
	t.Parallel()
	for _, db := range []*testdb.DB{testdb.New(t), testdb.Empty(t)} {
		db.Exec(t, "DROP SCHEMA IF EXISTS pglimit CASCADE; CREATE SCHEMA pglimit")
		expectUpToFail(t, db.Pool, "run DROP SCHEMA pglimit CASCADE")
		db.Exec(t, "DROP SCHEMA pglimit CASCADE")
		up(t, db.Pool)
		expectCurrentSchema(t, db)
	}
}
