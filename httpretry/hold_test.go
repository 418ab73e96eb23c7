package httpretry_test

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pglimit/pglimit/httpretry"
)

func spent(more ...string) answer {
	return says(200, append([]string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "30"}, more...)...)
}

func TestWhatHoldsTheNextRequest(t *testing.T) {
	for name, c := range map[string]struct {
		first answer
		held  time.Duration
	}{
		"nothing remains":      {spent(), 30 * time.Second},
		"IETF":                 {says(200, "RateLimit", `"default";r=0;t=20`), 20 * time.Second},
		"burst spent":          {spent("X-RateLimit-Burst-Remaining", "0"), 30 * time.Second},
		"429":                  {says(429, "Retry-After", "9"), 9 * time.Second},
		"reset hours away":     {says(200, "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "10800"), time.Minute},
		"cached":               {spent("Age", "5"), 0},
		"cached 429":           {says(429, "Retry-After", "9", "Age", "5"), 0},
		"passed on by a cache": {spent("Age", "0"), 30 * time.Second},
		"never fits":           {says(429, "X-Should-Retry", "false", "Retry-After", "60", "X-RateLimit-Remaining", "0"), 0},
		"beyond its window":    {says(200, "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "10800", "X-RateLimit-Window", "60"), time.Minute},
		"the last place":       {says(200, "X-RateLimit-Limit", "1", "X-RateLimit-Remaining", "0"), 0},
		"daily quota":          {says(200, "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "10800", "X-RateLimit-Window", "86400"), 0},
		"fractional count":     {says(200, "X-RateLimit-Remaining", "0.0", "X-RateLimit-Reset", "30"), 30 * time.Second},
		"below zero":           {says(200, "X-RateLimit-Remaining", "-3", "X-RateLimit-Reset", "30"), 30 * time.Second},
		"burst left":           {spent("X-RateLimit-Burst-Remaining", "999"), 0},
		"one remains":          {says(200, "X-RateLimit-Remaining", "1", "X-RateLimit-Reset", "30"), 0},
		"only too costly":      {says(429, "X-RateLimit-Remaining", "3", "Retry-After", "30"), 0},
		"reset and nothing":    {says(200, "X-RateLimit-Reset", "30"), 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := play(c.first, says(200))
				rt := &httpretry.Transport{Base: s, MaxAttempts: 1}
				send(rt, request(t.Context(), "GET", documents))
				send(rt, request(t.Context(), "GET", documents+"?page=2"))
				if waited := s.attempts[1].at; c.held == 0 && waited != 0 {
					t.Errorf("waited %v", waited)
				} else {
					checkWaited(t, waited, c.held)
				}
			})
		})
	}
}

func TestHoldSparesOtherRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx := t.Context()
		hurried, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		s := play(spent(), says(200))
		rt := &httpretry.Transport{Base: s}
		send(rt, request(ctx, "GET", documents, "X-API-Key", "a"))
		for name, req := range map[string]*http.Request{
			"another key":     request(ctx, "GET", documents, "X-API-Key", "b"),
			"a token":         request(ctx, "GET", documents, "X-API-Key", "a", "Authorization", "Bearer t"),
			"another method":  request(ctx, "POST", documents, "X-API-Key", "a"),
			"another path":    request(ctx, "GET", documents+"/1", "X-API-Key", "a"),
			"another host":    request(ctx, "GET", "http://other.test/documents", "X-API-Key", "a"),
			"a near deadline": request(hurried, "GET", documents, "X-API-Key", "a"),
		} {
			if status := send(rt, req); status != 200 || time.Since(s.start) != 0 {
				t.Fatalf("%s: status %d after %v", name, status, time.Since(s.start))
			}
		}
		send(rt, request(ctx, "GET", documents, "X-Api-Key", "a"))
		checkWaited(t, time.Since(s.start), 30*time.Second)
	})
}

func TestOwnCredential(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := play(spent())
		rt := &httpretry.Transport{Base: s, Credential: func(r *http.Request) string { return r.URL.Query().Get("key") }}
		for _, key := range []string{"a", "b", "a"} {
			send(rt, request(t.Context(), "GET", documents+"?key="+key))
		}
		if s.attempts[1].at != 0 {
			t.Errorf("another key waited %v", s.attempts[1].at)
		}
		checkWaited(t, s.attempts[2].at, 30*time.Second)
	})
}

func TestBurstLiftsAHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hurried, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		s := play(spent(), spent("X-RateLimit-Burst-Remaining", "999"))
		rt := &httpretry.Transport{Base: s}
		for _, ctx := range []context.Context{t.Context(), hurried, t.Context()} {
			send(rt, request(ctx, "GET", documents))
		}
		if took := time.Since(s.start); took != 0 {
			t.Errorf("took %v", took)
		}
	})
}

// A limitedAPI admits 600 requests a minute, 10 ms away, and rounds its headers as httpmw does.
type limitedAPI struct {
	rolling bool

	mu       sync.Mutex
	releases []time.Time // of the requests that still count, earliest first
	denied   int
}

func (a *limitedAPI) RoundTrip(*http.Request) (*http.Response, error) {
	time.Sleep(5 * time.Millisecond)
	defer time.Sleep(5 * time.Millisecond)
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	for len(a.releases) > 0 && !a.releases[0].After(now) {
		a.releases = a.releases[1:]
	}
	res := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody}
	switch {
	case len(a.releases) == 600:
		a.denied++
		res.StatusCode = http.StatusTooManyRequests
		res.Header.Set("Retry-After", fmt.Sprint(int64((a.releases[0].Sub(now)+time.Second-1)/time.Second)))
	case len(a.releases) == 0 || a.rolling:
		a.releases = append(a.releases, now.Add(time.Minute))
	default:
		a.releases = append(a.releases, a.releases[0])
	}
	res.Header.Set("Date", now.UTC().Format(http.TimeFormat))
	res.Header.Set("X-RateLimit-Remaining", fmt.Sprint(600-len(a.releases)))
	res.Header.Set("X-RateLimit-Reset", fmt.Sprint(a.releases[0].Add(time.Second-1).Unix()))
	return res, nil
}

func TestTwentyWorkersShareOneLimit(t *testing.T) {
	const workers, requests, shortest = 20, 3000, 4 * time.Minute
	for name, rolling := range map[string]bool{"fixed": false, "rolling": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				api, start := &limitedAPI{rolling: rolling}, time.Now()
				rt := &httpretry.Transport{Base: api}
				var wg sync.WaitGroup
				for range workers {
					wg.Go(func() {
						for range requests / workers {
							if status := send(rt, request(t.Context(), "POST", documents)); status != 200 {
								t.Errorf("status %d", status)
							}
						}
					})
				}
				wg.Wait()
				over := 100 * float64(time.Since(start)-shortest) / float64(shortest)
				denied := 100 * float64(api.denied) / requests
				t.Logf("%.2f%% over the shortest time, %.2f%% answered 429", over, denied)
				if over < 0 || over > 5 || denied >= 5 {
					t.Error("want both under 5%")
				}
			})
		})
	}
}
