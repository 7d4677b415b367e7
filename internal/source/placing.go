package source

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// placing is the state of direct placement, for a migration that has any.
type placing struct {
	parser   *stream.Parser
	pageSize int
	router   *placement.Router
	direct   []bool
	dataEnd  []atomic.Uint64 // by block: no data was placed at this offset or above
	channels []*channel

	barrier notify.Cond // guards the fields below
	arrived int
	epoch   int
	ended   bool
}

func (p *placing) noteData(block int, offset uint64) {
	for end := &p.dataEnd[block]; ; {
		if old := end.Load(); old > offset || end.CompareAndSwap(old, offset+1) {
			return
		}
	}
}

func (p *placing) mayHaveData(block int, offset uint64) bool { return offset < p.dataEnd[block].Load() }

// agree hands the block list to the peer, and learns how each block is placed.
func (m *Migration) agree(ctx context.Context, pro *prologue, settings rdmaproto.Prepare) error {
	facts := pro.parser.Facts()
	request := rdmaproto.Blocks{PageSize: facts.PageSize, Record: pro.blockList, Relay: whyRelay(facts, settings)}
	for _, b := range pro.parser.Blocks() {
		request.Blocks = append(request.Blocks, rdmaproto.Block{Name: b.Name, Size: b.Size})
	}
	var table rdmaproto.Table
	if err := m.session.Call(ctx, request, &table); err != nil {
		return err
	}
	if !slices.EqualFunc(table.Blocks, request.Blocks, func(a, b rdmaproto.Block) bool { return a.Name == b.Name && a.Size == b.Size }) {
		return errors.New("the peer's block table does not match the block list")
	}
	m.Tracker.SetBlocks(table.Blocks)
	report.LogPlacements(m.log, table.Blocks)

	p := &placing{parser: pro.parser, pageSize: facts.PageSize, dataEnd: make([]atomic.Uint64, len(table.Blocks))}
	for _, b := range table.Blocks {
		p.direct = append(p.direct, request.Relay == "" && slices.Contains([]rdmaproto.Placement{rdmaproto.Pinned, rdmaproto.ODP, rdmaproto.Staged}, b.Placement))
	}
	if !slices.Contains(p.direct, true) {
		return nil
	}
	var err error
	if p.router, err = placement.NewRouter(table); err != nil {
		return err
	}
	m.Tracker.Follow(func(r *report.Report) {
		r.BytesRDMA, r.RegistrationWaitMS = p.router.Written.Load(), time.Duration(p.router.Waited.Load()).Milliseconds()
	})
	// The probe has been loaded, so the destination has all the channels it expects.
	m.state.Update(func() { m.placing, p.channels = p, append([]*channel{m.main}, m.others...) })
	m.group.Go(func() error { return p.router.Serve(ctx, m.session.Call) })
	return nil
}

// whyRelay returns what is known up front to rule out direct placement.
func whyRelay(facts stream.Facts, settings rdmaproto.Prepare) string {
	compression, _ := settings.Parameters["multifd-compression"].(string)
	switch {
	case facts.IgnoreShared:
		return "x-ignore-shared is on"
	case facts.PageSize > ram.MaxPageSize:
		return fmt.Sprintf("the guest's pages have %d bytes", facts.PageSize)
	case settings.Capabilities["multifd"] && compression != "" && compression != "none":
		return "multifd compression is enabled"
	case settings.Capabilities["compress"]:
		return "pages are compressed"
	case settings.Capabilities["x-colo"]:
		return "COLO keeps a copy of each page that it loads"
	}
	return ""
}

func (p *placing) needsNoSync(c *channel) bool { return c.strips == nil || len(p.channels) == 1 }

// sync is a multifd sync point. A page's next version may come on any channel, so
// none goes on before the peer has applied all that came up to here on each.
// The others then stay until the main channel has sent its marker, or until the seal:
// the destination QEMU does not read them before that, so they could not be drained.
func (c *channel) sync(ctx context.Context) error {
	p := c.migration.placing
	if p.needsNoSync(c) {
		return nil
	}
	if err := c.drain(ctx); err != nil {
		return err
	}
	return c.idling(ctx, func() error {
		p.barrier.Lock()
		defer p.barrier.Unlock()
		epoch := p.epoch
		p.arrived++
		p.barrier.Broadcast()
		return p.barrier.Await(ctx, func() bool {
			return p.epoch > epoch || p.ended || c == c.migration.main && p.arrived == len(p.channels)
		})
	})
}

// endAfterSeal ends a multifd channel that QEMU has closed. Without a return path,
// QEMU may do so long before the main channel has been read to its end.
func (c *channel) endAfterSeal(ctx context.Context) error {
	p := c.migration.placing
	if err := c.idling(ctx, func() error {
		p.barrier.Lock()
		defer p.barrier.Unlock()
		if err := p.barrier.Await(ctx, func() bool { return p.ended || p.arrived > 0 }); err != nil || p.ended {
			return err
		}
		return errCut // the others have a sync point that this one lacks
	}); err != nil {
		return err
	}
	return c.end(ctx)
}

// seal ends direct placement: every channel stands still until the peer has placed
// all pages and revoked access. If pages are yet to come, relay says why. With
// commit, what follows may complete the guest at the destination.
func (m *Migration) seal(ctx context.Context, relay string, commit bool) error {
	select {
	case m.sealing <- struct{}{}:
		defer func() { <-m.sealing }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	p := m.placing
	if p != nil && !m.sealed {
		for _, c := range p.channels {
			if err := c.take(ctx); err != nil {
				return err
			}
			defer c.give()
			if err := c.drain(ctx); err != nil {
				return err
			}
			c.lane, c.strips = c.lanes.Rest, nil
		}
		m.session.RetireBulk()
		p.barrier.Update(func() { p.ended = true })
	}
	var sealed rdmaproto.Sealed
	if err := m.session.Call(ctx, rdmaproto.Seal{Relay: relay, Commit: commit}, &sealed); err != nil {
		return err
	}
	if relay != "" && !m.sealed {
		m.log.Info("all pages are relayed from here on", "reason", relay)
	}
	m.sealed = true
	m.progress.noteSeal(commit, relay)
	m.Tracker.SetBlocks(sealed.Blocks)
	m.Tracker.Update(func(r *report.Report) { r.PeakPinnedBytes = sealed.PeakPinned })
	return nil
}
