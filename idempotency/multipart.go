package idempotency

import (
	"bytes"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"slices"
	"strings"
)

// These bound the work of parsing. A body beyond them is compared byte for byte.
const (
	maxParts   = 10_000
	maxNesting = 4
)

// multipartDigest hashes the headers and contents of a multipart body's parts, in
// order. It leaves out the boundaries, which most clients choose anew for each
// attempt. It returns nil for any body that is not well-formed multipart.
func multipartDigest(contentType string, body []byte) []byte {
	partsLeft := maxParts
	sum, _ := digestParts(contentType, body, maxNesting, &partsLeft)
	return sum
}

// digestParts also returns contentType without its boundary.
func digestParts(contentType string, body []byte, depthLeft int, partsLeft *int) (sum []byte, bareType string) {
	mediaType, params, err := mime.ParseMediaType(contentType)
	boundary := params["boundary"]
	// The reader takes a body that is cut off in a part's header for a whole one.
	if err != nil || !strings.HasPrefix(mediaType, "multipart/") || depthLeft == 0 ||
		!bytes.Contains(body, []byte("--"+boundary+"--")) {
		return nil, ""
	}
	var parts [][]byte
	for reader := multipart.NewReader(bytes.NewReader(body), boundary); *partsLeft >= 0; *partsLeft-- {
		part, err := reader.NextRawPart()
		if err == io.EOF { //nolint:errorlint // A wrapped EOF means that the body is cut off.
			delete(params, "boundary")
			return digest(parts...), mime.FormatMediaType(mediaType, params)
		}
		if err != nil {
			break
		}
		content, err := io.ReadAll(part)
		if err != nil {
			break
		}
		nested, nestedType := digestParts(part.Header.Get("Content-Type"), content, depthLeft-1, partsLeft)
		if nested != nil {
			content, part.Header["Content-Type"][0] = nil, nestedType
		}
		parts = append(parts, digest(digestHeader(part.Header), content, nested))
	}
	return nil, ""
}

func digestHeader(header map[string][]string) []byte {
	var fields [][]byte
	for _, name := range slices.Sorted(maps.Keys(header)) {
		for _, value := range header[name] {
			fields = append(fields, []byte(name), []byte(value))
		}
	}
	return digest(fields...)
}
