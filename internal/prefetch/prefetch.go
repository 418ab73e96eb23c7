// Package prefetch serves busy counters from leases. A lease is a part of a limit that the
// instance has spent ahead of need, serves from memory for a moment, and then gives back as
// far as it is unused. The package stands in front of the queue, and knows no SQL.
//
// To the database a lease is an ordinary request, and giving it back is a settlement. So
// nothing is served that the database has not counted, whatever becomes of the instance.
package prefetch

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/batch"
	"github.com/pglimit/pglimit/internal/core"
)

// Config configures a [Prefetcher].
type Config struct {
	Clock   core.Clock
	Timeout time.Duration // of a decision

	// Send asks the database. It sets the job's outcome, unless it returns ctx's error.
	Send func(ctx context.Context, j *batch.Job) error

	// MayBeBlocked is false only if the caller had no block when the database last answered.
	MayBeBlocked func(*core.Request) bool
}

// A Prefetcher holds one instance's leases. It is safe for concurrent use, and a request
// that its leases serve waits for no other.
type Prefetcher struct {
	config Config

	counters sync.Map // from core.Counter to *counter
	closed   atomic.Bool
	inFlight chan struct{} // a place for each of its own jobs that is in the queue
	jobs     sync.Pool

	mu       sync.Mutex
	tracked  int                       // the number of counters
	sweeping bool                      // a sweep of the counters is due
	expiring map[core.Instant][]*lease // by the instant at which they are given back
}

// New returns a prefetcher that holds nothing.
func New(config Config) *Prefetcher {
	return &Prefetcher{config: config, inFlight: make(chan struct{}, maxInFlight), expiring: make(map[core.Instant][]*lease)}
}

// Close gives back all leases, and returns when the database has answered or failed.
func (p *Prefetcher) Close() {
	p.closed.Store(true)
	for c := range p.all {
		c.recall()
	}
	p.Wait()
}

// Wait returns when the calls that fetch or give back leases are over.
func (p *Prefetcher) Wait() {
	for c := range p.all {
		<-c.quiet()
	}
}

// A claim is what one item of a request has found in memory.
type claim struct {
	counter *counter // nil if it is not tracked
	lease   *lease   // nil unless that has paid for the item
	ended   int64    // counter.ended before the database was asked
}

// Do is [Config.Send] for a job whose items may be served from leases.
func (p *Prefetcher) Do(ctx context.Context, j *batch.Job) error {
	r := &j.Request
	if r.Op == core.Reset {
		for i := range r.Items {
			if c := p.find(&r.Items[i]); c != nil {
				c.recall()
			}
		}
	}
	if !r.Op.Decides() || !slices.ContainsFunc(r.Items, func(it core.Item) bool { return it.Policy.LeaseFor > 0 }) {
		return p.config.Send(ctx, j)
	}

	var room [4]claim
	claims, leased := p.claim(r, j.Start, room[:0])
	if leased == len(claims) {
		serve(j, claims)
		return nil
	}

	err := p.askForRest(ctx, j, claims, leased)
	if err != nil || j.Outcome.Err != nil || !j.Outcome.Admitted {
		putBack(r, claims)
	}
	if err != nil || j.Outcome.Err != nil {
		return err
	}
	if leased > 0 {
		complete(j, claims)
	}
	if !j.Outcome.Admitted && !j.Outcome.Blocked {
		return p.retryWithoutLeases(ctx, j, claims)
	}
	if j.Outcome.Admitted && r.Op == core.Allow {
		p.learn(j, claims)
	}
	return nil
}

// claim takes each item's cost from a lease where it can, and returns for how many it could.
func (p *Prefetcher) claim(r *core.Request, now core.Instant, claims []claim) (_ []claim, leased int) {
	mayTake := r.Op == core.Allow && !p.mayMissBlock(r)
	for i := range r.Items {
		it := &r.Items[i]
		found := claim{counter: p.find(it)}
		if c := found.counter; c != nil {
			found.ended = c.ended.Load()
			if mayTake {
				found.lease = c.take(termsOf(r, it), it.Cost, now)
			}
		}
		if claims = append(claims, found); found.lease != nil {
			leased++
		}
	}
	return claims, leased
}

// mayMissBlock reports whether leases could admit a blocked key. That takes a request with only
// workspace policies, because the database does not see the key when it grants their leases.
func (p *Prefetcher) mayMissBlock(r *core.Request) bool {
	return r.Key != "" && !slices.ContainsFunc(r.Items, func(it core.Item) bool { return it.Policy.Per == core.PerKey }) &&
		p.config.MayBeBlocked(r)
}

func putBack(r *core.Request, claims []claim) {
	for i, c := range claims {
		if c.lease != nil {
			c.lease.putBack(r.Items[i].Cost)
		}
	}
}

// serve admits a request whose items leases have all paid for.
func serve(j *batch.Job, claims []claim) {
	o := &j.Outcome
	results := slices.Grow(o.Results[:0], len(claims))[:len(claims)]
	*o = core.Outcome{Admitted: true, Results: results, At: claims[0].lease.timeAt(j.Start), Sent: j.Start, Received: j.Start, Cached: true}
	for i, c := range claims {
		c.lease.describe(&results[i], o.At)
		c.lease.served(j.Request.Items[i].Cost, j.Start)
	}
}

// askForRest sends the items that no lease has paid for.
func (p *Prefetcher) askForRest(ctx context.Context, j *batch.Job, claims []claim, leased int) error {
	if leased > 0 {
		j.AskOnly(func(i int) bool { return claims[i].lease == nil })
		defer j.AskAll()
	}
	return p.config.Send(ctx, j)
}

// complete adds the leased items to the outcome of the others.
func complete(j *batch.Job, claims []claim) {
	o := &j.Outcome
	if o.Blocked {
		o.Block(&j.Request, o.At)
		return
	}
	for i, c := range claims {
		if c.lease != nil {
			o.Results = slices.Insert(o.Results, i, core.Result{})
			c.lease.describe(&o.Results[i], o.At)
		}
	}
}

// learn notes what an admitted request has used, which may fetch leases for the next ones.
func (p *Prefetcher) learn(j *batch.Job, claims []claim) {
	r, o, now := &j.Request, &j.Outcome, p.config.Clock.Now()
	for i, found := range claims {
		it, c := &r.Items[i], found.counter
		if found.lease != nil {
			found.lease.served(it.Cost, now)
			continue
		}
		if c == nil && it.Policy.LeaseFor > 0 && worthLeasing(o.Results[i].Remaining/askedShare, it.Cost) {
			c = p.track(it, now)
		}
		if c != nil {
			c.missed(termsOf(r, it), it.Cost, o.Results[i].Remaining, o.Sent, now)
		}
	}
}

// leasesInTheWay returns the counters whose leases a denied request needs back, or nil if it
// would be denied without this instance's leases too.
func (p *Prefetcher) leasesInTheWay(j *batch.Job, claims []claim) (counters []*counter) {
	for i, found := range claims {
		it, result := &j.Request.Items[i], &j.Outcome.Results[i]
		if result.Shadow || !result.Verdict.Denies() {
			continue
		}
		c := p.find(it)
		if c == nil || result.Verdict == core.Never {
			return nil
		}
		mostHeld := c.fetched.Load()
		if c == found.counter {
			mostHeld -= found.ended
		}
		if result.Remaining+mostHeld < max(it.Cost, 1) {
			return nil
		}
		counters = append(counters, c)
	}

	// The database will be asked for all items, so the leases that could have paid are in the way too.
	for _, found := range claims {
		if found.lease != nil {
			counters = append(counters, found.counter)
		}
	}
	return counters
}

// retryWithoutLeases asks again for a denied request, if only this instance's own leases may
// have stood in its way. It gives them back first. If that takes too long, the denial stands.
func (p *Prefetcher) retryWithoutLeases(ctx context.Context, j *batch.Job, claims []claim) error {
	inTheWay := p.leasesInTheWay(j, claims)
	if inTheWay == nil {
		return nil
	}
	for _, c := range inTheWay {
		c.paused.Add(1)
		defer c.paused.Add(-1)
		c.recall()
	}
	// The other half of the timeout is for the request itself.
	late := make(chan struct{})
	defer p.config.Clock.AfterFunc(j.Start+p.config.Timeout/2, func() { close(late) })()
	for _, c := range inTheWay {
		select {
		case <-c.quiet():
		case <-late:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return p.config.Send(ctx, j)
}
