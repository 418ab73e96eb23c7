package store

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/core"
	"github.com/pglimit/pglimit/internal/pgutil"
)

const (
	maxConns = 3

	// pingAfter is how long a connection may sit idle before it is checked.
	pingAfter = time.Second

	// The pause between logins doubles. It stays short while the database is out of reach,
	// and grows longer while a login is refused or is not needed to decide.
	firstPause  = 250 * time.Millisecond
	outagePause = 2 * time.Second
	longPause   = 8 * time.Second
)

// A pool holds the limiter's own connections. Unlike pgxpool, it logs in only in the
// background and with back-off, keeps a connection until its successor is ready, and does
// nothing while there are no requests.
type pool struct {
	login   *login
	clock   core.Clock
	timeout time.Duration
	unused  func() bool // the instance has long had no request

	idle    chan *conn
	wake    chan struct{}
	stop    context.CancelFunc
	running sync.WaitGroup

	mu         sync.Mutex
	want       int
	open, good int           // good leaves out those that are retiring
	down       chan struct{} // closed while there is no connection and the last attempt has failed
	cause      error         // why it is down, or nil
	pause      time.Duration // from the last login to the next
	asked      bool          // a call has wanted a connection since the last login
	resting    bool          // there is no login until a call wants a connection
}

type conn struct {
	*pgx.Conn
	prepared      map[string]*pgconn.StatementDescription
	used, expires core.Instant
	proven        bool // a call has succeeded on it

	// A retiring connection serves until another has taken its place. The pool's lock guards these.
	retiring, gone bool
}

func newPool(login *login, clock core.Clock, timeout time.Duration, unused func() bool) *pool {
	p := &pool{
		login: login, clock: clock, timeout: timeout, unused: unused, want: 1,
		idle: make(chan *conn, maxConns), wake: make(chan struct{}, 1), down: make(chan struct{}),
	}
	ctx, stop := context.WithCancel(context.Background())
	p.stop = stop
	p.running.Go(func() { p.keep(ctx) })
	return p
}

// grow asks for n more connections, or fewer. Callers share what there is until those are open.
func (p *pool) grow(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.want += n
	signal(p.wake)
}

func signal(ch chan struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// acquire waits for a connection. It fails at once while the pool is down.
func (p *pool) acquire(ctx context.Context) (*conn, error) {
	for {
		p.mu.Lock()
		down, cause := p.down, p.cause
		if p.resting {
			signal(p.wake)
		}
		p.asked, p.resting = true, false
		p.mu.Unlock()
		if cause != nil {
			return nil, cause
		}
		select {
		case c := <-p.idle:
			now := p.clock.Now()
			if now > c.expires {
				p.retire(c)
			}
			if now-c.used <= pingAfter {
				return c, nil
			}
			p.running.Go(func() { p.check(c) })
		case <-down:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// check pings a connection that has been idle. If a NAT has forgotten it, no answer ever
// comes, so a successor is opened while there is still time for the request that waits.
func (p *pool) check(c *conn) {
	ctx, cancel := context.WithTimeout(p.login.sockets.closing, p.login.sockets.timeout)
	defer cancel()
	defer p.retireAfter(p.timeout/4, c).Stop()
	p.release(c, c.Ping(ctx))
}

// retireAfter has a successor opened, unless the timer is stopped in time.
func (p *pool) retireAfter(d time.Duration, c *conn) *time.Timer {
	return time.AfterFunc(d, func() { p.retire(c) })
}

func (p *pool) retire(c *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !c.retiring && !c.gone {
		c.retiring = true
		p.good--
		signal(p.wake)
	}
}

// release gives a connection back, or drops it if a fault has made it useless.
func (p *pool) release(c *conn, fault error) {
	c.used = p.clock.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if fault == nil {
		p.offer(c)
		return
	}

	// What broke this connection has probably broken the others, so each is checked before its next use.
	p.eachIdle(func(other *conn) { other.used -= pingAfter })
	p.drop(c)
	if c.proven {
		p.pause = 0
	} else if p.pause > firstPause {
		p.fail(fault)
	}
}

// prove notes that a call has succeeded, which ends the back-off.
func (p *pool) prove(c *conn) {
	if !c.proven {
		p.mu.Lock()
		defer p.mu.Unlock()
		c.proven, p.pause = true, 0
		signal(p.wake)
	}
}

// The pool's lock is held for the next five.

func (p *pool) offer(c *conn) {
	if p.good > p.want || c.retiring && (p.good >= p.want || p.open >= maxConns) {
		p.drop(c)
	} else {
		p.idle <- c
	}
}

func (p *pool) drop(c *conn) {
	if !c.retiring {
		p.good--
	}
	p.open--
	c.gone = true
	p.running.Go(func() { p.login.disconnect(c.Conn) })
	signal(p.wake)
}

// eachIdle visits the idle connections, and drops those that are no longer needed.
func (p *pool) eachIdle(visit func(*conn)) {
	for range len(p.idle) {
		select {
		case c := <-p.idle:
			visit(c)
			p.offer(c)
		default:
		}
	}
}

func (p *pool) fail(cause error) {
	if p.open > 0 {
		return
	}
	if p.cause == nil {
		close(p.down)
	}
	p.cause = cause
}

func (p *pool) forgetFailure() {
	if p.cause != nil {
		p.down, p.cause = make(chan struct{}), nil
	}
}

// keep logs in whenever the pool lacks a connection, unless it is resting.
func (p *pool) keep(ctx context.Context) {
	var last time.Time
	for jitter := 1.0; ctx.Err() == nil; {
		p.mu.Lock()
		p.eachIdle(func(*conn) {})
		lacking, pause := p.good < p.want && p.open < maxConns && !p.resting, p.pause
		p.mu.Unlock()

		var due <-chan time.Time
		if lacking {
			// The first attempt after one that worked is made at once.
			due = time.After(time.Until(last.Add(time.Duration(jitter * float64(pause)))))
		}
		select {
		case <-due:
			if p.rest() {
				continue
			}
			last, jitter = time.Now(), 1-rand.Float64()/4 //nolint:gosec // Jitter is no secret.
			p.connect(ctx)
		case <-p.wake:
		case <-ctx.Done():
		}
	}
}

// rest reports whether nobody needs the login that is due. The next call then waits for a
// new one, because the last failure says nothing about the database by that time.
func (p *pool) rest() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.resting, p.asked = !p.asked && p.unused(), false
	if p.resting {
		p.forgetFailure()
	}
	return p.resting
}

func (p *pool) connect(ctx context.Context) {
	opened, err := p.login.connect(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	longest := outagePause
	if err != nil && (p.open > 0 || pgutil.LoginRefused(err)) {
		longest = longPause
	}
	p.pause = min(max(2*p.pause, firstPause), longest)
	if err != nil {
		p.fail(err)
		return
	}

	c := &conn{Conn: opened, prepared: make(map[string]*pgconn.StatementDescription), used: p.clock.Now(), expires: math.MaxInt64}
	if config := p.login.config; config.MaxConnLifetime > 0 {
		c.expires = c.used + config.MaxConnLifetime + rand.N(config.MaxConnLifetimeJitter+1) //nolint:gosec // Jitter is no secret.
	}
	p.forgetFailure()
	p.open++
	p.good++
	p.offer(c)
}

// close parts politely with a server that answers, and hangs up on one that does not.
// No connection may be in use.
func (p *pool) close() {
	p.stop()
	p.mu.Lock()
	p.want = 0
	p.eachIdle(func(*conn) {})
	p.mu.Unlock()

	giveUp := time.AfterFunc(p.timeout, p.login.sockets.close)
	p.running.Wait()
	giveUp.Stop()
	p.login.sockets.close()
}
