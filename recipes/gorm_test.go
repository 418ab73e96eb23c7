package recipes

import (
	"errors"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/migrations"
	"github.com/pglimit/pglimit/pglimit"
)

type document struct{ ID int }

func TestBesideGORM(t *testing.T) {
	ctx, databaseURL, config := t.Context(), testdb.Empty(t).URL, perMinute(2)

	pool, err := pgxpool.New(ctx, databaseURL)
	if err != nil {
		panic(err)
	}
	defer pool.Close()
	if err := migrations.Up(ctx, pool); err != nil {
		panic(err)
	}
	lim, err := pglimit.New(ctx, pool, config)
	if err != nil {
		panic(err)
	}
	defer lim.Close()

	sqlDB := stdlib.OpenDBFromPool(pool)
	defer sqlDB.Close()
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: sqlDB}))
	testdb.Require(t, err)
	testdb.Require(t, db.AutoMigrate(&document{}))

	// The first transaction rolls back, and its request stays counted.
	errRollback, errDenied := errors.New("rolled back"), errors.New("denied")
	for i, want := range []error{errRollback, nil, errDenied} {
		err := db.Transaction(func(tx *gorm.DB) error {
			d, err := lim.Allow(ctx, pglimit.Request{Key: "key_1"})
			testdb.Require(t, err)
			if d.Degraded {
				t.Error("the database did not decide")
			}
			if !d.Allowed {
				return errDenied
			}
			testdb.Require(t, tx.Create(&document{}).Error)
			if i == 0 {
				return errRollback
			}
			return nil
		})
		if !errors.Is(err, want) {
			t.Errorf("request %d: got %v, want %v", i, err, want)
		}
	}
	var documents int
	testdb.Require(t, sqlDB.QueryRowContext(ctx, "SELECT count(*) FROM documents").Scan(&documents))
	if documents != 1 {
		t.Errorf("there are %d documents, want 1", documents)
	}
}
