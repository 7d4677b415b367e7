package lane

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/ram/fault"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	heartbeat = 500 * time.Millisecond
	// Silence is counted in beats, not by the clock, so that a proxy that was
	// itself frozen does not blame the link.
	silentBeats = 8
)

// ErrBroken marks an error of the connection, which a new one may cure.
var ErrBroken = errors.New("link broken")

func broken(cause error) error {
	if errors.Is(cause, fault.ErrBackingFile) {
		return cause
	}
	return fmt.Errorf("%w: %w", ErrBroken, cause)
}

// run is a lane's time on one connection.
type run struct {
	*Lane
	conn   fabric.Conn
	domain int

	applying atomic.Bool // the sink has the floor, so nothing is being heard
	tally    Tally       // of the batch that is arriving

	// Guarded by the lane's lock.
	sent    uint64 // the last batch posted
	applied uint64 // the last batch received
	ackDue  bool
}

// Run uses conn, whose writes go to the peer's numbered domain, until it breaks
// or ctx ends. It then closes conn. One Run at a time may be under way.
func (l *Lane) Run(ctx context.Context, conn fabric.Conn, domain int) error {
	r := &run{Lane: l, conn: conn, domain: domain, sent: l.Acked(), ackDue: true}
	ctx, stop := context.WithCancelCause(ctx)
	var workers sync.WaitGroup
	node := numa.Anywhere
	if located, ok := conn.(fabric.Located); ok {
		node = located.Node()
	}
	workers.Go(func() {
		node.Enter()
		stop(newSender(r).loop(ctx))
	})
	var received error
	workers.Go(func() {
		node.Enter()
		received = r.receive()
		stop(received)
	})
	stop(r.watch(ctx))
	conn.Abort()
	workers.Wait()
	conn.Close()
	if !errors.Is(received, ErrBroken) {
		return received // the sink has lost bytes, so a broken link must not hide that
	}
	return context.Cause(ctx)
}

// watch sends heartbeats, and returns when the peer's have stopped.
func (r *run) watch(ctx context.Context) error {
	var heard uint64
	for silent := 0; silent < silentBeats; silent++ {
		if err := notify.Tick(ctx, heartbeat); err != nil {
			return err
		}
		r.state.Update(func() { r.ackDue = true })
		if now := r.conn.Progress(); now != heard || r.applying.Load() {
			heard, silent = now, -1
		}
	}
	return broken(fmt.Errorf("nothing heard from the peer for %v", silentBeats*heartbeat))
}

func (r *run) receive() error {
	var frame rdmaproto.Frame
	for {
		message, err := r.conn.Receive()
		if err != nil {
			return broken(err)
		}
		if err := frame.Decode(message); err != nil {
			return err
		}
		r.applying.Store(true)
		err = r.apply(&frame)
		r.applying.Store(false)
		if err != nil {
			return err
		}

		r.state.Lock()
		r.applied = max(r.applied, frame.Seq)
		if frame.Sync {
			r.ackDue = true
			r.state.Broadcast()
		}
		err = r.acknowledge(frame.Ack, r.sent)
		r.state.Unlock()
		if err != nil {
			return err
		}
	}
}

func (r *run) apply(frame *rdmaproto.Frame) error {
	payload, hasPages := frame.Payload, false
	for _, op := range frame.Ops {
		data := payload[:op.PayloadSize()]
		payload = payload[len(data):]
		if !op.Kind.InStream() {
			hasPages = true
			r.tally[op.Kind] += uint64(op.Length)
		} else if err := r.deliver(op, data); err != nil {
			return err
		}
	}
	if hasPages {
		if err := r.sink.Pages(frame, r.domain); err != nil {
			return err
		}
	}
	if counter, counts := r.sink.(Counter); counts && frame.Seq > r.counted {
		counter.Count(&r.tally, r.domain)
		r.counted = frame.Seq
	}
	if frame.Seq != 0 {
		r.tally = Tally{}
	}
	return nil
}

// deliver passes on the part of op that an earlier connection has not brought.
func (l *Lane) deliver(op rdmaproto.Op, data []byte) error {
	if op.Offset > l.delivered {
		return fmt.Errorf("the peer skipped from byte %d to %d of a lane", l.delivered, op.Offset)
	}
	data = data[min(l.delivered-op.Offset, uint64(len(data))):]
	switch {
	case op.Kind == rdmaproto.OpEOF && !l.ended:
		l.ended = true
		return l.sink.EOF()
	case len(data) == 0:
		return nil
	case l.ended:
		return errors.New("the peer sent bytes after the end of a lane")
	}
	l.delivered += uint64(len(data))
	if op.Kind == rdmaproto.OpBytes {
		return l.sink.Bytes(data)
	}
	var received rdmaproto.Received
	marker, marks := l.sink.(Marker)
	if n, _ := binary.Decode(data, binary.BigEndian, &received); !marks || n != int(op.Length) {
		return errors.New("the peer sent a range of received pages that is malformed or out of place")
	}
	return marker.MarkReceived(received)
}
