package pgutil_test

import (
	"context"
	"io"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pglimit/pglimit/internal/pgutil"
)

// A blockedLog is a log handler that waits until its lines are read.
type blockedLog struct {
	slog.Handler
	lines chan string
}

func newBlockedLog() blockedLog {
	return blockedLog{slog.Default().Handler(), make(chan string)}
}

func (l blockedLog) Handle(_ context.Context, r slog.Record) error {
	words := []string{r.Level.String(), r.Message}
	for attr := range r.Attrs {
		words = append(words, attr.String())
	}
	l.lines <- strings.Join(words, " ")
	return nil
}

func (l blockedLog) read() (lines []string) {
	for {
		synctest.Wait()
		select {
		case line := <-l.lines:
			lines = append(lines, line)
		default:
			return lines
		}
	}
}

func TestHealthLogsEachChangeOnceAndInOrder(t *testing.T) {
	for recovered, want := range map[string][]string{
		"back": {"WARN down error=EOF", "INFO back after=1.235s", "WARN down"},
		"":     {"WARN down error=EOF", "WARN down"},
	} {
		synctest.Test(t, func(t *testing.T) {
			log := newBlockedLog()
			h := pgutil.NewHealth(slog.New(log), slog.LevelWarn, "down", recovered)
			h.Succeeded()
			h.Failed(io.EOF)
			time.Sleep(1234567 * time.Microsecond)
			h.Failed(io.ErrClosedPipe)
			h.Succeeded()
			h.Succeeded()
			h.Failed(nil)
			if got := log.read(); !slices.Equal(got, want) {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}

func TestHealthKeepsFewLinesForABlockedHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := newBlockedLog()
		h := pgutil.NewHealth(slog.New(log), slog.LevelError, "down", "back")
		for range 10000 {
			h.Failed(nil)
			h.Succeeded()
		}
		if got := log.read(); len(got) > 100 || got[len(got)-1] != "INFO back after=0s" {
			t.Errorf("%d lines, ending with %q", len(got), got[len(got)-1])
		}
		h.Failed(nil)
		if got := log.read(); !slices.Equal(got, []string{"ERROR down"}) {
			t.Errorf("the next outage logged %q", got)
		}
	})
}

func TestHealthRespectsTheLogLevel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := newBlockedLog()
		pgutil.NewHealth(slog.New(log), slog.LevelDebug, "down", "").Failed(nil)
		if got := log.read(); len(got) != 0 {
			t.Errorf("got %q", got)
		}
	})
}
