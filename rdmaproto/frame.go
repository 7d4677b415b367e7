package rdmaproto

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

// Sizes within a frame, which is a header, its operations, and their payloads.
const (
	FrameHeaderSize = 24
	OpSize          = 16
	// MaxOpLength bounds the bytes that one operation covers.
	MaxOpLength = 1 << 30
	// MaxPacked bounds a packed frame, before and after it is unpacked.
	MaxPacked = 2 << 20
	// PartSize is the unit of [OpPart].
	PartSize = 512
)

// OpKind says what an [Op] does.
type OpKind uint8

// The operations.
const (
	OpBytes   OpKind = 1 // the payload is the lane's byte stream from Offset on
	OpEOF     OpKind = 2 // the lane's byte stream ends at Offset
	OpWritten OpKind = 3 // WRITEs ahead of this frame have filled the range
	OpStaged  OpKind = 4 // the payload is to be copied into the range
	OpZero    OpKind = 5 // the range is to be cleared
	OpDelta   OpKind = 6 // the payload is an XBZRLE delta for the page at Offset
	// OpReceived has QEMU note pages as loaded. Its payload is a [Received], which takes
	// up the lane's byte stream from Offset on.
	OpReceived OpKind = 7
	// OpPacked has a piece of a compressed frame, whose operations take its place. Block is the
	// [Codec], and Offset the frame's size plus the bytes of the pieces before. The last piece ends its batch.
	OpPacked OpKind = 8
	// OpPart has whole parts of one page, to be copied into the range.
	OpPart OpKind = 9
	// OpKept says that the range is right as it is, after the parts that came ahead of it.
	OpKept OpKind = 10
	// OpAwait holds the lane up until another has come far enough. Its payload is an [Await],
	// which takes up the lane's byte stream from Offset on.
	OpAwait OpKind = 11
	// OpCommit holds the lane up, at Offset of its byte stream, until a [Seal] with Commit is done.
	OpCommit OpKind = 12
)

// Codec says how a frame is compressed.
type Codec uint16

// The codecs.
const (
	CodecMinLZ Codec = 1 // one block of MinLZ
	CodecZstd  Codec = 2 // one frame of Zstandard
)

// Await names a batch of a lane. It travels as its fields in order.
type Await struct {
	Lane uint16
	Seq  uint64
}

// InStream says whether the operation belongs to the lane's byte stream, and so must be
// applied once and in its place.
func (k OpKind) InStream() bool {
	return k == OpBytes || k == OpEOF || k == OpReceived || k == OpAwait || k == OpCommit
}

// OnPages says whether the operation is on the guest's memory. Such a one may be repeated.
func (k OpKind) OnPages() bool { return !k.InStream() && k != OpPacked }

// Summed says whether a frame's checksum covers the operation's range.
func (k OpKind) Summed() bool { return k == OpWritten || k == OpStaged || k == OpKept }

// Received is a range of a block. It travels as its fields in order.
type Received struct {
	Block          uint16
	Offset, Length uint64
}

// Op is one operation. Block indexes the block table.
type Op struct {
	Kind   OpKind
	Block  uint16
	Length uint32
	Offset uint64
}

// PayloadSize returns how many of the frame's payload bytes belong to the op.
func (o Op) PayloadSize() int {
	switch o.Kind {
	case OpBytes, OpStaged, OpDelta, OpReceived, OpPacked, OpPart, OpAwait:
		return int(o.Length)
	}
	return 0
}

const (
	flagCapped   = 1 << 0
	flagChecksum = 1 << 1
)

// Frame is one message on a lane.
type Frame struct {
	// Seq is the number of the batch that this frame completes, or 0.
	Seq uint64
	// Ack is the last batch that the sender has applied from this connection.
	Ack uint64
	// Capped means that the sender's own cap has held that batch's acknowledgement back.
	Capped bool
	// Busy is the percentage of recent time that the sender has spent on applying frames.
	Busy uint8
	// Checksum is the CRC-32C of the written, staged and kept ranges, in order.
	Checksum    uint32
	HasChecksum bool
	Ops         []Op
	// Payload is set by Decode, and aliases the message.
	Payload []byte
}

// AppendHeader appends all of the frame but its payload.
func (f *Frame) AppendHeader(b []byte) []byte {
	var flags byte
	if f.Capped {
		flags |= flagCapped
	}
	if f.HasChecksum {
		flags |= flagChecksum
	}
	b = binary.BigEndian.AppendUint16(append(b, flags, f.Busy), uint16(len(f.Ops)))
	b = binary.BigEndian.AppendUint32(b, f.Checksum)
	b = binary.BigEndian.AppendUint64(b, f.Seq)
	b = binary.BigEndian.AppendUint64(b, f.Ack)
	for _, op := range f.Ops {
		b = binary.BigEndian.AppendUint16(append(b, byte(op.Kind), 0), op.Block)
		b = binary.BigEndian.AppendUint32(b, op.Length)
		b = binary.BigEndian.AppendUint64(b, op.Offset)
	}
	return b
}

var errShortFrame = errors.New("a frame is shorter than its header says")

// Decode fills f from a message, reusing f.Ops. It checks that the payload is
// exactly what the operations claim; ranges are the receiver's to check.
func (f *Frame) Decode(b []byte) error {
	if len(b) < FrameHeaderSize {
		return errShortFrame
	}
	count := int(binary.BigEndian.Uint16(b[2:]))
	*f = Frame{
		Capped:      b[0]&flagCapped != 0,
		HasChecksum: b[0]&flagChecksum != 0,
		Busy:        b[1],
		Checksum:    binary.BigEndian.Uint32(b[4:]),
		Seq:         binary.BigEndian.Uint64(b[8:]),
		Ack:         binary.BigEndian.Uint64(b[16:]),
		Ops:         f.Ops[:0],
	}
	if b = b[FrameHeaderSize:]; len(b) < count*OpSize {
		return errShortFrame
	}
	var claimed uint64
	for range count {
		op := Op{OpKind(b[0]), binary.BigEndian.Uint16(b[2:]), binary.BigEndian.Uint32(b[4:]), binary.BigEndian.Uint64(b[8:])}
		if op.Kind < OpBytes || op.Kind > OpCommit || op.Length > MaxOpLength {
			return fmt.Errorf("a frame has an operation of kind %d and length %d", op.Kind, op.Length)
		}
		claimed += uint64(op.PayloadSize())
		f.Ops, b = append(f.Ops, op), b[OpSize:]
	}
	if claimed != uint64(len(b)) {
		return fmt.Errorf("a frame has %d bytes of payload, and its operations claim %d", len(b), claimed)
	}
	f.Payload = b
	return nil
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Sum adds the data of an operation that is [OpKind.Summed] to the frame's checksum.
func (f *Frame) Sum(pieces ...[]byte) {
	f.HasChecksum = true
	for _, piece := range pieces {
		f.Checksum = crc32.Update(f.Checksum, castagnoli, piece)
	}
}
