package pglimit

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Fingerprint returns the SHA-256 of key in hexadecimal, as sha256sum prints it.
//
// A key, workspace, plan or app is stored under its fingerprint if it is over 256
// bytes, is not UTF-8, holds a control or format character, or starts or ends
// with white space.
func Fingerprint(key string) string {
	sum := sha256.Sum256([]byte(key))
	return hex.EncodeToString(sum[:])
}

const maxNameBytes = 256

// storedName is the form of a key, workspace, plan or app that the database sees.
// No name can fail the call that it shares with others.
func storedName(s string) string {
	if s == "" || len(s) <= maxNameBytes && cleanText(s) {
		return s
	}
	return Fingerprint(s)
}

func cleanText(s string) bool {
	for i := range len(s) {
		if s[i] <= ' ' || s[i] > '~' {
			return utf8.ValidString(s) && s == strings.TrimSpace(s) &&
				!strings.ContainsFunc(s, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Cf) })
		}
	}
	return true
}
