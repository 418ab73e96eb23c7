package integration_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/pglimit/pglimit/internal/testdb"
)

// exporters are three processes on one database, and the server that does their work.
type exporters struct {
	t         *testing.T
	urls      []string
	processes []*exec.Cmd

	mu                  sync.Mutex
	running, most, done int
}

func startExporters(t *testing.T, program string, limit int, window time.Duration) *exporters {
	t.Helper()
	e, db := &exporters{t: t}, testdb.New(t)
	work := httptest.NewServer(http.HandlerFunc(e.work))
	t.Cleanup(work.Close)
	for range 3 {
		cmd := exec.CommandContext(t.Context(), program, "-work", work.URL, "-limit", fmt.Sprint(limit), "-window", window.String())
		cmd.Env, cmd.Stderr = append(os.Environ(), "DATABASE_URL="+db.URL), t.Output()
		_, err := cmd.StdinPipe()
		testdb.Require(t, err)
		stdout, err := cmd.StdoutPipe()
		testdb.Require(t, err)
		testdb.Require(t, cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() }) // The test's context has ended it by then.
		var url string
		_, err = fmt.Fscanln(stdout, &url)
		testdb.Require(t, err)
		e.urls, e.processes = append(e.urls, url), append(e.processes, cmd)
	}
	return e
}

// work lasts for as long as its path says, or until its process dies.
func (e *exporters) work(_ http.ResponseWriter, r *http.Request) {
	length, _ := time.ParseDuration(r.URL.Path[1:])
	e.mu.Lock()
	e.running++
	e.most = max(e.most, e.running)
	e.mu.Unlock()
	select {
	case <-time.After(length):
	case <-r.Context().Done():
	}
	e.mu.Lock()
	e.running, e.done = e.running-1, e.done+1
	e.mu.Unlock()
}

func (e *exporters) counts() (running, most, done int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.running, e.most, e.done
}

// export returns the status of a whole response, or 0 if there is none.
func (e *exporters) export(instance int, length time.Duration) int {
	res, err := http.Get(e.urls[instance%len(e.urls)] + "/" + length.String())
	if err != nil {
		return 0
	}
	defer res.Body.Close()
	if _, err := io.Copy(io.Discard, res.Body); err != nil {
		return 0
	}
	return res.StatusCode
}

// occupy starts n exports on one instance that do not end.
func (e *exporters) occupy(instance, n int) {
	e.t.Helper()
	for range n {
		go e.export(instance, time.Hour)
	}
	awaitCondition(e.t, 30*time.Second, "the exports to start", func() bool {
		running, _, _ := e.counts()
		return running == n
	})
}

func TestPlacesAcrossProcesses(t *testing.T) {
	t.Parallel()
	program := filepath.Join(t.TempDir(), "exporter")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-o", program, "./testdata/exporter").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}

	t.Run("never more than three", func(t *testing.T) {
		e := startExporters(t, program, 3, time.Minute)
		var clients sync.WaitGroup
		for client := range 24 {
			clients.Go(func() {
				for served := 0; served < 5; time.Sleep(5 * time.Millisecond) {
					switch status := e.export(client+served, 20*time.Millisecond); status {
					case http.StatusOK:
						served++
					case http.StatusTooManyRequests:
					default:
						t.Errorf("status %d", status)
						return
					}
				}
			})
		}
		clients.Wait()
		e.occupy(0, 3) // No place has leaked.
		if _, most, done := e.counts(); most != 3 || done != 120 {
			t.Errorf("%d exports ran, %d of them at once; want 120 and 3", done, most)
		}
	})

	t.Run("a place outlasts its window but not its process", func(t *testing.T) {
		const window = 3 * time.Second
		e := startExporters(t, program, 3, window)
		e.occupy(0, 3)
		for began := time.Now(); time.Since(began) < 2*window; time.Sleep(100 * time.Millisecond) {
			if status := e.export(1, 0); status != http.StatusTooManyRequests {
				t.Fatalf("status %d, %v after all places were taken", status, time.Since(began))
			}
		}

		testdb.Require(t, e.processes[0].Process.Kill())
		_ = e.processes[0].Wait()
		time.Sleep(window + 100*time.Millisecond) // A last renewal may have been on its way.
		e.occupy(2, 3)
	})

	t.Run("one after another is never denied", func(t *testing.T) {
		e := startExporters(t, program, 1, time.Minute)
		for i := range 600 {
			instance := max(i-300, 0) // one instance at first, and then each in turn
			if status := e.export(instance, 0); status != http.StatusOK {
				t.Fatalf("request %d: status %d", i, status)
			}
		}
	})
}
