package source

import (
	"context"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// placing is what the peers have agreed on for a stream whose block list can be read.
type placing struct {
	parser   *stream.Parser
	pageSize int
	fence    rdmaproto.Fence
	direct   []bool // by block; nil if none is
	router   *placement.Router
	multifd  int     // channels
	marks    []marks // by block; nil unless postcopy may follow
	// dataEnd is set by the seal. By block, no data was placed at this offset or above.
	dataEnd []uint64
}

// startPlacing makes the channel follow the agreement.
func (c *channel) startPlacing(ctx context.Context) error {
	m := c.migration
	p := &m.placing
	if p.direct == nil {
		return nil
	}
	c.direct, c.dataEnd, c.lag = p.direct, make([]uint64, len(p.direct)), min(p.router.Lag(), len(c.ring.mem)/2)
	pages := c.bytesOnly()
	pages.Router, pages.Verify, pages.ByRDMA = p.router, m.session.Verify, &m.Tracker.RDMA
	c.own.lane.CarryPages(pages)
	return c.stripe(ctx, pages)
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
		p.marks[r.Block].place(r.Offset + uint64(p.pageSize))
	}
	c.addPage(r, p.pageSize)
	c.ring.consume(len(r.Raw))
	return c.step(ctx)
}

// sync is a multifd sync point. No channel waits for the peer there: each only learns which
// batches its next pages must not overtake.
func (c *channel) sync(ctx context.Context) error {
	if !c.syncs() {
		return nil
	}
	marks, err := c.post(ctx)
	if err != nil {
		return err
	}
	isMain := c == c.migration.main
	if c.earlier, err = c.gate.sync(ctx, isMain, marks); err != nil || !isMain || !c.syncs() {
		return err
	}
	// The destination QEMU must have each multifd channel's SYNC before the main one's marker.
	// QEMU 7.2 waits for those with its monitor blocked, and for ever if the migration fails.
	c.follow(c.earlier)
	return nil
}

// follow makes the channel's next bytes reach QEMU only after the peer has applied all up to the marks.
func (c *channel) follow(marks []lane.Mark) {
	for _, mark := range marks {
		c.own.open().AddAwait(mark)
	}
}

// syncs says whether the channel's pages could cross with another's.
func (c *channel) syncs() bool { return c.direct != nil && c.migration.placing.multifd > 0 }

// seal ends direct placement: every channel stands still until the peer has placed all
// pages and revoked access. If meanwhile is set, it runs before the peer is asked, and is
// told whether the channels stand still, as they do for the first seal.
func (c *channel) seal(ctx context.Context, request rdmaproto.Seal, meanwhile func(ctx context.Context, still bool) error) error {
	m := c.migration
	return c.gate.seal(ctx, func(first bool) (err error) {
		if first {
			_, err = m.stopPlacing(ctx, true)
		} else if m.committing.Load() { // the request must not overtake that
			err = c.drain(ctx)
		}
		if err == nil && meanwhile != nil {
			err = meanwhile(ctx, first)
		}
		var sealed rdmaproto.Sealed
		if err == nil {
			err = m.session.Call(ctx, request, &sealed)
		}
		if err != nil {
			return err
		}
		if request.Relay != "" && (first || m.placing.parser == nil) {
			m.log.Info("all pages are relayed from here on", "reason", request.Relay)
			m.loop.Note(handover.PagesRelayed)
		}
		m.reportSealed(sealed)
		return nil
	})
}

// sealInStream is seal for the end of RAM, with the guest waiting. The request goes ahead of
// the main channel's next bytes, which the peer holds back until it has sealed.
func (c *channel) sealInStream(ctx context.Context) error {
	m := c.migration
	// Revoking breaks RDMA connections, with any acknowledgement that is still on them. And unless
	// both QEMUs wait for each other, a failure from here on may leave the outcome unknown.
	awaitPages := m.session.Links() > 0 || !m.session.Welcome.Held || !m.placing.parser.Facts().ReturnPath
	return c.gate.seal(ctx, func(first bool) (err error) {
		var marks []lane.Mark
		if first {
			marks, err = m.stopPlacing(ctx, awaitPages)
		} else {
			err = c.flush(ctx)
		}
		if err != nil {
			return err
		}
		c.follow(marks)
		m.committing.Store(true)
		c.own.open().AddCommit()
		return c.flush(ctx)
	})
}

// stopPlacing sends every channel's last pages, and returns marks behind them. With wait, the
// peer has applied them.
func (m *Migration) stopPlacing(ctx context.Context, wait bool) (all []lane.Mark, err error) {
	for _, c := range m.placers() {
		marks, err := c.post(ctx)
		if err != nil {
			return nil, err
		}
		all = append(all, marks...)
		c.direct = nil
		c.endPlacing(c.lanes.Rest)
		for block, end := range c.dataEnd {
			m.placing.dataEnd[block] = max(m.placing.dataEnd[block], end)
		}
	}
	if wait {
		err = awaitAll(ctx, all)
	}
	for _, mark := range all {
		mark.StageReplays()
	}
	if err == nil {
		m.session.RetireBulk()
	}
	return all, err
}

func (m *Migration) reportSealed(sealed rdmaproto.Sealed) {
	m.Tracker.SetBlocks(sealed.Blocks)
	m.Tracker.Update(func(r *report.Report) { r.PeakPinnedBytes = sealed.PeakPinned })
}
