package integration_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/modules/postgres"

	"github.com/pglimit/pglimit/internal/devdb"
	"github.com/pglimit/pglimit/internal/testdb"
)

const (
	imageEnv     = "PGLIMIT_TEST_POSTGRES_IMAGE"
	defaultImage = "postgres:18-alpine"
)

func dockerAnswers(ctx context.Context) (answers bool) {
	// testcontainers panics when it finds no engine to ask.
	defer func() { _ = recover() }()

	provider, err := testcontainers.NewDockerProvider()
	if err != nil {
		return false
	}
	defer provider.Close()
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	return provider.Health(ctx) == nil
}

// launchContainer starts PostgreSQL in a container, unless the developer has
// chosen its programs or no Docker engine answers.
func launchContainer(ctx context.Context, settings map[string]string) (adminURL string, remove func() error, err error) {
	if os.Getenv(devdb.BinEnv) != "" || !dockerAnswers(ctx) {
		return testdb.Throwaway(ctx, settings)
	}
	image := cmp.Or(os.Getenv(imageEnv), defaultImage)
	var args []string
	for name, value := range settings {
		args = append(args, "-c", name+"="+value)
	}
	container, err := postgres.Run(ctx, image,
		postgres.WithPassword(rand.Text()), postgres.BasicWaitStrategies(), testcontainers.WithCmdArgs(args...))
	remove = func() error { return testcontainers.TerminateContainer(container) }
	if err == nil {
		adminURL, err = container.ConnectionString(ctx, "sslmode=disable")
	}
	if err != nil {
		return "", nil, errors.Join(fmt.Errorf("start the image %s (%s names another): %w", image, imageEnv, err), remove())
	}
	return adminURL, remove, nil
}
