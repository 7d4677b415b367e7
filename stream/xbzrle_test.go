package stream_test

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
)

func TestDeltas(t *testing.T) {
	for name, c := range map[string]struct{ delta, want []byte }{
		"an empty one":       {nil, filled(7)},
		"the first byte":     {cat(0, 1, 1), cat(1, filled(7)[1:])},
		"two runs":           {cat(1, 2, 1, 2, 1, 1, 3), cat(7, 1, 2, 7, 3, filled(7)[5:])},
		"the last byte":      {cat(0xff, 0x1f, 1, 9), cat(filled(7)[1:], 9)},
		"the whole page":     {cat(0, 0x80, 0x20, filled(1)), filled(1)},
		"no count":           {cat(1), nil},
		"a count of nothing": {cat(1, 0), nil},
		"a later empty skip": {cat(0, 1, 1, 0, 1, 1), nil},
		"too few bytes":      {cat(0, 2, 1), nil},
		"beyond the page":    {cat(0xff, 0x1f, 2, 9, 9), nil},
		"a three-byte count": {cat(0x80, 0x80, 0, 1, 1), nil},
	} {
		t.Run(name, func(t *testing.T) {
			page := filled(7)
			if err := stream.ApplyDelta(page, c.delta); (err != nil) != (c.want == nil) {
				t.Fatalf("got %v", err)
			} else if err == nil {
				wantBytes(t, page, c.want)
			}
		})
	}
}
