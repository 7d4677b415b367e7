package lane

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// receiver applies the frames of one connection. A batch that the connection's end cuts short
// goes with it, and comes again whole.
type receiver struct {
	*run
	frame, inner rdmaproto.Frame
	packed       []byte // the pieces so far of a packed frame
	tally        Tally  // of the batch that is arriving

	// How long this goroutine has worked in the period since then.
	since  time.Time
	worked time.Duration
	busy   uint8 // in the period before
}

func newReceiver(r *run) *receiver { return &receiver{run: r, since: time.Now()} }

func (r *receiver) loop(ctx context.Context) error {
	for {
		r.applying.Store(false)
		message, err := r.conn.Receive()
		if err != nil {
			return broken(err)
		}
		if err := r.frame.Decode(message); err != nil {
			return err
		}
		r.heard.Add(1)
		// Run either sees that the sink is busy, or has ended ctx before it looks.
		r.applying.Store(true)
		if ctx.Err() != nil {
			return broken(context.Cause(ctx))
		}
		if err := r.take(ctx, len(message)); err != nil {
			return err
		}
	}
}

// take applies the frame, and then answers for it.
func (r *receiver) take(ctx context.Context, size int) error {
	frame, began, written := &r.frame, time.Now(), r.tally.Written
	if err := r.apply(frame); err != nil {
		return err
	}
	size += int(r.tally.Written - written)
	if err := r.complete(frame.Seq); err != nil {
		return err
	}
	var capped bool
	if r.Inflow != nil && len(frame.Ops) > 0 {
		r.measure(began)
		// The sender's window waits for the acknowledgement, so to hold that back slows it down.
		var err error
		if capped, err = r.Inflow.share.Take(ctx, size); err != nil {
			return broken(err)
		}
	}
	r.state.Lock()
	defer r.state.Unlock()
	if r.over {
		return nil
	}
	r.capped = r.capped || capped
	if frame.Seq > r.received {
		r.received, r.run.busy, r.ackDue = frame.Seq, r.busy, true
		r.state.Broadcast()
	}
	return r.acknowledge(frame, r.sent)
}

// measure ends a spell of work. The peer is as busy as this goroutine, or as its whole process if that is more.
func (r *receiver) measure(began time.Time) {
	const period = 10 * time.Millisecond
	now := time.Now()
	r.worked += now.Sub(began)
	if elapsed := now.Sub(r.since); elapsed >= period {
		share := r.worked.Seconds() / elapsed.Seconds()
		r.Inflow.shared.withCPU(func(_ flow.Time, cpu *flow.CPU) { share = max(share, cpu.Busy()) })
		r.since, r.worked, r.busy = now, 0, uint8(100*min(share, 1))
	}
}

func (r *receiver) apply(frame *rdmaproto.Frame) (err error) {
	payload, hasPages := frame.Payload, false
	for _, op := range frame.Ops {
		data := payload[:op.PayloadSize()]
		payload = payload[len(data):]
		switch {
		case op.Kind.OnPages():
			hasPages = true
			r.tally.add(op)
		case op.Kind.InStream():
			err = r.deliver(op, data)
		case op.Kind == rdmaproto.OpPacked && frame == &r.inner:
			err = errors.New("the peer sent a packed frame inside another")
		case op.Kind == rdmaproto.OpPacked:
			err = r.unpack(op, data)
		}
		if err != nil {
			return err
		}
	}
	if !hasPages {
		return nil
	} else if r.Pages == nil {
		return errors.New("the peer sent pages on a lane that takes none")
	}
	return r.Pages.Pages(frame)
}

func (t *Tally) add(op rdmaproto.Op) {
	n := uint64(op.Length)
	switch op.Kind {
	case rdmaproto.OpZero:
		t.Zero += n
	case rdmaproto.OpPart: // the kept range that has it follows in the same batch
		t.Unchanged -= n
	case rdmaproto.OpKept:
		t.Direct, t.Unchanged = t.Direct+n, t.Unchanged+n
	case rdmaproto.OpWritten:
		t.Direct, t.Written = t.Direct+n, t.Written+n
	default:
		t.Direct += n
	}
}

var spareUnpacked = sync.Pool{New: func() any { return new([]byte) }}

// unpack takes a piece of a packed frame, and applies the frame with the last, which ends its batch.
func (r *receiver) unpack(op rdmaproto.Op, data []byte) error {
	const slack = 64 // lets a decoder copy in whole words
	size := op.Offset - uint64(len(r.packed))
	if len(r.packed)+len(data) > rdmaproto.MaxPacked || size > rdmaproto.MaxPacked {
		return fmt.Errorf("the peer sent a packed frame of more than %d bytes", rdmaproto.MaxPacked)
	}
	if r.frame.Seq == 0 {
		r.packed = append(r.packed, data...)
		return nil
	} else if len(r.packed) > 0 {
		data = append(r.packed, data...)
		r.packed = data[:0]
	}
	buffer := spareUnpacked.Get().(*[]byte)
	defer spareUnpacked.Put(buffer)
	*buffer = slices.Grow((*buffer)[:0], int(size)+slack)[:size]
	err := shrink.Unpack(rdmaproto.Codec(op.Block), *buffer, data)
	if err == nil {
		err = r.inner.Decode(*buffer)
	}
	if err != nil {
		return fmt.Errorf("the peer sent a packed frame that is damaged: %w", err)
	}
	r.tally.Saved += uint64(max(0, len(*buffer)-len(data)))
	return r.apply(&r.inner)
}

// complete ends a batch, unless seq is 0.
func (r *receiver) complete(seq uint64) error {
	if seq == 0 {
		return nil
	}
	tally := r.tally
	r.tally = Tally{}
	if len(r.packed) > 0 {
		return errors.New("the peer ended a batch in the middle of a packed frame")
	}
	if seq <= r.applied {
		return nil
	}
	if counter, counts := cmp.Or[any](r.Pages, r.Stream).(Counter); counts {
		if err := counter.Count(tally); err != nil {
			return err
		}
	}
	r.arrivals.Update(func() { r.applied = seq })
	return nil
}

// deliver passes on the part of op that an earlier connection has not brought.
func (l *Lane) deliver(op rdmaproto.Op, data []byte) error {
	if l.Stream == nil {
		return errors.New("the peer sent bytes on a lane that takes none")
	} else if op.Offset > l.delivered {
		return fmt.Errorf("the peer skipped from byte %d to %d of a lane", l.delivered, op.Offset)
	}
	data = data[min(l.delivered-op.Offset, uint64(len(data))):]
	switch {
	case op.Kind == rdmaproto.OpEOF && !l.ended:
		l.ended = true
		return l.Stream.EOF()
	case op.Kind == rdmaproto.OpCommit:
		return l.direct(op, data)
	case len(data) == 0:
		return nil
	case l.ended:
		return errors.New("the peer sent bytes after the end of a lane")
	}
	l.delivered += uint64(len(data))
	if op.Kind == rdmaproto.OpBytes {
		return l.Stream.Bytes(data)
	}
	return l.direct(op, data)
}

func (l *Lane) direct(op rdmaproto.Op, data []byte) error {
	decodes := func(fields any) bool {
		n, err := binary.Decode(data, binary.BigEndian, fields)
		return err == nil && n == int(op.Length)
	}
	var received rdmaproto.Received
	var await rdmaproto.Await
	switch director, directs := l.Stream.(Director); {
	case !directs:
	case op.Kind == rdmaproto.OpCommit:
		director.AwaitCommit()
		return nil
	case op.Kind == rdmaproto.OpReceived && decodes(&received):
		return director.MarkReceived(received)
	case op.Kind == rdmaproto.OpAwait && decodes(&await):
		return director.Await(await)
	}
	return fmt.Errorf("the peer sent an operation of kind %d that is malformed or out of place", op.Kind)
}
