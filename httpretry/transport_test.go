package httpretry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pglimit/pglimit/httpretry"
)

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// An answer is a status with header names and values. Status 0 is a transport error.
type answer struct {
	status int
	header []string
}

func says(status int, header ...string) answer { return answer{status, header} }

type attempt struct {
	at        time.Duration
	key, body string
}

// A script gives its answers in turn, and then the last one for ever.
type script struct {
	answers  []answer
	start    time.Time
	attempts []attempt
	open     atomic.Int32 // response bodies not yet closed
}

func play(answers ...answer) *script { return &script{answers: answers, start: time.Now()} }

func (s *script) RoundTrip(r *http.Request) (*http.Response, error) {
	var body []byte
	if r.Body != nil {
		body, _ = io.ReadAll(r.Body)
		_ = r.Body.Close()
	}
	a := s.answers[min(len(s.attempts), len(s.answers)-1)]
	s.attempts = append(s.attempts, attempt{time.Since(s.start), r.Header.Get("Idempotency-Key"), string(body)})
	if a.status == 0 {
		return nil, io.ErrUnexpectedEOF
	}
	res := &http.Response{StatusCode: a.status, Header: http.Header{}, Body: track(strings.NewReader("body"), &s.open)}
	for pair := range slices.Chunk(a.header, 2) {
		res.Header.Add(pair[0], pair[1])
	}
	return res, nil
}

type tracked struct {
	io.Reader
	open *atomic.Int32
}

func track(r io.Reader, open *atomic.Int32) io.ReadCloser {
	open.Add(1)
	return tracked{r, open}
}

func (b tracked) Close() error {
	b.open.Add(-1)
	return nil
}

func request(ctx context.Context, method, url string, header ...string) *http.Request {
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader("payload"))
	if err != nil {
		panic(err)
	}
	for pair := range slices.Chunk(header, 2) {
		req.Header[pair[0]] = []string{pair[1]}
	}
	return req
}

const documents = "http://api.test/documents"

// send returns the final status, or 0 for an error.
func send(rt http.RoundTripper, req *http.Request) int {
	res, err := rt.RoundTrip(req)
	if err != nil {
		return 0
	}
	_ = res.Body.Close()
	return res.StatusCode
}

func checkWaited(t *testing.T, got, want time.Duration) {
	t.Helper()
	if got < want || got >= want+time.Second {
		t.Errorf("waited %v, want %v and under a second of jitter", got, want)
	}
}

func TestWaits(t *testing.T) {
	// The server's clock is 27 years from the client's, which synctest starts in 2000.
	const date, in30 = "Sat, 02 Jan 2027 12:00:00 GMT", "1798891230"
	for name, c := range map[string]struct {
		first   answer
		seconds float64
	}{
		"seconds":              {says(429, "Retry-After", "14"), 14},
		"padded fraction":      {says(429, "Retry-After", " 4.5 "), 4.5},
		"zero":                 {says(429, "Retry-After", "0"), 0},
		"three hours":          {says(429, "Retry-After", "10800", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "10800"), 60},
		"overflow":             {says(429, "Retry-After", strings.Repeat("9", 400)), 60},
		"date":                 {says(429, "Date", date, "Retry-After", "Sat, 02 Jan 2027 12:00:20 GMT"), 20},
		"date without Date":    {says(429, "Retry-After", "Sat, 01 Jan 2000 00:00:20 GMT"), 20},
		"past date":            {says(429, "Date", date, "Retry-After", "Sat, 02 Jan 2027 11:00:00 GMT"), 0},
		"before the reset":     {says(429, "Date", date, "Retry-After", "5", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", in30), 5},
		"reset":                {says(429, "Date", date, "X-RateLimit-Reset", in30), 30},
		"reset in seconds":     {says(429, "X-RateLimit-Reset", "25"), 25},
		"reset after nonsense": {says(429, "Date", date, "Retry-After", "soon", "X-RateLimit-Reset", in30), 30},
		"IETF":                 {says(429, "RateLimit", `"a";r=9;t=50, "b";r=0;t=12`), 12},
		"reset as a fraction":  {says(429, "X-RateLimit-Reset", "7.25"), 7.25},
		"Unix fraction":        {says(429, "Date", date, "X-RateLimit-Reset", in30+".5"), 30.5},
		"Unix milliseconds":    {says(429, "Date", date, "X-RateLimit-Reset", in30+"000"), 30},
		"Unix microseconds":    {says(429, "Date", date, "X-RateLimit-Reset", in30+"000000"), 30},
		"Unix nanoseconds":     {says(429, "Date", date, "X-RateLimit-Reset", in30+"000000000"), 30},
		"reset as RFC 3339":    {says(429, "Date", date, "X-RateLimit-Reset", "2027-01-02T14:00:30.5+02:00"), 30.5},
		"reset to the minute":  {says(429, "Date", "Sat, 02 Jan 2027 12:00:15 GMT", "X-RateLimit-Reset", "2027-01-02T12:01Z"), 45},
		"reset as HTTP date":   {says(429, "Date", date, "X-RateLimit-Reset", "Sat, 02 Jan 2027 12:00:20 GMT"), 20},
		"reset with units":     {says(429, "X-RateLimit-Reset", "12s500ms"), 12.5},
		"Reset-After":          {says(429, "X-RateLimit-Reset", in30, "X-RateLimit-Reset-After", "6.5"), 6.5},
		"X-Rate-Limit":         {says(429, "Date", date, "X-Rate-Limit-Reset", in30), 30},
		"early IETF":           {says(429, "RateLimit-Reset", "17"), 17},
		"IETF draft 7":         {says(429, "RateLimit", "limit=100, remaining=0, reset=18"), 18},
		"cached reset":         {says(429, "Age", "40", "X-RateLimit-Reset", "45"), 2},
		"beyond its window":    {says(429, "Retry-After", "10800", "X-RateLimit-Window", "3600"), 60},
		"beyond its policy":    {says(429, "RateLimit", `"m";r=0;t=10800`, "RateLimit-Policy", `"m";q=9;w=60, "d";q=99;w=86400`), 60},
		"with its reset":       {says(429, "Retry-After", "10800", "X-RateLimit-Reset", "10800", "X-RateLimit-Window", "60"), 60},
		"with its IETF reset":  {says(429, "Retry-After", "3600", "RateLimit", `"m";r=0;t=3600`, "RateLimit-Policy", `"m";q=5;w=900`), 60},
		"beyond its reset":     {says(429, "Retry-After", "10800", "X-RateLimit-Reset", "30", "X-RateLimit-Window", "60"), 60},
		"reset but no window":  {says(429, "Retry-After", "10800", "X-RateLimit-Reset", "10800"), 60},
		"a short debt":         {says(429, "Retry-After", "40", "X-RateLimit-Reset", "40", "X-RateLimit-Window", "1"), 40},
		"rounded past MaxWait": {says(429, "Retry-After", "61", "X-RateLimit-Window", "60"), 60},
		"end of a long window": {says(429, "Retry-After", "60", "X-RateLimit-Window", "3600"), 60},
		"503 in a long window": {says(503, "Retry-After", "600", "X-RateLimit-Window", "3600"), 60},
		"negative":             {says(429, "Retry-After", "-5"), 2},
		"not a number":         {says(429, "Retry-After", "NaN"), 2},
		"no hint":              {says(429), 2},
		"503 with a hint":      {says(503, "Retry-After", "7"), 7},
		"503 with a reset":     {says(503, "X-RateLimit-Remaining", "500", "X-RateLimit-Reset", "50"), 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := play(c.first, says(200))
				if status := send(&httpretry.Transport{Base: s}, request(t.Context(), "GET", documents)); status != 200 {
					t.Fatalf("status %d", status)
				}
				t.Logf("waited %v", s.attempts[1].at)
				checkWaited(t, s.attempts[1].at, time.Duration(c.seconds*float64(time.Second)))
			})
		})
	}
}

func TestBackoffDoublesUpToTheCap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := play(says(0))
		send(&httpretry.Transport{Base: s, MaxAttempts: 100, MaxWait: 40 * time.Second}, request(t.Context(), "GET", documents))
		if len(s.attempts) != 100 {
			t.Fatalf("%d attempts", len(s.attempts))
		}
		want, jitters := 2*time.Second, map[time.Duration]bool{}
		for i := range 99 {
			waited := s.attempts[i+1].at - s.attempts[i].at
			checkWaited(t, waited, want)
			jitters[waited-want] = true
			want = min(2*want, 40*time.Second)
		}
		if len(jitters) < 90 {
			t.Errorf("99 waits had only %d different jitters", len(jitters))
		}
	})
}

func TestWhatIsResent(t *testing.T) {
	requests := []struct {
		method string
		header []string
		safe   bool
	}{
		{"GET", nil, true}, {"HEAD", nil, true}, {"PUT", nil, true}, {"DELETE", nil, true},
		{"QUERY", nil, true}, {"PROPFIND", nil, true},
		{"POST", nil, false}, {"PATCH", nil, false},
		{"POST", []string{"Idempotency-Key", "k"}, true},
		{"PATCH", []string{"idempotency-key", "k"}, true},
		{"POST", []string{"Idempotency-Key", " "}, false},
	}
	for _, c := range []struct {
		answer         answer
		always, ifSafe bool
	}{
		{answer: says(429), always: true},
		{answer: says(0), ifSafe: true},
		{answer: says(502), ifSafe: true},
		{answer: says(503), ifSafe: true},
		{answer: says(504), ifSafe: true},
		{answer: says(409, "Retry-After", "1"), ifSafe: true},
		{answer: says(409)}, {answer: says(422)}, {answer: says(500)}, {answer: says(501)},
		{answer: says(202, "Retry-After", "1")},
		{answer: says(503, "Idempotent-Replayed", "true")},
		{answer: says(429, "X-Should-Retry", "false", "Retry-After", "60")},
		{answer: says(403, "X-Should-Retry", "false")},
		{answer: says(503, "X-Should-Retry", "False")},
		{answer: says(503, "X-Should-Retry", "true"), ifSafe: true},
		{answer: says(429, "Retry-After", "1800", "X-RateLimit-Window", "3600")},
		{answer: says(429, "Retry-After", "3661", "X-RateLimit-Window", "3600")},
		{answer: says(429, "RateLimit", `"m";r=5;t=9, "d";r=0;t=7200`, "RateLimit-Policy", `"m";q=9;w=60, "d";q=99;w=86400`)},
		{answer: says(429, "X-RateLimit-Reset", "1800", "X-RateLimit-Limit", "100, 100;w=3600")},
	} {
		for _, r := range requests {
			synctest.Test(t, func(t *testing.T) {
				s, want := play(c.answer), 1
				if c.always || c.ifSafe && r.safe {
					want = 5
				}
				status := send(&httpretry.Transport{Base: s}, request(t.Context(), r.method, documents, r.header...))
				if status != c.answer.status || len(s.attempts) != want || s.open.Load() != 0 {
					t.Errorf("%v answered %v: status %d after %d attempts, want %d; %d bodies open",
						r, c.answer, status, len(s.attempts), want, s.open.Load())
				}
				if last := s.attempts[len(s.attempts)-1]; last.body != "payload" || time.Since(s.start) != last.at {
					t.Errorf("the last attempt was %+v, and the call took %v", last, time.Since(s.start))
				}
			})
		}
	}
}

func TestBodyThatCannotBeRewoundIsSentOnce(t *testing.T) {
	failing := func() (io.ReadCloser, error) { return nil, errors.New("the file is gone") }
	for _, getBody := range []func() (io.ReadCloser, error){nil, failing} {
		s, req := play(says(429), says(200)), request(t.Context(), "PUT", documents)
		req.GetBody = getBody
		if status := send(&httpretry.Transport{Base: s}, req); status != 429 || len(s.attempts) != 1 {
			t.Errorf("status %d after %d attempts", status, len(s.attempts))
		}
	}
}

func TestGeneratedKeys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := play(says(429), says(0), says(201))
		rt, req := &httpretry.Transport{Base: s, GenerateKeys: true}, request(t.Context(), "POST", documents)
		send(rt, req)
		send(rt, request(t.Context(), "POST", documents))
		send(rt, request(t.Context(), "POST", documents, "Idempotency-Key", "mine"))
		send(rt, request(t.Context(), "GET", documents))
		var keys []string
		for _, a := range s.attempts {
			keys = append(keys, a.key)
		}
		first, second := keys[0], keys[3]
		if len(first) < 20 || first == second || !slices.Equal(keys, []string{first, first, first, second, "mine", ""}) {
			t.Errorf("keys %q", keys)
		}
		if len(req.Header) != 0 {
			t.Errorf("the caller's request gained %v", req.Header)
		}
	})
}

func TestDeadlines(t *testing.T) {
	for timeout, want := range map[time.Duration]int{10 * time.Second: 429, 14 * time.Second: 429, 14*time.Second + time.Millisecond: 200} {
		synctest.Test(t, func(t *testing.T) {
			s := play(says(429, "Retry-After", "14"), says(200))
			client := &http.Client{Transport: &httpretry.Transport{Base: s}, Timeout: timeout}
			res, err := client.Get(documents)
			if err != nil {
				t.Fatal(err)
			}
			defer res.Body.Close()
			body, _ := io.ReadAll(res.Body)
			if took := time.Since(s.start); res.StatusCode != want || string(body) != "body" || want == 429 && took != 0 {
				t.Errorf("timeout %v: %d %q after %v, want %d", timeout, res.StatusCode, body, took, want)
			}
		})
	}
}

func TestCancellingEndsTheWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(3*time.Second, cancel)
		s, req := play(says(429, "Retry-After", "30")), request(ctx, "POST", documents)
		req.GetBody = func() (io.ReadCloser, error) { return track(strings.NewReader("payload"), &s.open), nil }
		_, err := (&httpretry.Transport{Base: s}).RoundTrip(req)
		if took := time.Since(s.start); !errors.Is(err, context.Canceled) || took != 3*time.Second || s.open.Load() != 0 {
			t.Errorf("%v after %v, with %d bodies open", err, took, s.open.Load())
		}
	})
}

func TestStalledErrorBodyDoesNotStallTheRetry(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if calls.Add(1) == 1 {
			w.Header().Set("Retry-After", "0")
			w.WriteHeader(http.StatusTooManyRequests)
			_ = http.NewResponseController(w).Flush()
			_, _ = io.Copy(io.Discard, r.Body)
			<-r.Context().Done()
		}
	}))
	defer server.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	if status := send(&httpretry.Transport{}, request(ctx, "POST", server.URL)); status != 200 {
		t.Errorf("status %d", status)
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for want, rt := range map[string]*httpretry.Transport{
		"MaxAttempts is -1": {Base: play(says(200)), MaxAttempts: -1},
		"MaxWait is -1s":    {Base: play(says(200)), MaxWait: -time.Second},
	} {
		if _, err := rt.RoundTrip(request(t.Context(), "GET", documents)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
}

type idleCloser struct {
	http.RoundTripper
	closed bool
}

func (c *idleCloser) CloseIdleConnections() { c.closed = true }

func TestCloseIdleConnectionsReachesBase(t *testing.T) {
	base := &idleCloser{}
	(&http.Client{Transport: &httpretry.Transport{Base: base}}).CloseIdleConnections()
	if !base.closed {
		t.Error("Base was not told")
	}
}
