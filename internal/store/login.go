package store

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// connectTimeout bounds how long a dead address delays the return to exact counting.
const connectTimeout = 2 * time.Second

// A login opens connections as the application's pool does. It runs the hooks that belong
// to a connection, and no tracer or hook that belongs to a request: those expect a
// request's context, and would see other requests' keys.
type login struct {
	config  *pgxpool.Config
	sockets *sockets
}

func newLogin(config *pgxpool.Config, timeout time.Duration) *login {
	conn := config.ConnConfig
	conn.Tracer = nil
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, max(connectTimeout, timeout))
	l := &login{config: config, sockets: newSockets(conn.DialFunc, conn.ConnectTimeout)}
	conn.DialFunc = l.sockets.dial
	if conn.RuntimeParams == nil {
		conn.RuntimeParams = make(map[string]string)
	}
	conn.RuntimeParams["client_encoding"] = "UTF8"
	conn.RuntimeParams["application_name"] = strings.TrimSpace("pglimit " + conn.RuntimeParams["application_name"])
	return l
}

// timeout bounds a whole login. The connect timeout applies to each host, and to no hook.
func (l *login) timeout() time.Duration { return 5 * l.sockets.timeout }

func (l *login) connect(ctx context.Context) (*pgx.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, l.timeout())
	defer cancel()
	config := l.config.ConnConfig.Copy()
	if l.config.BeforeConnect != nil {
		if err := l.config.BeforeConnect(ctx, config); err != nil {
			return nil, err
		}
		config.Tracer = nil
	}
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil || l.config.AfterConnect == nil {
		return conn, err
	}
	if err := l.config.AfterConnect(ctx, conn); err != nil {
		_ = conn.Close(ctx)
		return nil, err
	}
	return conn, nil
}

func (l *login) disconnect(conn *pgx.Conn) {
	ctx, cancel := context.WithTimeout(l.sockets.closing, l.sockets.timeout)
	defer cancel()
	if l.config.BeforeClose != nil {
		l.config.BeforeClose(conn)
	}
	_ = conn.Close(ctx) // The socket is closed in any case.
}
