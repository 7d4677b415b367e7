package stream

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
)

// MultifdGreeting is the size of what opens each multifd channel, before packets.
const MultifdGreeting = 64

const (
	multifdMagic   = 0x11223344
	multifdVersion = 1

	multifdSync        = 0x01
	multifdCompression = 0x3e
	multifdDeviceState = 0x40

	packetPayload     = 512 << 10
	deviceStateHeader = 276
)

// Where the fields of a packet's header are.
const (
	packetNormalAt  = 16
	packetSizeAt    = 20
	packetZeroAt    = 32
	packetNameAt    = 64
	packetOffsetsAt = 320
)

// ErrCompressed is the error at a packet whose pages are compressed.
var ErrCompressed = errors.New("multifd compression is enabled")

// Packet is the header of a multifd packet. Payload bytes follow it: the Normal
// pages in order, or device state.
type Packet struct {
	Sync    bool // the packet ends an epoch; its own pages belong to that epoch
	Block   int  // indexes the block list, if the packet has pages
	Normal  int  // pages with data
	Zero    int  // pages of zeros
	Payload int
	// Raw is a copy of the header, valid until the parser's next call.
	Raw []byte
}

// Offset returns where page i lies in the block. The normal pages come first.
func (p Packet) Offset(i int) uint64 {
	return binary.BigEndian.Uint64(p.Raw[packetOffsetsAt+8*i:])
}

// PacketParser reads the packets of one multifd channel.
type PacketParser struct {
	pageSize int
	blocks   blockList
	header   []byte
}

// NewPacketParser returns a parser for a channel of the migration that main
// reads. main must have returned the block list; it is not used again.
func NewPacketParser(main *Parser) *PacketParser {
	pageSize := main.facts.PageSize
	return &PacketParser{pageSize, main.blocks, make([]byte, packetOffsetsAt+8*(packetPayload/pageSize))}
}

// Next parses the header at the start of buf. Any error but [ErrShort] says why
// the channel cannot be parsed from here on.
func (p *PacketParser) Next(buf []byte) (Packet, error) {
	c := cursor{buf: buf}
	magic, version, flags := c.u32(), c.u32(), c.u32()
	switch {
	case c.short:
		return Packet{}, ErrShort
	case magic != multifdMagic || version != multifdVersion:
		return Packet{}, fmt.Errorf("a multifd packet has magic %#x and version %d", magic, version)
	case flags&multifdCompression != 0:
		return Packet{}, ErrCompressed
	case flags == multifdDeviceState:
		if len(buf) < deviceStateHeader {
			return Packet{}, ErrShort
		}
		raw := p.header[:copy(p.header, buf[:deviceStateHeader])]
		return Packet{Raw: raw, Payload: int(binary.BigEndian.Uint32(raw[deviceStateHeader-4:]))}, nil
	case flags&^multifdSync != 0:
		return Packet{}, fmt.Errorf("a multifd packet has unknown flags %#x", flags)
	case len(buf) < len(p.header):
		return Packet{}, ErrShort
	}
	copy(p.header, buf)
	return p.ramPacket(flags&multifdSync != 0)
}

func (p *PacketParser) ramPacket(sync bool) (Packet, error) {
	normal := uint64(binary.BigEndian.Uint32(p.header[packetNormalAt:]))
	zero := uint64(binary.BigEndian.Uint32(p.header[packetZeroAt:]))
	if normal+zero > uint64(packetPayload/p.pageSize) {
		return Packet{}, fmt.Errorf("a multifd packet claims %d pages", normal+zero)
	}
	packet := Packet{Sync: sync, Normal: int(normal), Zero: int(zero), Payload: int(normal) * p.pageSize, Raw: p.header}
	if normal+zero == 0 {
		return packet, nil // QEMU 7.2 leaves stale values in the other fields
	}
	name, _, _ := bytes.Cut(p.header[packetNameAt:packetOffsetsAt], []byte{0})
	var known bool
	if packet.Block, known = p.blocks.byName[string(name)]; !known {
		return Packet{}, fmt.Errorf("a multifd packet names the unknown block %q", name)
	}
	for i := range packet.Normal + packet.Zero {
		if !p.blocks.holds(packet.Block, packet.Offset(i), p.pageSize) {
			return Packet{}, fmt.Errorf("a multifd page at %#x lies outside block %q", packet.Offset(i), name)
		}
	}
	return packet, nil
}

// WithoutPages rewrites the header of the last RAM packet for no pages, and
// returns it. The sync flag stays.
func (p *PacketParser) WithoutPages() []byte { return p.withNormalPages(0) }

// WithZerosAsData rewrites the header of the last RAM packet so that its zero
// pages count as normal ones, and returns it. The caller adds that many pages of
// zeros to the payload. QEMU clears a zero page only if it has itself loaded
// that page before, so this is the way to clear one that was placed directly.
func (p *PacketParser) WithZerosAsData(last Packet) []byte {
	return p.withNormalPages(last.Normal + last.Zero)
}

func (p *PacketParser) withNormalPages(n int) []byte {
	binary.BigEndian.PutUint32(p.header[packetNormalAt:], uint32(n))
	binary.BigEndian.PutUint32(p.header[packetSizeAt:], uint32(n*p.pageSize))
	binary.BigEndian.PutUint32(p.header[packetZeroAt:], 0)
	return p.header
}
