package main

import (
	"context"
	_ "embed"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/ulule/limiter/v3/drivers/middleware/stdlib"

	"github.com/pglimit/pglimit/httpmw"
)

//go:embed keys.lua
var wrkScript string

var httpScenario = scenario{
	name:   "http",
	title:  "HTTP end to end",
	note:   "Requests a second, each decided exactly. wrk, with one thread and a connection for each caller, gets a small JSON body from a chi route behind each middleware.",
	layout: layout{Metrics: rateAndLatency, Ratios: overRedis, Wide: true},
	races: func(b *bench) []race {
		limited := func(ctx context.Context, contender string, t trial) (sample, error) {
			return b.withInstances(ctx, contender, t, func(in []instance) (sample, error) {
				if err := eachKey(ctx, in[0], t.keys.size); err != nil { // the warm-up
					return nil, err
				}
				return b.serveWrk(ctx, in[0], t)
			})
		}
		bare := func(ctx context.Context, _ string, t trial) (sample, error) { return b.serveWrk(ctx, instance{}, t) }
		t := usualTrial(32, evenKeys)
		r := compare(limited, t, besideRedis...)
		r.entrants = append(r.entrants, enter("no limiter", "", bare, t))
		return []race{r}
	},
}

// serveWrk serves one route behind the instance's middleware, if it has one.
func (b *bench) serveWrk(ctx context.Context, in instance, t trial) (sample, error) {
	keyOf := func(r *http.Request) string { return r.Header.Get("X-Api-Key") }
	router := chi.NewRouter()
	switch {
	case in.pglimit != nil:
		mw, err := httpmw.New(in.pglimit, httpmw.Config{
			Identify: func(r *http.Request) (httpmw.Caller, error) {
				return httpmw.Caller{Key: keyOf(r), Workspace: r.Header.Get("X-Workspace")}, nil
			},
		})
		if err != nil {
			return nil, err
		}
		router.Use(mw.Handler)
	case in.ulule != nil:
		// Its default is to panic, also for the requests that wrk abandons as it ends.
		onError := func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusInternalServerError) }
		router.Use(stdlib.NewMiddleware(in.ulule, stdlib.WithKeyGetter(keyOf), stdlib.WithErrorHandler(onError)).Handler)
	}
	var degraded atomic.Bool
	router.Get("/v1/documents", func(w http.ResponseWriter, r *http.Request) {
		if d, _ := httpmw.FromContext(r.Context()); d.Degraded {
			degraded.Store(true)
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, `{"documents":[]}`) // wrk counts the replies that it misses.
	})
	server := httptest.NewServer(router)
	defer server.Close()

	s, err := runWrk(ctx, server.URL+"/v1/documents", t, b.duration)
	if degraded.Load() {
		return nil, errDegraded
	}
	return s, err
}

func runWrk(ctx context.Context, url string, t trial, duration time.Duration) (sample, error) {
	dir, err := os.MkdirTemp("", "pglimit-bench-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	script := filepath.Join(dir, "keys.lua")
	if err := writeFile(script, wrkScript); err != nil {
		return nil, err
	}
	seconds := max(1, int(duration.Round(time.Second).Seconds())) // wrk takes no fractions
	cmd := exec.CommandContext(ctx, "wrk", "--threads=1", "--connections="+strconv.Itoa(t.callers),
		"--duration="+strconv.Itoa(seconds), "--script="+script, url, "--", strconv.Itoa(t.keys.size), strconv.Itoa(workspaces))
	output, err := cmd.CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("run wrk (apt install wrk or brew install wrk): %w\n%s", err, output)
	}
	var requests, failures int
	var elapsed, median, tail float64 // microseconds
	_, result, _ := strings.Cut(string(output), "result ")
	if _, err := fmt.Sscan(result, &requests, &elapsed, &median, &tail, &failures); err != nil {
		return nil, fmt.Errorf("read wrk's output: %w\n%s", err, output)
	}
	if failures > 0 || requests == 0 {
		return nil, fmt.Errorf("%d of %d requests failed or were denied:\n%s", failures, requests, output)
	}
	s := sample{p50: median / 1e6, p99: tail / 1e6}
	return s.per(requests, time.Duration(elapsed*1e3)), nil
}
