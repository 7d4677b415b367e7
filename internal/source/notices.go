package source

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const noticeInterval = 100 * time.Millisecond

// notices is what the peer and the report are told of the migration's progress.
type notices struct {
	urgent chan struct{} // gets one token, when postcopy is entered
	pass   atomic.Uint64

	mu   sync.Mutex // guards the fields below
	tail watch.Tail
	// runState is the guest's before switchover, once that has been looked for. It is "" if it cannot be told.
	runState *string
}

// noteTail takes the next bytes behind the commit point. Only the main channel's worker
// calls it, and so only others need the lock to read the tail.
func (n *notices) noteTail(data []byte) {
	n.mu.Lock()
	defer n.mu.Unlock()
	_, _ = n.tail.Write(data)
}

// readRunState looks, once, at the devices that QEMU has just sent.
func (m *Migration) readRunState() {
	n := &m.notices
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.runState != nil || !m.session.Welcome.Managed {
		return
	}
	n.runState = new(n.tail.RunState())
	if *n.runState == "" && m.Host.Control() != handover.QMP {
		m.log.Warn("the guest will be left paused, since the stream does not show whether it was running; cont it at the destination, or use send --qmp")
	}
}

// staysPaused says whether the guest is not to run at the destination. QMP may miss a
// stop just before switchover, which the stream then shows.
func (m *Migration) staysPaused() bool {
	n := &m.notices
	n.mu.Lock()
	defer n.mu.Unlock()
	if paused := m.Host.Status().Paused; paused || n.runState == nil || *n.runState == "" && m.Host.Control() == handover.QMP {
		return paused
	}
	return *n.runState != "running" && *n.runState != "suspended"
}

// pass returns QEMU's own count, or else the stream's. One that comes through libvirt lags behind.
func (m *Migration) pass() int {
	pass := m.Host.Status().Pass
	if pass > 0 && m.Host.Control() == handover.QMP {
		return pass
	}
	return max(pass, int(m.notices.pass.Load()))
}

// announce keeps the peer, the session and the report up to date.
func (m *Migration) announce(ctx context.Context) error {
	m.Tracker.Follow(func(r *report.Report) { r.Pass, r.DirtyRate = m.pass(), cmp.Or(m.Host.Status().DirtyRate, r.DirtyRate) })
	var sent rdmaproto.Progress
	var ahead outlook
	for {
		now := time.Now()
		select {
		case <-m.notices.urgent:
		case <-time.After(now.Truncate(noticeInterval).Add(noticeInterval).Sub(now)): // in step with other periodic work
		case <-ctx.Done():
			return nil
		}
		m.steer()
		notice := rdmaproto.Progress{Postcopy: m.loop.Is((*handover.Source).PostcopyEntered), Switchover: m.limitWait(ctx)}
		m.lookAhead(&ahead)
		notice.Pass, notice.DirtyRate = m.pass(), ahead.forecast.DirtyRate()
		m.Tracker.Update(func(r *report.Report) { r.DirtyRate = notice.DirtyRate })
		notice.Paused, notice.Outlook = m.staysPaused(), ahead.latest
		// While the link is down, notices must not pile up and block this loop.
		due := notice != sent && m.session.Idle() || notice.Postcopy != sent.Postcopy
		if due && m.session.Notify(ctx, notice) == nil {
			sent = notice
		}
	}
}

// limitWait shortens the time that a broken link gets, where waiting harms the guest. It
// says whether the guest is stopped for a switchover from which the source can take it back.
func (m *Migration) limitWait(ctx context.Context) (switchover bool) {
	m.state.Lock()
	mayPostcopy, qemu := m.mayPostcopy, m.process
	m.state.Unlock()
	broken := m.session.Broken()
	stopped := m.loop.Is((*handover.Source).Stopped) || broken && m.Host.Stopped(ctx)
	switch {
	case m.loop.Is((*handover.Source).NeedsTheLink):
		m.session.LimitWait(0, "")
	case stopped: // with postcopy on, to give up may strand the guest
		m.session.LimitWait(30*time.Second, "the guest is stopped")
		switchover = !mayPostcopy
	case m.Host.Status().Throttling:
		m.session.LimitWait(patience, "auto-converge blocks the source QEMU during a longer stall")
	case broken && qemu.Blocked() > time.Second:
		m.session.LimitWait(patience, "the stall has blocked the source QEMU, as it does with auto-converge")
	default:
		m.session.LimitWait(0, "")
	}
	m.session.SetSwitchover(switchover)
	return switchover
}
