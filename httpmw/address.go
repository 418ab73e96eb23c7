package httpmw

import (
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// ByAddress returns the Caller of an anonymous request. Its Key is
// "ip:192.0.2.7" for IPv4 and "ip:2001:db8::/64" for IPv6, where one client can
// pick any address of a /64. An IPv6 address that stands for an IPv4 client, as
// under 6to4, Teredo or NAT64, counts as that client. The zero address gives a
// Caller with no Key.
func ByAddress(addr netip.Addr) Caller {
	switch addr = embeddedIPv4(addr.WithZone("").Unmap()); {
	case addr.Is4(), localNAT64.Contains(addr):
		return Caller{Key: "ip:" + addr.String()}
	case addr.Is6():
		return Caller{Key: "ip:" + netip.PrefixFrom(addr, 64).Masked().String()}
	}
	return Caller{}
}

// localNAT64 is for a network's own translators (RFC 8215). Each chooses where
// the IPv4 address goes, so only the whole address tells two clients apart.
var localNAT64 = netip.MustParsePrefix("64:ff9b:1::/48")

// ipv4Embeddings are the ranges whose addresses hold an IPv4 client's. Counted
// by /64, a 6to4 client would have 65,536 counters, and the others would share one.
var ipv4Embeddings = []struct {
	prefix netip.Prefix
	offset int  // of the IPv4 address, in bytes
	invert byte // the bits that are flipped in each of its bytes
}{
	{netip.MustParsePrefix("2002::/16"), 2, 0},        // 6to4, RFC 3056
	{netip.MustParsePrefix("2001::/32"), 12, 0xff},    // Teredo, RFC 4380
	{netip.MustParsePrefix("64:ff9b::/96"), 12, 0},    // NAT64, RFC 6052
	{netip.MustParsePrefix("::ffff:0:0:0/96"), 12, 0}, // IPv4-translated, RFC 2765
	{netip.MustParsePrefix("::/96"), 12, 0},           // IPv4-compatible, RFC 4291
}

// embeddedIPv4 returns the IPv4 address inside addr, or addr if there is none.
func embeddedIPv4(addr netip.Addr) netip.Addr {
	for _, e := range ipv4Embeddings {
		if e.prefix.Contains(addr) && !addr.IsLoopback() && !addr.IsUnspecified() {
			bytes := addr.As16()
			v4 := [4]byte(bytes[e.offset:])
			for i := range v4 {
				v4[i] ^= e.invert
			}
			return netip.AddrFrom4(v4)
		}
	}
	return addr
}

// StripPorts returns a middleware that removes ports and brackets from the
// addresses in a header such as X-Forwarded-For. Some proxies write
// "192.0.2.7:51234", which chi's ClientIPFromXFF and ClientIPFromHeader do not
// accept, so put it before them. It trusts nothing and chooses no address.
func StripPorts(header string) func(http.Handler) http.Handler {
	header = http.CanonicalHeaderKey(header)
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			lines := slices.Clone(r.Header[header])
			for i, line := range lines {
				entries := strings.Split(line, ",")
				for j, entry := range entries {
					entries[j] = stripPort(entry)
				}
				lines[i] = strings.Join(entries, ",")
			}
			if !slices.Equal(lines, r.Header[header]) {
				stripped := r.WithContext(r.Context())
				stripped.Header = r.Header.Clone()
				stripped.Header[header] = lines
				defer releaseCopy(stripped, r)
				next.ServeHTTP(w, stripped)
				return
			}
			next.ServeHTTP(w, r)
		})
	}
}

// stripPort returns entry unchanged unless it is an address with a port or in
// brackets. Some proxies add a port to an IPv6 address without brackets.
func stripPort(entry string) string {
	host := strings.TrimSpace(entry)
	if _, err := netip.ParseAddr(host); err == nil {
		return entry
	}
	if i := strings.LastIndexByte(host, ':'); i >= 0 {
		if _, err := strconv.ParseUint(host[i+1:], 10, 16); err == nil {
			host = host[:i]
		}
	}
	if addr, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
		return addr.String()
	}
	return entry
}
