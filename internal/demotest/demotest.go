// Package demotest runs cmd/demo as real processes and talks to them over HTTP.
//
//	db := testdb.New(t)
//	fleet := demotest.StartFleet(t, demotest.Options{DatabaseURL: db.URL}, demotest.Options{DatabaseURL: db.URL})
//	secret := fleet[0].NewKey(t, "key_123", "acme")
//	replies := fleet.Flood(t, 900, demotest.Request{Path: "/v1/office/documents", Secret: secret})
//	replies.Count(http.StatusOK) // 600
package demotest

import (
	"bytes"
	"cmp"
	"context"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// patience bounds every wait. It is long because test machines are busy.
const patience = time.Minute

// Options says how to start a demo.
type Options struct {
	// DatabaseURL is the demo's DATABASE_URL. When it is empty, the demo starts
	// a throwaway server of its own.
	DatabaseURL string

	// Profile is "flat", the default, "tiered" or "metered".
	Profile string

	// Addr is a free loopback port unless set. To restart a demo where it was,
	// pass its [Demo.Addr].
	Addr string

	// Timeout is the limiter's, 500 ms unless set. A test of exact counts raises
	// it, so that a busy machine does not pass for a failing database.
	Timeout time.Duration

	// Args holds more arguments.
	Args []string

	// Binary is the program to run, which is the current demo unless set.
	Binary string

	// Env holds more environment variables, as "NAME=value".
	Env []string
}

// A Demo is a running process. The end of the test stops it, fails unless it
// exits cleanly, and logs its output if the test has failed.
type Demo struct {
	Addr string // such as 127.0.0.1:43117
	URL  string // such as http://127.0.0.1:43117

	cmd    *exec.Cmd
	client *http.Client
	output lockedBuffer
	exited chan struct{}
	ended  atomic.Bool // by Stop or Kill
}

// A Fleet is several demos that share the requests sent to it.
type Fleet []*Demo

// Start starts a demo in an empty folder and waits until it serves.
func Start(t testing.TB, opts Options) *Demo {
	t.Helper()
	return StartFleet(t, opts)[0]
}

// StartFleet starts one demo for each of opts, all at once, and waits until
// they serve.
func StartFleet(t testing.TB, opts ...Options) Fleet {
	t.Helper()
	fleet := make(Fleet, len(opts))
	for i, o := range opts {
		fleet[i] = launch(t, o)
	}
	for _, d := range fleet {
		d.awaitAddress(t)
	}
	return fleet
}

func launch(t testing.TB, opts Options) *Demo {
	t.Helper()
	args := []string{"-addr", cmp.Or(opts.Addr, "127.0.0.1:0")}
	if opts.Profile != "" {
		args = append(args, "-profile", opts.Profile)
	}
	if opts.Timeout != 0 {
		args = append(args, "-timeout", opts.Timeout.String())
	}
	if opts.Binary == "" {
		opts.Binary = Binary(t)
	}
	d := &Demo{
		cmd:    exec.Command(opts.Binary, append(args, opts.Args...)...),
		client: &http.Client{Timeout: patience, Transport: &http.Transport{MaxIdleConnsPerHost: floodCallers}},
		exited: make(chan struct{}),
	}
	d.cmd.Dir = t.TempDir()
	d.cmd.Env = append(os.Environ(), "DATABASE_URL="+opts.DatabaseURL, "GORACE=atexit_sleep_ms=0")
	d.cmd.Env = append(d.cmd.Env, opts.Env...)
	d.cmd.Stdout, d.cmd.Stderr = &d.output, &d.output
	d.cmd.SysProcAttr = processAttributes()
	d.cmd.WaitDelay = time.Second
	if err := d.cmd.Start(); err != nil {
		t.Fatalf("demotest: start the demo: %v", err)
	}
	go func() {
		_ = d.cmd.Wait() // Stop reads the outcome from ProcessState.
		close(d.exited)
	}()
	t.Cleanup(func() {
		d.Stop(t)
		if t.Failed() {
			t.Logf("output of the demo at %s:\n%s", d.Addr, d.Output())
		}
	})
	return d
}

// banner matches all that a demo prints once it serves.
var banner = regexp.MustCompile(`(?s)serving on http://(\S+).*Ctrl-C`)

func (d *Demo) awaitAddress(t testing.TB) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for {
		if m := banner.FindStringSubmatch(d.Output()); m != nil {
			d.Addr, d.URL = m[1], "http://"+m[1]
			return
		}
		select {
		case <-d.exited:
			t.Fatal("demotest: the demo exited before it served")
		case <-ctx.Done():
			t.Fatalf("demotest: the demo does not serve after %v", patience)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// PID returns the process's ID.
func (d *Demo) PID() int { return d.cmd.Process.Pid }

// Output returns what the demo has written to standard output and error so far.
func (d *Demo) Output() string { return d.output.String() }

// Stop sends SIGTERM and waits. It fails the test unless the demo exits with
// status 0. After Stop or Kill it does nothing.
func (d *Demo) Stop(t testing.TB) {
	t.Helper()
	if d.ended.Swap(true) {
		return
	}
	d.client.CloseIdleConnections()
	_ = d.cmd.Process.Signal(syscall.SIGTERM) // It fails only if the demo has exited.
	select {
	case <-d.exited:
	case <-time.After(patience):
		d.Kill()
	}
	if !d.cmd.ProcessState.Success() {
		t.Errorf("demotest: the demo at %s ended with %v", d.Addr, d.cmd.ProcessState)
	}
}

// Kill sends SIGKILL and waits until the process is gone.
func (d *Demo) Kill() {
	d.ended.Store(true)
	_ = d.cmd.Process.Kill() // It fails only if the demo has exited.
	<-d.exited
	d.client.CloseIdleConnections()
}

type lockedBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}
