package idempotency_test

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/testdb"
)

func TestAnUploadsTemporaryFilesAreRemoved(t *testing.T) {
	t.Parallel()
	a := newApp(t, idempotency.Config{})
	var path string
	parse := func(_ http.ResponseWriter, r *http.Request) {
		testdb.Require(t, r.ParseMultipartForm(1))
		file, _, err := r.FormFile("file")
		testdb.Require(t, err)
		defer file.Close()
		if onDisk, ok := file.(*os.File); ok {
			path = onDisk.Name()
		}
		if r.Header.Get("Idempotency-Key") == "panic" {
			panic("boom")
		}
	}
	parseInTx := a.InTx(func(w http.ResponseWriter, r *http.Request, _ pgx.Tx) { parse(w, r) })
	for _, c := range []struct {
		h         http.Handler
		key, want string
	}{
		{parseInTx, "", "200"},
		{parseInTx, "tx", "200"},
		{parseInTx, "panic", "panic: boom"},
		{a.AtMostOnce(http.HandlerFunc(parse)), "once", "200"},
		{a.AtMostOnce(http.HandlerFunc(parse)), "panic", "panic: boom"},
		{a.AtMostOnce(parseInTx), "two layers", "200"},
	} {
		path = ""
		serve(c.h, upload(t, c.key, form, "one")).want(t, c.want)
		if _, err := os.Stat(path); path == "" || !errors.Is(err, os.ErrNotExist) {
			t.Errorf("key %q: the file %q: %v", c.key, path, err)
		}
	}
}

func TestAHandlerCanMoveItsDeadlines(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		server := httptest.NewUnstartedServer(protect(newApp(t, idempotency.Config{}), func(w http.ResponseWriter, r *http.Request, id int) {
			control, later := http.NewResponseController(w), time.Now().Add(time.Minute)
			if err := errors.Join(control.SetWriteDeadline(later), control.SetReadDeadline(later), control.EnableFullDuplex()); err != nil {
				t.Error(err)
			}
			if _, _, err := control.Hijack(); !errors.Is(err, http.ErrNotSupported) {
				t.Errorf("Hijack: %v", err)
			}
			time.Sleep(100 * time.Millisecond)
			created(w, r, id)
		}))
		server.Config.WriteTimeout = 50 * time.Millisecond
		server.Start()
		defer server.Close()
		r := call{key: "k", uri: server.URL + "/documents"}.request(t.Context())
		r.RequestURI = ""
		res, err := server.Client().Do(r)
		testdb.Require(t, err)
		defer res.Body.Close()
		if body, err := io.ReadAll(res.Body); string(body) != `{"id":1}` || err != nil {
			t.Errorf("%s %q, %v", res.Status, body, err)
		}
	})
}

func TestAResponseThatIsPassedOnCanBeFlushed(t *testing.T) {
	t.Parallel()
	a := newApp(t, idempotency.Config{MaxResponseBytes: 5})
	for body, want := range map[string]bool{"short": false, "too long": true} {
		res := call{key: body}.to(atMostOnce(a, func(w http.ResponseWriter, _ *http.Request, _ int) {
			_, _ = io.WriteString(w, body)
			testdb.Require(t, http.NewResponseController(w).Flush())
		}))
		if res.Flushed != want {
			t.Errorf("%q: flushed is %v", body, res.Flushed)
		}
	}
}

func TestSafeMethodsNeedNoKeyAndIgnoreOne(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		h := protect(newApp(t, idempotency.Config{Required: true}), created)
		for _, method := range []string{"QUERY", "PROPFIND", "REPORT", "SEARCH"} {
			for _, key := range []string{"", "k", "k"} {
				call{method: method, key: key}.to(h).want(t, "201")
			}
		}
	})
}

func TestAMisusedTransactionIsTheHandlersFault(t *testing.T) {
	t.Parallel()
	db := newDB(t)
	db.Exec(t, `CREATE TABLE checked (n int);
		CREATE FUNCTION divide() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM 1 / NEW.n; RETURN NULL; END';
		CREATE CONSTRAINT TRIGGER divide AFTER INSERT ON checked INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION divide()`)
	ctx := t.Context()
	for name, c := range map[string]struct {
		misuse func(pgx.Tx)
		logged string
	}{
		"rows":     {func(tx pgx.Tx) { _, _ = tx.Query(ctx, "TABLE documents") }, "results open"},
		"row":      {func(tx pgx.Tx) { tx.QueryRow(ctx, "TABLE documents") }, "results open"},
		"batch":    {func(tx pgx.Tx) { tx.SendBatch(ctx, &pgx.Batch{QueuedQueries: []*pgx.QueuedQuery{{SQL: "SELECT 1"}}}) }, "results open"},
		"ROLLBACK": {func(tx pgx.Tx) { _, _ = tx.Exec(ctx, "ROLLBACK") }, "ROLLBACK itself"},
		"trigger":  {func(tx pgx.Tx) { _, _ = tx.Exec(ctx, "INSERT INTO checked VALUES (0)") }, "division by zero"},
	} {
		t.Run(name, func(t *testing.T) {
			a := startApp(t, db, db.Pool, idempotency.Config{})
			h := a.InTx(func(w http.ResponseWriter, r *http.Request, tx pgx.Tx) {
				insert(w, r, tx, created)
				c.misuse(tx)
			})
			call{key: name}.to(h).want(t, internal)
			call{}.to(h).want(t, internal)
			a.log.await(t, c.logged)
			if a.log.count("is failing") != 0 {
				t.Error("the log blames the database")
			}
			a.wantDocuments(t, 0)
		})
	}
}
