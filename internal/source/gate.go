package source

import (
	"context"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// gate stops the channels together: at each multifd sync point, and for the seal.
//
// A channel's worker owns its outbox, except while it is idle, which is only between two
// records. A seal waits until all are idle, and keeps them so while it works on their
// outboxes. The zero value is a gate through which nothing is placed.
type gate struct {
	twins twins

	state   notify.Cond // guards the fields below
	members int         // the channels that place pages; 0 once they are sealed
	idle    int
	sealing bool
	arrived int // at the current sync point
	epoch   int // sync points passed
	// lasts has each of their streams' last batch.
	lasts []rdmaproto.Await
}

func (g *gate) open(members int) { g.state.Update(func() { g.members = members }) }

// leave makes the caller's channel idle.
func (g *gate) leave() {
	g.state.Lock()
	defer g.state.Unlock()
	if g.idle++; g.sealing {
		g.state.Broadcast()
	}
}

// enter ends leave, once ready is true and no seal has the channel.
func (g *gate) enter(ctx context.Context, ready func() bool) error {
	g.state.Lock()
	defer g.state.Unlock()
	err := g.state.Await(ctx, func() bool { return (!g.sealing || g.members == 0) && ready() })
	if err == nil {
		g.idle--
	}
	return err
}

func atOnce() bool { return true }

// sync waits at a sync point, with all of the channel queued. A page's next version may come on any
// channel, so none goes on before all have arrived. The main channel goes first, is given the last
// batch of each stream, and calls pass. The destination QEMU reads no other before it has the main one's marker.
func (g *gate) sync(ctx context.Context, main bool, last rdmaproto.Await) ([]rdmaproto.Await, error) {
	var epoch int
	g.state.Update(func() {
		epoch = g.epoch
		g.lasts = append(g.lasts, last)
		g.arrived++
		g.idle++
	})
	err := g.enter(ctx, func() bool { return g.epoch > epoch || g.members == 0 || main && g.arrived == g.members })
	g.state.Lock()
	defer g.state.Unlock()
	return g.lasts, err
}

// pass lets the multifd channels go on from a sync point.
func (g *gate) pass() {
	g.twins.forget()
	g.state.Update(func() {
		g.arrived, g.lasts = 0, nil
		g.epoch++
	})
}

// end waits for the seal on a multifd channel that QEMU has closed. Without a return
// path, QEMU may do so long before the main channel has been read to its end. It
// says whether the others have come to a sync point that this one lacks.
func (g *gate) end(ctx context.Context) (cut bool, err error) {
	g.leave()
	err = g.enter(ctx, func() bool {
		cut = g.members > 0
		return g.arrived > 0 || g.members == 0
	})
	return cut, err
}

// seal runs do, one seal at a time. For the first, all channels stand still and are do's
// to work on. After an error they stay so, since some may be sealed and others not.
func (g *gate) seal(ctx context.Context, do func(first bool) error) error {
	g.leave()
	g.state.Lock()
	err := g.state.Await(ctx, func() bool { return !g.sealing })
	if err == nil {
		g.sealing = true
		err = g.state.Await(ctx, func() bool { return g.members == 0 || g.idle == g.members })
	}
	first := g.members > 0
	g.state.Unlock()
	if err == nil {
		err = do(first)
	}
	if err == nil {
		g.state.Update(func() { g.sealing, g.members = false, 0 })
	}
	return err
}
