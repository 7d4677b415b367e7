package lane

import (
	"encoding/binary"
	"time"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// maxOps bounds a batch, and with it the memory that describes one.
const maxOps = 1024

// Batch is a run of operations that is acknowledged as one. It refers to its
// data and does not copy it, so the data must stay until that acknowledgement.
type Batch struct {
	// Start is the ring's position before the batch's data, if InRing says that it has any there.
	Start  uint64
	InRing bool
	// End is the ring's position behind the batch's data, and Pass the pass it is of.
	End  uint64
	Pass int
	// Lag keeps the batches within that many bytes of End from being posted, which gives
	// the router time to have their chunks registered.
	Lag int

	ops    []op
	pieces [][]byte // the data of all ops, in order
	owned  []byte   // backs the pieces that AddCopy made
	size   int
	held   []rdmaproto.Chunk // stay registered until the acknowledgement
	byRDMA uint64            // bytes that went by RDMA WRITE when it was last posted

	// In a tight window: when it was queued, and behind how many others.
	queued time.Time
	behind int
}

// op is an operation and the number of its pieces. Pages are OpStaged here: how
// they travel is decided each time that they are sent.
type op struct {
	rdmaproto.Op
	pieces int
}

// Full says whether the batch should be sent before more is added.
func (b *Batch) Full() bool { return len(b.ops) >= maxOps || len(b.pieces) >= 4*maxOps }

// AddPages adds whole pages of a block.
func (b *Batch) AddPages(block int, offset uint64, data []byte) {
	b.add(rdmaproto.Op{Kind: rdmaproto.OpStaged, Block: uint16(block), Offset: offset, Length: uint32(len(data))}, data)
}

// AddZero adds whole pages of zeros.
func (b *Batch) AddZero(block int, offset uint64, length int) {
	b.add(rdmaproto.Op{Kind: rdmaproto.OpZero, Block: uint16(block), Offset: offset, Length: uint32(length)}, nil)
}

// AddDelta adds an XBZRLE change to one page. It must fit one message.
func (b *Batch) AddDelta(block int, offset uint64, delta []byte) {
	b.add(rdmaproto.Op{Kind: rdmaproto.OpDelta, Block: uint16(block), Offset: offset, Length: uint32(len(delta))}, delta)
}

// AddBytes adds to the lane's byte stream.
func (b *Batch) AddBytes(data []byte) {
	if len(data) > 0 {
		b.add(rdmaproto.Op{Kind: rdmaproto.OpBytes, Length: uint32(len(data))}, data)
	}
}

// AddCopy is AddBytes for data that will not stay.
func (b *Batch) AddCopy(data []byte) {
	b.owned = append(b.owned, data...)
	b.AddBytes(b.owned[len(b.owned)-len(data):])
}

// AddReceived adds a range of pages that QEMU is to note as loaded, at this place in the byte stream.
func (b *Batch) AddReceived(r rdmaproto.Received) {
	payload, _ := binary.Append(nil, binary.BigEndian, r)
	b.add(rdmaproto.Op{Kind: rdmaproto.OpReceived, Length: uint32(len(payload))}, payload)
}

// AddEOF ends the lane's byte stream.
func (b *Batch) AddEOF() { b.add(rdmaproto.Op{Kind: rdmaproto.OpEOF}, nil) }

func (b *Batch) add(next rdmaproto.Op, data []byte) {
	if n := len(b.ops); n > 0 && b.ops[n-1].continuedBy(next) {
		b.ops[n-1].Length += next.Length
	} else {
		b.ops = append(b.ops, op{Op: next})
	}
	if len(data) == 0 {
		return
	}
	b.size += len(data)
	last := &b.ops[len(b.ops)-1]
	if last.pieces > 0 {
		if piece := &b.pieces[len(b.pieces)-1]; adjoins(*piece, data) {
			*piece = (*piece)[:len(*piece)+len(data)]
			return
		}
	}
	b.pieces = append(b.pieces, data)
	last.pieces++
}

func (o *op) continuedBy(next rdmaproto.Op) bool {
	if o.Kind != next.Kind || o.Length+next.Length > rdmaproto.MaxOpLength {
		return false
	}
	isRange := o.Kind == rdmaproto.OpStaged || o.Kind == rdmaproto.OpZero
	return o.Kind == rdmaproto.OpBytes || isRange && o.Block == next.Block && o.Offset+uint64(o.Length) == next.Offset
}

// adjoins says whether second begins where first ends, in the same buffer.
func adjoins(first, second []byte) bool {
	return cap(first)-len(first) >= len(second) && &first[:len(first)+1][len(first)] == &second[0]
}

func (b *Batch) reset() {
	*b = Batch{ops: b.ops[:0], pieces: b.pieces[:0], owned: b.owned[:0], held: b.held[:0]}
}
