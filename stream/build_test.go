package stream_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
)

// The pieces of a stream, spelled out so that no test depends on the package's constants.
const (
	zero, blockList, page, eos, same, delta, compressed, flush = 0x2, 0x4, 0x8, 0x10, 0x20, 0x40, 0x100, 0x200
	start, part, end, full                                     = 1, 2, 3, 4

	ramID = 2
)

// str8 is encoded behind a length byte.
type str8 string

// cat joins fields. An int is one byte, and sized integers are big-endian.
func cat(fields ...any) (b []byte) {
	for _, field := range fields {
		switch f := field.(type) {
		case int:
			b = append(b, byte(f))
		case string:
			b = append(b, f...)
		case str8:
			b = append(append(b, byte(len(f))), f...)
		case []byte:
			b = append(b, f...)
		default:
			b, _ = binary.Append(b, binary.BigEndian, f)
		}
	}
	return b
}

func header(machine string, subsections ...any) []byte {
	return cat("QEVM", uint32(3), 7, uint32(len(machine)), machine, cat(subsections...))
}

func subsection(name string, body ...any) []byte {
	return cat(5, str8("configuration/"+name), uint32(1), cat(body...))
}

func command(number uint16, data ...any) []byte {
	return cat(8, number, uint16(len(cat(data...))), cat(data...))
}

func named(typ int, id uint32, name string, version uint32) []byte {
	return cat(typ, id, str8(name), uint32(0), version)
}

func footer(id uint32) []byte { return cat(0x7e, id) }

func filled(b byte) []byte { return bytes.Repeat([]byte{b}, 4096) }

var (
	pc       = header("pc-q35-10.0")
	ramStart = named(start, ramID, "ram", 4)
	// twoBlocks lists "ram" with four pages, and "rom" with two.
	twoBlocks = cat(uint64(6*4096|blockList), str8("ram"), uint64(4*4096), str8("rom"), uint64(2*4096))
	pause     = cat(uint64(eos), footer(ramID))
	// setUp ends between sections, and inPart inside RAM's first PART.
	setUp  = cat(pc, ramStart, twoBlocks, pause)
	inPart = cat(setUp, part, uint32(ramID))
)

// parse returns the records up to an opaque one, or up to where data runs out.
func parse(data []byte) (p *stream.Parser, records []stream.Record) {
	for p = new(stream.Parser); ; {
		r, err := p.Next(data)
		if err != nil {
			return p, records
		}
		if records, data = append(records, r), data[len(r.Raw):]; r.Kind == stream.Opaque {
			return p, records
		}
	}
}

func last(records []stream.Record) stream.Record { return records[len(records)-1] }

// strip returns data without the page records for which drop is true.
func strip(data []byte, drop func(stream.Record) bool) (out []byte) {
	p := new(stream.Parser)
	for encoder := stream.NewEncoder(p); ; {
		r, err := p.Next(data)
		if err != nil {
			return out
		}
		if data = data[len(r.Raw):]; isPage(r) && drop(r) {
			continue
		}
		head, rest := encoder.Keep(r)
		if out = append(append(out, head...), rest...); r.Kind == stream.Opaque {
			return append(out, data...)
		}
	}
}

func isPage(r stream.Record) bool {
	return r.Kind == stream.Page || r.Kind == stream.Zero || r.Kind == stream.Delta
}

func ofBlock(block int) func(stream.Record) bool {
	return func(r stream.Record) bool { return r.Block == block }
}

// packet returns the header of a multifd packet for pages of 4 KiB.
func packet(flags uint32, block string, normal, zeros []uint64) []byte {
	b := cat(uint32(0x11223344), uint32(1), flags, uint32(128), uint32(len(normal)), uint32(len(normal)*4096), uint64(7), uint32(len(zeros)))
	b = cat(b, make([]byte, 28), block, make([]byte, 256-len(block)), slices.Concat(normal, zeros))
	return append(b, make([]byte, 1344-len(b))...)
}

func packetParser() *stream.PacketParser {
	p, _ := parse(setUp)
	return stream.NewPacketParser(p)
}

func wantBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		at := 0
		for at < min(len(got), len(want)) && got[at] == want[at] {
			at++
		}
		t.Errorf("from byte %d on, got %.32x, want %.32x", at, got[at:], want[at:])
	}
}
