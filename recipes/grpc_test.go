package recipes

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func limitUnary(lim *pglimit.Limiter) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		d, err := lim.Allow(ctx, pglimit.Request{Key: keyID(ctx)})
		switch {
		case errors.Is(err, pglimit.ErrUnavailable):
			return nil, status.Error(codes.Unavailable, "try again shortly")
		case errors.Is(err, pglimit.ErrInvalidRequest):
			return nil, status.Error(codes.Internal, "the request cannot be counted")
		case err != nil:
			return nil, status.FromContextError(err).Err()
		case d.Allowed:
			return next(ctx, req)
		case d.NeverFits:
			return nil, status.Error(codes.ResourceExhausted, "the request can never fit the rate limit")
		}
		denial, err := status.New(codes.ResourceExhausted, "rate limit exceeded").
			WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(d.RetryAfter)})
		if err != nil {
			return nil, err
		}
		return nil, denial.Err()
	}
}

// keyID stands for what the application's authentication has found.
func keyID(ctx context.Context) string { return metadata.ValueFromIncomingContext(ctx, "key")[0] }

func TestGRPCInterceptor(t *testing.T) {
	db := testdb.New(t)
	clock := db.FreezeClock(t, time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC))
	lim := newLimiter(t, db, perMinute(1))

	server := grpc.NewServer(grpc.UnaryInterceptor(limitUnary(lim)))
	healthpb.RegisterHealthServer(server, health.NewServer())
	listener := bufconn.Listen(1 << 16)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	conn, err := grpc.NewClient("passthrough:///test", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	testdb.Require(t, err)
	defer conn.Close()

	expect := func(key string, code codes.Code, wait time.Duration) {
		t.Helper()
		ctx := metadata.AppendToOutgoingContext(t.Context(), "key", key)
		_, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
		var told time.Duration
		for _, detail := range status.Convert(err).Details() {
			if info, ok := detail.(*errdetails.RetryInfo); ok {
				told = info.GetRetryDelay().AsDuration()
			}
		}
		if status.Code(err) != code || told != wait {
			t.Errorf("key %q: got %v with a wait of %v, want %v with %v", key, err, told, code, wait)
		}
	}
	expect("key_1", codes.OK, 0)
	clock.Advance(15 * time.Second)
	expect("key_1", codes.ResourceExhausted, 45*time.Second)
	expect("key_2", codes.OK, 0)
	db.Exec(t, "SELECT pglimit.set_limit('key_3', 0)")
	expect("key_3", codes.ResourceExhausted, 0)
	expect("", codes.Internal, 0)
	lim.Close()
	expect("key_4", codes.Unavailable, 0)
}
