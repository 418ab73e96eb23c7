package httpmw_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"

	"github.com/pglimit/pglimit/httpmw"
)

func TestAddressesBehindAProxy(t *testing.T) {
	t.Parallel()
	var key string
	mw := newRig(t).middleware(httpmw.Config{Identify: func(r *http.Request) (httpmw.Caller, error) {
		caller := httpmw.ByAddress(middleware.GetClientIPAddr(r.Context()))
		key = caller.Key
		return caller, nil
	}})
	r := chi.NewRouter()
	r.Use(
		middleware.ClientIPFromRemoteAddr,
		httpmw.StripPorts("X-Forwarded-For"),
		middleware.ClientIPFromXFF("10.0.0.0/8"),
		mw.Handler,
	)
	r.Get("/", ok)

	for _, c := range []struct{ peer, forwarded, key string }{
		{"10.0.0.1:1", "192.0.2.7", "ip:192.0.2.7"},
		{"10.0.0.1:1", "192.0.2.7:51234", "ip:192.0.2.7"},
		{"10.0.0.1:1", "198.51.100.1, 192.0.2.7:1 , 10.0.0.2:443", "ip:192.0.2.7"},
		{"10.0.0.1:1", "nonsense, [::ffff:192.0.2.7]:80", "ip:192.0.2.7"},
		{"10.0.0.1:1", "::ffff:192.0.2.7:80", "ip:192.0.2.7"},
		{"10.0.0.1:1", "[2002:c000:207:9::1]:80", "ip:192.0.2.7"},
		{"10.0.0.1:1", "[2001:db8::1]", "ip:2001:db8::/64"},
		{"10.0.0.1:1", "2001:db8::1", "ip:2001:db8::/64"},
		{"10.0.0.1:1", "[2001:db8::1%eth0]:80", "ip:2001:db8::/64"},
		{"10.0.0.1:1", "2001:db8:0:0:1:2:3:4:51234", "ip:2001:db8::/64"},
		{"10.0.0.1:1", "", "ip:10.0.0.1"},
		{"10.0.0.1:1", "192.0.2.7, unknown", "ip:10.0.0.1"},
		{"203.0.113.9:1", "192.0.2.7:80", "ip:203.0.113.9"},
		{"[fe80::1%eth0]:1", "", "ip:fe80::/64"},
	} {
		request, w := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
		request.RemoteAddr = c.peer
		request.Header.Set("X-Forwarded-For", c.forwarded)
		r.ServeHTTP(w, request)
		expect(t, w, 200)
		equal(t, c.peer+" for "+c.forwarded, key, c.key)
		equal(t, "the original request's header", request.Header.Get("X-Forwarded-For"), c.forwarded)
	}
}
