package main

import (
	"fmt"
	"strings"
	"unicode"

	"github.com/pglimit/pglimit/pglimit"
)

// These are the SQL lines that the live page offers. The demo never runs them.

// raiseSQL returns the statement that adds the policy's own limit to the one in force.
func raiseSQL(acct account, policy pglimit.Policy, limit int) string {
	subject := "key => " + quoteName(acct.key)
	if policy.Per == pglimit.PerWorkspace {
		subject = "workspace => " + quoteName(acct.workspace)
	}
	return fmt.Sprintf("SELECT * FROM pglimit.set_limit(%s, policy => %s, max_requests => %d, reason => 'demo');",
		subject, quoteLiteral(policy.Name), limit+min(policy.Limit, pglimit.MaxLimit-limit))
}

func resumeSQL(policy pglimit.Policy) string {
	return fmt.Sprintf("UPDATE pglimit.policies SET suspended = false WHERE name = %s;", quoteLiteral(policy.Name))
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
