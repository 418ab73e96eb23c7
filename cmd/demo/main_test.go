package main

import (
	"strings"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/testdb"
)

func TestMain(m *testing.M) { testdb.Main(m) }

// generous is a limiter's timeout that no busy machine reaches.
const generous = 30 * time.Second

func start(t *testing.T, profile string) (*testdb.DB, *demotest.Demo) {
	t.Helper()
	db := testdb.New(t)
	return db, demotest.Start(t, demotest.Options{DatabaseURL: db.URL, Profile: profile, Timeout: generous})
}

func request(c call, secret string) demotest.Request {
	return demotest.Request{Method: c.Method, Path: c.Path, Body: c.Body, Secret: secret}
}

func expect(t *testing.T, r demotest.Response, status int, inBody string) {
	t.Helper()
	if r.Status != status || !strings.Contains(r.Body, inBody) {
		t.Errorf("got %d %s, want %d with %q", r.Status, r.Body, status, inBody)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting until %s", what)
		}
	}
}
