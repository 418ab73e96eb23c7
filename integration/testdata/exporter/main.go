// Exporter is a service whose exports are limited to a number at a time. Each export
// fetches its path from the server at -work, so a test sees when it runs and decides
// for how long. It prints its URL, and serves until its standard input is closed.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/pglimit"
)

func main() {
	work := flag.String("work", "", "the URL of the server that does the work")
	limit := flag.Int("limit", 0, "exports at a time")
	window := flag.Duration("window", 0, "how long a dead process keeps its places")
	flag.Parse()

	ctx := context.Background()
	pool := must(pgxpool.New(ctx, os.Getenv("DATABASE_URL")))
	lim := must(pglimit.New(ctx, pool, pglimit.Config{Timeout: time.Minute, FailureMode: pglimit.FailRefuse, Policies: []pglimit.Policy{
		{Name: "exports", Algorithm: pglimit.Concurrent, Limit: *limit, Window: *window, Per: pglimit.PerWorkspace},
	}}))
	mw := must(httpmw.New(lim, httpmw.Config{
		Tier:     httpmw.OneTier("exports"),
		Identify: func(*http.Request) (httpmw.Caller, error) { return httpmw.Caller{Key: "key", Workspace: "acme"}, nil },
	}))
	server := httptest.NewServer(mw.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = must(http.Get(*work + r.URL.Path)).Body.Close()
		// A client could have all of this response before the handler returns.
		w.Header().Set("Content-Length", "4")
		_, _ = io.WriteString(w, "done")
		_ = http.NewResponseController(w).Flush()
	})))
	fmt.Println(server.URL)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
