package idempotency_test

import (
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/testdb"
)

func tooManyRequests(w http.ResponseWriter, _ *http.Request, _ int) {
	w.WriteHeader(http.StatusTooManyRequests)
}

// finishOnABusyPool ends a request with the key k while its instance's only
// connection is taken. The connection stays taken until release is called.
func finishOnABusyPool(t *testing.T, end ending) (a *app, res reply, release func()) {
	db := newDB(t)
	a = startApp(t, db, testdb.Connect(t, db.URL+"&pool_max_conns=1"), idempotency.Config{})
	resume := stall(t, a, atMostOnce, call{key: "k"}.request(t.Context()), end)
	conn, err := a.pool.Acquire(t.Context())
	testdb.Require(t, err)
	release = sync.OnceFunc(conn.Release)
	t.Cleanup(release)
	res = resume()
	if a.pool.Stat().CanceledAcquireCount() != 0 {
		t.Error("the response waited until the wait for a connection timed out")
	}
	return a, res, release
}

func TestABusyPoolDelaysNoResponseAndLosesNone(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		end          ending
		first, retry string
	}{{created, "201", "201 replayed"}, {tooManyRequests, "429", "201"}} {
		t.Run(c.first, func(t *testing.T) {
			t.Parallel()
			a, res, release := finishOnABusyPool(t, c.end)
			res.want(t, c.first)
			other := atMostOnce(startApp(t, a.db, a.db.Pool, idempotency.Config{}), created)
			call{key: "k"}.to(other).want(t, inFlight)
			time.Sleep(6 * time.Second) // longer than any one database call may take
			release()
			call{key: "k"}.to(atMostOnce(a, created)).want(t, c.retry)
			call{key: "k"}.to(other).want(t, "201 replayed")
		})
	}
}

func TestCloseWaitsForAResponseToBeStored(t *testing.T) {
	t.Parallel()
	a, _, release := finishOnABusyPool(t, created)
	time.AfterFunc(200*time.Millisecond, release)
	a.Close()
	if n := a.count(t, "pglimit.idempotency_keys WHERE response IS NOT NULL"); n != 1 {
		t.Errorf("%d responses are stored", n)
	}
}

func TestCloseGivesUpOnAPoolThatStaysBusy(t *testing.T) {
	t.Parallel()
	a, _, _ := finishOnABusyPool(t, created)
	a.Close()
	a.log.await(t, "is failing")
}

func TestAResponseIsStoredAfterAnOutage(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	db.Exec(t, documentsTable)
	a := startApp(t, db, db.Pool, idempotency.Config{Timeout: time.Hour})
	resume := stall(t, a, atMostOnce, call{key: "k"}.request(t.Context()), created)
	testdb.Require(t, server.Crash())
	resume().want(t, "201")
	if res := (call{key: "other"}).to(atMostOnce(a, created)).want(t, unavailable); res.Header().Get("Retry-After") != "1" {
		t.Errorf("the 503 has the header %v", res.Header())
	}
	testdb.Require(t, server.Restart(t.Context()))
	eventually(t, "the response is replayed", func() bool { return call{key: "k"}.to(atMostOnce(a, created)).String() == "201 replayed" })
}
