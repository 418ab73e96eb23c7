package main

import (
	"fmt"
	"regexp"
	"slices"
)

// usedByTables matches the creation of the functions that column defaults call.
// They cannot be dropped, so the migration replaces them in place.
var usedByTables = regexp.MustCompile(`(?m)^CREATE (FUNCTION pglimit\.(?:clock|padding)\()`)

// creation matches the start of a statement that creates an object. It must begin its line.
var creation = regexp.MustCompile(
	`(?m)^CREATE (?:(FUNCTION|VIEW|TYPE) (pglimit\.\w+)|(?:CONSTRAINT )?TRIGGER (\w+)\s[^;]*?\sON (pglimit\.\w+))`)

func replacingInPlace(files []file) []file {
	files = slices.Clone(files)
	for i := range files {
		files[i].Text = usedByTables.ReplaceAllString(files[i].Text, "CREATE OR REPLACE $1")
	}
	return files
}

// drops returns the statements that drop what the files create, last object first.
// None has CASCADE, so a user's object that depends on one stops the migration.
func drops(files []file) ([]string, error) {
	var statements []string
	for _, f := range replacingInPlace(files) {
		for _, match := range creation.FindAllStringSubmatch(f.Text, -1) {
			object := match[1] + " " + match[2]
			if match[3] != "" {
				object = "TRIGGER " + match[3] + " ON " + match[4]
			}
			if slices.Contains(statements, "DROP "+object) {
				return nil, fmt.Errorf("%s: %s is created twice, but objects are dropped and granted by name alone", f.Name, object)
			}
			statements = append(statements, "DROP "+object)
		}
	}
	slices.Reverse(statements)
	return statements, nil
}
