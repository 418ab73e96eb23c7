package main

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"
)

// Both kinds of credential are JWTs. The audience keeps a key from passing for
// a session, which no limit applies to.
const (
	keyAudience     = "api-key"
	sessionAudience = "session"

	sessionLifetime = 12 * time.Hour
)

// An account is who a verified request comes from.
type account struct {
	key       string // the key's ID; empty for a session
	workspace string
	plan      string
	session   bool
}

// plans are those that a key can be on, and the first is the default. A real API
// looks up the plan of the key's customer. Here the key's creator chooses it.
var plans = []string{"free", "pro"}

// sample is the key of the printed curl line, and the one that the page starts with.
var sample = account{key: "key_123", workspace: "acme"}

type accountContextKey struct{}

func accountOf(r *http.Request) account {
	acct, _ := r.Context().Value(accountContextKey{}).(account)
	return acct
}

type claims struct {
	jwt.RegisteredClaims
	Workspace string `json:"ws"`
	Plan      string `json:"plan,omitempty"`
}

// An authority issues credentials, and verifies them without a query.
type authority struct{ signingKey []byte }

func (a authority) sign(c claims) (string, error) {
	return jwt.NewWithClaims(jwt.SigningMethodHS256, c).SignedString(a.signingKey)
}

func (a authority) newSecret(acct account) (string, error) {
	return a.sign(claims{jwt.RegisteredClaims{Audience: []string{keyAudience}, Subject: acct.key}, acct.workspace, acct.plan})
}

func (a authority) verify(token, audience string) (account, bool) {
	var c claims
	_, err := jwt.ParseWithClaims(strings.TrimSpace(token), &c,
		func(*jwt.Token) (any, error) { return a.signingKey, nil },
		jwt.WithValidMethods([]string{jwt.SigningMethodHS256.Alg()}), jwt.WithAudience(audience))
	return account{key: c.Subject, workspace: c.Workspace, plan: cmp.Or(c.Plan, plans[0]), session: audience == sessionAudience}, err == nil
}

// identify ignores a session token that does not verify, so that a key sent
// with one is limited as usual.
func (a authority) identify(r *http.Request) (account, bool) {
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		if acct, ok := a.verify(token, sessionAudience); ok {
			return acct, true
		}
	}
	return a.verify(r.Header.Get("X-API-Key"), keyAudience)
}

func (a authority) authenticate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		acct, ok := a.identify(r)
		if !ok {
			w.Header().Set("WWW-Authenticate", "Bearer")
			writeError(w, http.StatusUnauthorized, "Send a secret from POST /demo/keys as X-API-Key, or a token from POST /demo/sessions as Authorization: Bearer.")
			return
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), accountContextKey{}, acct)))
	})
}

func (a authority) createKey(w http.ResponseWriter, r *http.Request) error {
	var in struct {
		ID        field `json:"id"`
		Workspace field `json:"workspace"`
		Plan      field `json:"plan"`
	}
	if err := readJSON(w, r, &in); err != nil {
		return err
	}
	in.Workspace = cmp.Or(in.Workspace, in.ID)
	if err := cmp.Or(in.ID.check("id"), in.Workspace.check("workspace")); err != nil {
		return err
	}
	if in.Plan != "" && !slices.Contains(plans, string(in.Plan)) {
		return badRequest(`The field "plan" must be one of %s.`, strings.Join(plans, ", "))
	}
	secret, err := a.newSecret(account{key: string(in.ID), workspace: string(in.Workspace), plan: string(in.Plan)})
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusCreated, map[string]string{"secret": secret})
	return nil
}

func (a authority) createSession(w http.ResponseWriter, _ *http.Request) error {
	expiry := jwt.NewNumericDate(time.Now().Add(sessionLifetime))
	token, err := a.sign(claims{jwt.RegisteredClaims{Audience: []string{sessionAudience}, ExpiresAt: expiry}, sample.workspace, sample.plan})
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusCreated, map[string]string{"token": token})
	return nil
}
