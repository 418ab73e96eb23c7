// Command bench measures pglimit beside a plain upsert and the Redis limiters.
//
// It starts PostgreSQL with its default settings and redis-server on loopback,
// runs the contenders in interleaved rounds, prints Markdown tables and saves
// every round as JSON. It fails if a decision is degraded or has the wrong
// outcome. Run it on an idle machine:
//
//	go run .                                       everything
//	go run . -scenarios main -rows rolling         one row
//	go run . -load results.json -chart chart.svg   tables and chart from a saved run
//
// It needs redis-server, the scenario "http" needs wrk, and "cost" and "core" need Linux.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/pprof"
	"syscall"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	opts, err := parseOptions(args, stderr)
	if err != nil {
		return err
	}
	var res results
	if opts.load != "" {
		if res, err = loadResults(opts.load); err == nil {
			_, err = io.WriteString(stdout, res.markdown())
		}
	} else {
		res, err = measureAll(ctx, opts, stdout, stderr)
	}
	if err != nil || opts.chart == "" {
		return err
	}
	svg, err := drawChart(res)
	if err != nil {
		return err
	}
	return writeFile(opts.chart, svg)
}

// measureAll prints and saves each table as it ends, so that a later failure
// loses nothing.
func measureAll(ctx context.Context, opts options, stdout, stderr io.Writer) (res results, err error) {
	b, err := startBench(ctx, opts, stderr)
	if err != nil {
		return res, err
	}
	defer func() { err = errors.Join(err, b.close()) }()

	if opts.cpuProfile != "" {
		file, err := os.Create(opts.cpuProfile)
		if err != nil {
			return res, err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return res, err
		}
		defer pprof.StopCPUProfile()
	}

	if res.Setup, err = b.describe(ctx); err != nil {
		return res, err
	}
	fmt.Fprint(stdout, res.Setup.markdown())
	for _, s := range scenarios {
		if !opts.scenarios.has(s.name) {
			continue
		}
		t, err := b.runScenario(ctx, s)
		if err != nil {
			return res, err
		}
		if len(t.Rows) == 0 {
			continue
		}
		res.Tables = append(res.Tables, t)
		fmt.Fprint(stdout, t.markdown())
		if err := res.save(opts.out); err != nil {
			return res, err
		}
	}
	if len(res.Tables) == 0 {
		return res, errors.New("no row of these -scenarios matches -rows and has one of these -contenders")
	}
	return res, nil
}
