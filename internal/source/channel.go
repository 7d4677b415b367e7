package source

import (
	"context"
	"errors"
	"io"
	"syscall"

	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// maxRead keeps a read small enough to be parsed and sent while it is in cache.
const maxRead = 1 << 20

// channel is one connection from QEMU, and its way to the peer.
type channel struct {
	intake.Channel
	migration *Migration
	lanes     session.Lanes
	pace      pacer // belongs to the channel's goroutine

	// idle holds a token while the channel's goroutine waits between two records.
	// Whoever has taken it owns the fields below.
	idle chan struct{}
	outbox
	strips []bool // by block; nil once all blocks are relayed

	// The last page seen, and how often the stream has turned back.
	lastBlock  int
	lastOffset uint64
	passes     int
}

func (c *channel) connect(ctx context.Context, index, ringSize int) (err error) {
	m := c.migration
	if c.ring, err = newRing(ringSize); err != nil {
		return err
	}
	if c.lanes, err = m.session.Connect(ctx, index, replies{c}); err != nil {
		return err
	}
	c.lane, c.tracker, c.pass = c.lanes.Bulk, m.Tracker, m.progress.pass
	if c.limit = min(maxBatch, ringSize/8); m.session.Status().Transport == session.RDMA {
		c.limit = min(maxRDMABatch, ringSize/8)
	}
	c.lanes.Rest.CarryPages(lane.Pages{Ring: c.ring.mem})
	c.lanes.Bulk.CarryPages(lane.Pages{Ring: c.ring.mem})
	return nil
}

// startPlacing follows the table that the peers have agreed on.
func (c *channel) startPlacing() {
	m := c.migration
	if p := m.placing; p != nil {
		c.strips, c.router, c.lag = p.direct, p.router, p.router.Lag()
		c.lane.CarryPages(lane.Pages{Router: p.router, Ring: c.ring.mem, Verify: m.session.Verify, Log: m.log})
	}
}

func (c *channel) isDirect(block int) bool { return c.strips != nil && c.strips[block] }

// turnsBack notes a page, and says whether it begins another pass. Until one
// does, no page comes twice.
func (c *channel) turnsBack(block int, offset uint64) bool {
	back := c.passes == 0 || block < c.lastBlock || block == c.lastBlock && offset <= c.lastOffset
	c.lastBlock, c.lastOffset = block, offset
	if back {
		c.passes++
		c.migration.progress.notePass(c.passes)
	}
	return back && c.passes > 1
}

func (c *channel) take(ctx context.Context) error {
	select {
	case <-c.idle:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (c *channel) give() { c.idle <- struct{}{} }

// idling runs wait, during which the channel may be switched to relaying. After an
// error the channel is no longer the caller's.
func (c *channel) idling(ctx context.Context, wait func() error) error {
	c.give()
	if err := wait(); err != nil {
		return err
	}
	return c.take(ctx)
}

// fill reads more into the ring, or returns io.EOF. Between two records, the
// channel is idle while it waits.
func (c *channel) fill(ctx context.Context, betweenRecords bool) (err error) {
	if c.urgent {
		if err := c.flush(ctx); err != nil {
			return err
		}
	}
	room, err := c.room(ctx)
	if err != nil {
		return err
	}
	if betweenRecords {
		c.give()
	}
	c.rest(ctx)
	room = room[:min(len(room), maxRead)]
	n, err := c.read(room)
	if c.pace.drained = n < len(room); betweenRecords {
		if err := c.take(ctx); err != nil {
			return err
		}
	}
	if c.ring.end += n; ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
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

// relayRest passes on all that QEMU sends, and shows it to watcher first.
func (c *channel) relayRest(ctx context.Context, watcher io.Writer) error {
	for {
		if data := c.ring.unread(); len(data) > 0 {
			_, _ = watcher.Write(data)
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
	c.open().AddEOF()
	return c.flush(ctx)
}

// replies is the sink for what the destination QEMU sends back on a channel.
type replies struct{ *channel }

func (r replies) Bytes(p []byte) error {
	if m := r.migration; r.channel == m.main {
		m.progress.passReply(r.Conn, p)
	} else {
		_, _ = r.Conn.Write(p) // if QEMU has gone, the reading side says so
	}
	return nil
}

func (r replies) EOF() error { return nil }

func (r replies) Pages(*rdmaproto.Frame, int) error {
	return errors.New("the destination proxy sent pages")
}
