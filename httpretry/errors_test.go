package httpretry_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pglimit/pglimit/httpretry"
)

// attempts sends req through base with up to two attempts, and counts them.
func attempts(base http.RoundTripper, req *http.Request) (n int, err error) {
	res, err := (&httpretry.Transport{MaxAttempts: 2, MaxWait: time.Millisecond, Base: roundTripFunc(func(r *http.Request) (*http.Response, error) {
		n++
		return base.RoundTrip(r)
	})}).RoundTrip(req)
	if err == nil {
		_ = res.Body.Close()
	}
	return n, err
}

func startTLS(t *testing.T, config *tls.Config) *httptest.Server {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog, server.TLS = log.New(io.Discard, "", 0), config
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

func TestMistakesInSetUpFailAtOnce(t *testing.T) {
	untrusted := startTLS(t, nil)
	mutual := startTLS(t, &tls.Config{ClientAuth: tls.RequireAnyClientCert, MaxVersion: tls.VersionTLS12})
	outdated := startTLS(t, &tls.Config{MinVersion: tls.VersionTLS10, MaxVersion: tls.VersionTLS11})
	plain := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodConnect:
			w.WriteHeader(http.StatusProxyAuthRequired)
		case r.URL.Path == "/ssh":
			_, _ = io.Copy(io.Discard, r.Body) // Closing on unread bytes would reset the connection.
			conn, _, _ := http.NewResponseController(w).Hijack()
			_, _ = io.WriteString(conn, "SSH-2.0\r\n")
			_ = conn.Close()
		default:
			_, _ = io.Copy(io.Discard, r.Body)
		}
	}))
	defer plain.Close()
	get := func(url string, header ...string) *http.Request { return request(t.Context(), "GET", url, header...) }
	badMethod, badLength := get(plain.URL), get(plain.URL)
	badMethod.Method, badLength.ContentLength = "GET IT", 100
	direct := &http.Transport{DisableKeepAlives: true}
	proxied := &http.Transport{Proxy: func(*http.Request) (*url.URL, error) { return url.Parse(plain.URL) }}
	unknownHost := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		return nil, &net.OpError{Op: "dial", Err: &net.DNSError{Err: "no such host", IsNotFound: true}}
	}}

	for want, c := range map[string]struct {
		base http.RoundTripper
		req  *http.Request
	}{
		"certificate":                   {direct, get(untrusted.URL)},
		"unsupported protocol scheme":   {direct, get("/documents")},
		"no Host":                       {direct, get("http:///documents")},
		"invalid header field value":    {direct, get(untrusted.URL, "X-Api-Key", "secret\n")},
		"invalid header field name":     {direct, get(plain.URL, "X Api Key", "secret")},
		"invalid method":                {direct, badMethod},
		"ContentLength=100":             {direct, badLength},
		"invalid port":                  {direct, get("http://127.0.0.1:99999")},
		"not look like a TLS handshake": {direct, get(strings.Replace(plain.URL, "http", "https", 1))},
		"malformed HTTP response":       {direct, get(plain.URL + "/ssh")},
		"handshake failure":             {mutual.Client().Transport, get(mutual.URL)},
		"protocol version":              {outdated.Client().Transport, get(outdated.URL)},
		"Proxy Authentication Required": {proxied, get(untrusted.URL)},
		"no such host":                  {unknownHost, get(documents)},
	} {
		if n, err := attempts(c.base, c.req); n != 1 || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%v after %d attempts, want %q after one", err, n, want)
		}
	}
}

// refusingAddress returns the client's end of a connection, where nothing can listen.
// A closed listener would not do: another test may get its port, and a process that is
// being forked keeps it open for a moment.
func refusingAddress(t *testing.T) string {
	server := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(server.Close)
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", server.Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn.LocalAddr().String()
}

func TestAPostThatGotNoConnectionIsRetried(t *testing.T) {
	t.Parallel()
	if n, err := attempts(&http.Transport{}, request(t.Context(), "POST", "http://"+refusingAddress(t))); n != 2 || !strings.Contains(fmt.Sprint(err), "refused") {
		t.Errorf("%v after %d attempts", err, n)
	}

	for name, dial := range map[string]func() (net.Conn, error){
		"the resolver fails": func() (net.Conn, error) {
			return nil, &net.DNSError{Err: "server misbehaving", IsTemporary: true}
		},
		"the handshake is cut off": func() (net.Conn, error) {
			client, server := net.Pipe()
			return client, server.Close()
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			base := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return dial() }}
			if n, err := attempts(base, request(t.Context(), "POST", "https://api.test")); n != 2 {
				t.Errorf("%s: %v after %d attempts", name, err, n)
			}
		})
	}
}

// X-Idempotency-Key makes net/http resend the POST by itself, so that the error
// of a request which the server has acted on is a refused connection.
func TestAPostThatWasSentBeforeARefusalIsNotRetried(t *testing.T) {
	t.Parallel()
	var posts atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); r.Method == http.MethodPost {
			posts.Add(1)
			panic(http.ErrAbortHandler)
		}
	}))
	defer server.Close()
	refusing := refusingAddress(t)
	base := &http.Transport{DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		if posts.Load() > 0 {
			address = refusing
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}}
	// net/http resends only on a connection that it has reused. It gives one up if a
	// request's body is slow to be written, so this request has none.
	first := request(t.Context(), "GET", server.URL)
	first.Body, first.ContentLength = nil, 0
	send(base, first)
	n, err := attempts(base, request(t.Context(), "POST", server.URL, "X-Idempotency-Key", "k"))
	if n != 1 || posts.Load() != 1 || !strings.Contains(fmt.Sprint(err), "refused") {
		t.Errorf("%v after %d attempts, of which %d arrived", err, n, posts.Load())
	}
}
