package integration_test

import (
	"encoding/binary"
	"testing"
	"unicode/utf16"

	"github.com/pglimit/pglimit/internal/doctest"
)

func TestSupportLoadsWindowsEncodings(t *testing.T) {
	t.Parallel()
	d := openSupportDesk(t)
	var unicodeText []byte
	for _, unit := range utf16.Encode([]rune("\ufeffKey\tPolicy\tMax requests\tReason\x00\r\nclé\tbulk\t3\u00a0000\t5 €\r\n")) {
		unicodeText = binary.LittleEndian.AppendUint16(unicodeText, unit)
	}
	sheets := []string{"Key;Policy;Max requests;Reason\x00\r\ncl\xe9;bulk;3\xa0000;5 \x80\r\n", string(unicodeText)}

	for n, recipe := range doctest.Blocks(t, spreadsheetPage, "sql")[1:] {
		d.db.Exec(t, "DELETE FROM pglimit.overrides")
		d.saveSheet(sheets[n])
		if out, err := d.psql(recipe.Code); err != nil {
			t.Fatalf("%s: %v\n%s", recipe.Code, err, out)
		}
		if out, _ := d.psql("\\encoding UTF8\nSELECT key, max_requests, reason FROM pglimit.overrides"); out != "clé|3000|5 €\n" {
			t.Errorf("%s loaded %q", recipe.Code, out)
		}
	}
}
