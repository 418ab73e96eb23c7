package httpretry

import (
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"regexp"
	"sync/atomic"
)

// send makes one attempt. It reports unsent if that failed with no connection,
// so that the server cannot have acted on it.
//
// The error alone does not tell: net/http resends some requests by itself, and
// reports only the last failure.
func send(base http.RoundTripper, req *http.Request) (res *http.Response, unsent bool, err error) {
	var wantedConn, gotConn atomic.Bool
	res, err = base.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		GetConn: func(string) { wantedConn.Store(true) },
		GotConn: func(httptrace.GotConnInfo) { gotConn.Store(true) },
	})))
	if err == nil || gotConn.Load() {
		return res, false, err
	}
	opErr, ok := errors.AsType[*net.OpError](err)
	return res, wantedConn.Load() || ok && opErr.Op == "dial", err
}

// net/http and crypto/tls export no types for these errors.
var permanentText = regexp.MustCompile(`unsupported protocol scheme|no Host in request URL|nil Request\.Header|` +
	`invalid (header field|trailer field|method|Trailer key|Host header)|` +
	`ContentLength=\d+ with|request body larger than specified content length|` +
	`malformed HTTP (response|status code|version)|server response headers exceeded|header list larger than|` +
	`Proxy Authentication Required|x509: |` +
	`tls: (.*certificate|handshake failure|protocol version not supported|no application protocol|unrecognized name)`)

// permanent recognizes the errors that no wait would cure: a request that cannot
// be written, a host that does not exist, a server that speaks another protocol,
// and a disagreement about TLS.
func permanent(err error) bool {
	if dnsErr, ok := errors.AsType[*net.DNSError](err); ok {
		return dnsErr.IsNotFound
	}
	_, badAddress := errors.AsType[*net.AddrError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	// Conn is set only for the first record. Later in a connection, it is damage on the way.
	recordErr, _ := errors.AsType[tls.RecordHeaderError](err)
	return badAddress || untrusted || recordErr.Conn != nil || errors.Is(err, http.ErrSchemeMismatch) ||
		permanentText.MatchString(err.Error())
}
