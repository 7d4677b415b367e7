package lane

import (
	"context"
	"hash/crc32"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// sender turns batches into frames and WRITEs. Its slices are reused.
type sender struct {
	*run
	pages Pages

	exposing, exposed bool
	inline            int // bytes that have gone in messages
	widened           bool
	staging           bool // no page may go by WRITE

	askedAt uint64 // the last batch for which an acknowledgement was asked
	// What has been posted since then: bytes of the ring, and bytes on the wire.
	unasked, unaskedWeight int

	frame   rdmaproto.Frame
	header  []byte
	message [][]byte // a place for the header, then the payload
	size    int      // of the message
	writes  []fabric.Write
	gather  [][]byte // backs the Data of the writes

	// What is left of the current op's data: the rest of one piece, then others.
	piece  []byte
	pieces [][]byte
}

func newSender(r *run) *sender {
	s := &sender{run: r, askedAt: r.sent, message: make([][]byte, 1), size: rdmaproto.FrameHeaderSize}
	r.state.Lock()
	defer r.state.Unlock()
	s.staging = r.stageReplays
	return s
}

func (s *sender) loop(ctx context.Context) error {
	for {
		s.state.Lock()
		err := s.state.Await(ctx, func() bool { return s.next() != nil || s.ackDue || s.window.padding > 0 || s.syncWanted() })
		batch, seq, padding := s.next(), s.sent+1, s.window.padding
		s.pages, s.window.padding = s.Lane.pages, 0
		s.state.Unlock()

		switch {
		case err != nil:
		case batch != nil:
			err = s.sendBatch(ctx, batch, seq)
		default:
			if err = s.addOpaque(rdmaproto.Op{Kind: rdmaproto.OpPad}, pad[:padding]); err == nil {
				err = s.post(0)
			}
		}
		if err != nil {
			return err
		}
	}
}

// next returns the batch to post, or nil. The caller holds the lock.
func (s *sender) next() *Batch {
	if s.sent < s.due && s.queue[s.sent-s.acked].flight.ready {
		return s.queue[s.sent-s.acked]
	}
	return nil
}

// syncWanted says whether to ask for an acknowledgement: when somebody waits for one, and often
// enough that neither the queue nor the ring fills up. The caller holds the lock.
func (s *sender) syncWanted() bool {
	return s.awaited > s.askedAt && s.sent >= s.awaited ||
		s.sent-s.askedAt >= uint64(s.depth()/4) ||
		s.unasked > 0 && s.unasked >= s.pages.AckEvery ||
		s.Link != nil && s.unaskedWeight >= s.window.askEvery(s.Link.slow.Load())
}

func (s *sender) sendBatch(ctx context.Context, b *Batch, seq uint64) (err error) {
	b.byRDMA = 0
	if p := b.packed; p != nil {
		err = s.addOpaque(rdmaproto.Op{Kind: rdmaproto.OpPacked, Block: uint16(p.codec), Offset: uint64(p.size)}, p.data)
	} else {
		err = s.addContents(ctx, b)
	}
	if err != nil {
		return err
	}
	if s.pages.Ring != nil {
		s.unasked += b.size
	}
	s.unaskedWeight += b.flight.weight
	return s.post(seq)
}

func (s *sender) addContents(ctx context.Context, b *Batch) (err error) {
	for o, pieces := range b.all {
		s.piece, s.pieces = nil, pieces
		if o.Kind == rdmaproto.OpStaged && !s.staging {
			err = s.addPages(ctx, b, o)
		} else {
			err = s.addInline(o)
		}
		if err != nil {
			break
		}
	}
	return err
}

// addOpaque adds data that may be split anywhere. Only its last op has the fields of last.
func (s *sender) addOpaque(last rdmaproto.Op, data []byte) error {
	s.piece, s.pieces = data, nil
	for len(s.piece) > 0 {
		room, err := s.makeRoom(1)
		if err != nil {
			return err
		}
		o := rdmaproto.Op{Kind: last.Kind}
		if room >= len(s.piece) {
			o = last
		}
		o.Length = uint32(min(room, len(s.piece)))
		s.message = s.takeData(s.message, o)
	}
	return nil
}

func (s *sender) addPages(ctx context.Context, b *Batch, rest rdmaproto.Op) error {
	for rest.Length > 0 {
		n, key, direct, err := s.pages.Router.Route(ctx, s.domain, int(rest.Block), rest.Offset, min(uint64(rest.Length), fabric.MaxWrite))
		if err != nil {
			return err
		}
		part := rest
		part.Length = uint32(n)
		if n == 0 { // the peer must hear something meanwhile
			err = s.post(0)
		} else if direct && s.exposeRing() {
			err = s.addWrite(part, key)
			if s.domain > 0 {
				b.byRDMA += n
			}
		} else {
			err = s.addInline(part)
		}
		if err != nil {
			return err
		}
		rest.Offset, rest.Length = rest.Offset+n, rest.Length-part.Length
	}
	return nil
}

// exposeRing says whether WRITEs can gather from the ring.
func (s *sender) exposeRing() bool {
	if !s.exposing {
		err := s.conn.Expose(s.pages.Ring)
		if s.exposing, s.exposed = true, err == nil; err != nil {
			s.pages.Log.Warn("this lane's pages are copied", "cause", err)
		}
	}
	return s.exposed
}

func (s *sender) addWrite(op rdmaproto.Op, key rdmaproto.Key) error {
	if _, err := s.makeRoom(0); err != nil {
		return err
	}
	op.Kind = rdmaproto.OpWritten
	start := len(s.gather)
	s.gather = s.takeData(s.gather, op)
	s.writes = append(s.writes, fabric.Write{Key: key.Key, Addr: key.Addr, Data: s.gather[start:]})
	return nil
}

// addInline adds an op whose data travels in the message, split where it must be.
func (s *sender) addInline(rest rdmaproto.Op) error {
	const worthSplitting = 4096
	splits := rest.Kind == rdmaproto.OpBytes || rest.Kind == rdmaproto.OpStaged
	for {
		part, need := rest, rest.PayloadSize()
		if splits {
			need = min(need, worthSplitting)
		}
		room, err := s.makeRoom(need)
		if err != nil {
			return err
		}
		if splits && room < rest.PayloadSize() {
			part.Length = uint32(room &^ (worthSplitting - 1))
		}
		s.message = s.takeData(s.message, part)
		if part.Length == rest.Length {
			return nil
		}
		rest.Offset, rest.Length = rest.Offset+uint64(part.Length), rest.Length-part.Length
	}
}

// makeRoom posts the frame unless it can take one more op with that much payload,
// and returns how much payload it can take then.
func (s *sender) makeRoom(payload int) (int, error) {
	if s.size+rdmaproto.OpSize+payload > s.conn.MaxMessage() || len(s.writes) == fabric.MaxWrites {
		if err := s.post(0); err != nil {
			return 0, err
		}
	}
	return s.conn.MaxMessage() - s.size - rdmaproto.OpSize, nil
}

// takeData adds op to the frame, and moves its data to the end of dst.
func (s *sender) takeData(dst [][]byte, op rdmaproto.Op) [][]byte {
	s.frame.Ops = append(s.frame.Ops, op)
	s.size += rdmaproto.OpSize + op.PayloadSize()
	if op.Kind == rdmaproto.OpZero {
		return dst
	}
	summed := s.pages.Verify && op.Kind.Summed()
	for left := int(op.Length); left > 0; {
		if len(s.piece) == 0 {
			s.piece, s.pieces = s.pieces[0], s.pieces[1:]
		}
		data := s.piece[:min(left, len(s.piece))]
		s.piece, left = s.piece[len(data):], left-len(data)
		if op.Kind != rdmaproto.OpKept { // its data is there only to be summed
			dst = append(dst, data)
		}
		if summed {
			s.frame.Checksum, s.frame.HasChecksum = crc32.Update(s.frame.Checksum, castagnoli, data), true
		}
	}
	return dst
}

// widen counts a frame with a payload. A road costs pinned memory, so only a lane that has sent
// many gets one, and none while the guest waits.
func (s *sender) widen() {
	const worthARoad = 256 << 10
	if s.inline += s.size; s.inline < worthARoad || s.widened || s.pages.Road == 0 || s.Link == nil || s.Link.stopped.Load() {
		return
	}
	s.widened = true
	if card, ok := s.conn.(fabric.Card); ok {
		card.Widen(s.pages.Road)
		s.exposeRing() // so that its data need not be copied
	}
}

// post sends the frame. A seq other than 0 says that it completes that batch.
func (s *sender) post(seq uint64) error {
	s.state.Lock()
	s.sent = max(s.sent, seq)
	s.frame.Seq, s.frame.Ack, s.frame.Sync = seq, s.received, s.syncWanted()
	s.frame.Busy, s.ackDue = s.busy, false
	if s.frame.Sync {
		s.askedAt, s.unasked, s.unaskedWeight = s.sent, 0, 0
	}
	if seq != 0 {
		s.queue[seq-1-s.acked].flight.asked = s.frame.Sync
	}
	s.state.Unlock()

	s.header = s.frame.AppendHeader(s.header[:0])
	s.message[0] = s.header
	if err := s.conn.Post(s.writes, s.message); err != nil {
		return broken(err)
	}
	if len(s.message) > 1 {
		s.widen()
	}
	s.frame = rdmaproto.Frame{Ops: s.frame.Ops[:0]}
	s.message, s.size = s.message[:1], rdmaproto.FrameHeaderSize
	s.writes, s.gather = s.writes[:0], s.gather[:0]
	return nil
}
