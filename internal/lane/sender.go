package lane

import (
	"context"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// sender turns batches into frames and WRITEs. Its slices are reused.
type sender struct {
	*run
	pool *Pool // of the batch at hand, if that has pages
	// unexposed means that the device has refused a ring, so all pages are staged.
	unexposed bool
	// maxFrame doubles with each batch that the connection has carried. Only a whole frame is a sign of
	// life, so after a break on a link that has become very slow, the first ones must be small.
	maxFrame int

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
	return &sender{run: r, message: make([][]byte, 1), size: rdmaproto.FrameHeaderSize}
}

func (s *sender) loop(ctx context.Context) error {
	first := s.sent // only this goroutine changes that
	for {
		s.state.Lock()
		err := s.state.Await(ctx, func() bool { return s.next() != nil || s.ackDue })
		batch, seq := s.next(), s.sent+1
		s.maxFrame = min(fabric.MinMessage<<min(1+s.acked-first, 16), s.conn.MaxMessage())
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

// next returns the batch to post, or nil. The caller holds the lock.
func (s *sender) next() *Batch {
	if unsent := s.queue[s.sent-s.acked:]; len(unsent) > 0 && unsent[0].ready {
		return unsent[0]
	}
	return nil
}

func (s *sender) sendBatch(ctx context.Context, b *Batch, seq uint64) (err error) {
	s.pool, b.written = b.pool, 0
	for o, pieces := range b.all {
		s.piece, s.pieces = nil, pieces
		if o.Kind == rdmaproto.OpStaged && s.pool.Router != nil && s.domain > 0 {
			err = s.addPages(ctx, b, o)
		} else {
			err = s.addInline(o)
		}
		if err != nil {
			return err
		}
	}
	return s.post(seq)
}

func (s *sender) addPages(ctx context.Context, b *Batch, rest rdmaproto.Op) error {
	for rest.Length > 0 {
		n, key, direct, err := s.pool.Router.Route(ctx, s.domain, int(rest.Block), rest.Offset, min(uint64(rest.Length), fabric.MaxWrite))
		if err != nil {
			return err
		}
		part := rest
		part.Length = uint32(n)
		if n == 0 { // the peer must hear something meanwhile
			err = s.post(0)
		} else if direct && s.expose(b.Ring) {
			err = s.addWrite(part, key)
			b.written += n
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

// expose says whether WRITEs can gather from a ring.
func (s *sender) expose(ring Ring) bool {
	if s.unexposed {
		return false
	}
	if err := s.conn.Expose(ring.Memory()); err != nil {
		s.unexposed = true
		s.pool.Log.Warn("this lane's pages are copied", "cause", err)
	}
	return !s.unexposed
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
	splits := rest.Kind == rdmaproto.OpBytes || rest.Kind == rdmaproto.OpStaged || rest.Kind == rdmaproto.OpPacked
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
	if s.size+rdmaproto.OpSize+payload > s.maxFrame || len(s.writes) == fabric.MaxWrites {
		if err := s.post(0); err != nil {
			return 0, err
		}
	}
	return s.maxFrame - s.size - rdmaproto.OpSize, nil
}

// takeData adds op to the frame, and moves its data to the end of dst.
func (s *sender) takeData(dst [][]byte, op rdmaproto.Op) [][]byte {
	s.frame.Ops = append(s.frame.Ops, op)
	s.size += rdmaproto.OpSize + op.PayloadSize()
	if op.Kind == rdmaproto.OpZero {
		return dst
	}
	summed := op.Kind.Summed() && s.pool.Verify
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
			s.frame.Sum(data)
		}
	}
	return dst
}

// post sends the frame. A seq other than 0 says that it completes that batch.
func (s *sender) post(seq uint64) error {
	s.state.Lock()
	s.sent = max(s.sent, seq)
	s.frame.Seq, s.frame.Ack = seq, s.received
	s.frame.Busy, s.frame.Capped = s.busy, s.capped
	s.ackDue, s.capped = false, false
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
