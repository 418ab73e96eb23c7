// Package recipes holds the tests of docs/recipes.md. It is a module of its own,
// so that users of pglimit do not depend on the libraries that the recipes show.
package recipes
