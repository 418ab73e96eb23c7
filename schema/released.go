package main

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// gooseStatement matches a statement as goose splits them: all that stands between
// its two annotations, or else up to the first line that ends in a semicolon.
var gooseStatement = regexp.MustCompile(`(?ms)^-- \+goose StatementBegin\n(.*?)^-- \+goose StatementEnd$|^([A-Z].*?;\n)`)

// objectComment matches a comment that is dropped with its function, view or type.
var objectComment = regexp.MustCompile(`^COMMENT ON (FUNCTION|VIEW|TYPE|COLUMN pglimit\.usage\.)`)

func releasedPaths() ([]string, error) {
	paths, err := filepath.Glob(filepath.Join(migrationsDir, "*.sql"))
	return slices.DeleteFunc(paths, func(path string) bool { return filepath.Base(path) == unreleased }), err
}

// releasedObjects returns the released migrations, cut down to the statements
// that create functions, views, triggers and types.
func releasedObjects() ([]file, error) {
	paths, err := releasedPaths()
	if err != nil {
		return nil, err
	}
	files, err := readFiles(paths...)
	if err != nil {
		return nil, err
	}
	for i, f := range files {
		up, _, _ := strings.Cut(f.Text, "-- +goose Down")
		var kept strings.Builder
		for _, match := range gooseStatement.FindAllStringSubmatch(up, -1) {
			if statement := match[1] + match[2]; creation.MatchString(statement) || objectComment.MatchString(statement) {
				kept.WriteString(statement)
			}
		}
		files[i].Text = kept.String()
	}
	return files, nil
}
