package source

import (
	"context"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	// A batch that the CPU sends on should still be in its cache. One that a NIC sends
	// only costs the peer a wake-up, but the peer hears no heartbeat while it crosses.
	maxBatch, maxRDMABatch = 512 << 10, 1 << 20
	// A page of zeros has no payload, but the destination may have to read it.
	zeroDiscount = 8
)

// outbox gathers one channel's batches, and frees the ring as the peer
// acknowledges them.
type outbox struct {
	ring    *ring
	lane    *lane.Lane
	router  *placement.Router // nil until pages may be placed
	tracker *report.Tracker
	pass    func() int
	lag     int // bytes to keep unsent in the first pass
	limit   int // bytes in a batch

	batch                 *lane.Batch // the open one, or nil
	direct, zero, relayed int         // bytes in it
	urgent                bool        // something unsent is for the destination QEMU
	flights               []flight    // closed batches, the oldest first
	sent                  int         // how many of them the lane has
}

type flight struct {
	batch *lane.Batch
	seq   uint64
	end   uint64 // the ring's position behind its data
	held  []rdmaproto.Chunk
}

func (o *outbox) open() *lane.Batch {
	if o.batch == nil {
		o.batch = o.lane.NewBatch()
	}
	return o.batch
}

func (o *outbox) addPage(block int, offset uint64, page []byte) {
	o.open().AddPages(block, offset, page)
	o.direct += len(page)
}

func (o *outbox) addZero(block int, offset uint64, size int) {
	o.open().AddZero(block, offset, size)
	o.zero += size
}

func (o *outbox) addDelta(block int, offset uint64, delta []byte) {
	o.open().AddDelta(block, offset, delta)
	o.direct += len(delta)
}

// relay passes on bytes that lie in the ring, or that never change.
func (o *outbox) relay(data []byte) {
	o.open().AddBytes(data)
	o.relayed, o.urgent = o.relayed+len(data), true
}

// relayCopy passes on any other bytes.
func (o *outbox) relayCopy(data []byte) {
	o.open().AddCopy(data)
	o.relayed, o.urgent = o.relayed+len(data), true
}

// step is called between records, and sends what is worth sending.
func (o *outbox) step(ctx context.Context) error {
	if o.batch == nil || o.direct+o.relayed+o.zero/zeroDiscount < o.limit && !o.batch.Full() {
		return nil
	}
	if o.pass() > 1 {
		return o.send(ctx, 0)
	}
	return o.send(ctx, min(o.lag, len(o.ring.mem)/2))
}

func (o *outbox) flush(ctx context.Context) error {
	o.urgent = false
	return o.send(ctx, 0)
}

// send closes the open batch, and gives the lane all but the last lag bytes.
func (o *outbox) send(ctx context.Context, lag int) (err error) {
	const maxUnsent = 32
	o.closeBatch()
	for ; o.sent < len(o.flights); o.sent++ {
		f := &o.flights[o.sent]
		if o.ring.position()-f.end < uint64(lag) && len(o.flights)-o.sent < maxUnsent {
			break
		}
		if f.seq, err = o.lane.Send(ctx, f.batch); err != nil {
			return err
		}
	}
	o.reclaim()
	return nil
}

func (o *outbox) closeBatch() {
	if o.batch == nil {
		return
	}
	f := flight{batch: o.batch, end: o.ring.position()}
	if pass := o.pass(); o.router != nil {
		o.batch.EachPageRun(func(block int, offset, length uint64) {
			f.held = o.router.Expect(f.held, pass, block, offset, length)
		})
	}
	o.flights = append(o.flights, f)
	o.tracker.Direct.Add(uint64(o.direct))
	o.tracker.Zero.Add(uint64(o.zero))
	o.tracker.Relayed.Add(uint64(o.relayed))
	o.batch, o.direct, o.zero, o.relayed = nil, 0, 0, 0
}

func (o *outbox) reclaim() {
	done := 0
	for acked := o.lane.Acked(); done < o.sent && o.flights[done].seq <= acked; done++ {
		if o.ring.freed = o.flights[done].end; o.router != nil {
			o.router.Release(o.flights[done].held)
		}
	}
	o.flights, o.sent = slices.Delete(o.flights, 0, done), o.sent-done
	if len(o.flights) == 0 && o.batch == nil {
		o.ring.freed = o.ring.position()
	}
}

// drain returns once the peer has applied everything.
func (o *outbox) drain(ctx context.Context) error {
	err := o.flush(ctx)
	if err == nil {
		err = o.lane.Drain(ctx)
	}
	o.reclaim()
	return err
}

// room returns where to read to, once the peer has freed enough.
func (o *outbox) room(ctx context.Context) ([]byte, error) {
	for {
		o.reclaim()
		if room := o.ring.room(); room != nil {
			return room, nil
		}
		var err error
		if o.sent == 0 {
			err = o.flush(ctx)
		} else {
			err = o.lane.AwaitAck(ctx, o.flights[0].seq)
		}
		if err != nil {
			return nil, err
		}
	}
}
