package stream_test

import (
	"bytes"
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
)

// likeRAMsEnd is longer than any record, and the guest could have written it.
var likeRAMsEnd = bytes.Repeat(cat(uint64(eos)), 20000)

func wantRAMAfter(t *testing.T, data []byte) {
	t.Helper()
	p, records := parse(cat(data, part, uint32(ramID), uint64(zero), str8("rom"), 0))
	if r := last(records); r.Kind != stream.Zero || r.Block != 1 {
		t.Errorf("the last record is %v: %s", r, p.Facts().Opaque)
	}
}

func TestAHashedPageTableHidesNothing(t *testing.T) {
	const none, endOfEntries = ^uint32(0), uint64(0)
	started := func(word uint32) []byte {
		return cat(setUp, named(start, 5, "spapr/htab", 1), word, footer(5), part, uint32(5))
	}
	wantRAMAfter(t, cat(started(none), none, footer(5)))
	wantRAMAfter(t, cat(started(18), uint32(0), endOfEntries, footer(5)))
	wantRAMAfter(t, cat(started(18), uint32(0),
		uint32(0), uint16(len(likeRAMsEnd)/16), uint16(3), likeRAMsEnd,
		uint32(0), uint16(0), uint16(7),
		endOfEntries, footer(5)))
}

func TestStorageAttributesHideNothing(t *testing.T) {
	const last, more, failure, done = 1, 2, 4, 8
	started := cat(setUp, named(start, 5, "s390-storage_attributes", 0), uint64(last), footer(5), part, uint32(5))
	wantRAMAfter(t, cat(started, uint64(7<<12|more), uint64(len(likeRAMsEnd)), likeRAMsEnd, uint64(done), uint64(last), footer(5)))
	wantOpaque(t, started, cat(uint64(failure)), "unknown flags")
}

func TestOnlyRISCVsMachineOfThatNameIsKnownToHave4KiBPages(t *testing.T) {
	list := func(rom string) []byte {
		return cat(uint64(6*8192|blockList), str8("ram"), uint64(4*8192), str8(rom), uint64(2*8192))
	}
	p, records := parse(cat(header("virt"), ramStart, list("riscv_virt_board.mrom"), uint64(4096|page), str8("ram"), filled(1)))
	if r := last(records); p.Facts().PageSize != 4096 || r.Kind != stream.Page || r.Offset != 4096 {
		t.Errorf("the facts are %+v, and the last record is %v", p.Facts(), r)
	}
	wantOpaque(t, cat(header("virt"), ramStart), list("openrisc.rom"), "page size")
	wantOpaque(t, header("virt"), named(start, 5, "dirty-bitmap", 1), "page size")
	wantOpaque(t, header("spike"), ramStart, "page size")
}
