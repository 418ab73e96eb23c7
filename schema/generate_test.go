package main

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func TestGeneratedMigrationIsCurrent(t *testing.T) {
	if string(must(generate())(t)) != must(read(filepath.Join(migrationsDir, unreleased)))(t) {
		t.Errorf("%s is stale: run go generate ./schema", unreleased)
	}
}

func TestReleasedMigrationsAreUnchanged(t *testing.T) {
	var sums []string
	for _, f := range must(readFiles(must(releasedPaths())(t)...))(t) {
		sums = append(sums, fmt.Sprintf("%x  %s\n", sha256.Sum256([]byte(f.Text)), f.Name))
	}
	if diff := cmp.Diff(slices.Collect(strings.Lines(must(read("released.sha256"))(t))), sums); diff != "" {
		t.Errorf("a released migration never changes; edit schema/ instead (-released +now)\n%s", diff)
	}
}

func TestEveryFileIsListed(t *testing.T) {
	for _, name := range must(filepath.Glob("*.sql"))(t) {
		if !slices.Contains(sources, name) && !strings.HasPrefix(name, "tables.") {
			t.Errorf("%s is missing from sources", name)
		}
	}
}

var (
	quotedFunction = regexp.MustCompile(`(?s)^(pglimit\.\w+)([^;]*)AS \$\$(.*?)\$\$;`)
	// A token is a comment, an escape string or a plain string.
	token = regexp.MustCompile(`(?s)--[^\n]*|\bE'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'`)
)

// A quoted body is parsed in each session that calls it, under that session's settings.
func TestFunctionBodiesReadTheSameInEverySession(t *testing.T) {
	const pin = "SET standard_conforming_strings = on"
	needsPin := func(text string) bool { return text[0] == '\'' && strings.Contains(text, `\`) }
	pinned := 0
	for _, f := range must(readFiles(sources...))(t) {
		for function := range strings.SplitSeq(f.Text, "CREATE FUNCTION ") {
			match := quotedFunction.FindStringSubmatch(function)
			if match == nil || !slices.ContainsFunc(token.FindAllString(match[3], -1), needsPin) {
				continue
			}
			if pinned++; !strings.Contains(match[2], pin) {
				t.Errorf("%s: %s has a backslash in a plain string, so it needs %s", f.Name, match[1], pin)
			}
		}
	}
	if pinned == 0 {
		t.Error("found no function with a backslash to check")
	}
}

func TestOverloadedFunctionIsRefused(t *testing.T) {
	_, err := drops([]file{{"a.sql", "CREATE FUNCTION pglimit.f(integer)\nCREATE FUNCTION pglimit.f(text)\n"}})
	if err == nil || !strings.Contains(err.Error(), "pglimit.f is created twice") {
		t.Errorf("got %v", err)
	}
}
