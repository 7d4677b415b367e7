package source

import (
	"context"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	// maxFraming is how short bytes must be for a copy to be better than a hold on the ring.
	maxFraming = 64
	// maxLagging bounds the batches that wait for their chunks to be registered. QEMU takes those
	// for sent, and a size that the link has outgrown lasts until they have gone.
	maxLagging = 4
)

// outbox fills one channel's batches. Pages go to the pool, and all else keeps its order on the
// channel's own lane. A batch holds its part of the ring until the peer has acknowledged it.
type outbox struct {
	ring    *ring
	stream  *lane.Lane
	pool    *lane.Pool
	link    *lane.Link
	tracker *report.Tracker
	pass    *atomic.Uint64

	maxBatch int // bytes in a batch, where the link allows that many
	// lag is how many bytes of the first pass wait, so that a chunk shows as dense before its first page goes.
	lag int

	pages, bytes filling
	lagging      []*lane.Batch // of pages, the oldest first
	urgent       bool          // something unsent is for the destination QEMU
}

// filling is a batch that is being filled.
type filling struct {
	batch      *lane.Batch // nil if none is open
	size       int         // how many bytes the link wants in it
	data, zero int         // bytes in it
}

func (o *outbox) open(f *filling) *lane.Batch {
	if f.batch == nil {
		f.batch, f.size = lane.NewBatch(), min(o.maxBatch, o.link.Plan().Batch)
	}
	return f.batch
}

// openInRing is open for data that lies in the ring, at its position or behind.
func (o *outbox) openInRing(f *filling) *lane.Batch {
	b := o.open(f)
	if b.Ring == nil {
		b.Ring, b.Start = o.ring, o.ring.hold()
	}
	return b
}

func (o *outbox) isFull(f *filling) bool {
	return f.batch != nil && (f.data >= f.size || flow.Effort(f.data, f.zero) >= o.maxBatch || f.batch.Full())
}

// take closes a batch.
func (o *outbox) take(f *filling, counter *atomic.Uint64) *lane.Batch {
	b := f.batch
	b.Pass = int(o.pass.Load())
	counter.Add(uint64(f.data))
	o.tracker.Zero.Add(uint64(f.zero))
	*f = filling{}
	return b
}

func (o *outbox) addPage(r stream.Record, pageSize int) {
	switch b := o.openInRing(&o.pages); r.Kind {
	case stream.Zero:
		b.AddZero(r.Block, r.Offset, pageSize)
		o.pages.zero += pageSize
		return
	case stream.Delta:
		b.AddDelta(r.Block, r.Offset, r.Data)
	default:
		b.AddPages(r.Block, r.Offset, r.Data)
	}
	o.pages.data += len(r.Data)
}

// relay passes on bytes that lie in the ring, or that never change.
func (o *outbox) relay(data []byte) {
	if len(data) <= maxFraming && o.inStream().Ring == nil {
		o.relayCopy(data)
		return
	}
	o.openInRing(&o.bytes).AddBytes(data)
	o.bytes.data += len(data)
	o.urgent = true
}

// relayCopy passes on any other bytes.
func (o *outbox) relayCopy(data []byte) {
	o.inStream().AddCopy(data)
	o.bytes.data += len(data)
	o.urgent = true
}

// inStream returns the batch that takes the stream's next operation.
func (o *outbox) inStream() *lane.Batch { return o.open(&o.bytes) }

// step is called between records, and sends what is worth sending.
func (o *outbox) step(ctx context.Context) error {
	if o.isFull(&o.pages) {
		lag := o.lag
		if o.pass.Load() > 1 {
			lag = 0
		}
		if err := o.sendPages(ctx, lag); err != nil {
			return err
		}
	}
	if o.isFull(&o.bytes) {
		return o.sendBytes(ctx)
	}
	return nil
}

// sendPages closes the batch of pages, and submits all but the last lag bytes.
func (o *outbox) sendPages(ctx context.Context, lag int) (err error) {
	if o.pages.batch != nil {
		b := o.take(&o.pages, &o.tracker.Direct)
		o.pool.Expect(b)
		o.lagging = append(o.lagging, b)
	}
	for err == nil && len(o.lagging) > 0 && (o.ring.position()-o.lagging[0].Start >= uint64(lag) || len(o.lagging) > maxLagging) {
		err = o.submitOldest(ctx)
	}
	return err
}

func (o *outbox) submitOldest(ctx context.Context) error {
	b := o.lagging[0]
	o.lagging = o.lagging[:copy(o.lagging, o.lagging[1:])]
	return o.pool.Submit(ctx, b)
}

// sendBytes sends all that there is of the stream.
func (o *outbox) sendBytes(ctx context.Context) error {
	if o.urgent = false; o.bytes.batch == nil {
		return nil
	}
	return o.stream.Send(ctx, o.take(&o.bytes, &o.tracker.Relayed))
}

// sendAll leaves nothing in the outbox.
func (o *outbox) sendAll(ctx context.Context) error {
	if err := o.sendPages(ctx, 0); err != nil {
		return err
	}
	return o.sendBytes(ctx)
}

// room returns where to read to, once the peer has freed enough. What holds the ring is sent first.
func (o *outbox) room(ctx context.Context) (room []byte, err error) {
	for err == nil {
		room, oldest := o.ring.room()
		holds := func(b *lane.Batch) bool { return b != nil && b.Ring != nil && b.Start == oldest }
		switch {
		case room != nil:
			return room, nil
		case len(o.lagging) > 0 && holds(o.lagging[0]):
			err = o.submitOldest(ctx)
		case holds(o.pages.batch):
			err = o.sendPages(ctx, 0)
		case holds(o.bytes.batch):
			err = o.sendBytes(ctx)
		default:
			err = o.ring.awaitRelease(ctx, oldest)
		}
	}
	return nil, err
}
