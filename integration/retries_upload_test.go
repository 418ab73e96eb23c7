package integration_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
)

// runFetchWithRetry runs script in Node.js after the function that the clients'
// page shows, with url as the constant api. It returns what the script prints.
func runFetchWithRetry(t *testing.T, url, script string) string {
	t.Helper()
	node := exec.CommandContext(t.Context(), "node", "--input-type=module", "-", url)
	testdb.Require(t, node.Err)
	node.Stdin = strings.NewReader("const api = process.argv[2];\n" + doctest.Blocks(t, "docs/clients.md", "js")[0].Code + script)
	node.Stderr = t.Output()
	out, err := node.Output()
	testdb.Require(t, err)
	return strings.TrimSpace(string(out))
}

func TestFetchRetriesAnUploadWhoseReplyWasLost(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	db.Exec(t, `CREATE TABLE documents (id serial, title text, content text)`)
	keys, err := idempotency.New(t.Context(), db.Pool, idempotency.Config{Scope: func(*http.Request) string { return "acme" }})
	testdb.Require(t, err)
	defer keys.Close()
	create := keys.InTx(func(w http.ResponseWriter, r *http.Request, tx pgx.Tx) {
		file, _, err := r.FormFile("file")
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		defer file.Close()
		content, _ := io.ReadAll(file)
		id := testdb.Value[int](t, tx, `INSERT INTO documents (title, content) VALUES ($1, $2) RETURNING id`, r.FormValue("title"), string(content))
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, `{"id":%d}`, id)
	})

	contentTypes := make(chan string, 5)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if contentTypes <- r.Header.Get("Content-Type"); len(contentTypes) == 1 {
			create(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		}
		create(w, r)
	}))
	defer server.Close()

	got := runFetchWithRetry(t, server.URL, `
		const body = new FormData();
		body.set("title", "Plan");
		body.set("file", new Blob(["first line"]), "plan.txt");
		const res = await fetchWithRetry(api, { method: "POST", headers: { "Idempotency-Key": "upload" }, body });
		console.log("%d", res.status, res.headers.get("Idempotent-Replayed"), await res.text());`)
	if got != `201 true {"id":1}` {
		t.Errorf("the client got %s", got)
	}
	if stored := testdb.Value[string](t, db.Pool, `SELECT string_agg(title || ': ' || content, ', ') FROM documents`); stored != "Plan: first line" {
		t.Errorf("the documents are %q", stored)
	}
	if len(contentTypes) != 2 {
		t.Fatalf("%d attempts", len(contentTypes))
	}
	if first, second := <-contentTypes, <-contentTypes; first == second {
		t.Errorf("both attempts were %s", first)
	}
}
