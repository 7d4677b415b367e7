package source

import (
	"cmp"
	"context"
	"io"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/stream"
)

// maxRead keeps a read small enough to be parsed and sent while it is in cache.
const maxRead = 1 << 20

// cachedBatch is still in the cache when the CPU sends it on.
const cachedBatch = 512 << 10

// channel is one connection from QEMU, and its way to the peer.
type channel struct {
	intake.Channel
	migration *Migration
	gate      *gate // the migration's, unless the channel can have no pages to place
	buffer    socketBuffer
	// unrestricted is why QEMU's buffer cannot be kept small, once that has been tried.
	unrestricted error
	// worked is how long the channel has spent between its reads since the last outlook. The last read ended at readAt.
	worked atomic.Int64
	readAt time.Time

	// The last page seen, and how often the stream has turned back.
	lastBlock  int
	lastOffset uint64
	passes     int
	pageCount  uint64
	discarding bool // postcopy's discards have begun

	// These belong to the channel's worker, or to a seal while that is idle at the gate.
	outbox
	direct  []bool   // by block; nil once all blocks are relayed
	dataEnd []uint64 // by block: the channel has placed no data at this offset or above
}

// connect gives the channel its ring and its lane.
func (c *channel) connect(ctx context.Context, index, ringSize int, route session.Route) (err error) {
	m, s := c.migration, c.migration.session
	c.outbox = outbox{pool: s.Pool, link: s.Link, tracker: m.Tracker, pass: &m.notices.pass, maxBatch: min(cachedBatch, ringSize/8)}
	if s.IsFenced() { // a batch that a NIC sends only costs the peer a wake-up
		c.maxBatch = min(flow.MaxBatch, ringSize/8)
	}
	if c.ring, err = newRing(ringSize); err != nil {
		return err
	}
	sink := replySink{c.Conn}
	if index == 0 {
		sink = replySink{&m.replies}
	}
	c.gate = &m.gate
	if c.isPreempt() { // no seal may hold it up
		route, c.gate = session.Urgent, new(gate)
	}
	c.stream, err = s.Connect(ctx, index, route, sink)
	return err
}

// isPreempt says whether this is postcopy's preempt channel, which alone has no magic.
func (c *channel) isPreempt() bool { return c.Kind == stream.ChannelUnknown }

// turnsBack notes a page, and says whether it begins another pass. Until one
// does, no page comes twice.
func (c *channel) turnsBack(block int, offset uint64) bool {
	back := c.passes == 0 || block < c.lastBlock || block == c.lastBlock && offset <= c.lastOffset
	c.lastBlock, c.lastOffset = block, offset
	c.pageCount++
	if back {
		c.passes++
		raise(c.pass, uint64(c.passes))
	}
	return back && c.passes > 1
}

// fill reads more into the ring, or returns io.EOF. Between two records, the
// channel is idle while it waits.
func (c *channel) fill(ctx context.Context, betweenRecords bool) error {
	if c.urgent {
		if err := c.sendBytes(ctx); err != nil {
			return err
		}
	}
	room, err := c.room(ctx)
	if err != nil {
		return err
	}
	size := readSize(c.link.Plan())
	if betweenRecords {
		c.gate.leave()
	}
	if !c.readAt.IsZero() {
		c.worked.Add(int64(time.Since(c.readAt)))
	}
	c.govern(ctx)
	size = min(size, c.limitRead())
	room = room[:min(len(room), size)]
	n, err := c.Read(room)
	c.readAt = time.Now()
	c.link.Read(n)
	c.fitBuffer(size, n < len(room))
	if betweenRecords {
		if err := c.gate.enter(ctx, atOnce); err != nil {
			return err
		}
	}
	c.ring.end += n
	return cmp.Or(context.Cause(ctx), err)
}

// readSize follows the link and not the ring. What is read ahead, or lies in QEMU's socket, waits like
// any batch. So that is little where the link is slow, or where many channels share it.
func readSize(plan flow.Plan) int {
	if plan.Batch >= cachedBatch {
		return maxRead
	}
	return plan.Batch
}

func (c *channel) interrupt() { _ = c.Conn.SetDeadline(time.Unix(1, 0)) }

// isEnd says whether QEMU has closed a channel.
func isEnd(err error) bool {
	return err == io.EOF //nolint:errorlint // a wrapped one is the link's, not QEMU's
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
	c.inStream().AddEOF()
	return c.sendBytes(ctx)
}
