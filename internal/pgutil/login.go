package pgutil

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
)

const (
	checkCredentials = "check the user name and password, and that the server's pg_hba.conf lets this role in"
	checkDatabase    = "check the database's name"
	grantConnect     = "as the database's owner, GRANT CONNECT ON DATABASE to this role"
	checkTLS         = "check that sslmode, the certificates and the other security settings agree with the server's"
	checkParameters  = "correct or remove the run-time parameter in the connection string"
)

// PgBouncer gives its refusals, its passing trouble and the server's errors that
// it forwards one SQLSTATE, 08P01. Only the words tell them apart.
var pgBouncerRefusals = []struct {
	words  *regexp.Regexp
	remedy string
}{
	{regexp.MustCompile(`(SSL|TLS connection|certificate) required`), checkTLS},
	{regexp.MustCompile(`no such database|database ".*" does not exist`), checkDatabase},
	{regexp.MustCompile(`permission denied for database`), grantConnect},
	{regexp.MustCompile(`unsupported startup parameter`), checkParameters},
	{regexp.MustCompile(`authentication failed|no such user|empty password|wrong password type|login rejected|` +
		`pg_hba\.conf|role ".*" (does not exist|is not permitted to log in)`), checkCredentials},
}

// pgx has no error types for the connections that it gives up itself.
var securityMismatch = regexp.MustCompile(`server refused TLS connection|(channel binding|require_auth|sslcertmode) check failed|` +
	`channel binding required|remote error: tls: (.*certificate|handshake failure|protocol version)`)

// LoginRefused reports whether a connection attempt was refused for its settings
// (the password, role, database, CONNECT right or TLS), rather than by an outage.
func LoginRefused(err error) bool { return loginRemedy(err) != "" }

// loginRemedy says how to mend a refused login. It returns "" for any other error.
//
// One error can join several attempts: each host, each of its addresses, and
// with sslmode=prefer both with and without TLS. If an outage stopped any of
// them, that one may succeed later, so the login does not count as refused.
func loginRemedy(err error) string {
	connectErr, ok := errors.AsType[*pgconn.ConnectError](err)
	if !ok {
		// PgBouncer can accept a client, and log in to the server only for its first query.
		return pgBouncerRemedy(err)
	}
	joined, ok := connectErr.Unwrap().(interface{ Unwrap() []error })
	if !ok {
		return ""
	}
	attempts := joined.Unwrap()
	var remedy string
	for _, attempt := range attempts {
		switch r := attemptRemedy(attempt); {
		case r == "" && !refusedOverOtherIPVersion(attempt, attempts):
			return ""
		case r != "" && (remedy == "" || r != checkTLS):
			// The last attempt got furthest, unless it only tried TLS the other way.
			remedy = r
		}
	}
	return remedy
}

func attemptRemedy(err error) string {
	switch code := Code(err); {
	case pgerrcode.IsInvalidAuthorizationSpecification(code):
		return checkCredentials
	case code == pgerrcode.InvalidCatalogName:
		return checkDatabase
	case code == pgerrcode.InsufficientPrivilege && !strings.Contains(err.Error(), "set parameter"):
		return grantConnect
	case code == pgerrcode.InsufficientPrivilege, code == pgerrcode.UndefinedObject,
		code == pgerrcode.InvalidParameterValue, code == pgerrcode.CantChangeRuntimeParam:
		return checkParameters
	case is[*tls.CertificateVerificationError](err), is[x509.UnknownAuthorityError](err),
		is[x509.CertificateInvalidError](err), securityMismatch.MatchString(err.Error()):
		return checkTLS
	}
	return pgBouncerRemedy(err)
}

func pgBouncerRemedy(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.Code == pgerrcode.ProtocolViolation {
		for _, refusal := range pgBouncerRefusals {
			if refusal.words.MatchString(pgErr.Message) {
				return refusal.remedy
			}
		}
	}
	return ""
}

// refusedOverOtherIPVersion recognizes a host such as localhost, which has an
// IPv4 and an IPv6 address and often listens on one. The silent one is no outage.
func refusedOverOtherIPVersion(attempt error, attempts []error) bool {
	if opErr, ok := errors.AsType[*net.OpError](attempt); !ok || opErr.Op != "dial" {
		return false
	}
	host, ipv6 := target(attempt)
	return slices.ContainsFunc(attempts, func(other error) bool {
		otherHost, otherIPv6 := target(other)
		return otherHost == host && otherIPv6 != ipv6 && attemptRemedy(other) != ""
	})
}

// target reads an attempt's error, which pgx starts with "address (host): ".
func target(attempt error) (host string, ipv6 bool) {
	address, rest, _ := strings.Cut(attempt.Error(), " (")
	host, _, _ = strings.Cut(rest, ")")
	return host, strings.HasPrefix(address, "[")
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}
