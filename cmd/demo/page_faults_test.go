//go:build browser

package main

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/testdb"
)

// A faultyProxy stands between the page and a demo, and can answer some paths in the demo's place.
type faultyProxy struct {
	URL   string
	fault atomic.Pointer[fault]
}

type fault struct {
	prefix  string
	handler http.HandlerFunc
}

func newFaultyProxy(t *testing.T, demo *demotest.Demo) *faultyProxy {
	t.Helper()
	p, forward := &faultyProxy{}, httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: demo.Addr})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if f := p.fault.Load(); f != nil && strings.HasPrefix(r.URL.Path, f.prefix) {
			f.handler(w, r)
			return
		}
		forward.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	p.URL = server.URL
	return p
}

func (p *faultyProxy) breaks(prefix string, handler http.HandlerFunc) {
	p.fault.Store(&fault{prefix, handler})
}

func (p *faultyProxy) mend() { p.fault.Store(nil) }

func drop(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func hang(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func badGateway(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }

const unreachable = "The demo does not answer"

func TestPageRecoversFromAFailedStart(t *testing.T) {
	_, demo := start(t, "flat")
	for _, path := range []string{"/demo/keys", "/demo/budgets"} {
		t.Run(path, func(t *testing.T) {
			proxy := newFaultyProxy(t, demo)
			proxy.breaks(path, drop)
			b := load(t, proxy.URL, 1200, 800)
			b.awaitPart("#problem", unreachable)
			b.await("#copy", "") // There is nothing to copy yet.

			proxy.mend()
			b.await(common+".remaining", "600")
			b.await("#problem", "")
		})
	}
}

func TestPageBannerFollowsTheDemo(t *testing.T) {
	_, demo := start(t, "flat")
	proxy := newFaultyProxy(t, demo)
	b := open(t, proxy.URL, 1200, 800)

	// One lost request is a fact about that request.
	proxy.breaks("/v1/", drop)
	b.click(listRow + ".send")
	b.await("#status", "No response")
	b.await("#total-failed", "1")
	b.await("#problem", "")

	for _, handler := range []http.HandlerFunc{drop, badGateway, hang} {
		proxy.breaks("/demo/", handler)
		b.awaitPart("#problem", unreachable)
		b.await("#source", "Budgets are out of date")
		proxy.mend()
		b.await("#problem", "")
		b.await("#source", "Budgets are read live from the database")
	}

	// A key that is asked for meanwhile is created once the demo is back.
	proxy.breaks("/demo/", drop)
	b.set("#key-id", "key_456")
	b.click("#key-form button")
	b.awaitPart("#problem", unreachable)
	b.screenshot("unreachable")
	proxy.mend()
	b.await("#current-key", "key_456")
}

// Requests that hang must not take the connection that reads the budgets.
func TestPageStaysLiveBesideFloodsThatHang(t *testing.T) {
	db, demo := start(t, "flat")
	proxy := newFaultyProxy(t, demo)
	b := open(t, proxy.URL, 1200, 800)

	var hanging atomic.Int32
	proxy.breaks("/v1/", func(w http.ResponseWriter, r *http.Request) {
		hanging.Add(1)
		hang(w, r)
	})
	b.click(listRow + ".flood")
	b.click(exportRow + ".flood")
	eventually(t, "five requests hang", func() bool { return hanging.Load() >= 5 })
	db.Exec(t, b.text("#sql"))
	b.await(common+".limit", "left of 1,200")
	b.await("#total-failed", "0")
}

func TestPageFollowsARestart(t *testing.T) {
	_, demo := start(t, "flat")
	b := open(t, demo.URL, 1200, 800)
	b.createKey("key_456", "globex")
	b.click(listRow + ".send")
	b.await(common+".remaining", "599")
	restart := func(db *testdb.DB, profile string) {
		demo.Kill()
		demo = demotest.Start(t, demotest.Options{DatabaseURL: db.URL, Profile: profile, Addr: demo.Addr, Timeout: generous})
	}

	fresh := testdb.New(t)
	restart(fresh, "flat")
	b.awaitPart("#notice", "restarted on another database")
	b.await(common+".remaining", "600")
	b.await("#total-admitted", "0")
	b.await("#current-key", "key_456")
	b.click(listRow + ".send")
	b.await("#status", "200 OK")
	b.await("#notice", "")

	restart(fresh, "tiered")
	b.awaitPart("#notice", "restarted with the profile tiered")
	b.await("#profile", "tiered")
	b.await(common+".remaining", "")
	b.screenshot("restarted")
	b.click(exportRow + ".send")
	b.await(exportRow+".remaining", "9")
	b.await("#problem", "")
}

func TestPageSaysThatTheDatabaseIsDown(t *testing.T) {
	server, db := testdb.NewServer(t, map[string]string{"fsync": "off"})
	demo := demotest.Start(t, demotest.Options{DatabaseURL: db.URL, Profile: "tiered"})
	b := open(t, demo.URL, 1200, 800)
	const colour = `getComputedStyle(document.querySelector("#status")).color`

	testdb.Require(t, server.Crash())
	b.awaitPart("#problem", "The database does not answer")
	b.await("#source", "Budgets are from this instance's memory")
	b.click(exportRow + ".send")
	b.await("#status", "200 OK")
	b.await(exportRow+".remaining", "9")
	admitted := b.eval(colour)

	b.click(listRow + ".send")
	b.await("#status", "503 Service Unavailable")
	b.await("#total-failed", "1")
	if b.eval(colour) == admitted {
		t.Errorf("a 503 has the colour of a 200, %s", admitted)
	}
	b.screenshot("database-down")

	testdb.Require(t, server.Restart(t.Context()))
	b.await("#problem", "")
	b.await("#source", "Budgets are read live from the database")

	// A database that hangs is not taken for a demo that hangs.
	testdb.Require(t, server.Freeze())
	b.awaitPart("#problem", "The database does not answer")
	testdb.Require(t, server.Thaw())
}
