package main

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// dialThrough returns a dialer whose connections hand each write to write.
func dialThrough(write func(net.Conn, []byte) (int, error)) dialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return tappedConn{conn, write}, nil
	}
}

type tappedConn struct {
	net.Conn
	write func(net.Conn, []byte) (int, error)
}

func (c tappedConn) Write(p []byte) (int, error) { return c.write(c.Conn, p) }

// countingCalls makes a round also count the messages sent on the contender's connections.
func countingCalls(round roundFunc) roundFunc {
	return func(ctx context.Context, contender string, t trial) (sample, error) {
		var writes atomic.Int64
		t.dial = dialThrough(func(conn net.Conn, p []byte) (int, error) {
			writes.Add(1)
			return conn.Write(p)
		})
		t.gauges = []gauge{{dbCalls, func(context.Context) (float64, error) { return float64(writes.Load()), nil }}}
		return round(ctx, contender, t)
	}
}

// A delayLine delivers writes late without holding up the writer, as a long wire
// does. A proxy would do the same, but take much of a small machine's CPU.
type delayLine struct {
	packets chan packet
	stop    chan struct{}
	carrier sync.WaitGroup
}

type packet struct {
	conn net.Conn
	data []byte
	sent time.Time
}

func newDelayLine(delay time.Duration) *delayLine {
	l := &delayLine{packets: make(chan packet, 4096), stop: make(chan struct{})}
	l.carrier.Go(func() {
		for {
			select {
			case <-l.stop:
				return
			case p := <-l.packets:
				sleepUntil(p.sent.Add(delay))
				_, _ = p.conn.Write(p.data) // The reader meets a broken connection too.
			}
		}
	})
	return l
}

func (l *delayLine) write(conn net.Conn, p []byte) (int, error) {
	select {
	case l.packets <- packet{conn, bytes.Clone(p), time.Now()}:
		return len(p), nil
	case <-l.stop:
		return 0, net.ErrClosed
	}
}

func (l *delayLine) close() {
	close(l.stop)
	l.carrier.Wait()
}
