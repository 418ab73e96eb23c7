package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/shirou/gopsutil/v4/cpu"

	"github.com/pglimit/pglimit/internal/devdb"
)

// A scenario is one table of the report.
type scenario struct {
	name, title, note string
	layout            layout
	races             func(*bench) []race
}

// A race is one row of a table: entrants that take turns under the same load.
type race struct {
	name     string
	entrants []entrant

	// prepare, if set, builds what is too slow to build for each round.
	prepare func(context.Context) error
}

// An entrant measures one round, from setting up its state to closing its connections.
type entrant struct {
	name      string
	contender string // what -contenders selects it by; empty for a baseline
	round     func(context.Context) (sample, error)
}

// A bench is the servers that the contenders run on.
type bench struct {
	options
	progress io.Writer
	postgres *devdb.Server
	redis    *redisServer
	db       *database   // emptied for each round
	extra    []*database // dropped after each race
}

func startBench(ctx context.Context, opts options, progress io.Writer) (_ *bench, err error) {
	b := &bench{options: opts, progress: progress}
	if b.redis, err = startRedis(ctx); err != nil {
		return nil, err
	}
	if b.postgres, err = devdb.Start(ctx, devdb.Config{}); err == nil {
		b.db, err = openDatabase(ctx, b.postgres.URL())
	}
	if err != nil {
		return nil, errors.Join(err, b.close())
	}
	return b, nil
}

func (b *bench) close() error {
	b.redis.close()
	for _, db := range append(b.extra, b.db) {
		if db != nil {
			db.pool.Close()
		}
	}
	if b.postgres == nil {
		return nil
	}
	return b.postgres.Close()
}

func (b *bench) describe(ctx context.Context) (setup, error) {
	s := setup{
		Date: time.Now().UTC().Format(time.DateOnly), Cores: runtime.NumCPU(), CPU: runtime.GOARCH, Go: runtime.Version(),
		Redis: b.redis.version, Rounds: b.rounds, Duration: b.duration.String(), Warmup: b.warmup.String(),
		UpsertConns: b.upsertConns, RedisConns: b.redisConns,
	}
	if info, err := cpu.InfoWithContext(ctx); err == nil && len(info) > 0 {
		s.CPU = info[0].ModelName
	}
	err := b.db.pool.QueryRow(ctx, "SELECT split_part(current_setting('server_version'), ' ', 1)").Scan(&s.PostgreSQL)
	return s, err
}

func (b *bench) runScenario(ctx context.Context, s scenario) (table, error) {
	t := table{Scenario: s.name, Title: s.title, Note: s.note, layout: s.layout}
	for _, r := range s.races(b) {
		r.entrants = slices.DeleteFunc(r.entrants, func(e entrant) bool {
			return e.contender != "" && !b.contenders.has(e.contender)
		})
		if !b.rows.MatchString(r.name) || !slices.ContainsFunc(r.entrants, func(e entrant) bool { return e.contender != "" }) {
			continue
		}
		start := time.Now()
		measured, err := b.runRace(ctx, r)
		if err != nil {
			return t, fmt.Errorf("%s: %s: %w", s.name, r.name, err)
		}
		t.Rows = append(t.Rows, measured)
		fmt.Fprintf(b.progress, "%s: %s (%.1f s)\n", s.name, r.name, time.Since(start).Seconds())
	}
	return t, nil
}

// runRace starts each round with another entrant, so that none always follows the same one.
func (b *bench) runRace(ctx context.Context, r race) (row, error) {
	out := row{Name: r.name, Series: make([]series, len(r.entrants))}
	if err := b.settle(ctx); err != nil {
		return out, err
	}
	if r.prepare != nil {
		if err := r.prepare(ctx); err != nil {
			return out, err
		}
	}
	for round := range b.rounds {
		for turn := range r.entrants {
			i := (round + turn) % len(r.entrants)
			e := r.entrants[i]
			runtime.GC()
			var s sample
			var err error
			pprof.Do(ctx, pprof.Labels("row", r.name, "contender", e.name), func(ctx context.Context) { s, err = e.round(ctx) })
			if err == nil {
				err = errors.Join(b.db.empty(ctx), b.redis.empty(ctx))
			}
			if err != nil {
				return out, fmt.Errorf("%s: %w", e.name, err)
			}
			out.Series[i] = series{Name: e.name, Rounds: append(out.Series[i].Rounds, s)}
		}
	}
	return out, nil
}

// settle leaves nothing of earlier races to vacuum or to write, and puts off the
// next timed checkpoint.
func (b *bench) settle(ctx context.Context) error {
	for _, db := range b.extra {
		db.pool.Close()
		if err := b.db.exec(ctx, "DROP DATABASE "+db.pool.Config().ConnConfig.Database+" WITH (FORCE)"); err != nil {
			return err
		}
	}
	b.extra = nil
	return b.db.exec(ctx, "CHECKPOINT")
}
