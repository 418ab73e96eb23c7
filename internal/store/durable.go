package store

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/pglimit/pglimit/internal/core"
)

// lateReply is how long a durable call still waits once its requests have timed out. Only the
// reply tells whether they were counted. It is short enough for a failover to end in time.
const lateReply = 2 * time.Second

// cancelAhead is how long before the end of that wait the call is cancelled.
const cancelAhead = 500 * time.Millisecond

var errSlowCommit = errors.New("a durable commit took longer than the timeout")

// diskTurns lets only as many calls wait for the disk at once as there are lanes of durable
// requests. Late writes and probes share those turns, so other requests keep their connection.
type diskTurns struct {
	first, second chan struct{}
	twoLanes      atomic.Bool
}

// take waits for a turn. Receiving from the channel ends it.
func (d *diskTurns) take(ctx context.Context) (turn <-chan struct{}, err error) {
	var second chan struct{}
	if d.twoLanes.Load() {
		second = d.second
	}
	select {
	case d.first <- struct{}{}:
		return d.first, nil
	case second <- struct{}{}:
		return second, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// SecondLane adds or removes the connection of a queue's second lane.
func (s *Store) SecondLane(durable, open bool) {
	if durable {
		s.diskTurns.twoLanes.Store(open)
	}
	if open {
		s.Grow(1)
	} else {
		s.Grow(-1)
	}
}

// callDurably runs a statement and waits for the disk. It reports whether that took longer than the timeout.
func (s *Store) callDurably(ctx context.Context, st *statement) (slow bool, err error) {
	began, patience := time.Now(), s.config.Timeout+lateReply
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	turn, err := s.diskTurns.take(ctx)
	if err == nil {
		st.durable = true
		err = s.call(ctx, patience, st)
		<-turn
	}
	return time.Since(began) > s.config.Timeout, err
}

// watchCommit has another connection opened if a durable call outlasts the timeout, and cancels
// the call shortly before ctx ends. A server that is waiting for a standby then replies after all.
// That reply corrects the record and admits nobody, because its requests have long timed out.
// stop returns a fault if the cancellation could still hit the connection's next call.
func (s *Store) watchCommit(ctx context.Context, c *conn) (stop func() (fault error)) {
	overdue := s.pool.retireAfter(max(s.config.Timeout, leastUpkeepTime), c)
	deadline, _ := ctx.Deadline()
	cancellation := time.AfterFunc(time.Until(deadline)-cancelAhead, func() {
		_ = c.PgConn().CancelRequest(ctx) // If it fails, the call runs into its deadline.
	})
	return func() error {
		if overdue.Stop(); !cancellation.Stop() {
			return errSlowCommit
		}
		return nil
	}
}

// sendDurably is send for requests with a quota. A slow call counts against them alone.
func (s *Store) sendDurably(st *statement) error {
	if s.FailingDurably() {
		return ErrFailing
	}
	// The requests behind a call that hangs should not each wait out the timeout.
	hung := time.AfterFunc(s.config.Timeout+min(s.config.Timeout, lateReply/2), func() { s.durable.trip(errSlowCommit) })
	slow, err := s.callDurably(context.Background(), st)
	hung.Stop()
	switch {
	case IsLockTimeout(err):
	case slow:
		s.durable.record(errSlowCommit)
	case err == nil:
		s.durable.record(nil)
		s.breaker.record(nil)
	default:
		s.breaker.record(err)
	}
	return err
}

// probeDurably shows that a quota can be decided, and committed within the timeout.
func (s *Store) probeDurably(ctx context.Context) error {
	if s.Failing() {
		return ErrFailing
	}
	slow, err := s.callDurably(ctx, s.newProbe(new(time.Time), []string{string(core.Quota)}))
	if slow {
		return errSlowCommit
	}
	return err
}
