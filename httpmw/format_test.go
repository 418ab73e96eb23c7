package httpmw

import (
	"testing"
	"time"

	"github.com/dunglas/httpsfv"

	"github.com/pglimit/pglimit/pglimit"
)

func TestIETFFieldsHoldTheHighestLimit(t *testing.T) {
	highest := int64(1e15) // one more than a structured field's integer can be
	var l limitHeaders
	l.format(&headerNames{}, pglimit.Decision{Policy: "bytes", Limit: int(highest), Remaining: int(highest)},
		[]pglimit.State{{Policy: "bytes", Limit: int(highest), Window: time.Hour}}, true, nil)
	for _, field := range l.values[fieldIETF:] {
		if list, err := httpsfv.UnmarshalList([]string{field}); err != nil || len(list) != 1 {
			t.Errorf("%q is no list of one item: %v", field, err)
		}
	}
}
