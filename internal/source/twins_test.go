package source

import "testing"

func TestOnlyTheSecondCopyOfAPageBetweenTwoSyncPointsIsATwin(t *testing.T) {
	for _, lastComesFirst := range []bool{true, false} { // the channels are read in any order
		var g gate
		one, other := edge{0, 4096, lastComesFirst}, edge{0, 4096, !lastComesFirst}
		if g.twins.seen(one) || g.twins.seen(edge{1, 4096, other.last}) || g.twins.seen(edge{0, 8192, other.last}) {
			t.Error("a page that has come once is dropped")
		}
		if !g.twins.seen(other) {
			t.Error("the second copy is kept")
		}
		g.pass()
		if g.twins.seen(other) {
			t.Error("the version of a later pass is dropped")
		}
	}
}
