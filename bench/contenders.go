package main

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/ulule/limiter/v3"
	ululeredis "github.com/ulule/limiter/v3/drivers/store/redis"

	"github.com/pglimit/pglimit/pglimit"
)

const (
	library   = "pglimit"
	inSQL     = "pglimit.allow"
	upsert    = "upsert"
	ulule     = "ulule"
	redisRate = "redis_rate"
	pipelined = "ulule-pipelined"
)

var contenderNames = []string{library, inSQL, upsert, ulule, redisRate, pipelined}

var errDegraded = errors.New("a decision was degraded")

type (
	allowFunc  = func(ctx context.Context, who subject) (bool, error)
	countFunc  = func(ctx context.Context, key string) (bool, error)
	decideFunc = func(*pglimit.Limiter, context.Context, pglimit.Request) (pglimit.Decision, error)
	dialFunc   = func(ctx context.Context, network, addr string) (net.Conn, error)
)

// A spec is what every contender is asked to enforce, and how it reaches its server.
type spec struct {
	policies []pglimit.Policy // all of them apply to each request
	callers  int
	dial     dialFunc // nil for a direct connection
	distant  bool     // the round trip is long

	// pglimit's own.
	plan   string
	linger time.Duration
	decide decideFunc // Allow unless set
}

func (s spec) policyNames() (names []string) {
	for _, p := range s.policies {
		names = append(names, p.Name)
	}
	return names
}

// An instance is one contender, as one process of an application would hold it.
type instance struct {
	allow allowFunc
	close func()

	// The limiter itself, where it has a middleware.
	pglimit *pglimit.Limiter
	ulule   *limiter.Limiter
}

func (b *bench) open(ctx context.Context, contender string, db *database, s spec) (in instance, err error) {
	switch contender {
	case library:
		return openPglimit(ctx, db, s)
	case inSQL:
		return openAllow(ctx, db, s, min(s.callers, b.upsertConns))
	case upsert:
		return openUpsert(ctx, db, s, min(s.callers, b.upsertConns))
	}
	options := b.redis.options()
	options.Dialer = s.dial
	options.PoolSize = s.callers
	if !s.distant {
		options.PoolSize = min(s.callers, b.redisConns)
	}
	client := redis.NewClient(options)
	switch contender {
	case ulule:
		in, err = openUlule(client, s)
	case redisRate:
		in = openRedisRate(client, s)
	case pipelined:
		in, err = openPipelined(client, s)
	}
	if err == nil && contender != pipelined {
		err = openRedisConns(ctx, client, options.PoolSize)
	}
	if err != nil {
		return in, errors.Join(err, client.Close())
	}
	in.close = func() { _ = client.Close() } // The round's result is already known.
	return in, nil
}

func openPglimit(ctx context.Context, db *database, s spec) (instance, error) {
	pool, err := db.connect(ctx, 1, s.dial) // The limiter opens its own connections.
	if err != nil {
		return instance{}, err
	}
	lim, err := pglimit.New(ctx, pool, pglimit.Config{Policies: s.policies, Linger: s.linger})
	if err != nil {
		pool.Close()
		return instance{}, err
	}
	names, decide := s.policyNames(), s.decide
	if decide == nil {
		decide = (*pglimit.Limiter).Allow
	}
	return instance{
		pglimit: lim,
		close:   func() { lim.Close(); pool.Close() },
		allow: func(ctx context.Context, who subject) (bool, error) {
			d, err := decide(lim, ctx, pglimit.Request{Key: who.key, Workspace: who.workspace, Plan: s.plan, Policies: names})
			if d.Degraded {
				return false, errDegraded
			}
			return d.Allowed, err
		},
	}, nil
}

// openAllow decides as a service in another language would, with a statement for each request.
func openAllow(ctx context.Context, db *database, s spec, conns int) (instance, error) {
	pool, err := db.connect(ctx, conns, s.dial)
	if err != nil {
		return instance{}, err
	}
	names := s.policyNames()
	allow := func(ctx context.Context, who subject) (allowed bool, err error) {
		err = pool.QueryRow(ctx, "SELECT allowed FROM pglimit.allow($1, workspace => $2, policies => $3)", who.key, who.workspace, names).Scan(&allowed)
		return allowed, err
	}
	return instance{allow: allow, close: pool.Close}, nil
}

// upsertSQL is the limiter that a team writes in an afternoon: one prepared
// statement, committed as the server's defaults have it.
const upsertSQL = `
INSERT INTO plain_counters AS c VALUES ($1, now(), 1)
ON CONFLICT (key) DO UPDATE
SET window_start = CASE WHEN c.window_start + $2::interval <= now() THEN now() ELSE c.window_start END,
    count        = CASE WHEN c.window_start + $2::interval <= now() THEN 1 ELSE c.count + 1 END
RETURNING count, window_start`

func openUpsert(ctx context.Context, db *database, s spec, conns int) (instance, error) {
	pool, err := db.connect(ctx, conns, s.dial)
	if err != nil {
		return instance{}, err
	}
	allow := inTurn(s.policies, func(p pglimit.Policy) countFunc {
		return func(ctx context.Context, key string) (bool, error) {
			var count int
			var start time.Time
			err := pool.QueryRow(ctx, upsertSQL, key, p.Window).Scan(&count, &start)
			return count <= p.Limit, err
		}
	})
	return instance{allow: allow, close: pool.Close}, nil
}

// openPipelined follows go-redis's advice: the default on loopback, and full
// duplex where there is a round trip to overlap.
func openPipelined(client *redis.Client, s spec) (instance, error) {
	options := redis.DefaultBlockingAutoPipelineOptions()
	options.FullDuplex = s.distant
	pipeline, err := client.AutoPipelineWithOptions(options)
	if err != nil {
		return instance{}, err
	}
	return openUlule(pipeline, s)
}

func openUlule(client ululeredis.Client, s spec) (in instance, err error) {
	store, err := ululeredis.NewStore(client)
	if err != nil {
		return in, err
	}
	in.allow = inTurn(s.policies, func(p pglimit.Policy) countFunc {
		lim := limiter.New(store, limiter.Rate{Period: p.Window, Limit: int64(p.Limit)})
		in.ulule = lim
		return func(ctx context.Context, key string) (bool, error) {
			state, err := lim.Get(ctx, key)
			return !state.Reached, err
		}
	})
	return in, nil
}

func openRedisRate(client *redis.Client, s spec) instance {
	lim := redis_rate.NewLimiter(client)
	return instance{allow: inTurn(s.policies, func(p pglimit.Policy) countFunc {
		// The burst is what admits the load. At a rate as high, a request's share of
		// the period would round to nothing, and the script would skip its write.
		limit := redis_rate.Limit{Burst: p.Limit, Rate: min(p.Limit, 600), Period: p.Window}
		return func(ctx context.Context, key string) (bool, error) {
			result, err := lim.Allow(ctx, key, limit)
			return err == nil && result.Allowed > 0, err
		}
	})}
}

// inTurn makes one call for each policy, as a limiter that knows of only one must.
// Peers meet one policy for keys and one for workspaces at most, so names need no prefix.
func inTurn(policies []pglimit.Policy, build func(pglimit.Policy) countFunc) allowFunc {
	calls := make([]countFunc, len(policies))
	for i, p := range policies {
		calls[i] = build(p)
	}
	return func(ctx context.Context, who subject) (bool, error) {
		for i, call := range calls {
			name := who.key
			if policies[i].Per == pglimit.PerWorkspace {
				name = who.workspace
			}
			if allowed, err := call(ctx, name); !allowed || err != nil {
				return false, err
			}
		}
		return true, nil
	}
}
