// Package watch learns how a migration stands from the bytes that are only passed on.
package watch

import "encoding/binary"

// Messages of the return path.
const (
	replyShut       = 1
	replyPong       = 2
	replyRecvBitmap = 5
)

// ReturnPath watches what a destination QEMU sends back, for its last word. The
// zero value is at the start of the return path.
type ReturnPath struct {
	field    []byte // the part of the current field seen so far
	skip     uint64
	next     replyField
	reported bool
	loaded   bool
	pongs    [256]bool // by value; QEMU's own are all small
}

type replyField uint8

const (
	replyHeader replyField = iota
	replyStatus
	replyPongValue
	replyBitmapSize
)

var replyFieldSize = [...]int{replyHeader: 4, replyStatus: 4, replyPongValue: 4, replyBitmapSize: 8}

// Write takes the next bytes of the return path. It never fails.
func (r *ReturnPath) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		if r.skip > 0 {
			n := min(r.skip, uint64(len(rest)))
			r.skip, rest = r.skip-n, rest[n:]
			continue
		}
		r.field, rest = append(r.field, rest[0]), rest[1:]
		if len(r.field) == replyFieldSize[r.next] {
			r.next, r.field = r.afterField(), r.field[:0]
		}
	}
	return len(p), nil
}

func (r *ReturnPath) afterField() replyField {
	switch r.next {
	case replyStatus:
		r.reported, r.loaded = true, binary.BigEndian.Uint32(r.field) == 0
	case replyPongValue:
		if value := binary.BigEndian.Uint32(r.field); value < uint32(len(r.pongs)) {
			r.pongs[value] = true
		}
	case replyBitmapSize:
		const endMark = 8
		r.skip = binary.BigEndian.Uint64(r.field) + endMark
	case replyHeader:
		typ, length := binary.BigEndian.Uint16(r.field), binary.BigEndian.Uint16(r.field[2:])
		if typ == replyShut && length == 4 {
			return replyStatus
		}
		if typ == replyPong && length == 4 {
			return replyPongValue
		}
		r.skip = uint64(length)
		if typ == replyRecvBitmap { // a bitmap follows, outside the stated length
			return replyBitmapSize
		}
	}
	return replyHeader
}

// AppendLoaded appends the message by which a destination reports success.
func AppendLoaded(dst []byte) []byte { return append(dst, 0, replyShut, 0, 4, 0, 0, 0, 0) }

// Answered says whether the destination has loaded the stream up to a PING.
func (r *ReturnPath) Answered(ping uint32) bool { return ping < uint32(len(r.pongs)) && r.pongs[ping] }

// Result says whether the destination has reported, and if so whether it loaded
// the guest.
func (r *ReturnPath) Result() (reported, loaded bool) { return r.reported, r.loaded }
