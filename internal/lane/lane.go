// Package lane carries batches of pages and bytes to the peer, in order, over a
// series of connections.
//
// A batch stays queued until the peer acknowledges having applied it, and each
// new connection replays the queue. That is safe because page operations are
// idempotent and bytes carry their offset. An acknowledgement counts only for
// what came over the same connection, so none can free a batch that is still
// being replayed.
//
// A batch passes through these, in order:
//
//	batch.go             it is filled
//	lane.go, window.go   it is queued, once little enough is ahead of it
//	plan.go, encode.go   it is made smaller, once, if the link is the limit
//	cap.go               it waits for its share of a cap
//	sender.go            it becomes frames and WRITEs
//	receiver.go          the peer applies it
//
// link.go and meter.go have what the lanes of a migration find out together.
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

// maxQueued bounds the batches that await acknowledgement, unless the path holds more.
// maxLagging bounds those of them that are not posted yet.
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
	Count(bytes Tally, domain int) error
}

// Tally is the bytes of a batch.
type Tally struct {
	// Direct is all of its pages that have data, and Written those of them that came by WRITE.
	Direct, Written, Zero uint64
	// Unchanged did not cross, since the peer had them. Saved is what compression took off the rest.
	Unchanged, Saved uint64
}

// Director is a [Sink] that takes the operations which stand among the bytes, each in its place.
type Director interface {
	MarkReceived(rdmaproto.Received) error
	Await(rdmaproto.Await) error
	// Commit may be repeated.
	Commit() error
}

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
	// If it cannot tell soon, n is 0.
	Route(ctx context.Context, domain, block int, offset, length uint64) (n uint64, key rdmaproto.Key, direct bool, err error)
}

// Pages is what a lane needs to send pages.
type Pages struct {
	Router Router
	// Ring holds the data of all pages.
	Ring []byte
	// Window is how many bytes the path may hold for this lane, if that is more than usual.
	Window int
	// Road is the room to ask of the peer, once much is sent in messages.
	Road int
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
	// Number is what both proxies call the lane.
	Number int
	// Link, if set, shrinks what the lane sends, and bounds its queue by time. Inflow, if set,
	// limits what it receives. Both are set before the lane is used.
	Link   *Link
	Inflow *Share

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
	// stageReplays means that the peer may have revoked its keys.
	stageReplays bool

	latest *run // belongs to the caller of Run

	// These belong to the receiving goroutine.
	delivered uint64 // length of the incoming byte stream
	ended     bool

	arrivals notify.Cond // guards applied, which only the receiving goroutine changes
	applied  uint64      // the last batch that the sink has had, on any connection
}

// New returns a lane that delivers to sink.
func New(sink Sink) *Lane { return &Lane{sink: sink, window: newWindow()} }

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
	if l.Link == nil {
		return l.enqueue(ctx, b)
	}
	if err := l.Link.awaitProbe(ctx); err != nil {
		return err
	}
	if err := l.enqueue(ctx, b); err != nil {
		return err
	}
	return l.encode(ctx, b)
}

func (l *Lane) enqueue(ctx context.Context, b *Batch) error {
	l.state.Lock()
	defer l.state.Unlock()
	for _, o := range b.ops {
		if o.Kind == rdmaproto.OpStaged {
			b.held = l.pages.Router.Expect(b.held, b.Pass, int(o.Block), o.Offset, uint64(o.Length))
		}
	}
	// Until it is encoded, a batch counts in full. So the queue stays short when pages stop shrinking.
	weight := b.wireSize()
	for len(l.queue) >= l.depth() || l.isTimed() && !l.window.fits(weight) {
		if err := l.awaitAck(ctx, l.acked+1); err != nil {
			return err
		}
	}
	for i := range b.ops {
		if o := &b.ops[i]; o.Kind.InStream() {
			o.Offset = l.written
			l.written += uint64(o.Length)
		}
	}
	b.flight = l.window.admit(weight)
	b.flight.ready = l.Link == nil
	l.lastSeq++
	l.queue = append(l.queue, b)
	lag, due := uint64(min(b.Lag, l.window.size/2)), l.due
	for due < l.lastSeq && (b.End-l.queue[due-l.acked].End >= lag || l.lastSeq-due > maxLagging) {
		due++
	}
	l.makeDue(due)
	return nil
}

// depth returns how many batches may await acknowledgement. The caller holds the lock.
func (l *Lane) depth() int {
	const usualBatch = 512 << 10
	return max(maxQueued, l.pages.Window/usualBatch)
}

// isTimed says whether the window bounds the queue. The caller holds the lock.
func (l *Lane) isTimed() bool { return l.window.tight || l.Link != nil && !l.Link.stopped.Load() }

// makeDue lets the batches up to seq be posted. The caller holds the lock.
func (l *Lane) makeDue(seq uint64) {
	for ; l.due < seq; l.due++ {
		b := l.queue[l.due-l.acked]
		b.flight.due = true
		l.startClock(b)
		if b.flight.ready {
			l.state.Broadcast()
		}
	}
}

// startClock notes when a batch begins to wait for the link alone. The caller holds the lock.
func (l *Lane) startClock(b *Batch) {
	if f := &b.flight; f.due && f.encoded {
		f.since = time.Now()
		l.Link.backlog.Add(int64(f.weight))
	}
}

// BatchSize returns how many bytes a batch should have for the queue to stay short.
func (l *Lane) BatchSize() int {
	l.state.Lock()
	defer l.state.Unlock()
	if !l.isTimed() {
		return maxWindow / 2
	}
	return l.window.batch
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
	l.makeDue(l.lastSeq)
}

// AwaitOldest returns once the peer has applied the oldest batch, if there is one.
func (l *Lane) AwaitOldest(ctx context.Context) error {
	l.state.Lock()
	defer l.state.Unlock()
	return l.awaitAck(ctx, min(l.acked+1, l.lastSeq))
}

// Drain returns once the peer has applied all that is queued now.
func (l *Lane) Drain(ctx context.Context) error { return l.Mark().Await(ctx) }

func (l *Lane) ask(seq uint64) {
	if seq > l.awaited {
		l.awaited = seq
		l.makeDue(seq)
		l.state.Broadcast()
	}
}

func (l *Lane) awaitAck(ctx context.Context, seq uint64) error {
	l.ask(seq)
	return l.state.Await(ctx, func() bool { return l.acked >= seq })
}

// Idle says whether the peer has applied everything.
func (l *Lane) Idle() bool { return l.Queued() == 0 }

// AwaitApplied returns once the sink has had the peer's batches up to seq.
func (l *Lane) AwaitApplied(ctx context.Context, seq uint64) error {
	return l.arrivals.Wait(ctx, func() bool { return l.applied >= seq })
}

// acknowledge frees the batches up to the frame's Ack. The caller holds the lock.
func (l *Lane) acknowledge(frame *rdmaproto.Frame, sent uint64) error {
	if frame.Ack > sent {
		return fmt.Errorf("the peer acknowledged batch %d, which was not sent", frame.Ack)
	}
	if frame.Ack <= l.acked {
		return nil
	}
	done, weight := l.queue[:frame.Ack-l.acked], 0
	for _, b := range done {
		weight += b.flight.weight
		if len(b.held) > 0 {
			l.pages.Router.Release(b.held)
		}
		if b.byRDMA > 0 {
			l.pages.ByRDMA.Add(b.byRDMA)
		}
		b.packed.release()
	}
	l.window.queued -= weight
	if last := done[len(done)-1].flight; l.Link != nil {
		now := time.Now()
		conditions := l.Link.delivered(last, weight, frame.Busy, now)
		if conditions.most = max(maxWindow, l.pages.Window); last.asked {
			l.window.adapt(last, now.Sub(last.since), weight, conditions)
		}
	}
	l.spare = append(l.spare, done...)
	l.queue = slices.Delete(l.queue, 0, len(done))
	l.acked = frame.Ack
	l.state.Broadcast()
	return nil
}
