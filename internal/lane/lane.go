// Package lane carries batches of pages and bytes to the peer.
//
// A lane is a queue of batches that outlives the connections it runs on. A batch stays queued
// until the peer acknowledges having applied it, and each new connection replays the queue. That is
// safe because page operations are idempotent and bytes carry their offset. An acknowledgement counts
// only for what came over the same connection, so none can free a batch that is still being replayed.
//
// A lane carries either one stream of bytes, in order, or a share of the pool's pages. A batch
// passes through these:
//
//	batch.go      it is filled
//	pool.go       if it has pages, it waits for their earlier versions, and takes the least busy lane
//	link.go       it waits for room in the migration's one window
//	lane.go       it is queued
//	encode.go     it is made smaller, once, and waits for its share of a cap (cap.go)
//	sender.go     it becomes frames and WRITEs
//	receiver.go   the peer applies it
//
// Package flow decides the window and what a batch is worth. shared.go has what a process's migrations share.
package lane

import (
	"context"
	"fmt"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// maxQueued bounds the batches that await acknowledgement on a lane without a link.
const maxQueued = 32

// Sink takes a lane's stream. An error from it ends the migration.
type Sink interface {
	// Bytes takes each byte once, in order.
	Bytes(p []byte) error
	EOF() error
}

// Director is a [Sink] that takes the operations which stand among the bytes, each in its place.
type Director interface {
	MarkReceived(rdmaproto.Received) error
	Await(rdmaproto.Await) error
	// AwaitCommit may be repeated.
	AwaitCommit()
}

// PageSink takes what arrives on a lane of the pool. An error from it ends the migration.
type PageSink interface {
	// Pages applies the frame's page operations, which may be repeats.
	Pages(frame *rdmaproto.Frame) error
	Counter
}

// Counter hears of each batch once, however often that is replayed. A [Sink] may be one too.
type Counter interface{ Count(Tally) error }

// Tally is the bytes of a batch.
type Tally struct {
	// Direct is all of its pages that have data, and Written those of them that came by WRITE.
	Direct, Written, Zero uint64
	// Unchanged did not cross, since the peer had them. Saved is what compression took off the rest.
	Unchanged, Saved uint64
}

// Lane is one end of a lane. Its exported fields are set before it is used.
type Lane struct {
	// Number is what both proxies call the lane.
	Number int
	// The peer may send only what one of these is there to take.
	Stream Sink
	Pages  PageSink
	// Link, if set, shrinks and paces what the lane sends. Inflow, if set, does the like for what it receives.
	Link   *Link
	Inflow *Inflow

	admitted int // the effort of its batches in the link's window, whose lock guards it

	state   notify.Cond // guards the next three
	queue   []*Batch    // sent or yet to be, and not acknowledged
	acked   uint64      // the number of the batch before those
	written uint64      // length of the outgoing stream

	latest *run // belongs to the caller of Run

	// These belong to the receiving goroutine.
	delivered uint64 // length of the incoming stream
	ended     bool

	arrivals notify.Cond // guards applied, which only the receiving goroutine changes
	applied  uint64      // the last batch that the sink has had, on any connection
}

// Send queues a batch of the stream, which is the lane's from now on. Only a lane without a link
// takes that from several goroutines at once.
func (l *Lane) Send(ctx context.Context, b *Batch) error {
	if l.Link != nil {
		if err := l.Link.probe(ctx, b, l.Send); err != nil {
			return err
		}
		if err := l.Link.admit(ctx, b, &l.admitted); err != nil {
			return err
		}
		return l.sendAdmitted(ctx, b)
	}
	l.state.Lock()
	defer l.state.Unlock()
	if err := l.state.Await(ctx, func() bool { return len(l.queue) < maxQueued }); err != nil {
		return err
	}
	l.enqueue(b)
	b.ready = true
	l.state.Broadcast()
	return nil
}

// sendAdmitted queues a batch before it is encoded, so batches are encoded in parallel and sent in order.
func (l *Lane) sendAdmitted(ctx context.Context, b *Batch) error {
	l.state.Lock()
	l.enqueue(b)
	l.state.Unlock()
	return l.Link.encode(ctx, b, l)
}

// enqueue gives a batch its place in the stream. The caller holds the lock.
func (l *Lane) enqueue(b *Batch) {
	for i := range b.ops {
		if o := &b.ops[i]; o.Kind.InStream() {
			o.Offset = l.written
			l.written += uint64(o.Length)
		}
	}
	l.queue = append(l.queue, b)
}

// release lets a queued batch be sent. The caller must not touch it again.
func (l *Lane) release(b *Batch) { l.state.Update(func() { b.ready = true }) }

// Write queues a copy of p for the stream.
func (l *Lane) Write(ctx context.Context, p []byte) error {
	b := NewBatch()
	b.AddCopy(p)
	return l.Send(ctx, b)
}

// Acked returns the number of the last batch that the peer has applied.
func (l *Lane) Acked() uint64 {
	l.state.Lock()
	defer l.state.Unlock()
	return l.acked
}

// Queued returns the number of batches that the peer has yet to apply.
func (l *Lane) Queued() int {
	l.state.Lock()
	defer l.state.Unlock()
	return len(l.queue)
}

// Last names the last batch that has been queued.
func (l *Lane) Last() rdmaproto.Await {
	l.state.Lock()
	defer l.state.Unlock()
	return rdmaproto.Await{Lane: uint16(l.Number), Seq: l.acked + uint64(len(l.queue))}
}

// Drain returns once the peer has applied all that is queued now.
func (l *Lane) Drain(ctx context.Context) error {
	last := l.Last().Seq
	return l.state.Wait(ctx, func() bool { return l.acked >= last })
}

// AwaitApplied returns once the sink has had the peer's batches up to seq.
func (l *Lane) AwaitApplied(ctx context.Context, seq uint64) error {
	return l.arrivals.Wait(ctx, func() bool { return l.applied >= seq })
}

// acknowledge frees the batches up to the frame's Ack. The caller holds the lock.
func (l *Lane) acknowledge(frame *rdmaproto.Frame, sent uint64) error {
	if frame.Ack > sent {
		return fmt.Errorf("the peer acknowledged batch %d, which was not sent", frame.Ack)
	} else if frame.Ack <= l.acked {
		return nil
	}
	done := l.queue[:frame.Ack-l.acked]
	for _, b := range done {
		if l.Link != nil {
			l.Link.acknowledge(b, frame)
		}
		b.free()
	}
	l.queue = slices.Delete(l.queue, 0, len(done))
	l.acked = frame.Ack
	l.state.Broadcast()
	return nil
}
