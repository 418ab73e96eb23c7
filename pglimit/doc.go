// Package pglimit is an exact rate limiter that keeps its counts in PostgreSQL.
//
// Create the schema with the migrations package, make one [Limiter] for the
// process with [New], and ask it about each request with [Limiter.Allow]. The
// httpmw package does that for an HTTP router. [Limiter.Wait] blocks until a request
// fits, and [Limiter.Reserve] is for costs known afterwards and for work in progress.
// For unit tests, the pglimittest package has a limiter that needs no database.
//
// Requests that arrive together share one database call, and a caller who
// has just been denied is answered from memory. When the database fails, a
// [FailureMode] decides, and no request waits longer than [Config.Timeout].
//
// Bill only from a [Quota]. Under the other algorithms, a crash of the database may
// forget the last moment's counts.
package pglimit
