package pgutil_test

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/devdb"
	"github.com/pglimit/pglimit/internal/pgutil"
	"github.com/pglimit/pglimit/internal/testdb"
)

func TestMain(m *testing.M) { testdb.Main(m) }

const (
	outage      = ""
	credentials = "user name and password"
	database    = "the database's name"
	connect     = "GRANT CONNECT"
	security    = "sslmode"
	parameter   = "run-time parameter"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// with returns a URL with settings, written as name=value, in place of its own.
func with(databaseURL string, settings ...string) string {
	u := must(url.Parse(databaseURL))
	query := u.Query()
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		query.Set(name, value)
	}
	u.RawQuery = query.Encode()
	return u.String()
}

// contact connects and runs sql. The host name dualstack has both loopback
// addresses, and the servers listen only on the IPv4 one.
func contact(t *testing.T, databaseURL, sql string) error {
	config := must(pgx.ParseConfig(databaseURL))
	config.LookupFunc = func(_ context.Context, host string) ([]string, error) {
		if host == "dualstack" {
			return []string{"::1", "127.0.0.1"}, nil
		}
		return []string{host}, nil
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, sql)
	return err
}

func wantLogin(t *testing.T, remedy, databaseURL string, settings ...string) {
	t.Helper()
	err := contact(t, with(databaseURL, settings...), "SELECT 1")
	if err == nil {
		t.Fatalf("%q: the login succeeded", settings)
	}
	wantRemedy(t, remedy, err)
}

func wantRemedy(t *testing.T, remedy string, err error) {
	t.Helper()
	setup := pgutil.SetupError(err, "app")
	refused := remedy != outage
	if pgutil.LoginRefused(err) != refused || (setup != nil) != refused ||
		refused && (!strings.Contains(setup.Error(), remedy) || !errors.Is(setup, err)) {
		t.Errorf("want the remedy %q for %v\ngot %v", remedy, err, setup)
	}
}

func TestAMissingSchemaOrGrant(t *testing.T) {
	t.Parallel()
	db := testdb.New(t)
	const sweep = "SELECT pglimit.idempotency_sweep_v1(1)"
	for _, c := range []struct{ url, sql, code, want string }{
		{testdb.Empty(t).URL, sweep, "3F000", "migrations.Up"},
		{db.URL, "SELECT pglimit.of_a_later_release()", "42883", "migrations.Up"},
		{db.URL, "SELECT of_a_later_release FROM pglimit.policies", "42703", "migrations.Up"},
		{db.NewRole(t).URL, sweep, "42501", "SELECT pglimit.grant_app('o''brien')"},
		{db.URL, "SET default_transaction_read_only = on; COMMIT; " + sweep, "25006", "<nil>"},
		{db.URL, sweep, "", "<nil>"},
	} {
		err := contact(t, c.url, c.sql)
		setup := pgutil.SetupError(err, "o'brien")
		if pgutil.Code(err) != c.code || pgutil.LoginRefused(err) || !strings.Contains(fmt.Sprint(setup), c.want) {
			t.Errorf("%s: %v gives %v, want %s and %q", c.sql, err, setup, c.code, c.want)
		}
	}
}

func TestLogins(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	stranger, crowded := db.NewRole(t), db.NewRole(t)
	db.Exec(t, "REVOKE CONNECT ON DATABASE "+db.Name+" FROM PUBLIC")
	db.Exec(t, "GRANT CONNECT ON DATABASE "+db.Name+" TO "+crowded.Name)
	db.ExecAsAdmin(t, "ALTER ROLE "+crowded.Name+" CONNECTION LIMIT 0")

	// This host hangs up on everyone, as a proxy does whose server is down.
	down := must(net.Listen("tcp", "127.0.0.1:0"))
	defer down.Close()
	go func() {
		for conn, err := down.Accept(); err == nil; conn, err = down.Accept() {
			conn.Close()
		}
	}()
	_, downPort, _ := net.SplitHostPort(down.Addr().String())
	_, port, _ := net.SplitHostPort(server.Addr())
	const twoHosts = "host=127.0.0.1,127.0.0.1"

	for _, mode := range []string{"sslmode=disable", "sslmode=prefer", "sslmode=allow"} {
		wantLogin(t, credentials, db.URL, mode, "password=wrong")
		wantLogin(t, credentials, db.URL, mode, "user=nobody")
		wantLogin(t, credentials, db.URL, mode, "password=wrong", "host=dualstack")
		wantLogin(t, database, db.URL, mode, "dbname=missing")
		wantLogin(t, connect, stranger.URL, mode)
		wantLogin(t, parameter, db.URL, mode, "no_such_setting=1")
		wantLogin(t, parameter, db.URL, mode, "work_mem=plenty")
		wantLogin(t, parameter, db.URL, mode, "log_statement=all")
		wantLogin(t, outage, crowded.URL, mode)
		wantLogin(t, outage, crowded.URL, mode, "host=dualstack")
		wantLogin(t, outage, db.URL, mode, "target_session_attrs=standby")
		wantLogin(t, outage, stranger.URL, mode, twoHosts, "port="+downPort+","+port)
	}
	wantLogin(t, security, db.URL, "sslmode=require")
	wantLogin(t, security, db.URL, "sslmode=require", twoHosts, "port="+port+","+port)
	wantLogin(t, security, db.URL, "channel_binding=require")
	wantLogin(t, security, db.URL, "require_auth=md5")
	wantLogin(t, outage, db.URL, "sslmode=require", twoHosts, "port="+port+","+downPort)

	requireTLS(t, server, db)
	wantLogin(t, credentials, db.URL, "sslmode=disable")
	wantLogin(t, credentials, db.URL, "sslmode=prefer", "password=wrong")
	wantLogin(t, database, db.URL, "sslmode=allow", "dbname=missing")
	wantLogin(t, security, db.URL, "sslmode=verify-full")
	wantLogin(t, security, db.URL, "sslmode=verify-ca")
	// The attempt with TLS finds no free connection, and pg_hba.conf refuses the one without.
	wantLogin(t, outage, crowded.URL, "sslmode=prefer")

	testdb.Require(t, server.Crash())
	wantLogin(t, outage, db.URL, "sslmode=require", "host=dualstack")
}

// requireTLS gives the server a certificate that nobody trusts, and lets only
// the superuser connect without it.
func requireTLS(t *testing.T, server *devdb.Server, db *testdb.DB) {
	source := httptest.NewTLSServer(nil)
	source.Close()
	pair := source.TLS.Certificates[0]
	for name, content := range map[string][]byte{
		"server.crt":  pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Certificate[0]}),
		"server.key":  pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(pair.PrivateKey))}),
		"pg_hba.conf": []byte("host all postgres all scram-sha-256\nhostssl all all all scram-sha-256"),
	} {
		// The server writes the files itself, since it refuses a key of another owner.
		db.ExecAsAdmin(t, fmt.Sprintf(`COPY (SELECT string_to_table('%s', E'\n')) TO PROGRAM 'umask 077; cat > %s'`, content, name))
	}
	db.ExecAsAdmin(t, "ALTER SYSTEM SET ssl = on")
	testdb.Require(t, server.Restart(t.Context()))
}

func TestLoginsThroughPgBouncer(t *testing.T) {
	t.Parallel()
	server, db := testdb.NewServer(t, nil)
	db.ExecAsAdmin(t, "CREATE DATABASE private")
	db.ExecAsAdmin(t, "REVOKE CONNECT ON DATABASE private FROM PUBLIC")
	bouncer := db.PgBouncer(t)
	for _, mode := range []string{"sslmode=disable", "sslmode=prefer"} {
		wantLogin(t, credentials, bouncer, mode, "password=wrong")
		wantLogin(t, credentials, bouncer, mode, "user=nobody")
		wantLogin(t, parameter, bouncer, mode, "search_path=app")
	}
	wantLogin(t, database, bouncer, "dbname=missing")
	wantLogin(t, connect, bouncer, "dbname=private")
	wantLogin(t, security, bouncer, "sslmode=require")

	testdb.Require(t, server.Crash())
	wantLogin(t, outage, bouncer, "connect_timeout=1")
	wantLogin(t, outage, bouncer, "connect_timeout=1", "sslmode=prefer")
}

// These come from versions and settings of PgBouncer that the tests do not run.
func TestPgBouncersOtherMessages(t *testing.T) {
	const cached = "server login has been failing, cached error: %s (server_login_retry)"
	for message, remedy := range map[string]string{
		"no such database: app": database,
		"SSL required":          security,
		fmt.Sprintf(cached, `password authentication failed for user "app"`):  credentials,
		fmt.Sprintf(cached, "the database system is shutting down"):           outage,
		"server login has been failing, try again later (server_login_retry)": outage,
		"no more connections allowed (max_client_conn)":                       outage,
		"client_login_timeout (server down)":                                  outage,
		"query_wait_timeout":                                                  outage,
		`database "app" is disabled`:                                          outage,
	} {
		wantRemedy(t, remedy, &pgconn.PgError{Code: "08P01", Message: message})
	}
}
