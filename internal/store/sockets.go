package store

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/core"
)

// sockets tracks the limiter's network connections. pgx waits up to 15 s in the background
// for a server that has gone silent, and closing the sockets ends those goroutines.
type sockets struct {
	next    pgconn.DialFunc
	timeout time.Duration

	closing context.Context //nolint:containedctx // It ends dials that pgx starts on its own.
	cancel  context.CancelFunc

	mu   sync.Mutex
	open map[*socket]struct{}
}

type socket struct {
	net.Conn
	owner *sockets
}

func newSockets(next pgconn.DialFunc, timeout time.Duration) *sockets {
	s := &sockets{next: next, timeout: timeout, open: make(map[*socket]struct{})}
	s.closing, s.cancel = context.WithCancel(context.Background())
	return s
}

func (s *sockets) dial(ctx context.Context, network, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	defer context.AfterFunc(s.closing, cancel)()
	conn, err := s.next(ctx, network, address)
	if err != nil {
		return nil, err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.Err() != nil {
		_ = conn.Close()
		return nil, core.ErrClosed
	}
	tracked := &socket{Conn: conn, owner: s}
	s.open[tracked] = struct{}{}
	return tracked, nil
}

func (c *socket) Close() error {
	c.owner.mu.Lock()
	delete(c.owner.open, c)
	c.owner.mu.Unlock()
	return c.Conn.Close()
}

func (s *sockets) close() {
	s.cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.open {
		_ = c.Conn.Close()
	}
	clear(s.open)
}
