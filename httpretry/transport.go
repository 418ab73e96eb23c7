// Package httpretry is an [http.RoundTripper] that honours an API's rate limits
// and retries only what is safe to retry. It is meant for an API's Go SDK:
//
//	client := &http.Client{Transport: &httpretry.Transport{}}
//
// It reads Retry-After, the X-RateLimit headers and the IETF RateLimit field, so
// it serves any API that sends them.
package httpretry

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"time"
)

const (
	defaultAttempts = 5
	defaultMaxWait  = time.Minute

	// A discarded response is read only as far as is worth saving its connection.
	drainBytes = 64 << 10
	drainTime  = time.Second
)

// Transport retries a request that was answered 429, or that got no connection,
// whatever its method. After another transport error, a 502, 503 or 504, or a 409
// with Retry-After, the server may have acted, so it retries only an idempotent
// method or a request with an Idempotency-Key. It never resends a body that has no
// [http.Request.GetBody].
//
// It does not retry a response with X-Should-Retry: false, or an error that no
// wait would cure, such as an untrusted certificate.
//
// It waits as Retry-After says, else until the limit resets, else 2 s, doubling.
// When attempts run out, or the wait would pass the context's deadline, it returns
// the last response or error at once.
//
// Once a response shows that nothing remains, other requests with the same
// credential, method, host and path wait for the reset too.
//
// The zero Transport is ready to use and safe for concurrent use. Do not copy or
// change it after its first request.
type Transport struct {
	// Base sends each attempt. It is [http.DefaultTransport] unless set.
	Base http.RoundTripper

	// MaxAttempts counts the first attempt too. It is 5 unless set.
	MaxAttempts int

	// MaxWait caps each wait, because servers have asked for hours by mistake. A
	// 429 is returned at once if its longer wait fits the window that it states, as
	// with a daily quota. Up to a second of jitter comes on top. It is 60 s unless set.
	MaxWait time.Duration

	// GenerateKeys gives a random Idempotency-Key to each request that needs one
	// to be retried. Set it only for a server that honours that header on every
	// write: any other would repeat the write. A generated key serves one call, so
	// a caller that may send the write again later must set its own.
	GenerateKeys bool

	// Credential says whose limit a request spends. Unless set, it is what the
	// request has for Authorization, X-API-Key, API-Key and Cookie.
	Credential func(*http.Request) string

	holds holds
}

// RoundTrip implements [http.RoundTripper]. It leaves req unchanged.
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if err := t.validate(); err != nil {
		closeBody(req)
		return nil, err
	}
	if t.GenerateKeys && !repeatable(req) {
		req = withKey(req)
	}
	ctx, key := req.Context(), t.holdKeyOf(req)
	var due time.Time
	for attempt := 1; ; attempt++ {
		if err := t.await(ctx, key, due); err != nil {
			closeBody(req)
			return nil, err
		}
		res, unsent, err := send(t.base(), req)
		now, wait := time.Now(), backoff(attempt)
		var retry bool
		if err != nil {
			retry = (unsent || repeatable(req)) && !permanent(err)
		} else {
			hints := readHints(res, now)
			t.updateHold(key, hints, now)
			wait = hints.retryWait(wait)
			tooLong := hints.denied && hints.trulyExceeds(hints.retryWait(unknown), t.maxWait())
			retry = retryable(req, res) && !hints.noRetry && !tooLong
		}
		due = now.Add(min(wait, t.maxWait()))
		if !retry || attempt >= cmp.Or(t.MaxAttempts, defaultAttempts) || !inTime(ctx, due) {
			return res, err
		}
		next, ok := rewind(req)
		if !ok {
			return res, err
		}
		if err == nil {
			discard(res)
		}
		req = next
	}
}

// CloseIdleConnections passes [http.Client.CloseIdleConnections] on to Base.
func (t *Transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base()}).CloseIdleConnections()
}

func (t *Transport) base() http.RoundTripper {
	if t.Base == nil {
		return http.DefaultTransport
	}
	return t.Base
}

func (t *Transport) validate() error {
	switch {
	case t.MaxAttempts < 0:
		return fmt.Errorf("httpretry: Transport.MaxAttempts is %d, must be at least 1, or 0 for the default", t.MaxAttempts)
	case t.MaxWait < 0:
		return fmt.Errorf("httpretry: Transport.MaxWait is %v, must be positive, or 0 for the default", t.MaxWait)
	}
	return nil
}

func (t *Transport) maxWait() time.Duration { return cmp.Or(t.MaxWait, defaultMaxWait) }

// await sleeps until due, and then for as long as key is held. It looks again
// after each sleep, because requests that woke earlier may have spent the new window.
// A hold that outlasts the deadline is ignored: the server's answer is worth more
// than a timeout.
func (t *Transport) await(ctx context.Context, key holdKey, due time.Time) error {
	for {
		if held := t.holds.until(key); held.After(due) && inTime(ctx, held) {
			due = held
		}
		if due.IsZero() {
			return nil
		}
		if err := sleep(ctx, due); err != nil {
			return err
		}
		due = time.Time{}
	}
}

func withKey(req *http.Request) *http.Request {
	req = req.Clone(req.Context())
	if req.Header == nil {
		req.Header = http.Header{}
	}
	// The IETF draft requires the quotes. Other servers take them as part of the key.
	req.Header.Set(keyHeader, `"`+rand.Text()+`"`)
	return req
}

func closeBody(req *http.Request) {
	if req.Body != nil {
		_ = req.Body.Close()
	}
}

func discard(res *http.Response) {
	if res.Body == nil {
		return
	}
	stalled := time.AfterFunc(drainTime, func() { _ = res.Body.Close() })
	_, _ = io.CopyN(io.Discard, res.Body, drainBytes)
	if stalled.Stop() {
		_ = res.Body.Close()
	}
}
