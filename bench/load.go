package main

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// A callFunc makes a caller's nth request. Callers count from far-apart starts.
type callFunc func(ctx context.Context, caller, n int) error

// A window is the measured part of a round, and what is watched during it.
type window struct {
	warmup, duration time.Duration
	gauges           []gauge
}

// A stage tells a load's goroutines how far the round is, at the price of a read.
type stage struct{ measuring, over atomic.Bool }

// A tally is what one goroutine saw while the round was measuring.
type tally struct {
	calls     int
	latencies []time.Duration
}

// run starts the load's goroutines, and measures them after the warm-up. The
// first error ends the round.
func (w window) run(ctx context.Context, workers int, work func(ctx context.Context, worker int, at *stage) (tally, error)) (sample, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)

	var at stage
	var group sync.WaitGroup
	tallies := make([]tally, workers)
	for i := range workers {
		group.Go(func() {
			// Like a handler's, this context can be cancelled and is no other caller's.
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			var err error
			if tallies[i], err = work(ctx, i, &at); err != nil {
				fail(err)
			}
		})
	}

	sleep(ctx, w.warmup)
	var elapsed time.Duration
	s, err := watch(ctx, w.gauges, func() error {
		start := time.Now()
		at.measuring.Store(true)
		sleep(ctx, w.duration)
		at.measuring.Store(false)
		elapsed = time.Since(start)
		return nil
	})
	at.over.Store(true)
	group.Wait()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if err != nil {
		return nil, err
	}

	var all tally
	for _, t := range tallies {
		all.calls += t.calls
		all.latencies = append(all.latencies, t.latencies...)
	}
	if len(all.latencies) == 0 {
		return nil, errors.New("no request ended within the round: raise -duration")
	}
	slices.Sort(all.latencies)
	s[p50] = quantile(all.latencies, 0.50).Seconds()
	s[p99] = quantile(all.latencies, 0.99).Seconds()
	return s.per(all.calls, elapsed), nil
}

// closedLoop has each caller send its next request when the last is answered.
// A caller times every call at first and ever fewer later, so that reading the
// clock is never a noticeable part of a quick call.
func (w window) closedLoop(ctx context.Context, callers int, call callFunc) (sample, error) {
	return w.run(ctx, callers, func(ctx context.Context, caller int, at *stage) (tally, error) {
		timer := newSampler()
		calls := 0
		for n := caller * (drawCount / callers); !at.over.Load(); n++ {
			// Callers that catch up with each other would otherwise go on asking for the same keys.
			if calls%256 == 255 {
				n += caller * 1009
			}
			timed := timer.due(calls)
			var start time.Time
			if timed {
				start = time.Now()
			}
			if err := call(ctx, caller, n); err != nil {
				return tally{}, err
			}
			if at.measuring.Load() {
				calls++
				if timed {
					timer.add(time.Since(start))
				}
			}
		}
		return tally{calls, timer.latencies}, nil
	})
}

// openLoop sends requests at random times, each in a goroutine of its
// own and as a new caller, whether or not the earlier ones are answered.
func (w window) openLoop(ctx context.Context, perSecond int, call callFunc) (sample, error) {
	return w.run(ctx, 1, func(ctx context.Context, _ int, at *stage) (tally, error) {
		var (
			requests sync.WaitGroup
			mu       sync.Mutex
			seen     tally
			failure  error
		)
		next := arrivals(perSecond)
		for n := 0; !at.over.Load(); n++ {
			sleepUntil(next())
			measured := at.measuring.Load()
			requests.Go(func() {
				ctx, cancel := context.WithCancel(ctx)
				defer cancel()
				start := time.Now()
				err := call(ctx, n, n)
				latency := time.Since(start)

				mu.Lock()
				defer mu.Unlock()
				if err != nil {
					failure = err
				} else if measured {
					seen = tally{seen.calls + 1, append(seen.latencies, latency)}
				}
			})
		}
		requests.Wait()
		return seen, failure
	})
}

// arrivals gives times in order. They bunch as independent clients' do, but each
// tenth of a second has its exact share, so that a short round has the stated rate.
func arrivals(perSecond int) (next func() time.Time) {
	const tenth = time.Second / 10
	random, start := seeded(), time.Now().Add(-tenth)
	var offsets []time.Duration
	return func() time.Time {
		if len(offsets) == 0 {
			start = start.Add(tenth)
			for range perSecond / 10 {
				offsets = append(offsets, time.Duration(random.Int64N(int64(tenth))))
			}
			slices.Sort(offsets)
		}
		due := start.Add(offsets[0])
		offsets = offsets[1:]
		return due
	}
}

// A sampler keeps latencies that are evenly spaced over all of a caller's calls:
// when it is full, it drops every other one and times half as many.
type sampler struct {
	every     int // a power of two
	latencies []time.Duration
}

const samplerSize = 2048

func newSampler() *sampler {
	return &sampler{every: 1, latencies: make([]time.Duration, 0, samplerSize)}
}

func (s *sampler) due(call int) bool { return call&(s.every-1) == 0 }

func (s *sampler) add(latency time.Duration) {
	if s.latencies = append(s.latencies, latency); len(s.latencies) < samplerSize {
		return
	}
	for i := range samplerSize / 2 {
		s.latencies[i] = s.latencies[2*i]
	}
	s.latencies = s.latencies[:samplerSize/2]
	s.every *= 2
}

func quantile(sorted []time.Duration, q float64) time.Duration {
	return sorted[int(q*float64(len(sorted)))]
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

// sleepUntil sleeps in the kernel. An idle Go program's timers tick in whole
// milliseconds, which would bunch requests into batches that nobody sent.
func sleepUntil(due time.Time) {
	for left := time.Until(due); left > 0; left = time.Until(due) {
		timeout := unix.NsecToTimeval(left.Nanoseconds())
		_, _ = unix.Select(0, nil, nil, nil, &timeout) // Only a signal fails it, and the loop goes on.
	}
}

// eachKey has 256 callers make one admitted request for each of the first keys.
func eachKey(ctx context.Context, in instance, keys int) error {
	const callers = 256
	group, ctx := errgroup.WithContext(ctx)
	for caller := range callers {
		group.Go(func() error {
			for i := caller; i < keys; i += callers {
				if allowed, err := in.allow(ctx, subjectOf(i)); err != nil || !allowed {
					return cmp.Or(err, errors.New("a request within the limit was denied"))
				}
			}
			return nil
		})
	}
	return group.Wait()
}
