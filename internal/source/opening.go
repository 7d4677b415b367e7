package source

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// openChannels gives each channel its way to the destination QEMU, and sends the main one's prologue.
// A lane takes three round trips to connect, so all do that at once, the pool's too.
func (m *Migration) openChannels(ctx context.Context, pro *prologue, settings qmp.Settings) error {
	others := len(m.channels()) - 1
	if n, _ := settings.Parameters["multifd-channels"].(float64); settings.Capabilities["multifd"] {
		others = max(others, int(n))
	}
	if m.main.Kind == stream.ChannelTLS { // what QEMU has encrypted does not shrink
		m.session.Link.Compress(lane.Off)
	}
	rings, route := newRings(m.session, others, pro.blockList != nil), session.WithPages
	m.rings.Store(rings)
	group, opening := errgroup.WithContext(ctx)
	if pro.blockList != nil && m.whyRelay(pro.parser.Facts(), settings) == "" {
		route = session.BesidePool
		group.Go(func() error { return m.session.GrowPool(opening, m.session.PoolSize(others)) })
	}
	group.Go(func() error { return m.openMain(opening, pro, rings.main, route) })
	m.spawn(func(ctx context.Context) error { return m.carryOthers(ctx, rings, route) })
	return group.Wait()
}

// openMain returns once the destination QEMU has been given the prologue. Only then
// do the others follow, in order, which is how some QEMUs tell them apart.
func (m *Migration) openMain(ctx context.Context, pro *prologue, ringSize int, route session.Route) error {
	group, opening := errgroup.WithContext(ctx)
	group.Go(func() error { return m.main.connect(opening, 0, ringSize, route) })
	group.Go(func() error {
		return m.session.Call(opening, rdmaproto.Open{ReturnPathUnreadable: !pro.answered, Postcopy: m.mayPostcopy}, nil)
	})
	if err := group.Wait(); err != nil {
		return err
	}
	m.main.relayCopy(pro.before)
	if err := m.main.sendBytes(ctx); err != nil {
		return err
	}
	if err := m.main.stream.Drain(ctx); err != nil {
		return err
	}
	m.state.Update(func() { m.opened = true })
	m.spawn(m.openOthers)
	return nil
}

// openOthers has the peer connect to its QEMU for each further channel. One request covers all that have come.
// No channel waits for the answer, since QEMU may accept the next only once it has had the last one's greeting.
func (m *Migration) openOthers(ctx context.Context) error {
	for opened := 0; ; {
		if err := m.state.Wait(ctx, func() bool { return len(m.others) > opened }); err != nil {
			return err
		}
		opened = len(m.channels()) - 1
		if err := m.session.Call(ctx, rdmaproto.Open{Channel: opened}, nil); err != nil {
			return err
		}
	}
}

// carryOthers starts the worker of each further channel, as that comes.
func (m *Migration) carryOthers(ctx context.Context, rings *rings, route session.Route) error {
	for index := 1; ; index++ {
		if err := m.state.Wait(ctx, func() bool { return len(m.others) >= index }); err != nil {
			return err
		}
		c, ringSize := m.channels()[index], rings.of(index)
		m.spawn(func(ctx context.Context) error {
			if err := c.connect(ctx, index, ringSize, route); err != nil {
				return err
			}
			if err := m.state.Wait(ctx, func() bool { return m.opened }); err != nil {
				return err
			}
			if c.Kind == stream.ChannelMultifd {
				return c.pumpMultifd(ctx)
			}
			return c.relayRest(ctx, nil)
		})
	}
}
