// Package httpmw puts a [pglimit.Limiter] in front of an HTTP router.
//
// The application says who is calling, in [Config.Identify]. The middleware
// chooses the policies from the request's tier and its route's [Rule], spends
// from all of them in one decision, and reports the limit that binds in the
// X-RateLimit-* headers. A denial is a 429 with Retry-After, and a message in
// English or Hebrew.
//
// Install [Middleware.Handler] after authentication. On any router,
// [Middleware.With] gives one route a rule. On chi, [Config.Rules] can name
// routes by pattern instead; call [Middleware.Check] once they are mounted.
package httpmw
