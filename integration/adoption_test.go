package integration_test

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"

	"github.com/pglimit/pglimit/internal/doctest"
	"github.com/pglimit/pglimit/internal/testdb"
)

const modulePath = "github.com/pglimit/pglimit"

// A newUser is a module outside the checkout that holds the README's service.
type newUser struct {
	t         *testing.T
	dir, addr string
	env       []string
}

func becomeNewUser(t *testing.T, env ...string) *newUser {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	testdb.Require(t, err)
	u := &newUser{t: t, dir: t.TempDir(), addr: listener.Addr().String(), env: append(os.Environ(), env...)}
	testdb.Require(t, listener.Close())

	service := strings.ReplaceAll(doctest.Blocks(t, "README.md", "go")[0].Code, "127.0.0.1:8080", u.addr)
	testdb.Require(t, os.WriteFile(filepath.Join(u.dir, "main.go"), []byte(service), 0o600))
	u.sh("go mod init example.com/service")
	return u
}

// withOwnModuleCache keeps a made-up version out of the real cache, which still
// serves the dependencies.
func withOwnModuleCache(t *testing.T, firstProxy ...string) []string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "go", "env", "GOMODCACHE", "GOPROXY").Output()
	testdb.Require(t, err)
	cache, proxy, _ := strings.Cut(strings.TrimSpace(string(out)), "\n")
	proxies := strings.Join(append(firstProxy, "file://"+filepath.Join(cache, "cache", "download"), proxy), ",")
	return []string{"GOMODCACHE=" + t.TempDir(), "GOPROXY=" + proxies, "GOSUMDB=off", "GOFLAGS=-modcacherw -buildvcs=false"}
}

func (u *newUser) sh(script string) string {
	u.t.Helper()
	cmd := exec.CommandContext(u.t.Context(), "sh", "-ec", script)
	cmd.Dir, cmd.Env = u.dir, u.env
	out, err := cmd.CombinedOutput()
	if err != nil {
		u.t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// follow runs the README's commands under a heading.
func (u *newUser) follow(heading string) {
	u.t.Helper()
	for _, block := range doctest.Blocks(u.t, "README.md", "sh") {
		if block.Heading == heading {
			u.sh(block.Code)
			return
		}
	}
	u.t.Fatalf("the README has no commands under %q", heading)
}

// serve starts a program, and returns a function that gets a path from it.
func (u *newUser) serve(db *testdb.DB, program string, args ...string) (get func(path string) *http.Response) {
	u.t.Helper()
	var output bytes.Buffer
	cmd := exec.CommandContext(u.t.Context(), program, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = u.t.TempDir(), append(os.Environ(), "DATABASE_URL="+db.URL), &output
	testdb.Require(u.t, cmd.Start())
	u.t.Cleanup(func() {
		if _ = cmd.Wait(); u.t.Failed() {
			u.t.Log(output.String())
		}
	})

	return func(path string) *http.Response {
		request, err := http.NewRequestWithContext(u.t.Context(), http.MethodGet, "http://"+u.addr+path, nil)
		testdb.Require(u.t, err)
		request.Header.Set("X-API-Key", "secret")
		for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
			response, err := http.DefaultClient.Do(request)
			if err == nil {
				_ = response.Body.Close()
				return response
			}
			if time.Now().After(deadline) {
				u.t.Fatal(err)
			}
		}
	}
}

func (u *newUser) wantTheServiceToLimit() {
	t := u.t
	t.Helper()
	u.sh("go build -o service .")
	db := testdb.Empty(t)
	get := u.serve(db, filepath.Join(u.dir, "service"))

	for n := range 600 {
		if status := get("/hello").StatusCode; status != http.StatusOK {
			t.Fatalf("request %d got %d", n+1, status)
		}
	}
	if r := get("/hello"); r.StatusCode != http.StatusTooManyRequests || r.Header.Get("Retry-After") == "" {
		t.Errorf("request 601 got %d, %v", r.StatusCode, r.Header)
	}

	db.Exec(t, doctest.Blocks(t, "README.md", "sql")[0].Code)
	time.Sleep(time.Second)
	if r := get("/hello"); r.StatusCode != http.StatusOK || r.Header.Get("X-RateLimit-Limit") != "3000" {
		t.Errorf("after the override: %d, %v", r.StatusCode, r.Header)
	}
}

func TestReadmeServiceFromACheckout(t *testing.T) {
	t.Parallel()
	u := becomeNewUser(t, "PGLIMIT_CHECKOUT="+doctest.Root(t))
	u.follow("From a checkout")
	u.wantTheServiceToLimit()
}

// go mod tidy also records what the tests of each imported package import.
func TestReadmeServiceHasFewModules(t *testing.T) {
	t.Parallel()
	const most = 45
	u := becomeNewUser(t, "PGLIMIT_CHECKOUT="+doctest.Root(t))
	u.follow("From a checkout")
	modules := strings.Fields(u.sh("cut -d ' ' -f 1 go.sum | sort -u"))
	if len(modules) == 0 || len(modules) > most {
		t.Errorf("go.sum has %d modules, want at most %d:\n%s", len(modules), most, strings.Join(modules, "\n"))
	}
	t.Logf("go.sum has %d modules", len(modules))
}

func TestReadmeServiceFromAGitURL(t *testing.T) {
	if !*long {
		t.Skip("builds every dependency again; run with -long")
	}
	u := becomeNewUser(t, withOwnModuleCache(t)...)
	repository := filepath.Join(t.TempDir(), "pglimit.git")
	u.env = append(u.env, "PGLIMIT_GIT_URL=file://"+repository, "GIT_CONFIG_GLOBAL="+filepath.Join(t.TempDir(), "gitconfig"))
	u.sh(fmt.Sprintf("git init -q --bare -b main %q; git -C %q push -q %[1]q HEAD:refs/heads/main", repository, doctest.Root(t)))

	u.follow("From a git URL")
	u.wantTheServiceToLimit()
}

func TestReadmeServiceAndDemoFromAModuleZip(t *testing.T) {
	if !*long {
		t.Skip("builds every dependency again; run with -long")
	}
	root, proxy := doctest.Root(t), t.TempDir()
	var archive bytes.Buffer
	testdb.Require(t, zip.CreateFromVCS(&archive, module.Version{Path: modulePath, Version: "v0.1.0"}, root, "HEAD", ""))
	goMod, err := os.ReadFile(filepath.Join(root, "go.mod"))
	testdb.Require(t, err)
	versions := filepath.Join(proxy, modulePath, "@v")
	testdb.Require(t, os.MkdirAll(versions, 0o750))
	for name, content := range map[string][]byte{
		"list": []byte("v0.1.0\n"), "v0.1.0.info": []byte(`{"Version":"v0.1.0"}`), "v0.1.0.mod": goMod, "v0.1.0.zip": archive.Bytes(),
	} {
		testdb.Require(t, os.WriteFile(filepath.Join(versions, name), content, 0o600))
	}
	env := withOwnModuleCache(t, "file://"+proxy)

	u := becomeNewUser(t, env...)
	u.sh("go get " + modulePath + "@v0.1.0; go mod tidy")
	u.wantTheServiceToLimit()

	u = becomeNewUser(t, env...)
	u.sh("GOBIN=$PWD go install " + modulePath + "/cmd/demo@v0.1.0")
	get := u.serve(testdb.Empty(t), filepath.Join(u.dir, "demo"), "-addr", u.addr)
	if status := get("/").StatusCode; status != http.StatusOK {
		t.Errorf("the installed demo's page got %d", status)
	}
}

func TestImportsLinkNothingExtra(t *testing.T) {
	t.Parallel()
	const tooling = `goose|testcontainers|embedded-postgres|prometheus|jwt|/cmd/|pglimit/internal/(devdb|testdb|d\w+test)|^testing$`
	for pkg, unwanted := range map[string]string{
		"pglimit": tooling + `|go-chi`, "httpmw": tooling, "idempotency": tooling, "httpretry": tooling + `|jackc|^database/sql`,
	} {
		out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", modulePath+"/"+pkg).Output()
		testdb.Require(t, err)
		if found := regexp.MustCompile(`(?m)^.*(`+unwanted+`).*$`).FindAllString(string(out), -1); found != nil {
			t.Errorf("%s links %v", pkg, found)
		}
	}
}
