package lane

import (
	"encoding/binary"
	"io"
	"slices"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// maxOps bounds the memory that describes a batch.
const maxOps = 1024

// Ring holds data that batches refer to.
type Ring interface {
	Memory() []byte
	// Release says that a batch no longer needs what lies from its Start on.
	Release(start uint64)
}

// Batch is a run of operations that is acknowledged as one. It has either pages or bytes of a stream.
// It refers to its data and does not copy it, so the data must stay until the batch releases its ring.
// Without a ring, it must stay until the acknowledgement.
type Batch struct {
	// Ring, if set, has the batch's data from the position Start on.
	Ring  Ring
	Start uint64
	Pass  int

	// These come about while it is filled.
	contents
	owned []byte // backs the pieces that AddCopy and AddRead made
	size  int    // of its data
	zero  int    // bytes of zero pages
	span  span   // of its pages

	// These are the pool's.
	pool    *Pool
	epoch   int
	held    []rdmaproto.Chunk // stay registered until the acknowledgement
	written uint64            // bytes that went by WRITE when it was last posted

	// These are the link's.
	admitted *int
	weight   int // bytes in the window
	scratch  scratch
	packed   []*segment // back the contents once they are compressed
	ticket   flow.Ticket
	capped   bool

	// The lane's lock guards these.
	ready    bool // it may be sent
	replayed bool // it was queued while the lane had no connection
}

var spareBatches = sync.Pool{New: func() any { return new(Batch) }}

// NewBatch returns an empty batch.
func NewBatch() *Batch { return spareBatches.Get().(*Batch) }

// free gives back all that an acknowledged batch holds, and the batch.
func (b *Batch) free() {
	if b.pool != nil {
		b.pool.acknowledge(b)
	}
	b.leaveRing()
	for _, s := range b.packed {
		spareSegments.Put(s)
	}
	*b = Batch{contents: b.emptied(), scratch: b.scratch, owned: b.owned[:0], held: b.held[:0], packed: b.packed[:0]}
	spareBatches.Put(b)
}

// leaveRing comes once the contents refer to the ring no more.
func (b *Batch) leaveRing() {
	if b.Ring != nil {
		b.Ring.Release(b.Start)
		b.Ring = nil
	}
}

// contents are operations and their data.
type contents struct {
	ops    []op
	pieces [][]byte // the data of all ops, in order
}

// span is the places from first up to end, in an order that runs through all blocks.
type span struct{ first, end uint64 }

func (s span) overlaps(other span) bool { return s.first < other.end && other.first < s.end }

// cover widens the span to a range. If a block is so large that its places run into the next
// one's, spans only overlap more often.
func (s *span) cover(block int, offset uint64, length int) {
	place := uint64(block)<<47 + offset
	if s.end == 0 || place < s.first {
		s.first = place
	}
	s.end = max(s.end, place+uint64(length))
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
	b.span.cover(block, offset, len(data))
	b.add(rdmaproto.Op{Kind: rdmaproto.OpStaged, Block: uint16(block), Offset: offset, Length: uint32(len(data))}, data)
}

// AddZero adds whole pages of zeros.
func (b *Batch) AddZero(block int, offset uint64, length int) {
	b.span.cover(block, offset, length)
	b.zero += length
	b.add(rdmaproto.Op{Kind: rdmaproto.OpZero, Block: uint16(block), Offset: offset, Length: uint32(length)}, nil)
}

// AddDelta adds an XBZRLE change to one page. It must fit one message.
func (b *Batch) AddDelta(block int, offset uint64, delta []byte) {
	b.span.cover(block, offset, 1)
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

// AddRead adds to the lane's byte stream what one read of at most size bytes gives.
func (b *Batch) AddRead(from io.Reader, size int) (int, error) {
	start := len(b.owned)
	b.owned = slices.Grow(b.owned, size)
	n, err := from.Read(b.owned[start : start+size])
	b.owned = b.owned[:start+n]
	b.AddBytes(b.owned[start:])
	return n, err
}

// AddReceived adds a range of pages that QEMU is to note as loaded, at this place in the byte stream.
func (b *Batch) AddReceived(r rdmaproto.Received) { b.addFields(rdmaproto.OpReceived, r) }

// AddAwait makes the peer apply a batch of another lane before it goes on with this one.
func (b *Batch) AddAwait(batch rdmaproto.Await) { b.addFields(rdmaproto.OpAwait, batch) }

// AddCommit makes the peer wait for the seal of the commit point before it goes on with this lane.
func (b *Batch) AddCommit() { b.add(rdmaproto.Op{Kind: rdmaproto.OpCommit}, nil) }

// AddEOF ends the lane's byte stream.
func (b *Batch) AddEOF() { b.add(rdmaproto.Op{Kind: rdmaproto.OpEOF}, nil) }

func (b *Batch) addFields(kind rdmaproto.OpKind, fields any) {
	payload, _ := binary.Append(nil, binary.BigEndian, fields)
	b.add(rdmaproto.Op{Kind: kind, Length: uint32(len(payload))}, payload)
}

func (b *Batch) add(next rdmaproto.Op, data []byte) {
	b.size += len(data)
	b.contents.add(next, data)
}

// effort counts a tiny batch as a small one, so that it also bounds how many there are.
func (b *Batch) effort() int { return max(flow.MinBatch, flow.Effort(b.size, b.zero)) }

func (b *Batch) hasPages() bool { return b.span.end > 0 }

// frameSize returns the size of the contents as one frame, with all pages staged.
func (c *contents) frameSize() int {
	size := rdmaproto.FrameHeaderSize
	for _, o := range c.ops {
		size += rdmaproto.OpSize + o.PayloadSize()
	}
	return size
}

// all yields each operation with its data.
func (c *contents) all(yield func(rdmaproto.Op, [][]byte) bool) {
	pieces := c.pieces
	for _, o := range c.ops {
		if !yield(o.Op, pieces[:o.pieces]) {
			return
		}
		pieces = pieces[o.pieces:]
	}
}

func (c *contents) add(next rdmaproto.Op, pieces ...[]byte) {
	if n := len(c.ops); n > 0 && c.ops[n-1].continuedBy(next) {
		c.ops[n-1].Length += next.Length
	} else {
		c.ops = append(c.ops, op{Op: next})
	}
	last := &c.ops[len(c.ops)-1]
	for _, data := range pieces {
		switch n := len(c.pieces); {
		case len(data) == 0:
		case last.pieces > 0 && adjoins(c.pieces[n-1], data):
			c.pieces[n-1] = c.pieces[n-1][:len(c.pieces[n-1])+len(data)]
		default:
			c.pieces = append(c.pieces, data)
			last.pieces++
		}
	}
}

func (c *contents) emptied() contents { return contents{c.ops[:0], c.pieces[:0]} }

func (o *op) continuedBy(next rdmaproto.Op) bool {
	if o.Kind != next.Kind || o.Length+next.Length > rdmaproto.MaxOpLength {
		return false
	}
	isRange := o.Kind == rdmaproto.OpStaged || o.Kind == rdmaproto.OpZero || o.Kind == rdmaproto.OpKept
	return o.Kind == rdmaproto.OpBytes || isRange && o.Block == next.Block && o.Offset+uint64(o.Length) == next.Offset
}

// adjoins says whether second begins where first ends, in the same buffer.
func adjoins(first, second []byte) bool {
	return cap(first)-len(first) >= len(second) && &first[:len(first)+1][len(first)] == &second[0]
}
