package source

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// raise sets a value to at least that.
func raise(value *atomic.Uint64, least uint64) {
	for old := value.Load(); old < least && !value.CompareAndSwap(old, least); {
		old = value.Load()
	}
}

// leftOfFirstPass returns the least that QEMU has left to send while it walks through RAM in order, and otherwise 0.
func (m *Migration) leftOfFirstPass() uint64 {
	if m.notices.pass.Load() > 1 {
		return 0
	}
	reached := m.reached.Load() // it is 0 until the size is set
	return m.ramSize.Load() - reached
}

// steer tells the link what the migration asks of it now.
func (m *Migration) steer() {
	link, status, rings := m.session.Link, m.Host.Status(), m.rings.Load()
	goal := flow.Goal{
		Downtime: cmp.Or(status.Limits.Downtime, flow.DefaultDowntime),
		Left:     float64(m.leftOfFirstPass()),
		Paused:   status.Paused,
		Capped:   status.Limits.Bandwidth > 0,
		Senders:  rings.others,
		Memory:   max(rings.all, rings.others*rings.each),
	}
	if m.inPostcopy.Load() {
		goal.Phase = flow.Postcopy
	} else if m.loop.Is((*handover.Source).Decided) {
		goal.Phase = flow.Stopped
	}
	if goal.Phase != flow.Precopy { // QEMU lifts its own cap then too
		status.Limits.Bandwidth = 0
	}
	link.Cap.Set(status.Limits.Bandwidth)
	link.Steer(goal)
}

// govern waits until the channel may read. One that has had no pages never waits, since it
// may bring the news that the guest is stopped.
func (c *channel) govern(ctx context.Context) {
	const recheck = 10 * time.Millisecond
	m := c.migration
	if c.passes == 1 {
		raise(&m.reached, m.placing.starts[c.lastBlock]+c.lastOffset)
	}
	for {
		m.steer()
		wait := c.link.Read(0)
		if wait == 0 || c.passes == 0 || notify.Sleep(ctx, min(wait, recheck)) != nil || wait <= recheck {
			return
		}
	}
}
