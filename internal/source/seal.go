package source

import (
	"context"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// seal ends direct placement. Every channel stands still until its pages are submitted, and the
// peer answers once it has placed them all and revoked access. If meanwhile is set, it runs before the
// peer is asked, and is told whether the channels stand still, as they do for the first seal.
func (c *channel) seal(ctx context.Context, request rdmaproto.Seal, meanwhile func(ctx context.Context, still bool) error) error {
	m := c.migration
	return c.gate.seal(ctx, func(first bool) error {
		err := m.awaitSeal(ctx) // the peer takes requests in any order
		if err == nil && first {
			err = m.stopPlacing(ctx)
		}
		if err == nil && meanwhile != nil {
			err = meanwhile(ctx, first)
		}
		if err != nil {
			return err
		}
		request.Batches = c.pool.Submitted()
		if !m.mayOutrun(request) {
			return m.askForSeal(ctx, request, first)
		}
		m.state.Update(func() { m.sealing = true })
		m.spawn(func(ctx context.Context) error { return m.askForSeal(ctx, request, first) })
		c.inStream().AddCommit()
		return c.sendBytes(ctx)
	})
}

// mayOutrun says whether the main channel may go on without the answer to a seal, for the peer to
// hold it back. That spares the guest a round trip at the end of RAM. But unless both QEMUs wait
// for each other, a failure from then on would leave the outcome unknown.
func (m *Migration) mayOutrun(request rdmaproto.Seal) bool {
	endsRAM := request.Commit && !request.Postcopy && request.Relay == ""
	return endsRAM && m.session.Welcome.Held && m.placing.parser.Facts().ReturnPath
}

// stopPlacing submits every channel's last pages.
func (m *Migration) stopPlacing(ctx context.Context) error {
	for _, c := range m.placers() {
		if err := c.sendAll(ctx); err != nil {
			return err
		}
		c.direct = nil
		for block, end := range c.dataEnd {
			m.placing.dataEnd[block] = max(m.placing.dataEnd[block], end)
		}
	}
	return m.session.EndPlacing(ctx)
}

func (m *Migration) askForSeal(ctx context.Context, request rdmaproto.Seal, first bool) error {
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
	m.state.Update(func() { m.sealing = false })
	return nil
}

// awaitSeal returns once no seal is left unanswered.
func (m *Migration) awaitSeal(ctx context.Context) error {
	return m.state.Wait(ctx, func() bool { return !m.sealing })
}
