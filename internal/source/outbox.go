package source

import (
	"context"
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
)

// outbox fills one channel's batches. The lane keeps them until the peer has
// acknowledged them, and says how much of the ring that frees.
type outbox struct {
	ring    *ring
	lane    *lane.Lane
	tracker *report.Tracker
	pass    *atomic.Int64
	lag     int // bytes to keep unsent in the first pass
	limit   int // bytes in a batch

	batch                 *lane.Batch // the open one, or nil
	placed, zero, relayed int         // bytes in it
	urgent                bool        // something unsent is for the destination QEMU
}

func (o *outbox) open() *lane.Batch {
	if o.batch == nil {
		o.batch = o.lane.NewBatch()
	}
	return o.batch
}

func (o *outbox) addPage(r stream.Record, pageSize int) {
	switch r.Kind {
	case stream.Zero:
		o.open().AddZero(r.Block, r.Offset, pageSize)
		o.zero += pageSize
		return
	case stream.Delta:
		o.open().AddDelta(r.Block, r.Offset, r.Data)
	default:
		o.open().AddPages(r.Block, r.Offset, r.Data)
	}
	o.placed += len(r.Data)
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
	if o.batch == nil || o.placed+o.relayed+o.zero/zeroDiscount < o.limit && !o.batch.Full() {
		return nil
	}
	if o.pass.Load() <= 1 {
		o.batch.Lag = o.lag
	}
	return o.send(ctx)
}

// flush sends all that there is.
func (o *outbox) flush(ctx context.Context) error {
	o.urgent = false
	if o.batch == nil {
		o.lane.Hurry()
		return nil
	}
	return o.send(ctx)
}

func (o *outbox) send(ctx context.Context) error {
	batch := o.batch
	batch.End, batch.Pass = o.ring.position(), int(o.pass.Load())
	o.tracker.Direct.Add(uint64(o.placed))
	o.tracker.Zero.Add(uint64(o.zero))
	o.tracker.Relayed.Add(uint64(o.relayed))
	o.batch, o.placed, o.zero, o.relayed = nil, 0, 0, 0
	return o.lane.Send(ctx, batch)
}

// drain returns once the peer has applied everything.
func (o *outbox) drain(ctx context.Context) error {
	if err := o.flush(ctx); err != nil {
		return err
	}
	return o.lane.Drain(ctx)
}

// room returns where to read to, once the peer has freed enough.
func (o *outbox) room(ctx context.Context) ([]byte, error) {
	for {
		freed, idle := o.lane.Freed()
		if idle && o.batch == nil {
			freed = o.ring.position()
		}
		o.ring.freed = max(o.ring.freed, freed)
		if room := o.ring.room(); room != nil {
			return room, nil
		}
		var err error
		if idle {
			err = o.flush(ctx)
		} else {
			err = o.lane.AwaitOldest(ctx)
		}
		if err != nil {
			return nil, err
		}
	}
}
