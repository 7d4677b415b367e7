package stream_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
	"github.com/qrdma/qrdma-proxy/tests/allocs"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

func inBlock(blocks []stream.Block, block int, offset uint64, pageSize int) bool {
	size := uint64(pageSize)
	return block >= 0 && block < len(blocks) && offset%size == 0 && offset < blocks[block].Size && blocks[block].Size-offset >= size
}

func FuzzStream(f *testing.F) {
	for seed := range uint64(60) {
		config := qemusim.Random(seed)
		config.PageSize, config.Rounds, config.Zero = 1024, 1, 70
		config.Blocks = []qemusim.Block{{Name: "a", Pages: 2}, {Name: "b", Pages: 1}}
		data := qemusim.Generate(config).Channel(0)
		f.Add(data[:min(len(data), 3000)], uint8(seed))
	}
	f.Add(cat(inPart, uint64(zero), str8("ram"), 0, uint64(delta|same), 1, uint16(3), 0, 1, 2, pause, command(99)), uint8(1))
	f.Add(cat(pc, ramStart, uint64(1<<63|blockList), str8("huge"), uint64(1<<63), uint64(1<<62|zero), str8("huge"), 0), uint8(0))
	f.Add(cat(setUp, named(start, 5, "dirty-bitmap", 1), 0x40, uint64(0), uint32(8), uint64(1<<63), "data"), uint8(3))
	f.Add(cat(pc, virtioMem(1<<27, 1<<21), uint64(5), footer(1), ramStart, twoBlocks), uint8(2))
	f.Add(cat(setUp, vfioStart(5, "vfio", 3), part, uint32(5), vfioData("state"), vfioData(""), tag(5), footer(5), ramPart), uint8(4))
	f.Add(cat(setUp, vfioStart(5, "0000:00:03.0/vfio", 0), end, uint32(5), tag(4), uint64(1<<64-1), "state"), uint8(0))
	f.Add(cat(pc, backupState(4, ""), ramStart, twoBlocks, pause, backupState(6, "twice")), uint8(5))
	f.Add(cat(setUp, backupState(4, "state"), ramPart, end, uint32(4), footer(4)), uint8(6))
	f.Add(header("pc-", subsection("capabilities", uint32(1<<32-1), str8("x-ignore-shared"))), uint8(9))

	f.Fuzz(func(t *testing.T, data []byte, step uint8) {
		var p *stream.Parser
		var records []stream.Record
		allocs.Bound(t, len(data), func() { p, records = parse(data) })
		var joined []byte
		for _, r := range records {
			if joined = append(joined, r.Raw...); len(r.Raw) > stream.MaxRecord || len(r.Raw) == 0 && r.Kind != stream.Opaque {
				t.Fatalf("a record has %d bytes", len(r.Raw))
			}
			size := p.Facts().PageSize
			if isPage(r) && (!inBlock(p.Blocks(), r.Block, r.Offset, size) || len(r.Data) > size || r.Kind == stream.Page && len(r.Data) != size) {
				t.Fatalf("%d bytes at %#x of block %d are not a page of %v", len(r.Data), r.Offset, r.Block, p.Blocks())
			}
		}
		if !bytes.HasPrefix(data, joined) {
			t.Fatal("the records are not the stream")
		}
		if whole := strip(data, func(stream.Record) bool { return false }); !bytes.HasPrefix(data, whole) || len(whole) < len(joined) {
			t.Fatal("the encoder changes a stream that keeps all its records")
		}

		// Only the data of other sections comes in pieces that depend on the reads.
		isFraming := func(r stream.Record) bool { return r.Kind == stream.Framing }
		records = slices.DeleteFunc(records, isFraming)
		if !slices.EqualFunc(slices.DeleteFunc(parseInSteps(data, 1+int(step)), isFraming), records, sameRecord) {
			t.Fatalf("reads of %d bytes give other records", 1+int(step))
		}

		dropFirst := func(r stream.Record) bool { return r.Block == 0 }
		_, kept := parse(strip(data, dropFirst))
		notKept := func(r stream.Record) bool { return !isPage(r) || dropFirst(r) || len(r.Data) == 0 }
		if !slices.EqualFunc(slices.DeleteFunc(kept, notKept), slices.DeleteFunc(records, notKept), func(a, b stream.Record) bool {
			return a.Block == b.Block && a.Offset == b.Offset && bytes.Equal(a.Data, b.Data)
		}) {
			t.Fatal("stripping one block changes the records of the others")
		}
	})
}

func parseInSteps(data []byte, step int) (records []stream.Record) {
	p := new(stream.Parser)
	for at, have := 0, 0; ; {
		r, err := p.Next(data[at:have])
		switch {
		case err == nil && r.Kind == stream.Opaque:
			return append(records, r)
		case err == nil:
			records, at = append(records, r), at+len(r.Raw)
		case have == len(data):
			return records
		default:
			have = min(have+step, len(data))
		}
	}
}

func FuzzMultifd(f *testing.F) {
	f.Add(uint8(2), packet(0, "ram", []uint64{0, 4096}, []uint64{8192}))
	f.Add(uint8(2), packet(1, "", nil, nil))
	f.Add(uint8(2), packet(2, "rom", []uint64{0}, nil))
	f.Add(uint8(6), packet(1, "ram", []uint64{65536}, []uint64{0})[:320+8*8])
	f.Add(uint8(0), deviceState(1<<32-1))

	f.Fuzz(func(t *testing.T, size uint8, data []byte) {
		bits := 10 + uint32(size)%7
		main, _ := parse(cat(header("virt", subsection("target-page-bits", bits)), ramStart,
			uint64(4<<16|blockList), str8("ram"), uint64(3<<16+512), str8("rom"), uint64(1<<16-512)))
		p := stream.NewPacketParser(main)
		var packet stream.Packet
		var err error
		allocs.Bound(t, len(data), func() { packet, err = p.Next(data) })
		if errors.Is(err, stream.ErrShort) && len(data) >= stream.MaxRecord {
			t.Fatal("a header is longer than any record may be")
		} else if err != nil {
			return
		}
		pages := packet.Normal + packet.Zero
		if !bytes.HasPrefix(data, packet.Raw) || packet.Payload < 0 || pages > 0 && packet.Payload != packet.Normal<<bits {
			t.Fatalf("got %+v", packet)
		}
		for i := range pages {
			if !inBlock(main.Blocks(), packet.Block, packet.Offset(i), 1<<bits) {
				t.Fatalf("%#x is not a page of block %d", packet.Offset(i), packet.Block)
			}
		}
		if pages > 0 {
			again, err := stream.NewPacketParser(main).Next(p.WithZerosAsData(packet))
			if err != nil || again.Normal != pages || again.Zero != 0 || again.Sync != packet.Sync {
				t.Fatalf("with zeros as data: %+v, %v", again, err)
			}
		}
	})
}

func FuzzDelta(f *testing.F) {
	f.Add(uint16(4096), cat(0, 1, 1))
	f.Add(uint16(4096), cat(0xff, 0x1f, 1, 9))
	f.Add(uint16(8), cat(1, 2, 1, 2, 1, 4, 3, 3, 3, 3))
	f.Add(uint16(300), cat(0, 0x80, 1, filled(1)[:128], 0xff, 0x7f, 1, 1))

	f.Fuzz(func(t *testing.T, size uint16, delta []byte) {
		const margin = 64
		end := margin + int(size)%5000
		got := bytes.Repeat([]byte{0xa5}, end+margin)
		want := bytes.Clone(got)
		var err error
		allocs.Bound(t, 0, func() { err = stream.ApplyDelta(got[margin:end], delta) })
		if modelErr := qemusim.DecodeDelta(want[margin:end:end], delta); (err == nil) != (modelErr == nil) {
			t.Fatalf("got %v, and the model %v", err, modelErr)
		}
		if err == nil {
			_ = stream.ApplyDelta(got[margin:end], delta) // as after a resume
			wantBytes(t, got, want)
		}
		wantBytes(t, cat(got[:margin], got[end:]), bytes.Repeat([]byte{0xa5}, 2*margin))
	})
}
