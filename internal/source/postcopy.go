package source

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// marks is how far the destination QEMU knows one block's pages to be there.
//
// To recover a postcopy, it asks for each page that it has not loaded itself, and fails on
// one that exists. So placed pages are marked as received, a section at a time, while the
// guest still runs. To mark more does no harm: what QEMU has not sent, it discards.
type marks struct {
	placed atomic.Uint64 // the end of the highest page that any channel has placed
	marked uint64        // belongs to the main channel
}

func (p *placing) hasUnmarked() bool {
	for i := range p.marks {
		if p.marks[i].placed.Load() > p.marks[i].marked {
			return true
		}
	}
	return false
}

// mark adds the marks that are due. The destination QEMU must be inside a RAM section.
func (c *channel) mark() {
	p := &c.migration.placing
	if !p.hasUnmarked() {
		return
	}
	for block := range p.marks {
		k := &p.marks[block]
		if placed := k.placed.Load(); placed > k.marked {
			c.inStream().AddReceived(rdmaproto.Received{Block: uint16(block), Offset: k.marked, Length: placed - k.marked})
			k.marked = placed
		}
	}
	c.urgent = true
	if c.passes > 0 { // the next record may count on the block that the last one has named
		c.relayCopy(stream.AppendDelta(nil, p.parser.Blocks()[c.lastBlock].Name, 0, nil))
	}
}

// markRest is the last chance to mark, since postcopy or bytes that cannot be parsed come
// next. Only multifd pages can be unmarked by then, and QEMU has a sync point before postcopy.
// still says whether the other channels stand still.
func (c *channel) markRest(ctx context.Context, still bool) error {
	p := &c.migration.placing
	if !p.hasUnmarked() {
		return nil
	}
	facts := p.parser.Facts()
	if !facts.OpaqueBetweenSections || p.fence.Sync && !still {
		return fmt.Errorf("pages were placed that postcopy could not recover (%s); migrate without multifd, or without postcopy-ram", facts.Opaque)
	}
	c.relayCopy(watch.AppendPart(nil, p.fence.Section))
	c.mark()
	c.relayCopy(watch.AppendPartEnd(nil, p.fence.Section))
	if !p.fence.Sync {
		return nil
	}
	// That end of a section takes a SYNC from each multifd channel.
	for _, other := range c.migration.placers()[1:] {
		other.relayCopy(watch.SyncPacket(p.pageSize))
		if err := other.sendBytes(ctx); err != nil {
			return err
		}
	}
	return nil
}
