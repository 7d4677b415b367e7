package stream_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

func TestEachRecordOfAShortMigration(t *testing.T) {
	want := []stream.Record{
		{Kind: stream.Preamble, Raw: header("pc-i440fx-7.2", subsection("uuid", make([]byte, 16)))},
		{Kind: stream.Preamble, Raw: command(1)},
		{Kind: stream.Preamble, Raw: command(2, uint32(1))},
		{Kind: stream.Framing, Raw: ramStart},
		{Kind: stream.BlockList, Raw: twoBlocks},
		{Kind: stream.Pause, Sync: true, Raw: cat(uint64(eos))},
		{Kind: stream.Framing, Raw: footer(ramID)},
		{Kind: stream.Command, Raw: command(11)},
		{Kind: stream.Framing, Raw: cat(end, uint32(ramID))},
		{Kind: stream.Page, Block: 1, Offset: 4096, Raw: cat(uint64(4096|page), str8("rom"), filled(1)), Data: filled(1)},
		{Kind: stream.Zero, Block: 1, Raw: cat(uint64(zero|same), 0), Data: []byte{0}},
		{Kind: stream.Delta, Offset: 8192, Raw: cat(uint64(8192|delta), str8("ram"), 1, uint16(3), 5, 1, 9), Data: []byte{5, 1, 9}},
		{Kind: stream.End, Sync: true, Raw: cat(uint64(eos))},
		{Kind: stream.Opaque},
	}
	var data []byte
	for _, r := range want {
		data = append(data, r.Raw...)
	}
	p, got := parse(data)
	if !slices.EqualFunc(got, want, sameRecord) {
		t.Errorf("got %v, want %v", got, want)
	}
	if f := p.Facts(); f.Machine != "pc-i440fx-7.2" || f.PageSize != 4096 || !f.ReturnPath || !f.Stopped || f.Postcopy || f.IgnoreShared {
		t.Errorf("the facts are %+v", f)
	}
	if want := []stream.Block{{Name: "ram", Size: 4 * 4096}, {Name: "rom", Size: 2 * 4096}}; !slices.Equal(p.Blocks(), want) {
		t.Errorf("the blocks are %v, want %v", p.Blocks(), want)
	}
}

func sameRecord(a, b stream.Record) bool {
	return a.Kind == b.Kind && a.Sync == b.Sync && a.Block == b.Block && a.Offset == b.Offset && bytes.Equal(a.Raw, b.Raw) && bytes.Equal(a.Data, b.Data)
}

// wantOpaque wants the parser to take all of good, and to stop just before bad.
func wantOpaque(t *testing.T, good, bad []byte, reason string) {
	t.Helper()
	p, records := parse(cat(good, bad))
	parsed := 0
	for _, r := range records {
		parsed += len(r.Raw)
	}
	if got := p.Facts().Opaque; parsed != len(good) || !strings.Contains(got, reason) {
		t.Fatalf("parsing ends at byte %d with %q, want byte %d and %q", parsed, got, len(good), reason)
	}
	if r, err := p.Next(setUp); err != nil || r.Kind != stream.Opaque || len(r.Raw) > 0 {
		t.Errorf("parsing goes on afterwards: %v, %v", r, err)
	}
}

func TestWhatIsNotUnderstoodIsOpaque(t *testing.T) {
	for name, c := range map[string]struct {
		good, bad []byte
		reason    string
	}{
		"another magic":              {nil, cat("GET / HTTP/1.1\r\n"), "magic"},
		"another version":            {nil, cat("QEVM", uint32(2), 7), "version 2"},
		"no configuration":           {nil, cat("QEVM", uint32(3), ramStart), "no configuration"},
		"a huge machine name":        {nil, cat("QEVM", uint32(3), 7, uint32(1<<31)), "2147483648 bytes"},
		"an unknown subsection":      {nil, header("pc-q35-99", subsection("future", 1)), "configuration/future"},
		"mapped-ram":                 {nil, header("pc-q35-10.0", subsection("capabilities", uint32(1), str8("mapped-ram"))), "capabilities"},
		"an absurd page size":        {nil, header("virt", subsection("target-page-bits", uint32(40))), "target-page-bits"},
		"an unknown section type":    {setUp, cat(9), "type 0x9"},
		"an unknown command":         {setUp, command(99), "command 99"},
		"a packaged command":         {setUp, command(7, uint32(100)), "command 7"},
		"a later version of RAM":     {pc, named(start, ramID, "ram", 5), `"ram"`},
		"RAM twice":                  {setUp, named(start, 9, "ram", 4), `"ram"`},
		"a part that never started":  {setUp, cat(part, uint32(9)), "without having started"},
		"no footer":                  {cat(inPart, uint64(eos)), cat(part, uint32(ramID)), "no footer"},
		"another section's footer":   {cat(inPart, uint64(eos)), footer(9), "no footer"},
		"pages before the list":      {cat(pc, ramStart), cat(uint64(zero), str8("ram"), 0), "block list"},
		"a second list":              {inPart, twoBlocks, "unknown flags"},
		"an empty list":              {cat(pc, ramStart), cat(uint64(blockList)), "no RAM"},
		"a block listed twice":       {cat(pc, ramStart), cat(uint64(8192|blockList), str8("a"), uint64(4096), str8("a"), uint64(4096)), "malformed"},
		"blocks beyond the total":    {cat(pc, ramStart), cat(uint64(4096|blockList), str8("a"), uint64(8192)), "malformed"},
		"QEMU's own RDMA hook":       {inPart, cat(uint64(0x80)), "flags 0x80"},
		"a zero page with a fill":    {inPart, cat(uint64(zero), str8("ram"), 1), "malformed"},
		"another delta encoding":     {inPart, cat(uint64(delta), str8("ram"), 2, uint16(0)), "malformed"},
		"a delta longer than a page": {inPart, cat(uint64(delta), str8("ram"), 1, uint16(4097), filled(0), 0), "malformed"},
	} {
		t.Run(name, func(t *testing.T) { wantOpaque(t, c.good, c.bad, c.reason) })
	}
}

func listOf(count, nameLength int) []byte {
	list := cat(uint64(count*4096 | blockList))
	for i := range count {
		list = append(list, cat(str8(fmt.Sprintf("%0*d", nameLength, i)), uint64(4096))...)
	}
	return list
}

func TestTheBlockListIsBounded(t *testing.T) {
	if p, _ := parse(cat(pc, ramStart, listOf(1024, 50))); len(p.Blocks()) != 1024 {
		t.Errorf("got %d of 1024 blocks: %s", len(p.Blocks()), p.Facts().Opaque)
	}
	wantOpaque(t, cat(pc, ramStart), listOf(1025, 4), "more than 1024")
	wantOpaque(t, cat(pc, ramStart), listOf(300, 255), "longer than")
}

func TestIgnoreSharedAddsAnAddressToEachBlock(t *testing.T) {
	p, records := parse(cat(header("pc-q35-10.0", subsection("capabilities", uint32(1), str8("x-ignore-shared"))),
		ramStart, uint64(4096|blockList), str8("ram"), uint64(4096), uint64(1<<32), uint64(eos)))
	if !p.Facts().IgnoreShared || last(records).Kind != stream.Pause {
		t.Errorf("got %+v and %v", p.Facts(), records)
	}
}

// pages applies the pages of a generated migration to empty memory, an epoch at a time.
func pages(t *testing.T, s *qemusim.Stream) (memory [][]byte) {
	p, records := parse(s.Channel(0))
	if got := p.Facts().PageSize; got != s.PageSize {
		t.Fatalf("the page size is %d, want %d", got, s.PageSize)
	}
	memory = s.NewMemory()
	at := func(block int, offset uint64) []byte { return memory[block][offset:][:s.PageSize] }
	channels := make([][]byte, s.Multifd)
	for i := range channels {
		channels[i] = s.Channel(1 + i)[stream.MultifdGreeting:]
	}
	parser := stream.NewPacketParser(p)
	for _, r := range records {
		switch r.Kind {
		case stream.Page:
			copy(at(r.Block, r.Offset), r.Data)
		case stream.Zero:
			clear(at(r.Block, r.Offset))
		case stream.Delta:
			if err := stream.ApplyDelta(at(r.Block, r.Offset), r.Data); err != nil {
				t.Fatal(err)
			}
		}
		for i := 0; r.Sync && i < len(channels); {
			packet, err := parser.Next(channels[i])
			if err != nil {
				t.Fatal(err)
			}
			payload := channels[i][len(packet.Raw):]
			for n := range packet.Normal + packet.Zero {
				if page := at(packet.Block, packet.Offset(n)); n < packet.Normal {
					copy(page, payload[n*s.PageSize:])
				} else {
					clear(page)
				}
			}
			if channels[i] = payload[packet.Payload:]; packet.Sync {
				i++
			}
		}
	}
	return memory
}

func TestGeneratedStreamsYieldTheGuestsMemoryAtEachPageSize(t *testing.T) {
	for _, pageSize := range []int{1 << 10, 4 << 10, 16 << 10, 64 << 10} {
		for seed := range uint64(40) {
			config := qemusim.Random(seed)
			config.PageSize, config.Obstacle, config.XBZRLE = pageSize, "", config.XBZRLE && pageSize <= 4096
			config.Postcopy, config.EntersPostcopy, config.Preempt = false, false, false
			for i := range config.Blocks {
				config.Blocks[i].Pages = min(config.Blocks[i].Pages, 128<<10/pageSize)
			}
			s := qemusim.Generate(config)
			if err := s.CheckMemory(pages(t, s)); err != nil {
				t.Fatalf("%+v: %v", config, err)
			}
		}
	}
}

// QEMU leaves the size out when it is the target's smallest, such as 1 KiB on Arm.
func TestAPageSizeIsNeverGuessed(t *testing.T) {
	for _, machine := range []string{"virt-10.0", "versatilepb", "sun4u", "clipper"} {
		wantOpaque(t, header(machine), ramStart, "page size of machine type")
	}
}

func TestACutRecordIsShort(t *testing.T) {
	data := cat(inPart, uint64(page), str8("ram"), filled(1), uint64(delta|same), 1, uint16(3), 0, 1, 2, pause)
	_, records := parse(data)
	p := new(stream.Parser)
	for _, want := range records {
		for n := range len(want.Raw) {
			if r, err := p.Next(data[:n]); !errors.Is(err, stream.ErrShort) {
				t.Fatalf("%d of %d bytes give %v, %v", n, len(want.Raw), r, err)
			}
		}
		if got, _ := p.Next(data); !sameRecord(got, want) {
			t.Fatalf("after short tries, got %v, want %v", got, want)
		}
		data = data[len(want.Raw):]
	}
}

func TestNothingIsAllocatedForAPage(t *testing.T) {
	records := cat(uint64(page), str8("ram"), filled(1), uint64(4096|page|same), filled(2), uint64(zero), str8("rom"), 0,
		uint64(4096|delta|same), 1, uint16(3), 0, 1, 2, uint64(flush), pause, part, uint32(ramID))
	header := packet(1, "ram", []uint64{0, 4096}, []uint64{8192})
	p, _ := parse(inPart)
	encoder, packets, memory, seen := stream.NewEncoder(p), stream.NewPacketParser(p), filled(0), 0
	allocations := testing.AllocsPerRun(100, func() {
		for data := records; len(data) > 0; {
			r, _ := p.Next(data)
			if data = data[len(r.Raw):]; r.Kind == stream.Opaque {
				t.Fatal(p.Facts().Opaque)
			} else if r.Kind == stream.Delta && stream.ApplyDelta(memory, r.Data) == nil {
				seen++
			} else if r.Offset > 0 || !isPage(r) { // which has the encoder put names back
				encoder.Keep(r)
			}
			_, _ = p.Next(nil)
		}
		packet, _ := packets.Next(header)
		packets.WithZerosAsData(packet)
		seen += packet.Normal + packet.Zero
	})
	if allocations != 0 || seen != 101*4 {
		t.Errorf("%v allocations in a run, and %d pages seen", allocations, seen)
	}
}

func BenchmarkPageRecords(b *testing.B) {
	p, _ := parse(cat(inPart, uint64(zero), str8("ram"), 0))
	record := cat(uint64(page|same), filled(1))
	b.SetBytes(int64(len(record)))
	for b.Loop() {
		_, _ = p.Next(record)
	}
}

func TestAppendedRecords(t *testing.T) {
	wantBytes(t, stream.AppendPage([]byte("x"), "ram", 4096, filled(1)), cat("x", uint64(4096|page), str8("ram"), filled(1)))
	wantBytes(t, stream.AppendZero(nil, "ram", 4096), cat(uint64(4096|zero), str8("ram"), 0))
	wantBytes(t, stream.AppendDelta(nil, "ram", 4096, cat(0, 1, 2)), cat(uint64(4096|delta), str8("ram"), 1, uint16(3), 0, 1, 2))
	wantBytes(t, stream.AppendOpenReturnPath(nil), command(1))
}
