// Package lane carries batches of pages and bytes to the peer, in order, over a
// series of connections.
//
// A batch stays queued until the peer acknowledges having applied it, and each
// new connection replays the queue. That is safe because page operations are
// idempotent and bytes carry their offset. An acknowledgement counts only for
// what came over the same connection, so none can free a batch that is still
// being replayed.
package lane

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// maxQueued bounds the batches that await acknowledgement, and maxLagging those of
// them that are not posted yet.
const maxQueued, maxLagging = 32, 16

// Sink takes what arrives on a lane. An error from it ends the migration.
type Sink interface {
	// Bytes takes each byte of the lane's stream once, in order.
	Bytes(p []byte) error
	EOF() error
	// Pages applies the frame's page operations, which may be repeats.
	Pages(frame *rdmaproto.Frame, domain int) error
}

// Counter is a [Sink] that counts pages. It hears of each batch once, however often
// that is replayed.
type Counter interface {
	// Count takes the bytes of a batch's operations, by kind.
	Count(bytes *Tally, domain int)
}

// Marker is a [Sink] that takes [rdmaproto.OpReceived], once and in its place among the bytes.
type Marker interface {
	MarkReceived(rdmaproto.Received) error
}

// Tally is a number of bytes for each kind of operation.
type Tally [rdmaproto.OpDelta + 1]uint64

// Discard is the sink of a lane on which nothing is expected.
var Discard Sink = discard{}

type discard struct{}

func (discard) Bytes([]byte) error                { return nil }
func (discard) EOF() error                        { return nil }
func (discard) Pages(*rdmaproto.Frame, int) error { return nil }

// Router decides how pages travel.
type Router interface {
	// Expect is told of each run of pages as it is queued, and appends to held the
	// chunks that are given to Release when the run is acknowledged.
	Expect(held []rdmaproto.Chunk, pass, block int, offset, length uint64) []rdmaproto.Chunk
	Release(held []rdmaproto.Chunk)
	// Route speaks for the first n bytes of a range. They are written at key if
	// direct is set, and staged otherwise. It is asked again for a replay.
	Route(ctx context.Context, domain, block int, offset, length uint64) (n uint64, key rdmaproto.Key, direct bool, err error)
}

// Pages is what a lane needs to send pages.
type Pages struct {
	Router Router
	// Ring holds the data of all pages.
	Ring []byte
	// AckEvery is after how many bytes an acknowledgement is asked for.
	AckEvery int
	// Verify adds a checksum to each frame.
	Verify bool
	// ByRDMA counts the acknowledged bytes that went by RDMA WRITE.
	ByRDMA *atomic.Uint64
	Log    *slog.Logger
}

// Lane is one end of a lane. One goroutine at a time may add to it.
type Lane struct {
	sink Sink

	state   notify.Cond // guards the fields below
	pages   Pages
	queue   []*Batch // the window: sent or yet to be, and not acknowledged
	spare   []*Batch
	lastSeq uint64
	due     uint64 // the last batch that may be posted
	acked   uint64
	awaited uint64 // the last batch that somebody is waiting on
	written uint64 // length of the outgoing byte stream
	window  window

	// These belong to the receiving goroutine.
	delivered uint64 // length of the incoming byte stream
	ended     bool
	counted   uint64 // the last batch that the sink has counted
}

// New returns a lane that delivers to sink.
func New(sink Sink) *Lane { return &Lane{sink: sink, window: window{size: maxQueued}} }

// CarryPages prepares the lane for batches that hold pages.
func (l *Lane) CarryPages(pages Pages) { l.state.Update(func() { l.pages = pages }) }

// NewBatch returns an empty batch.
func (l *Lane) NewBatch() *Batch {
	l.state.Lock()
	defer l.state.Unlock()
	last := len(l.spare) - 1
	if last < 0 {
		return new(Batch)
	}
	b := l.spare[last]
	l.spare = l.spare[:last]
	b.reset()
	return b
}

// Send queues b, which is the lane's from now on.
func (l *Lane) Send(ctx context.Context, b *Batch) error {
	l.state.Lock()
	defer l.state.Unlock()
	for _, o := range b.ops {
		if o.Kind == rdmaproto.OpStaged {
			b.held = l.pages.Router.Expect(b.held, b.Pass, int(o.Block), o.Offset, uint64(o.Length))
		}
	}
	if err := l.state.Await(ctx, func() bool { return len(l.queue) < l.window.size }); err != nil {
		return err
	}
	for i := range b.ops {
		if o := &b.ops[i]; o.Kind.InStream() {
			o.Offset = l.written
			l.written += uint64(o.Length)
		}
	}
	if l.window.tight {
		b.queued, b.behind = time.Now(), len(l.queue)
	}
	l.lastSeq++
	l.queue = append(l.queue, b)
	for l.due < l.lastSeq && (b.End-l.queue[l.due-l.acked].End >= uint64(b.Lag) || l.lastSeq-l.due > maxLagging) {
		l.due++
	}
	l.state.Broadcast()
	return nil
}

// Write queues a copy of p for the byte stream. Any goroutine may call it.
func (l *Lane) Write(ctx context.Context, p []byte) error {
	b := l.NewBatch()
	b.AddCopy(p)
	return l.Send(ctx, b)
}

// Acked returns the number of the last batch that the peer has applied.
func (l *Lane) Acked() uint64 {
	l.state.Lock()
	defer l.state.Unlock()
	return l.acked
}

// Holds returns the lowest position of the ring that a queued batch refers to, if any does.
func (l *Lane) Holds() (position uint64, holds bool) {
	l.state.Lock()
	defer l.state.Unlock()
	for _, b := range l.queue {
		if b.InRing {
			return b.Start, true
		}
	}
	return 0, false
}

// Queued returns the number of batches that the peer has yet to apply.
func (l *Lane) Queued() int {
	l.state.Lock()
	defer l.state.Unlock()
	return len(l.queue)
}

// Hurry ends the lag of the batches that are queued.
func (l *Lane) Hurry() {
	l.state.Lock()
	defer l.state.Unlock()
	if l.due < l.lastSeq {
		l.due = l.lastSeq
		l.state.Broadcast()
	}
}

// AwaitOldest returns once the peer has applied the oldest batch, if there is one.
func (l *Lane) AwaitOldest(ctx context.Context) error {
	l.state.Lock()
	defer l.state.Unlock()
	return l.awaitAck(ctx, min(l.acked+1, l.lastSeq))
}

// Ask posts all that is queued and asks for its acknowledgement, as Drain does, but does not wait.
func (l *Lane) Ask() {
	l.state.Lock()
	defer l.state.Unlock()
	l.ask(l.lastSeq)
}

// Drain returns once the peer has applied all that is queued now.
func (l *Lane) Drain(ctx context.Context) error {
	l.state.Lock()
	defer l.state.Unlock()
	return l.awaitAck(ctx, l.lastSeq)
}

func (l *Lane) ask(seq uint64) {
	if seq > l.awaited {
		l.awaited, l.due = seq, max(l.due, seq)
		l.state.Broadcast()
	}
}

func (l *Lane) awaitAck(ctx context.Context, seq uint64) error {
	l.ask(seq)
	return l.state.Await(ctx, func() bool { return l.acked >= seq })
}

// Idle says whether the peer has applied everything.
func (l *Lane) Idle() bool { return l.Queued() == 0 }

// acknowledge frees the batches up to ack. The caller holds the lock.
func (l *Lane) acknowledge(ack, sent uint64) error {
	if ack > sent {
		return fmt.Errorf("the peer acknowledged batch %d, which was not sent", ack)
	}
	if ack > l.acked {
		n := int(ack - l.acked)
		for _, b := range l.queue[:n] {
			l.window.adapt(b)
			if len(b.held) > 0 {
				l.pages.Router.Release(b.held)
			}
			if b.byRDMA > 0 {
				l.pages.ByRDMA.Add(b.byRDMA)
			}
		}
		l.spare = append(l.spare, l.queue[:n]...)
		l.queue = slices.Delete(l.queue, 0, n)
		l.acked = ack
		l.state.Broadcast()
	}
	return nil
}
