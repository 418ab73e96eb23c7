package idempotency_test

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/pglimit/pglimit/idempotency"
	"github.com/pglimit/pglimit/internal/testdb"
)

// form has a field, a file and a nested multipart. Its boundaries start with BOUNDARY.
var form = strings.ReplaceAll(`--BOUNDARY
Content-Disposition: form-data; name="title"

Plan
--BOUNDARY
Content-Disposition: form-data; name="file"; filename="plan.txt"
Content-Type: text/plain

first line
--BOUNDARY
Content-Disposition: form-data; name="batch"
Content-Type: multipart/mixed; boundary=inner-BOUNDARY

--inner-BOUNDARY

nested
--inner-BOUNDARY--
--BOUNDARY--
`, "\n", "\r\n")

func upload(t *testing.T, key, body, boundary string) *http.Request {
	r := call{key: key, body: strings.ReplaceAll(body, "BOUNDARY", boundary)}.request(t.Context())
	r.Header.Set("Content-Type", "multipart/form-data; boundary="+boundary)
	return r
}

func TestAnUploadIsTheSameUnderANewBoundary(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		a := newApp(t, idempotency.Config{})
		h := protect(a, created)
		serve(h, upload(t, "k", form, "one")).want(t, "201")
		for _, boundary := range []string{"one", "----another0123"} {
			if res := serve(h, upload(t, "k", form, boundary)).want(t, "201 replayed"); res.Body.String() != `{"id":1}` {
				t.Errorf("replayed %q", res.Body)
			}
		}
		for old, changed := range map[string]string{
			"Plan":             "Plan ",
			`"title"`:          `"name"`,
			"plan.txt":         "other.txt",
			"text/plain":       "text/csv",
			"first line":       "first line\r\n--BOUNDARY, in the text",
			"nested":           "changed",
			"multipart/mixed":  "multipart/related",
			"\n--BOUNDARY--":   "\n--BOUNDARY\r\n\r\n\r\n--BOUNDARY--",
			"\n--BOUNDARY--\r": "\n--BOUNDARY\r",
		} {
			serve(h, upload(t, "k", strings.Replace(form, old, changed, 1), "one")).want(t, reused)
		}
		a.wantDocuments(t, 1)
	})
}

func TestAnUploadThatIsNotParsedIsComparedByteForByte(t *testing.T) {
	t.Parallel()
	h := inTx(newApp(t, idempotency.Config{}), created)
	for name, body := range map[string]string{
		"cut off":        form[:100],
		"bad header":     "--BOUNDARY\r\nno colon\r\n\r\n\r\n--BOUNDARY--",
		"too many parts": strings.Repeat("--BOUNDARY\r\n\r\nx\r\n", 10_001) + "--BOUNDARY--",
	} {
		serve(h, upload(t, name, body, "one")).want(t, "201")
		serve(h, upload(t, name, body, "one")).want(t, "201 replayed")
		serve(h, upload(t, name, body, "two")).want(t, reused)
	}
}

func TestRecordsOfTheFirstReleaseReplay(t *testing.T) {
	inBothModes(t, func(t *testing.T, protect mode) {
		records, err := os.ReadFile("testdata/records-0.1.0.sql")
		testdb.Require(t, err)
		db := newDB(t)
		db.Exec(t, string(records))
		for i, secret := range []string{"", "a secret of 16 bytes"} {
			a := startApp(t, db, db.Pool, idempotency.Config{Secret: []byte(secret)})
			h, key := protect(a, created), cmp.Or(secret, "no secret")
			for j, r := range []*http.Request{call{key: key}.request(t.Context()), upload(t, key+", multipart", form, "one")} {
				id := 2*i + j + 1
				res := serve(h, r).want(t, "201 replayed")
				if res.Body.String() != fmt.Sprintf(`{"id":%d}`, id) || res.Header().Get("Location") != fmt.Sprint("/documents/", id) {
					t.Errorf("record %d replayed %v %q", id, res.Header(), res.Body)
				}
			}
			serve(h, upload(t, key+", multipart", strings.Replace(form, "Plan", "Other", 1), "one")).want(t, reused)
			a.wantDocuments(t, 0)
		}
	})
}
