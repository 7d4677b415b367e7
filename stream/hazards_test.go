package stream_test

// The hazards of stripping QEMU's stream are numbered 1 to 26. These show in the
// parser. tests/simulation/hazards_test.go has those that take both proxies, and
// lists all of them.

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

func TestHazard01AnUnknownSectionHidesAllThatFollows(t *testing.T) {
	wantOpaque(t, pc, named(start, 1, "block", 1), `"block"`)
	wantOpaque(t, pc, named(full, 1, "future-device-early", 1), "future-device-early")
	for _, name := range []string{"0000:00:03.0/not-vfio", "spapr/other", "s390-storage_attributes"} {
		wantOpaque(t, setUp, named(start, 5, name, 1), name)
	}
}

func TestHazard01DirtyBitmapsHideNothing(t *testing.T) {
	data := bytes.Repeat(cat(uint64(eos)), 20000) // more than any record, and it looks like RAM's end
	bitmaps := cat(setUp, named(start, 5, "dirty-bitmap", 1), 0x1c, str8("disk"), str8("backup"), uint32(65536), 1, 1, footer(5), part, uint32(5))
	_, records := parse(cat(bitmaps, 0x40, uint64(0), uint32(8), uint64(len(data)), data, 0x42, uint64(8), uint32(8), 0x20, 1, footer(5),
		part, uint32(ramID), uint64(zero), str8("rom"), 0))
	if r := last(records); r.Kind != stream.Zero || r.Block != 1 {
		t.Errorf("the last record is %v", r)
	}
	wantOpaque(t, bitmaps, cat(0x80), "unknown flags")
}

func TestHazard02TheLastBlockIsMendedBeforeAnythingOpaque(t *testing.T) {
	stripped := cat(uint64(page), str8("ram"), filled(1))
	mend := cat(uint64(delta), str8("ram"), 1, uint16(0))
	for _, rest := range [][]byte{cat(uint64(4096|compressed|same), uint32(1), 0), cat(pause, command(99))} {
		wantBytes(t, strip(cat(inPart, stripped, rest), ofBlock(0)), cat(inPart, mend, rest))
	}
	// Behind the end of RAM, no record can refer to a block.
	wantBytes(t, strip(cat(setUp, end, uint32(ramID), stripped, pause), ofBlock(0)), cat(setUp, end, uint32(ramID), pause))
}

func TestHazard04ZeroEntriesCanBeSentAsData(t *testing.T) {
	p := packetParser()
	parsed, _ := p.Next(packet(0, "ram", []uint64{8192}, []uint64{0, 4096}))
	wantBytes(t, p.WithZerosAsData(parsed), packet(0, "ram", []uint64{8192, 0, 4096}, nil))
}

func TestHazard05PostcopyAdviceIsOpaqueUnlessEmpty(t *testing.T) {
	wantOpaque(t, pc, command(3, uint64(4096), uint64(4096)), "postcopy")
	if p, _ := parse(cat(pc, command(3), ramStart, twoBlocks)); len(p.Blocks()) != 2 || !p.Facts().Postcopy {
		t.Errorf("after empty advice: %+v", p.Facts())
	}
}

func TestHazard06CompressionIsNeverParsed(t *testing.T) {
	wantOpaque(t, inPart, cat(uint64(compressed), str8("ram"), uint32(1), 0), "compressed")
	for _, method := range []uint32{0x02, 0x04, 0x08, 0x10, 0x20} {
		if _, err := packetParser().Next(packet(method, "ram", []uint64{0}, nil)); err == nil || !strings.Contains(err.Error(), "compression") {
			t.Errorf("flag %#x gives %v", method, err)
		}
	}
}

func TestHazard07AnnouncedCOLOIsOpaque(t *testing.T) { wantOpaque(t, pc, command(8), "command 8") }

func virtioMem(region, block uint64) []byte {
	return cat(named(full, 1, "0000:00:02.0/virtio-mem-device-early", 1), uint64(1<<32), region, block, uint32(0), uint64(0))
}

func TestHazard08AVirtioMemDeviceDoesNotHideTheOtherBlocks(t *testing.T) {
	const block = 2 << 20
	for blocks, bitmap := range map[uint64]int{1: 8, 64: 8, 65: 16, 1 << 20: 128 << 10} {
		if p, _ := parse(cat(pc, virtioMem(blocks*block, block), make([]byte, bitmap), footer(1), ramStart, twoBlocks)); len(p.Blocks()) != 2 {
			t.Errorf("with %d blocks to plug: %+v", blocks, p.Facts())
		}
	}
	wantOpaque(t, cat(pc, virtioMem(block, block), uint64(0)), subsection("future"), "no footer")
	wantOpaque(t, pc, virtioMem(block, 0), "malformed")
	// QEMU 10.0 sends it behind the block list. Loading it touches only the device's own block.
	if p, _ := parse(cat(setUp, virtioMem(block, block), uint64(0), footer(1))); p.Facts().Opaque != "" {
		t.Errorf("behind the block list: %+v", p.Facts())
	}
	// Past the set-up, any device has to wait for the pages.
	wantOpaque(t, cat(inPart, pause), virtioMem(block, block), "virtio-mem")
}

func TestHazard09BlockNamesMatchExactly(t *testing.T) {
	names := []str8{"/objects/ram", "0000:00:02.0/ram", "ram0", "ram"}
	data := cat(pc, ramStart, uint64(4*4096|blockList))
	for _, name := range names {
		data = cat(data, name, uint64(4096))
	}
	for i, name := range names {
		p, records := parse(cat(data, uint64(zero), name, 0))
		got, err := stream.NewPacketParser(p).Next(packet(0, string(name), nil, []uint64{0}))
		if last(records).Block != i || got.Block != i || err != nil {
			t.Errorf("%q is block %d in a record and %d in a packet (%v), want %d", name, last(records).Block, got.Block, err, i)
		}
	}
	wantOpaque(t, data, cat(uint64(zero), str8("ra"), 0), "outside")
}

func TestHazard11AKeptRecordGetsItsBlocksNameBack(t *testing.T) {
	kept, dropped := cat(uint64(zero), str8("rom"), 0), cat(uint64(zero), str8("ram"), 0)
	got := strip(cat(inPart, kept, dropped, uint64(4096|zero|same), 0, uint64(8192|zero|same), 0),
		func(r stream.Record) bool { return r.Block == 0 && r.Offset == 0 })
	wantBytes(t, got, cat(inPart, kept, uint64(4096|zero), str8("ram"), 0, uint64(8192|zero|same), 0))
}

func TestHazard11AnyChoiceOfRecordsKeepsItsMeaning(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		config := qemusim.Random(seed)
		config.Multifd, config.DeviceState, config.Obstacle = 0, false, ""
		config.Postcopy, config.EntersPostcopy, config.Preempt = false, false, false
		var want []stream.Record
		_, got := parse(strip(qemusim.Generate(config).Channel(0), func(r stream.Record) bool {
			if random.IntN(2) == 0 {
				return true
			}
			want = append(want, r)
			return false
		}))
		got = slices.DeleteFunc(got, func(r stream.Record) bool { return !isPage(r) || len(r.Data) == 0 })
		if !slices.EqualFunc(got, want, func(a, b stream.Record) bool {
			a.Raw, b.Raw = nil, nil
			return sameRecord(a, b)
		}) {
			t.Fatalf("seed %d: the kept records have changed", seed)
		}
	}
}

func TestHazard12ASyncPointNeedsNoFooter(t *testing.T) {
	for _, marker := range []uint64{eos, flush} {
		if _, records := parse(cat(pc, ramStart, twoBlocks, marker)); !last(records).Sync {
			t.Errorf("%#x is no sync point before more has come", marker)
		}
	}
}

func TestHazard13STARTDecidesWhichMarkerSyncs(t *testing.T) {
	rest := cat(pause, part, uint32(ramID), pause, end, uint32(ramID), pause)
	for data, want := range map[string][]stream.Kind{
		string(cat(pc, ramStart, twoBlocks, rest)):                {stream.Pause, stream.Pause, stream.End},
		string(cat(pc, ramStart, twoBlocks, uint64(flush), rest)): {stream.Flush},
	} {
		var got []stream.Kind
		_, records := parse([]byte(data))
		for _, r := range records {
			if r.Sync {
				got = append(got, r.Kind)
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("the sync points are %v, want %v", got, want)
		}
	}
}

func TestHazard13AStrippedSyncPacketKeepsItsFlagAndSize(t *testing.T) {
	p := packetParser()
	_, _ = p.Next(packet(1, "ram", []uint64{0}, []uint64{4096}))
	got, err := packetParser().Next(p.WithoutPages())
	if err != nil || !got.Sync || got.Normal+got.Zero+got.Payload != 0 || len(got.Raw) != 1344 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestHazard24EveryOffsetIsBounded(t *testing.T) {
	for _, offset := range []uint64{2 * 4096, 1 << 63, 1<<64 - 4096} {
		wantOpaque(t, inPart, cat(offset|page, str8("rom"), filled(1)), "outside")
	}
	wantOpaque(t, inPart, cat(uint64(zero|same), 0), "outside")
	wantOpaque(t, cat(pc, ramStart, uint64(8192|blockList), str8("a"), uint64(6000), str8("b"), uint64(2192)),
		cat(uint64(4096|zero), str8("a"), 0), "outside")
	for _, offset := range []uint64{1, 2 * 4096, 1<<64 - 4096} {
		for _, header := range [][]byte{packet(0, "rom", []uint64{0, offset}, nil), packet(0, "rom", []uint64{0}, []uint64{offset})} {
			if _, err := packetParser().Next(header); err == nil || !strings.Contains(err.Error(), "outside") {
				t.Errorf("offset %#x gives %v", offset, err)
			}
		}
	}
}
