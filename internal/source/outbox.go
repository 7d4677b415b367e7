package source

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	// A batch that the CPU sends on should still be in its cache. One that a NIC sends
	// only costs the peer a wake-up, but the peer hears no heartbeat while it crosses.
	maxBatch, maxRDMABatch = 512 << 10, 1 << 20
	// A page of zeros has no payload, but the destination may have to read it.
	zeroDiscount = 8
	// maxFraming is how short bytes must be for a copy to be better than a hold on the ring.
	maxFraming = 64
)

// outbox fills one channel's batches. Its lanes keep them until the peer has acknowledged
// them, and say how much of the ring they still hold.
//
// The stream's bytes keep to the channel's own lane, and so stay in order. Pages go with
// them, or else over the stripes in any order. Within a pass no page comes twice, and a batch
// that may have a page of an earlier pass is held until the peer has applied that.
type outbox struct {
	ring    *ring
	tracker *report.Tracker
	pass    *atomic.Int64
	lag     int // bytes to keep unsent in the first pass
	limit   int // bytes in a batch, where the link allows that many
	// earlier are the batches of earlier passes that may be on their way, on any channel.
	earlier []lane.Mark

	own, striped parcel
	stripes      []*lane.Lane
	retired      []*lane.Lane // stripes that get no more, and may still hold some of the ring
	turn         int          // where the search for the next stripe begins
	urgent       bool         // something unsent is for the destination QEMU
}

// parcel is a lane and the batch that is being filled for it.
type parcel struct {
	lane                  *lane.Lane
	batch                 *lane.Batch // nil if none is open
	size                  int         // how many bytes the lane wants in it
	placed, zero, relayed int         // bytes in it
}

func (p *parcel) open() *lane.Batch {
	if p.batch == nil {
		p.batch, p.size = p.lane.NewBatch(), p.lane.BatchSize()
	}
	return p.batch
}

func (p *parcel) isFull(limit int) bool {
	data := p.placed + p.relayed
	return data >= p.size || data+p.zero/zeroDiscount >= limit || p.batch.Full()
}

// openInRing is open for data that lies in the ring, at its position or behind.
func (p *parcel) openInRing(r *ring) *lane.Batch {
	b := p.open()
	if !b.InRing {
		b.Start, b.InRing = r.position(), true
	}
	return b
}

// forPages returns the parcel that takes the next page. A new batch goes to the stripe
// that has the least to do, so a slow link gets fewer.
func (o *outbox) forPages() *parcel {
	if o.stripes == nil {
		return &o.own
	}
	if o.striped.batch == nil {
		o.turn++
		o.striped.lane = o.stripes[o.turn%len(o.stripes)]
		for i := range o.stripes {
			if l := o.stripes[(o.turn+i)%len(o.stripes)]; l.Queued() < o.striped.lane.Queued() {
				o.striped.lane = l
			}
		}
	}
	return &o.striped
}

func (o *outbox) addPage(r stream.Record, pageSize int) {
	p := o.forPages()
	switch r.Kind {
	case stream.Zero:
		p.open().AddZero(r.Block, r.Offset, pageSize)
		p.zero += pageSize
		return
	case stream.Delta:
		p.openInRing(o.ring).AddDelta(r.Block, r.Offset, r.Data)
	default:
		p.openInRing(o.ring).AddPages(r.Block, r.Offset, r.Data)
	}
	p.placed += len(r.Data)
}

// relay passes on bytes that lie in the ring, or that never change.
func (o *outbox) relay(data []byte) {
	if len(data) <= maxFraming && !o.own.open().InRing {
		o.relayCopy(data)
		return
	}
	o.own.openInRing(o.ring).AddBytes(data)
	o.own.relayed += len(data)
	o.urgent = true
}

// relayCopy passes on any other bytes.
func (o *outbox) relayCopy(data []byte) {
	o.own.open().AddCopy(data)
	o.own.relayed += len(data)
	o.urgent = true
}

// step is called between records, and sends what is worth sending.
func (o *outbox) step(ctx context.Context) error {
	for _, p := range []*parcel{&o.striped, &o.own} {
		if p.batch == nil || !p.isFull(o.limit) {
			continue
		}
		if o.pass.Load() <= 1 && (p == &o.striped || o.stripes == nil) {
			p.batch.Lag = o.lag
		}
		if err := o.send(ctx, p); err != nil {
			return err
		}
	}
	return nil
}

// flush sends all that there is for the channel's own lane.
func (o *outbox) flush(ctx context.Context) error {
	o.urgent = false
	if o.own.batch == nil {
		o.own.lane.Hurry()
	}
	return o.send(ctx, &o.own)
}

func (o *outbox) send(ctx context.Context, p *parcel) error {
	batch := p.batch
	if batch == nil {
		return nil
	}
	o.earlier = slices.DeleteFunc(o.earlier, lane.Mark.Passed)
	for _, mark := range o.earlier {
		if err := mark.AwaitOverlap(ctx, batch); err != nil {
			return err
		}
	}
	batch.End, batch.Pass = o.ring.position(), int(o.pass.Load())
	o.tracker.Direct.Add(uint64(p.placed))
	o.tracker.Zero.Add(uint64(p.zero))
	o.tracker.Relayed.Add(uint64(p.relayed))
	*p = parcel{lane: p.lane}
	return p.lane.Send(ctx, batch)
}

// post sends all that there is, and returns marks behind it.
func (o *outbox) post(ctx context.Context) (marks []lane.Mark, err error) {
	if err := o.send(ctx, &o.striped); err != nil {
		return nil, err
	}
	for _, l := range o.stripes {
		marks = append(marks, l.Mark())
	}
	if err := o.flush(ctx); err != nil {
		return nil, err
	}
	return append(marks, o.own.lane.Mark()), nil
}

// drain returns once the peer has applied everything, which takes one round trip.
func (o *outbox) drain(ctx context.Context) error {
	marks, err := o.post(ctx)
	if err != nil {
		return err
	}
	return awaitAll(ctx, marks)
}

func awaitAll(ctx context.Context, marks []lane.Mark) error {
	for _, mark := range marks {
		if err := mark.Await(ctx); err != nil {
			return err
		}
	}
	return nil
}

// endPlacing sends all that follows on one lane. If that is another, the present one must have drained.
func (o *outbox) endPlacing(rest *lane.Lane) {
	o.own.lane, o.lag = rest, 0
	o.retired, o.stripes = o.stripes, nil
}

// batchSize returns how many bytes the next batch of the channel's bulk is to have.
func (o *outbox) batchSize() int {
	if o.stripes != nil {
		return min(o.limit, o.stripes[o.turn%len(o.stripes)].BatchSize())
	}
	return min(o.limit, o.own.lane.BatchSize())
}

// room returns where to read to, once the peer has freed enough.
func (o *outbox) room(ctx context.Context) ([]byte, error) {
	for {
		held, queuedOn, unsent := o.oldest()
		o.ring.freed = max(o.ring.freed, held)
		if room := o.ring.room(); room != nil {
			return room, nil
		}
		var err error
		if unsent != nil {
			err = o.send(ctx, unsent)
		} else {
			err = queuedOn.AwaitOldest(ctx)
		}
		if err != nil {
			return nil, err
		}
	}
}

// oldest returns the lowest position of the ring that is still needed. If a batch needs it,
// that is either queued on a lane or unsent.
func (o *outbox) oldest() (position uint64, queuedOn *lane.Lane, unsent *parcel) {
	position = o.ring.position()
	look := func(l *lane.Lane) {
		if start, holds := l.Holds(); holds && start <= position {
			position, queuedOn = start, l
		}
	}
	look(o.own.lane)
	for _, l := range o.stripes {
		look(l)
	}
	for _, stripe := range o.retired {
		look(stripe)
	}
	for _, p := range []*parcel{&o.striped, &o.own} {
		if p.batch != nil && p.batch.InRing && p.batch.Start <= position {
			position, unsent = p.batch.Start, p
		}
	}
	return position, queuedOn, unsent
}
