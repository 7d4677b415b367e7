package source

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/stream"
)

// maxRead keeps a read small enough to be parsed and sent while it is in cache.
const maxRead = 1 << 20

// channel is one connection from QEMU, and its way to the peer.
type channel struct {
	intake.Channel
	migration *Migration
	lanes     session.Lanes
	gate      *gate // the migration's, unless the channel can have no pages to place
	pace      pacer
	buffer    socketBuffer
	// worked is how long the channel has spent between its reads, the last of which ended at readAt.
	worked atomic.Int64
	readAt time.Time

	// The last page seen, and how often the stream has turned back.
	lastBlock  int
	lastOffset uint64
	passes     int
	discarding bool // postcopy's discards have begun

	// These belong to the channel's worker, or to a seal while that is idle at the gate.
	outbox
	direct  []bool   // by block; nil once all blocks are relayed
	dataEnd []uint64 // by block: the channel has placed no data at this offset or above
}

func (c *channel) connect(ctx context.Context, index, ringSize int) (err error) {
	m := c.migration
	if c.ring, err = newRing(ringSize); err != nil {
		return err
	}
	sink := replySink{c.Conn}
	if index == 0 {
		sink = replySink{&m.replies}
	}
	connect := m.session.Connect
	c.gate = &m.gate
	if c.isPreempt() { // neither a seal nor the end of the bulk lanes may hold it up
		connect, c.gate = m.session.ConnectUrgent, new(gate)
	}
	if c.lanes, err = connect(ctx, index, sink); err != nil {
		return err
	}
	c.own.lane, c.tracker, c.pass = c.lanes.Bulk, m.Tracker, &m.notices.pass
	c.limit = min(maxBatch, ringSize/8)
	if m.session.Status().Transport == session.RDMA {
		c.limit = min(maxRDMABatch, ringSize/8)
	}
	c.lanes.Rest.CarryPages(c.bytesOnly())
	c.lanes.Bulk.CarryPages(c.bytesOnly())
	return nil
}

// bytesOnly is what the channel's lanes need until it places pages.
func (c *channel) bytesOnly() lane.Pages {
	m := c.migration
	return lane.Pages{Ring: c.ring.mem, Window: len(c.ring.mem), Road: min(m.rings.road, len(c.ring.mem)), AckEvery: c.ring.ackEvery(), Log: m.log}
}

// isPreempt says whether this is postcopy's preempt channel, which alone has no magic.
func (c *channel) isPreempt() bool { return c.Kind == stream.ChannelUnknown }

// turnsBack notes a page, and says whether it begins another pass. Until one
// does, no page comes twice.
func (c *channel) turnsBack(block int, offset uint64) bool {
	back := c.passes == 0 || block < c.lastBlock || block == c.lastBlock && offset <= c.lastOffset
	c.lastBlock, c.lastOffset = block, offset
	if back {
		c.passes++
		c.migration.notices.notePass(c.passes, c.tracker)
	}
	return back && c.passes > 1
}

// fill reads more into the ring, or returns io.EOF. Between two records, the
// channel is idle while it waits.
func (c *channel) fill(ctx context.Context, betweenRecords bool) error {
	if c.urgent {
		if err := c.flush(ctx); err != nil {
			return err
		}
	}
	room, err := c.room(ctx)
	if err != nil {
		return err
	}
	// What is read ahead waits for the link like any batch, so on a slow link little is.
	size := c.batchSize()
	if size == c.limit {
		size = maxRead
	}
	room = room[:min(len(room), size)]
	if betweenRecords {
		c.gate.leave()
	}
	if !c.readAt.IsZero() {
		c.worked.Add(int64(time.Since(c.readAt)))
	}
	c.pace.rest(ctx, c.gate)
	c.govern(ctx)
	n, err := c.read(room)
	c.readAt = time.Now()
	c.pace.drained = n < len(room)
	c.migration.governor.took(n)
	c.fitBuffer(size)
	if betweenRecords {
		if err := c.gate.enter(ctx, atOnce); err != nil {
			return err
		}
	}
	c.ring.end += n
	return cmp.Or(context.Cause(ctx), err)
}

func (c *channel) interrupt() { _ = c.Conn.SetDeadline(time.Unix(1, 0)) }

// isEnd says whether QEMU has closed a channel.
func isEnd(err error) bool {
	return err == io.EOF //nolint:errorlint // a wrapped one is the link's, not QEMU's
}

func (c *channel) read(p []byte) (int, error) {
	if len(c.Head) > 0 {
		n := copy(p, c.Head)
		c.Head = c.Head[n:]
		return n, nil
	}
	n, err := c.Conn.Read(p)
	if errors.Is(err, syscall.ECONNRESET) { // QEMU closed it with replies unread
		err = io.EOF
	}
	return n, err
}

// relayExactly passes on the next n bytes, which belong to one record.
func (c *channel) relayExactly(ctx context.Context, n int) error {
	for {
		data := c.ring.unread()
		data = data[:min(n, len(data))]
		c.relay(data)
		c.ring.consume(len(data))
		if n -= len(data); n == 0 {
			return nil
		}
		if err := c.fill(ctx, false); err != nil {
			return err
		}
	}
}

// relayRest passes on all that QEMU sends, and shows it to watch first if that is set.
func (c *channel) relayRest(ctx context.Context, watch func([]byte)) error {
	for {
		if data := c.ring.unread(); len(data) > 0 {
			if watch != nil {
				watch(data)
			}
			c.relay(data)
			c.ring.consume(len(data))
		}
		if err := c.fill(ctx, true); isEnd(err) {
			return c.end(ctx)
		} else if err != nil {
			return err
		}
	}
}

func (c *channel) end(ctx context.Context) error {
	c.own.open().AddEOF()
	return c.flush(ctx)
}
