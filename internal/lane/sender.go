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

	askedAt uint64 // the last batch for which an acknowledgement was asked
	unasked int    // bytes posted since then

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
	return &sender{run: r, askedAt: r.sent, message: make([][]byte, 1), size: rdmaproto.FrameHeaderSize}
}

func (s *sender) loop(ctx context.Context) error {
	for {
		s.state.Lock()
		err := s.state.Await(ctx, func() bool { return s.sent < s.due || s.ackDue || s.syncWanted() })
		var batch *Batch
		seq := s.sent + 1
		if seq <= s.due {
			batch = s.queue[s.sent-s.acked]
		}
		s.pages = s.Lane.pages
		s.state.Unlock()

		switch {
		case err != nil:
		case batch != nil:
			err = s.sendBatch(ctx, batch, seq)
		default:
			err = s.post(0)
		}
		if err != nil {
			return err
		}
	}
}

// syncWanted says whether to ask for an acknowledgement: when somebody waits for
// one, after AckEvery bytes, and every quarter of the window. The caller holds the lock.
func (s *sender) syncWanted() bool {
	return s.awaited > s.askedAt && s.sent >= s.awaited ||
		s.sent-s.askedAt >= s.window.askEvery() ||
		s.unasked > 0 && s.unasked >= s.pages.AckEvery
}

func (s *sender) sendBatch(ctx context.Context, b *Batch, seq uint64) error {
	pieces := b.pieces
	b.byRDMA = 0
	for _, o := range b.ops {
		s.piece, s.pieces, pieces = nil, pieces[:o.pieces], pieces[o.pieces:]
		var err error
		if o.Kind == rdmaproto.OpStaged {
			err = s.addPages(ctx, b, o.Op)
		} else {
			err = s.addInline(o.Op)
		}
		if err != nil {
			return err
		}
	}
	if s.pages.Ring != nil {
		s.unasked += b.size
	}
	return s.post(seq)
}

func (s *sender) addPages(ctx context.Context, b *Batch, rest rdmaproto.Op) error {
	for rest.Length > 0 {
		n, key, direct, err := s.pages.Router.Route(ctx, s.domain, int(rest.Block), rest.Offset, min(uint64(rest.Length), fabric.MaxWrite))
		if err != nil {
			return err
		}
		part := rest
		part.Length = uint32(n)
		if direct && s.exposeRing() {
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
			s.pages.Log.Warn("this lane's pages are staged", "cause", err)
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
	summed := s.pages.Verify && (op.Kind == rdmaproto.OpWritten || op.Kind == rdmaproto.OpStaged)
	for left := int(op.Length); left > 0; {
		if len(s.piece) == 0 {
			s.piece, s.pieces = s.pieces[0], s.pieces[1:]
		}
		data := s.piece[:min(left, len(s.piece))]
		dst, s.piece, left = append(dst, data), s.piece[len(data):], left-len(data)
		if summed {
			s.frame.Checksum, s.frame.HasChecksum = crc32.Update(s.frame.Checksum, castagnoli, data), true
		}
	}
	return dst
}

// post sends the frame. A seq other than 0 says that it completes that batch.
func (s *sender) post(seq uint64) error {
	s.state.Lock()
	s.sent = max(s.sent, seq)
	s.frame.Seq, s.frame.Ack, s.frame.Sync = seq, s.applied, s.syncWanted()
	if s.ackDue = false; s.frame.Sync {
		s.askedAt, s.unasked = s.sent, 0
	}
	s.state.Unlock()

	s.header = s.frame.AppendHeader(s.header[:0])
	s.message[0] = s.header
	if err := s.conn.Post(s.writes, s.message); err != nil {
		return broken(err)
	}
	s.frame = rdmaproto.Frame{Ops: s.frame.Ops[:0]}
	s.message, s.size = s.message[:1], rdmaproto.FrameHeaderSize
	s.writes, s.gather = s.writes[:0], s.gather[:0]
	return nil
}
