package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/testdb"
)

func TestAKeyCoversOneRequestOfOneTenant(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		a := newApp(t, idempotency.Config{})
		h := protect(a, created)
		first := call{key: "k"}.to(h).want(t, "201")
		for _, spelling := range []string{"k", `"k"`, " k "} {
			again := call{key: spelling}.to(h).want(t, "201 replayed")
			if again.Body.String() != first.Body.String() || again.Header().Get("Location") != "/documents/1" {
				t.Errorf("replayed %v %s", again.Header(), again.Body)
			}
		}
		for _, other := range []call{{body: "other"}, {method: "PATCH"}, {uri: "/notes"}, {uri: "/documents?draft"}, {uri: "/documentst", body: "itle"}} {
			other.key = "k"
			other.to(h).want(t, reused)
		}
		call{key: "k", uri: "/v2/documents"}.to(http.StripPrefix("/v2", h)).want(t, reused)
		a.wantDocuments(t, 1)

		for _, fresh := range []call{{key: "k", tenant: "globex"}, {key: "K"}, {key: "ek", tenant: "acm"}, {key: `'); --`}, {}, {}} {
			fresh.to(h).want(t, "201")
		}
		a.wantDocuments(t, 7)
		if n := a.count(t, "documents WHERE title = 'title'"); n != 7 {
			t.Errorf("the body reached the handler %d times", n)
		}
	})
}

func TestInFlight(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		a := newApp(t, idempotency.Config{})
		h := protect(a, created)
		resume := stall(t, a, protect, call{key: "k"}.request(t.Context()), created)
		if res := (call{key: "k"}).to(h).want(t, inFlight); res.Header().Get("Retry-After") != "1" {
			t.Errorf("header %v", res.Header())
		}
		call{key: "other"}.to(h).want(t, "201")
		call{key: "k", tenant: "globex"}.to(h).want(t, "201")
		resume().want(t, "201")
		call{key: "k"}.to(h).want(t, "201 replayed")
		a.wantDocuments(t, 3)
	})
}

func TestRacingRequests(t *testing.T) {
	for name, urlOf := range map[string]func(*testing.T, *testdb.DB) string{
		"direct":    func(_ *testing.T, db *testdb.DB) string { return db.URL },
		"PgBouncer": func(t *testing.T, db *testdb.DB) string { return db.PgBouncer(t) },
		"serializable": func(t *testing.T, db *testdb.DB) string {
			db.Exec(t, "ALTER DATABASE "+db.Name+" SET default_transaction_isolation = serializable")
			return db.URL
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBothModes(t, func(t *testing.T, protect mode) {
				db := newDB(t)
				a := startApp(t, db, testdb.Connect(t, urlOf(t, db)), idempotency.Config{})
				const keys = 5
				for key := range keys {
					h, c := protect(a, created), call{key: fmt.Sprint(key)}
					if got := race(h, c); got["201"] != 1 || got["201"]+got["201 replayed"]+got[inFlight] != racers {
						t.Errorf("answers %v", got)
					}
					if got := race(h, c); name != "serializable" && got["201 replayed"] != racers {
						t.Errorf("answers to a finished key %v", got)
					}
				}
				a.wantDocuments(t, keys)
			})
		})
	}
}

const racers = 20

func race(h http.Handler, c call) map[string]int {
	var wg sync.WaitGroup
	replies := make([]reply, racers)
	for i := range replies {
		wg.Go(func() { replies[i] = c.to(h) })
	}
	wg.Wait()
	counts := map[string]int{}
	for _, r := range replies {
		counts[r.String()]++
	}
	return counts
}

func TestBadRequests(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		a := newApp(t, idempotency.Config{Required: true, MaxRequestBytes: 10})
		h := protect(a, created)
		for _, c := range []struct {
			want  string
			spoil func(*http.Request)
		}{
			{"400 IDEMPOTENCY_KEY_MISSING", func(r *http.Request) { r.Header.Del("Idempotency-Key") }},
			{"400 IDEMPOTENCY_KEY_MALFORMED", func(r *http.Request) { r.Header.Set("Idempotency-Key", "") }},
			{"400 IDEMPOTENCY_KEY_MALFORMED", func(r *http.Request) { r.Header.Add("Idempotency-Key", "two") }},
			{"400 REQUEST_INCOMPLETE", func(r *http.Request) { r.Body = io.NopCloser(iotest.ErrReader(errors.New("reset"))) }},
			{"413 REQUEST_TOO_LARGE", func(r *http.Request) { r.ContentLength = 11 }},
			{"413 REQUEST_TOO_LARGE", func(r *http.Request) {
				r.ContentLength, r.Body = -1, io.NopCloser(strings.NewReader("eleven long"))
			}},
			{internal, func(r *http.Request) { r.Header.Del("Tenant") }},
			{internal, func(r *http.Request) { _, _ = io.ReadAll(r.Body) }},
		} {
			r := call{key: "k"}.request(t.Context())
			c.spoil(r)
			serve(h, r).want(t, c.want)
		}
		a.wantDocuments(t, 0)
		a.log.await(t, "no scope", "consumed the request's body")
		if a.log.count("no scope") != 1 || a.log.count("consumed the request's body") != 1 {
			t.Errorf("log: %s", &a.log.buf)
		}
		call{key: "k", body: "ten bytes!"}.to(h).want(t, "201")
		call{method: "GET"}.to(h).want(t, "201")
		call{method: "GET", key: "k"}.to(h).want(t, "201")
	})
}

func TestOwnErrorBody(t *testing.T) {
	t.Parallel()
	a := newApp(t, idempotency.Config{Required: true, WriteError: func(w http.ResponseWriter, _ *http.Request, e idempotency.Error) {
		http.Error(w, e.Code, e.Status)
	}})
	if res := (call{}).to(inTx(a, created)).want(t, "400"); res.Body.String() != "IDEMPOTENCY_KEY_MISSING\n" {
		t.Errorf("body %q", res.Body)
	}
}

func TestReplayedHeaders(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		h := protect(newApp(t, idempotency.Config{}), func(w http.ResponseWriter, _ *http.Request, _ int) {
			w.WriteHeader(http.StatusEarlyHints)
			for _, name := range []string{"Set-Cookie", "Authorization", "X-RateLimit-Remaining", "X-Rate-Limit-Remaining", "RateLimit", "RateLimit-Policy", "Vary", "Link", "Link"} {
				w.Header().Add(name, "inner")
			}
			w.Header().Set("Content-Type", "image/png")
			_, _ = w.Write([]byte("\x00\xff"))
			if err := http.NewResponseController(w).Flush(); err != nil {
				t.Error(err)
			}
			w.Header().Set("Too-Late", "inner")
		})
		behindMiddleware := func(id string) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("X-Request-Id", id)
				w.Header().Set("X-RateLimit-Remaining", id)
				w.Header().Set("Vary", "Origin")
				h.ServeHTTP(w, r)
			})
		}
		first := call{key: "k"}.to(behindMiddleware("1")).want(t, "200")
		if got := first.Header(); got.Get("Set-Cookie") != "inner" || got.Get("X-Request-Id") != "1" {
			t.Errorf("first response's header %v", got)
		}
		again := call{key: "k"}.to(behindMiddleware("2"))
		want := http.Header{
			"Content-Type": {"image/png"}, "Idempotent-Replayed": {"true"}, "Link": {"inner", "inner"},
			"Vary": {"Origin", "inner"}, "X-Ratelimit-Remaining": {"2"}, "X-Request-Id": {"2"},
		}
		if diff := cmp.Diff(want, again.Header()); diff != "" || again.Body.String() != "\x00\xff" {
			t.Errorf("replayed body %q, header (-want +got):\n%s", again.Body, diff)
		}
	})
}

func TestA429IsNeverStored(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		a := newApp(t, idempotency.Config{})
		call{key: "k"}.to(protect(a, func(w http.ResponseWriter, _ *http.Request, _ int) {
			w.WriteHeader(http.StatusTooManyRequests)
		})).want(t, "429")
		call{key: "k"}.to(protect(a, created)).want(t, "201")
		call{key: "k"}.to(protect(a, created)).want(t, "201 replayed")
	})
}

func TestALostClientsResponseIsStoredWhole(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		a := newApp(t, idempotency.Config{})
		ctx, hangUp := context.WithCancel(t.Context())
		gone := make(chan (<-chan struct{}), 1)
		const chunks, chunk = 500, "a piece of a long response\n"
		h := protect(a, func(w http.ResponseWriter, r *http.Request, _ int) {
			hangUp()
			<-<-gone
			for range chunks {
				if _, err := io.WriteString(w, chunk); err != nil || r.Context().Err() != nil {
					return
				}
			}
		})
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			gone <- r.Context().Done()
			h.ServeHTTP(w, r)
		}))
		r := call{key: "k", uri: server.URL + "/documents"}.request(ctx)
		r.RequestURI = ""
		if res, err := server.Client().Do(r); err == nil {
			_ = res.Body.Close()
			t.Error("the client got a response")
		}
		server.Close()

		if res := (call{key: "k"}).to(protect(a, created)).want(t, "200 replayed"); res.Body.String() != strings.Repeat(chunk, chunks) {
			t.Errorf("replayed %d bytes", res.Body.Len())
		}
		a.wantDocuments(t, 1)
	})
}

func TestKeysExpireAfterADay(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		a := newApp(t, idempotency.Config{SweepInterval: -1})
		clock, h := a.db.FreezeClock(t, time.Now()), protect(a, created)
		call{key: "k"}.to(h).want(t, "201")
		clock.Advance(24*time.Hour - time.Microsecond)
		call{key: "k"}.to(h).want(t, "201 replayed")
		clock.Advance(time.Microsecond)

		next := call{key: "k", body: "another"}
		resume := stall(t, a, protect, next.request(t.Context()), created)
		next.to(h).want(t, inFlight)
		resume().want(t, "201")
		if res := next.to(h).want(t, "201 replayed"); res.Body.String() != `{"id":2}` {
			t.Errorf("replayed %s", res.Body)
		}
	})
}

func TestTwoLayersDoNotCollide(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		a := newApp(t, idempotency.Config{Required: true})
		h := a.AtMostOnce(protect(a, created))
		call{key: "k"}.to(h).want(t, "201")
		call{key: "k"}.to(h).want(t, "201 replayed")
		a.wantDocuments(t, 1)
	})
}

func TestTheTableHoldsNoSecret(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		a := newApp(t, idempotency.Config{})
		const secret = "hunter2"
		c := call{key: secret, tenant: secret, uri: "/keys?token=" + secret, body: secret}
		h := protect(a, func(w http.ResponseWriter, _ *http.Request, _ int) {
			w.Header().Set("Location", secret)
			fmt.Fprint(w, secret)
		})
		c.to(h).want(t, "200")
		if res := c.to(h).want(t, "200 replayed"); res.Body.String() != secret {
			t.Errorf("replayed %q", res.Body)
		}
		c.key = "another"
		c.to(h).want(t, "200")
		if n := a.count(t, "pglimit.idempotency_keys WHERE position('"+secret+"' IN id || fingerprint || response) = 0"); n != 2 {
			t.Errorf("only %d rows are free of the secret", n)
		}
		// Equal fingerprints would let a reader of the table test guesses at a body.
		if n := testdb.Value[int](t, a.db.Pool, "SELECT count(DISTINCT fingerprint) FROM pglimit.idempotency_keys"); n != 2 {
			t.Error("a fingerprint does not depend on the key")
		}

		a.db.Exec(t, `UPDATE pglimit.idempotency_keys SET response = response || '\x00'::bytea`)
		c.to(h).want(t, internal)
		a.log.await(t, "damaged")
		if a.log.count("damaged") != 1 || a.log.count(secret) != 0 {
			t.Errorf("log: %s", &a.log.buf)
		}
	})
}

func TestChangingTheSecretRunsNothingTwice(t *testing.T) {
	t.Parallel()
	a := newApp(t, idempotency.Config{Secret: []byte("the first secret")})
	call{key: "k"}.to(inTx(a, created)).want(t, "201")
	call{key: "k"}.to(inTx(a, created)).want(t, "201 replayed")
	b := startApp(t, a.db, a.pool, idempotency.Config{Secret: []byte("the second secret")})
	call{key: "k"}.to(inTx(b, created)).want(t, reused)
}
