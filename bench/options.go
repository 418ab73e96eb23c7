package main

import (
	"flag"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"
)

type options struct {
	scenarios, contenders selection
	rows                  *regexp.Regexp

	rounds                   int
	duration, warmup, linger time.Duration
	manyKeys                 int
	upsertConns, redisConns  int

	out, load, chart, cpuProfile string
}

func parseOptions(args []string, stderr io.Writer) (options, error) {
	o := options{contenders: selection{known: contenderNames}, rows: regexp.MustCompile("")}
	for _, s := range scenarios {
		o.scenarios.known = append(o.scenarios.known, s.name)
	}

	f := flag.NewFlagSet("bench", flag.ContinueOnError)
	f.SetOutput(stderr)
	f.Var(&o.scenarios, "scenarios", "run only these `names`: "+strings.Join(o.scenarios.known, ","))
	f.Var(&o.contenders, "contenders", "run only these `names`: "+strings.Join(o.contenders.known, ","))
	f.Func("rows", "run only the rows whose name matches this `regexp`", func(pattern string) (err error) {
		o.rows, err = regexp.Compile("(?i)" + pattern)
		return err
	})
	f.IntVar(&o.rounds, "rounds", 3, "how often each contender runs")
	f.DurationVar(&o.duration, "duration", time.Second, "the measured time of one round")
	f.DurationVar(&o.warmup, "warmup", 200*time.Millisecond, "the load before each round's measured time")
	f.DurationVar(&o.linger, "linger", 5*time.Millisecond, "Config.Linger in the scenarios cost and core")
	f.IntVar(&o.manyKeys, "many-keys", 1_000_000, "the counters of the large table")
	f.IntVar(&o.upsertConns, "upsert-conns", 64, "the most connections for the plain upsert, pglimit.allow and the inserts")
	f.IntVar(&o.redisConns, "redis-conns", 64, "the most connections to Redis, unless the round trip is long")
	f.StringVar(&o.out, "out", "results.json", "save the results in this `file`")
	f.StringVar(&o.load, "load", "", "run nothing, and take the results from this `file`")
	f.StringVar(&o.chart, "chart", "", "draw the scenario main in this SVG `file`")
	f.StringVar(&o.cpuProfile, "cpuprofile", "", "write this process's CPU profile, tagged by row and contender, to this `file`")
	if err := f.Parse(args); err != nil {
		return o, err
	}
	if f.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q: choose scenarios with -scenarios", f.Arg(0))
	}
	return o, o.validate()
}

func (o options) validate() error {
	switch {
	case o.rounds < 1:
		return fmt.Errorf("-rounds is %d, must be at least 1", o.rounds)
	case o.duration < 10*time.Millisecond:
		return fmt.Errorf("-duration is %v, must be at least 10ms", o.duration)
	case o.warmup < 0:
		return fmt.Errorf("-warmup is %v, must not be negative", o.warmup)
	case o.linger <= 0 || o.linger > 250*time.Millisecond:
		return fmt.Errorf("-linger is %v, must be above 0 and at most 250ms", o.linger)
	case o.manyKeys <= usualKeys || o.manyKeys > maxKeys:
		return fmt.Errorf("-many-keys is %d, must be above %d and at most %d", o.manyKeys, usualKeys, maxKeys)
	case o.upsertConns < 1 || o.upsertConns > 90:
		return fmt.Errorf("-upsert-conns is %d, must be from 1 to 90", o.upsertConns)
	case o.redisConns < 1:
		return fmt.Errorf("-redis-conns is %d, must be at least 1", o.redisConns)
	}
	return nil
}

// A selection is a flag that picks among known names. Unless set, it has them all.
type selection struct{ known, chosen []string }

func (s *selection) String() string { return strings.Join(s.chosen, ",") }

func (s *selection) Set(list string) error {
	for name := range strings.SplitSeq(list, ",") {
		name = strings.ToLower(strings.TrimSpace(name))
		if !slices.Contains(s.known, name) {
			return fmt.Errorf("%q is not one of %s", name, strings.Join(s.known, ", "))
		}
		s.chosen = append(s.chosen, name)
	}
	return nil
}

func (s *selection) has(name string) bool {
	return len(s.chosen) == 0 || slices.Contains(s.chosen, name)
}
