package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/pglimit/pglimit/internal/demotest"
	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
)

func TestComposeInstancesPrintWhatWorksOutsideTheirContainers(t *testing.T) {
	t.Parallel()
	var compose struct {
		Name     string
		Services map[string]struct{ Command, Ports []string }
	}
	file, err := os.ReadFile(filepath.Join(doctest.Root(t), "docker-compose.yaml"))
	testdb.Require(t, err)
	testdb.Require(t, yaml.Unmarshal(file, &compose))
	if compose.Name != "" {
		t.Error("the file has a name, which docker-compose 1.29 refuses")
	}

	const psql = "docker compose exec postgres psql -U postgres"
	for name, port := range map[string]int{"demo-1": 8080, "demo-2": 8081} {
		service := compose.Services[name]
		if !slices.Contains(service.Command, fmt.Sprintf("-addr=:%d", port)) ||
			!slices.Equal(service.Ports, []string{fmt.Sprintf("127.0.0.1:%d:%[1]d", port)}) {
			t.Errorf("%s must listen on the port that it publishes, %d: %+v", name, port, service)
		}

		args := strings.Split(strings.ReplaceAll(strings.Join(service.Command, "\n"), "${PROFILE:-flat}", "tiered"), "\n")
		demo := demotest.Start(t, demotest.Options{DatabaseURL: testdb.New(t).URL, Args: append(args, "-addr=127.0.0.1:0")})
		if out := demo.Output(); !strings.Contains(out, "profile tiered") || !strings.Contains(out, psql) || strings.Contains(out, "DATABASE_URL") {
			t.Errorf("%s prints:\n%s", name, out)
		}
	}
}
