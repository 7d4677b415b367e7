package lane

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/shrink"
)

func TestAPageThatThePeerGetsInAnotherWayGoesWholeNextTime(t *testing.T) {
	const pageSize = 4096
	page := noise()[:pageSize]
	for name, c := range map[string]struct {
		between   func(*Batch)
		unchanged int
	}{
		"with nothing in between it is left out": {func(*Batch) {}, pageSize},
		"after zeros":                            {func(b *Batch) { b.AddZero(0, 0, pageSize) }, 0},
		"after an XBZRLE delta":                  {func(b *Batch) { b.AddDelta(0, 0, []byte{0, 1, 7}) }, 0},
		"after a version that has no digests":    {func(b *Batch) { b.AddPages(0, 0, text()[:pageSize]) }, 0},
	} {
		table, err := shrink.NewTable(1<<20, pageSize, []uint64{pageSize})
		if err != nil {
			t.Fatal(err)
		}
		var first, between, again Batch
		first.AddPages(0, 0, page)
		first.dropUnchanged(table, new(shrink.Worker), false)
		c.between(&between)
		between.forget(table, true)
		again.AddPages(0, 0, page)
		if unchanged, _ := again.dropUnchanged(table, new(shrink.Worker), false); unchanged != c.unchanged {
			t.Errorf("%s: %d bytes are left out", name, unchanged)
		}
		table.Close()
	}
}
