package main

import (
	"fmt"
	"strings"
	"unicode"

	"github.com/pglimit/pglimit/pglimit"
)

// These are the SQL lines that the live page offers. The demo never runs them.

// subjectSQL returns the argument of set_limit that says whose limit to change.
func (s service) subjectSQL(acct account, policy pglimit.Policy) string {
	switch {
	case s.profile.hasPlans():
		return "plan => " + quoteName(acct.plan)
	case policy.Per == pglimit.PerWorkspace:
		return "workspace => " + quoteName(acct.workspace)
	}
	return "key => " + quoteName(acct.key)
}

// raiseSQL returns the statement that adds the policy's own limit to the one in force.
func raiseSQL(subject string, policy pglimit.Policy, limit int) string {
	return fmt.Sprintf("SELECT * FROM pglimit.set_limit(%s, policy => %s, max_requests => %d, reason => 'demo');",
		subject, quoteLiteral(policy.Name), limit+min(policy.Limit, pglimit.MaxLimit-limit))
}

func resumeSQL(policy pglimit.Policy) string {
	return fmt.Sprintf("UPDATE pglimit.policies SET suspended = false WHERE name = %s;", quoteLiteral(policy.Name))
}

func blockSQL(acct account, blocked, byWorkspace bool) string {
	switch {
	case byWorkspace:
		return fmt.Sprintf("SELECT * FROM pglimit.unblock(workspace => %s);", quoteName(acct.workspace))
	case blocked:
		return fmt.Sprintf("SELECT * FROM pglimit.unblock(key => %s);", quoteName(acct.key))
	}
	return fmt.Sprintf("SELECT * FROM pglimit.block(key => %s, reason => 'demo');", quoteName(acct.key))
}

// quoteName gives a name with an invisible character as its fingerprint, the
// only form in which set_limit takes one.
func quoteName(name string) string {
	if strings.ContainsFunc(name, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Cf) }) {
		name = pglimit.Fingerprint(name)
	}
	return quoteLiteral(name)
}

// quoteLiteral does what PostgreSQL's quote_literal does.
func quoteLiteral(s string) string {
	quoted := "'" + strings.NewReplacer(`'`, `''`, `\`, `\\`).Replace(s) + "'"
	if strings.Contains(s, `\`) {
		return "E" + quoted
	}
	return quoted
}
