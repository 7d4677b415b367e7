package shrink

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

func newTable(t *testing.T, memory uint64, blocks ...uint64) *Table {
	t.Helper()
	table, err := NewTable(memory, pageSize, blocks)
	if err != nil || table == nil {
		t.Fatal("there is no table:", err)
	}
	t.Cleanup(table.Close)
	if uint64(len(table.memory)) > memory {
		t.Errorf("the table has %d bytes, and its budget is %d", len(table.memory), memory)
	}
	return table
}

// The peer is a model that is given only the parts which the table calls changed.
func TestThePeerEndsUpWithEachPageWhateverTheTablesSize(t *testing.T) {
	const pages = 64
	for seed := range uint64(20) {
		r, worker := rand.New(rand.NewPCG(seed, 0)), new(Worker)
		table := newTable(t, []uint64{1200, 4000, 1 << 20}[seed%3], pages/2*pageSize, pages/2*pageSize)
		var guest, peer [pages][pageSize]byte
		spared := 0
		for step := range 3000 {
			n := r.IntN(1 + r.IntN(pages))
			block, offset := n/(pages/2), uint64(n%(pages/2)*pageSize)
			guest[n][r.IntN(8)*500] ^= 1 // so few places make a page go back to what it was
			if r.IntN(10) == 0 {
				peer[n] = guest[n]
				table.Forget(block, offset, pageSize)
				continue
			}
			changed := worker.Changed(table, 1+step/100, block, offset, guest[n][:])
			for part := range maxParts {
				if at := part * rdmaproto.PartSize; changed&(1<<part) != 0 {
					copy(peer[n][at:at+rdmaproto.PartSize], guest[n][at:])
				} else {
					spared++
				}
			}
			if peer[n] != guest[n] {
				t.Fatalf("seed %d: a change to page %d was missed at step %d", seed, n, step)
			}
		}
		if spared < 1000 {
			t.Errorf("seed %d: only %d parts were left out", seed, spared)
		}
	}
}

func TestEachBitOfAPageChangesJustItsPart(t *testing.T) {
	table, worker, page := newTable(t, 1<<20, pageSize), new(Worker), noise(3, pageSize)
	worker.Changed(table, 1, 0, 0, page)
	for bit := range 8 * pageSize {
		page[bit/8] ^= 1 << (bit % 8)
		if got, want := worker.Changed(table, 2, 0, 0, page), Parts(1)<<(bit/8/rdmaproto.PartSize); got != want {
			t.Fatalf("bit %d changes the parts %08b", bit, got)
		}
	}
}

func TestEachTableHasItsOwnKey(t *testing.T) {
	var sums [2]digests
	for i := range sums {
		newTable(t, 1<<20, pageSize).digester.digest(&sums[i], make([]byte, pageSize))
	}
	if bytes.Equal(sums[0][:digestSize], sums[1][:digestSize]) {
		t.Error("two tables give a part the same digest")
	}
}

// known returns how many of the pages, which lie a stride apart, the table knows in one pass.
func known(table *Table, pass int, first, count, stride uint64) (n uint64) {
	worker, page := new(Worker), make([]byte, pageSize)
	for i := range count {
		if worker.Changed(table, pass, 0, first+i*stride, page) == 0 {
			n++
		}
	}
	return n
}

func TestASmallTableKeepsThePagesThatComeMostOften(t *testing.T) {
	const room, hot = 1000, 500
	table := newTable(t, room*bytesPerPage, 1<<30)
	known(table, 1, 0, 20*room, pageSize)
	for pass := 2; pass < 30; pass++ {
		known(table, pass, uint64(pass)<<24, room, pageSize) // each of these comes once
		if n := known(table, pass, 1<<29, hot, pageSize); pass > 25 && n < hot*9/10 {
			t.Errorf("in pass %d, the table knows %d of %d pages that come in each", pass, n, hot)
		}
	}
}

func TestAWorkingSetLargerThanTheTableStillFillsIt(t *testing.T) {
	const room = 1000
	table := newTable(t, room*bytesPerPage, 1<<30)
	for pass := 1; pass < 6; pass++ {
		if n := known(table, pass, 0, 4*room, pageSize); pass > 2 && n < room*9/10 {
			t.Errorf("in pass %d, the table knows %d pages, and has room for %d", pass, n, room)
		}
	}
}

func TestAGuestOf4TiBStaysWithinTheDefaultBudget(t *testing.T) {
	const guest, hot = 4 << 40, 4096
	if DefaultMemory(guest) != 1<<30 {
		t.Errorf("the budget is %d bytes", DefaultMemory(guest))
	}
	table := newTable(t, DefaultMemory(guest), guest)
	known(table, 2, 0, hot, guest/hot)
	if n := known(table, 3, 0, hot, guest/hot); n != hot {
		t.Errorf("the table knows %d of %d pages that lie 1 GiB apart", n, hot)
	}
}
