package idempotency

import (
	"bytes"
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"encoding/gob"
	"fmt"
	"net/http"
)

// An identity is what the database may know of a request, with the cipher for its
// response. A request can hold a password, and a response a new API secret. So
// the fingerprint and the cipher both derive from the client's key, which is
// never stored: the table and its backups give up neither without that key.
//
// Stored rows depend on these derivations. A change to one would let retries
// that span a deploy run twice, or refuse them.
type identity struct {
	keyHash     []byte
	fingerprint []byte
	cipher      cipher.AEAD

	// byBytes is set for a multipart request. It is the identity that the request
	// has when its boundary counts too, as it does in the rows that 0.1.0 stored.
	byBytes *identity
}

func identify(secret []byte, scope, key string, r *http.Request, body []byte) (*identity, error) {
	// RequestURI is as the client sent it, whatever prefix a router has stripped.
	method, uri := []byte(r.Method), []byte(cmp.Or(r.RequestURI, r.URL.RequestURI()))
	byBytes, err := newIdentity(secret, scope, key, method, uri, body)
	parts := multipartDigest(r.Header.Get("Content-Type"), body)
	if err != nil || parts == nil {
		return byBytes, err
	}
	byParts, err := newIdentity(secret, scope, key, method, uri, []byte("multipart"), parts)
	if err != nil {
		return nil, err
	}
	byParts.byBytes = byBytes
	return byParts, nil
}

func newIdentity(secret []byte, scope, key string, fields ...[]byte) (*identity, error) {
	request := digest(append([][]byte{[]byte(scope), []byte(key)}, fields...)...)
	derived, err := hkdf.Key(sha256.New, request, secret, "pglimit idempotency v1", 2*sha256.Size)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(derived[sha256.Size:])
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		return nil, err
	}
	// The key's hash leaves the secret out, so that changing the secret frees no key.
	return &identity{keyHash: digest([]byte(scope), []byte(key)), fingerprint: derived[:sha256.Size], cipher: aead}, nil
}

// digest hashes each part with its length, so that no two lists collide.
func digest(parts ...[]byte) []byte {
	h := sha256.New()
	for _, part := range parts {
		h.Write(binary.BigEndian.AppendUint64(nil, uint64(len(part))))
		h.Write(part)
	}
	return h.Sum(nil)
}

func (ident *identity) seal(res response) ([]byte, error) {
	var plain bytes.Buffer
	if err := gob.NewEncoder(&plain).Encode(res); err != nil {
		return nil, fmt.Errorf("encoding the response: %w", err)
	}
	return ident.cipher.Seal(nil, nil, plain.Bytes(), nil), nil
}

func (ident *identity) open(sealed []byte) (response, error) {
	var res response
	plain, err := ident.cipher.Open(nil, nil, sealed, nil)
	if err == nil {
		err = gob.NewDecoder(bytes.NewReader(plain)).Decode(&res) //nolint:gosec // The cipher has authenticated these bytes.
	}
	if err != nil {
		return response{}, fmt.Errorf("the stored response is damaged: %w", err)
	}
	return res, nil
}
