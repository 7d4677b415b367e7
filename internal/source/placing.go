package source

import (
	"context"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// placing is what the peers have agreed on for a stream whose block list can be read.
type placing struct {
	parser   *stream.Parser
	pageSize int
	fence    rdmaproto.Fence
	starts   []uint64 // by block: the bytes of RAM before it
	direct   []bool   // by block; nil if none is
	lag      int      // see [outbox]
	multifd  int      // channels
	marks    []marks  // by block; nil unless postcopy may follow
	// dataEnd is set by the seal. By block, no data was placed at this offset or above.
	dataEnd []uint64
}

// startPlacing makes the channel follow the agreement.
func (c *channel) startPlacing() {
	p := &c.migration.placing
	c.direct, c.dataEnd, c.lag = p.direct, make([]uint64, len(p.direct)), min(p.lag, len(c.ring.mem)/2)
}

func (c *channel) isDirect(block int) bool { return c.direct != nil && c.direct[block] }

// place lifts a page out of the stream, whichever channel it has come on. r.Raw is the
// next thing in the ring.
func (c *channel) place(ctx context.Context, r stream.Record) error {
	p := &c.migration.placing
	if r.Kind != stream.Zero {
		c.dataEnd[r.Block] = max(c.dataEnd[r.Block], r.Offset+1)
	}
	if p.marks != nil {
		raise(&p.marks[r.Block].placed, r.Offset+uint64(p.pageSize))
	}
	c.addPage(r, p.pageSize)
	c.ring.consume(len(r.Raw))
	return c.step(ctx)
}

// sync is a multifd sync point. No channel waits for the peer there.
func (c *channel) sync(ctx context.Context) error {
	if !c.syncs() {
		return nil
	}
	if err := c.sendAll(ctx); err != nil {
		return err
	}
	isMain := c == c.migration.main
	lasts, err := c.gate.sync(ctx, isMain, c.stream.Last())
	if err != nil || !isMain || !c.syncs() {
		return err
	}
	c.pool.Barrier()
	// The destination QEMU must have each multifd channel's SYNC before the main one's marker.
	// QEMU 7.2 waits for those with its monitor blocked, and for ever if the migration fails.
	for _, last := range lasts {
		c.inStream().AddAwait(last)
	}
	return nil
}

// syncs says whether the channel's pages could cross with another's.
func (c *channel) syncs() bool { return c.direct != nil && c.migration.placing.multifd > 0 }
