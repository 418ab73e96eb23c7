package recipes

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/testdb"
	"github.com/pglimit/pglimit/pglimit"
)

func TestSpanAttributes(t *testing.T) {
	config := perMinute(1)
	config.OnDecision = func(ctx context.Context, _ pglimit.Request, d pglimit.Decision) {
		trace.SpanFromContext(ctx).SetAttributes(
			attribute.Bool("ratelimit.allowed", d.Allowed),
			attribute.String("ratelimit.policy", d.Policy),
			attribute.Int("ratelimit.remaining", d.Remaining),
			attribute.Bool("ratelimit.degraded", d.Degraded),
		)
	}
	mw, err := httpmw.New(newLimiter(t, testdb.New(t), config), httpmw.Config{
		Identify: func(*http.Request) (httpmw.Caller, error) { return httpmw.Caller{Key: "key_1"}, nil },
	})
	testdb.Require(t, err)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /documents/{id}", func(http.ResponseWriter, *http.Request) {})
	spans := tracetest.NewSpanRecorder()
	handler := otelhttp.NewHandler(mw.Handler(mux), "api",
		otelhttp.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))))

	for i, allowed := range []bool{true, false, false} {
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/documents/7", nil))
		got := attribute.NewSet(spans.Ended()[i].Attributes()...)
		for _, want := range []attribute.KeyValue{
			attribute.Bool("ratelimit.allowed", allowed),
			attribute.String("ratelimit.policy", "default"),
			attribute.Int("ratelimit.remaining", 0),
			attribute.Bool("ratelimit.degraded", false),
		} {
			if value, _ := got.Value(want.Key); value != want.Value {
				t.Errorf("request %d: %s = %v, want %v", i, want.Key, value.AsInterface(), want.Value.AsInterface())
			}
		}
	}
	if name := spans.Ended()[0].Name(); name != "GET /documents/{id}" {
		t.Errorf("the span is named %q, want the route's pattern", name)
	}
}
