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
	direct   []bool // by block; nil if none is
	router   *placement.Router
	// dataEnd is set by the seal. By block, no data was placed at this offset or above.
	dataEnd []uint64
}

// startPlacing makes the channel follow the agreement.
func (c *channel) startPlacing() {
	m := c.migration
	if p := m.placing; p.direct != nil {
		c.direct, c.dataEnd, c.lag = p.direct, make([]uint64, len(p.direct)), min(p.router.Lag(), len(c.ring.mem)/2)
		c.lane.CarryPages(lane.Pages{Router: p.router, Ring: c.ring.mem, Verify: m.session.Verify, ByRDMA: &m.Tracker.RDMA, Log: m.log})
	}
}

func (c *channel) isDirect(block int) bool { return c.direct != nil && c.direct[block] }

// place lifts a page out of the stream, whichever channel it has come on. r.Raw is the
// next thing in the ring.
func (c *channel) place(ctx context.Context, r stream.Record) error {
	if r.Kind != stream.Zero {
		c.dataEnd[r.Block] = max(c.dataEnd[r.Block], r.Offset+1)
	}
	c.addPage(r, c.migration.placing.pageSize)
	c.ring.consume(len(r.Raw))
	return c.step(ctx)
}

// sync is a multifd sync point.
func (c *channel) sync(ctx context.Context) error {
	if !c.syncs() {
		return nil
	}
	if err := c.drain(ctx); err != nil {
		return err
	}
	return c.migration.gate.sync(ctx, c == c.migration.main)
}

// syncs says whether the channel's pages could cross with another's. The channels are
// counted by the time that any places pages.
func (c *channel) syncs() bool { return c.direct != nil && len(c.migration.others) > 0 }

// seal ends direct placement: every channel stands still until the peer has placed all
// pages and revoked access.
func (m *Migration) seal(ctx context.Context, request rdmaproto.Seal) error {
	return m.gate.seal(ctx, func(first bool) error {
		if first {
			if err := m.stopPlacing(ctx); err != nil {
				return err
			}
		}
		var sealed rdmaproto.Sealed
		if err := m.session.Call(ctx, request, &sealed); err != nil {
			return err
		}
		if request.Relay != "" && (first || m.placing.parser == nil) {
			m.log.Info("all pages are relayed from here on", "reason", request.Relay)
			m.loop.Note(handover.PagesRelayed)
		}
		m.Tracker.SetBlocks(sealed.Blocks)
		m.Tracker.Update(func(r *report.Report) { r.PeakPinnedBytes = sealed.PeakPinned })
		return nil
	})
}

func (m *Migration) stopPlacing(ctx context.Context) error {
	for _, c := range m.channels() {
		if err := c.drain(ctx); err != nil {
			return err
		}
		c.lane, c.direct, c.lag = c.lanes.Rest, nil, 0
		for block, end := range c.dataEnd {
			m.placing.dataEnd[block] = max(m.placing.dataEnd[block], end)
		}
	}
	m.session.RetireBulk()
	return nil
}
