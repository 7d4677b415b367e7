package qemusim

import (
	"context"
	"encoding/binary"
	"io"
	"slices"
)

const (
	streamMagic  = "QEVM\x00\x00\x00\x03"
	packetMagic  = "\x11\x22\x33\x44\x00\x00\x00\x01"
	tlsHello     = "\x16\x03\x01\x00"
	greetingSize = 64
	nameField    = 256
	runStateSize = 100
)

// Section types.
const (
	typeEOF = iota
	typeStart
	typePart
	typeEnd
	typeFull
	typeSubsection
	typeDescription
	typeConfig
	typeCommand
	typeFooter = 0x7e
)

// Commands, and messages of the return path.
const (
	commandOpenReturnPath = 1
	commandPing           = 2
	commandAdvise         = 3
	commandListen         = 4
	commandRun            = 5
	commandDiscard        = 6
	commandPackaged       = 7
	commandSwitchover     = 11
	commandUnknown        = 99

	replyShut    = 1
	replyPong    = 2
	replyRequest = 3

	pingPackageLoaded = 0x42
	pingFence         = 'q' // a proxy's own, as is the next value
)

// Flags of a RAM record.
const (
	flagUnknown    = 0x001
	flagZero       = 0x002
	flagBlockList  = 0x004
	flagPage       = 0x008
	flagEOS        = 0x010
	flagContinue   = 0x020
	flagDelta      = 0x040
	flagCompressed = 0x100
	flagFlush      = 0x200
)

// Flags of a multifd packet.
const (
	packetSync   = 0x01
	packetZlib   = 0x02
	packetDevice = 0x40
)

// Flags of a dirty-bitmap record.
const (
	bitmapEOS = 1 << iota
	bitmapZeroes
	bitmapName
	bitmapDevice
	bitmapStart
	bitmapComplete
	bitmapBits
)

// The tags of a VFIO device, each of which is a byte behind a prefix.
const (
	vfioPrefix = "\xff\xff\xff\xff\xef\x10\x00"

	vfioEnd           = 1
	vfioConfiguration = 2
	vfioSetUp         = 3
	vfioData          = 4
	vfioInitialSent   = 5
)

// buffer builds a run of big-endian fields.
type buffer []byte

func (b buffer) u8(v int) buffer      { return append(b, byte(v)) }
func (b buffer) u16(v int) buffer     { return binary.BigEndian.AppendUint16(b, uint16(v)) }
func (b buffer) u32(v int) buffer     { return binary.BigEndian.AppendUint32(b, uint32(v)) }
func (b buffer) u64(v int) buffer     { return binary.BigEndian.AppendUint64(b, uint64(v)) }
func (b buffer) raw(p []byte) buffer  { return append(b, p...) }
func (b buffer) text(s string) buffer { return append(b, s...) }
func (b buffer) name(s string) buffer { return b.u8(len(s)).text(s) }
func (b buffer) tag(v int) buffer     { return b.text(vfioPrefix).u8(v) }
func (b buffer) blob(p []byte) buffer { return b.u32(len(p)).raw(p) }

func (b buffer) padded(s string, size int) buffer { return b.text(s).raw(make([]byte, size-len(s))) }

// Conn is one end of a channel.
type Conn = io.ReadWriteCloser

// connections are a QEMU's channels. They are closed when ctx ends, or by close.
type connections struct {
	ctx     context.Context
	open    func() (Conn, error)
	closers []func()
}

func (c *connections) next() (Conn, error) {
	conn, err := c.open()
	if err == nil {
		stop := context.AfterFunc(c.ctx, func() { _ = conn.Close() })
		c.closers = append(c.closers, func() {
			stop()
			_ = conn.Close()
		})
	}
	return conn, err
}

// close closes the main channel last, as QEMU does.
func (c *connections) close() {
	for _, closer := range slices.Backward(c.closers) {
		closer()
	}
}

// scrambled stands in for TLS: nothing in it looks like a migration.
type scrambled struct{ Conn }

func scramble(dst, src []byte) []byte {
	for i, b := range src {
		dst[i] = b ^ 0x5a
	}
	return dst
}

func (s scrambled) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	scramble(p, p[:n])
	return n, err
}

func (s scrambled) Write(p []byte) (int, error) {
	return s.Conn.Write(scramble(make([]byte, len(p)), p))
}
