package stream

import (
	"encoding/binary"
	"errors"
)

const (
	// MaxRecord bounds a record or a packet header, in bytes.
	MaxRecord = 66 << 10
	// MaxBlocks bounds the block list. A stream that has more is opaque.
	MaxBlocks = 1024

	// maxSections bounds the sections that may go on, of which each VFIO device has one.
	maxSections = 1024
)

// ErrShort means that the buffer ends inside a record.
var ErrShort = errors.New("stream: incomplete record")

const (
	mainMagic   = 0x5145564d // "QEVM"
	mainVersion = 3
	ramVersion  = 4

	minPageBits = 10
	maxPageBits = 16
)

// Section types.
const (
	sectionStart      = 0x01
	sectionPart       = 0x02
	sectionEnd        = 0x03
	sectionFull       = 0x04
	sectionSubsection = 0x05
	sectionConfig     = 0x07
	sectionCommand    = 0x08
	sectionFooter     = 0x7e
)

// Commands.
const (
	cmdOpenReturnPath  = 1
	cmdPing            = 2
	cmdPostcopyAdvise  = 3
	cmdPostcopyDiscard = 6
	cmdPackaged        = 7
	cmdPostcopyResume  = 9
	cmdRecvBitmap      = 10
	cmdSwitchoverStart = 11
)

// Flags of a RAM record, in the bits of its offset below the page size.
const (
	ramZero         = 0x002
	ramBlockList    = 0x004
	ramPage         = 0x008
	ramEOS          = 0x010
	ramContinue     = 0x020
	ramXBZRLE       = 0x040
	ramCompressed   = 0x100
	ramMultifdFlush = 0x200

	xbzrleEncoding = 1
)

// cursor reads big-endian fields. Past the end of its buffer it yields zeros and
// sets short, so a record is checked for completeness once, before it is judged.
type cursor struct {
	buf   []byte
	pos   int
	short bool
}

func (c *cursor) take(n int) []byte {
	if c.short || n > len(c.buf)-c.pos {
		c.short = true
		return nil
	}
	c.pos += n
	return c.buf[c.pos-n : c.pos]
}

var zeroField [8]byte

func (c *cursor) field(n int) []byte {
	if b := c.take(n); b != nil {
		return b
	}
	return zeroField[:n]
}

func (c *cursor) u8() uint8    { return c.field(1)[0] }
func (c *cursor) u16() uint16  { return binary.BigEndian.Uint16(c.field(2)) }
func (c *cursor) u32() uint32  { return binary.BigEndian.Uint32(c.field(4)) }
func (c *cursor) u64() uint64  { return binary.BigEndian.Uint64(c.field(8)) }
func (c *cursor) str8() []byte { return c.take(int(c.u8())) }

func (c *cursor) peek() uint8 {
	b := c.u8()
	if !c.short {
		c.pos--
	}
	return b
}

func (c *cursor) consumed() []byte { return c.buf[:c.pos] }
