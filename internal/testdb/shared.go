package testdb

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/pglimit/pglimit/internal/devdb"
)

const urlEnv = "PGLIMIT_TEST_DATABASE_URL"

// sharedSettings suit a server that is never crashed and serves parallel tests.
var sharedSettings = map[string]string{"fsync": "off", "full_page_writes": "off", "max_connections": "400"}

var exit struct {
	sync.Mutex
	cleanups []func() error
}

// A Launcher starts the server that a package's tests share, with the given
// settings. It returns a superuser's URL, and a function that removes the server.
type Launcher func(ctx context.Context, settings map[string]string) (adminURL string, remove func() error, err error)

// launch is the Launcher that the package's TestMain chose.
var launch Launcher

// Throwaway is the [Launcher] of a server from installed or downloaded programs.
func Throwaway(ctx context.Context, settings map[string]string) (adminURL string, remove func() error, err error) {
	server, err := devdb.Start(ctx, devdb.Config{Settings: settings})
	if err != nil {
		return "", nil, err
	}
	return server.URL(), server.Close, nil
}

// Main runs a package's tests and then removes their server:
//
//	func TestMain(m *testing.M) { testdb.Main(m) }
//
// It returns, so TestMain may clean up more; the tests' result is still the exit status.
func Main(m *testing.M) { MainWith(m, Throwaway) }

// MainWith is [Main] with another way to start the server.
func MainWith(m *testing.M, launcher Launcher) {
	launch = launcher
	m.Run()

	var err error
	for _, cleanup := range slices.Backward(exit.cleanups) {
		err = errors.Join(err, cleanup())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "testdb: clean up:", err)
		os.Exit(1)
	}
}

func atExit(cleanup func() error) {
	exit.Lock()
	defer exit.Unlock()
	exit.cleanups = append(exit.cleanups, cleanup)
}

var sharedCluster = sync.OnceValues(func() (*cluster, error) {
	if launch == nil {
		return nil, errors.New("this package needs: func TestMain(m *testing.M) { testdb.Main(m) }")
	}
	ctx := context.Background()
	if adminURL := os.Getenv(urlEnv); adminURL != "" {
		c, err := newCluster(ctx, adminURL)
		if err == nil {
			atExit(func() error { return c.dropAll(ctx) })
		}
		return c, err
	}
	adminURL, remove, err := launch(ctx, sharedSettings)
	if err != nil {
		return nil, fmt.Errorf("%w\nTo use a running server instead, set %s", err, urlEnv)
	}
	atExit(remove)
	return newCluster(ctx, adminURL)
})
