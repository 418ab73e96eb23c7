package integration_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pglimit/pglimit/httpretry"
	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/testdb"
)

const retriedPath = "/v1/office/documents"

func keyedPost(secret string) demotest.Request {
	return demotest.Request{Method: http.MethodPost, Path: retriedPath, Secret: secret,
		Body: `{"title":"Plan"}`, Header: http.Header{"Idempotency-Key": {"one-key"}}}
}

// slowDocumentCommits widens the moment in which a document is written and its
// client does not know, so that races and kills land in it.
func slowDocumentCommits(t *testing.T, db *testdb.DB) {
	db.Exec(t, `
		CREATE FUNCTION demo.pause() RETURNS trigger LANGUAGE plpgsql
			AS 'BEGIN PERFORM pg_sleep(0.02); RETURN NULL; END';
		CREATE CONSTRAINT TRIGGER pause AFTER INSERT ON demo.documents
			INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION demo.pause()`)
}

func TestRacingPostsMakeOneDocument(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	opts := demotest.Options{DatabaseURL: db.URL}
	fleet := demotest.StartFleet(t, opts, opts)
	slowDocumentCommits(t, db)

	for _, tenant := range []string{"acme", "globex"} {
		post := keyedPost(fleet[0].NewKey(t, "key_"+tenant, tenant))
		replies := fleet.Flood(t, 60, post)
		t.Logf("%s: %d answered 201, %d answered 409", tenant, replies.Count(201), replies.Count(409))
		if replies.Count(201)+replies.Count(409) != 60 {
			t.Errorf("replies %v", replies)
		}
		ids := testdb.Value[[]int](t, db.Pool, `SELECT array_agg(id) FROM demo.documents WHERE workspace = $1`, tenant)
		if len(ids) != 1 {
			t.Fatalf("%s has the documents %v", tenant, ids)
		}
		later := fleet.Flood(t, 2, post)
		originals := 0
		for _, r := range append(replies, later...) {
			if r.Status == 201 && r.Body != fmt.Sprintf("{\"id\":%d}\n", ids[0]) {
				t.Errorf("a 201 says %q of document %d", r.Body, ids[0])
			}
			if r.Status == 201 && r.Header.Get("Idempotent-Replayed") == "" {
				originals++
			}
		}
		if originals != 1 || later.Count(201) != 2 {
			t.Errorf("%d responses are no replay; later retries got %v", originals, later)
		}
	}
}

// A lossyBalancer spreads requests over two demos, and drops every seventh 201
// after its document has committed.
type lossyBalancer struct {
	addrs     [2]atomic.Pointer[string]
	onLimited func()

	requests, created, dropped, broken, limited, replayed atomic.Int64
}

var errReplyDropped = errors.New("the reply is dropped")

func (b *lossyBalancer) start(t *testing.T) (url string) {
	server := httptest.NewServer(&httputil.ReverseProxy{
		// With no reused connections, net/http resends nothing by itself.
		Transport: &http.Transport{DisableKeepAlives: true},
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", *b.addrs[b.requests.Add(1)%2].Load()
		},
		ModifyResponse: func(res *http.Response) error {
			switch {
			case res.StatusCode == http.StatusTooManyRequests:
				b.limited.Add(1)
				b.onLimited()
				// The test's minutes pass early. A client that saw the window would not retry so soon.
				res.Header.Del("X-RateLimit-Window")
			case res.Header.Get("Idempotent-Replayed") == "true":
				b.replayed.Add(1)
			case res.StatusCode == http.StatusCreated && b.created.Add(1)%7 == 0:
				return errReplyDropped
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if errors.Is(err, errReplyDropped) {
				b.dropped.Add(1)
				panic(http.ErrAbortHandler)
			}
			b.broken.Add(1)
			w.WriteHeader(http.StatusBadGateway)
		},
	})
	t.Cleanup(server.Close)
	return server.URL
}

func TestDocumentsSurviveKillsDropsAndLimits(t *testing.T) {
	t.Parallel()
	const documents, kills = 500, 4
	db := testdb.New(t)
	opts := demotest.Options{DatabaseURL: db.URL, Timeout: 30 * time.Second}
	fleet := demotest.StartFleet(t, opts, opts)
	slowDocumentCommits(t, db)
	secret := fleet[0].NewKey(t, "importer", "acme")
	db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests, reason) VALUES ('importer', 'default', 200, 'test')`)

	// A minute passes on the database's clock after each 429, and the client's waits are cut to match.
	clock, limited := db.FreezeClock(t, time.Now()), make(chan struct{}, 1)
	balancer := &lossyBalancer{onLimited: func() {
		select {
		case limited <- struct{}{}:
		default:
		}
	}}
	for i, d := range fleet {
		balancer.addrs[i].Store(&d.Addr)
	}
	url := balancer.start(t) + retriedPath
	client := &http.Client{Timeout: 2 * time.Minute, Transport: &httpretry.Transport{
		Base: &http.Transport{DisableKeepAlives: true}, GenerateKeys: true, MaxAttempts: 100, MaxWait: 100 * time.Millisecond,
	}}

	ids, done := make([]int, documents), make(chan error, 1)
	go func() {
		group, ctx := errgroup.WithContext(t.Context())
		group.SetLimit(40)
		for i := range ids {
			group.Go(func() (err error) {
				ids[i], err = createRetried(ctx, client, url, secret, i)
				return err
			})
		}
		done <- group.Wait()
	}()

	var lastAdvance time.Time
	for killed, running := 0, true; running; {
		select {
		case err := <-done:
			if running = false; err != nil || killed == 0 {
				t.Fatalf("after %d kills: %v", killed, err)
			}
			t.Logf("%d kills", killed)
		case <-limited:
			// An instance repeats a denial for 500 ms, whatever the clock does.
			if time.Since(lastAdvance) > 600*time.Millisecond {
				clock.Advance(time.Minute)
				lastAdvance = time.Now()
			}
		case <-time.After(5 * time.Millisecond):
			if i := killed % 2; killed < kills && balancer.created.Load() > int64(50+100*killed) {
				fleet[i].Kill()
				fleet[i] = demotest.Start(t, opts)
				balancer.addrs[i].Store(&fleet[i].Addr)
				killed++
			}
		}
	}

	for name, n := range map[string]*atomic.Int64{
		"dropped": &balancer.dropped, "cut off by a kill": &balancer.broken, "answered 429": &balancer.limited, "replayed": &balancer.replayed,
	} {
		t.Logf("%d of %d attempts were %s", n.Load(), balancer.requests.Load(), name)
		if n.Load() == 0 {
			t.Errorf("no attempt was %s", name)
		}
	}
	stored := testdb.Value[[]int](t, db.Pool, `SELECT array_agg(id ORDER BY title::integer) FROM demo.documents`)
	if !slices.Equal(stored, ids) {
		t.Errorf("%d rows for %d documents\nstored: %v\nthe client was told: %v", len(stored), documents, stored, ids)
	}
}

func createRetried(ctx context.Context, client *http.Client, url, secret string, title int) (id int, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(fmt.Sprintf(`{"title":"%d"}`, title)))
	if err != nil {
		return 0, err
	}
	req.Header.Set("X-API-Key", secret)
	req.Header.Set("Content-Type", "application/json")
	res, err := client.Do(req)
	if err != nil {
		return 0, err
	}
	defer res.Body.Close()
	if res.StatusCode != http.StatusCreated {
		return 0, fmt.Errorf("document %d: %s", title, res.Status)
	}
	var body struct{ ID int }
	err = json.NewDecoder(res.Body).Decode(&body)
	return body.ID, err
}
