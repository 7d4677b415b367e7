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
	pass   atomic.Int64

	mu sync.Mutex // guards the fields below
	// When the last two passes began, and how much had been sent by the last.
	passBegan [2]time.Time
	passBytes uint64
	dirtyRate uint64
	tail      watch.Tail
	// runState is the guest's before switchover, once that has been looked for. It is "" if it cannot be told.
	runState *string
}

// notePass also estimates the dirty rate: a pass sends what the guest wrote
// during the one before.
func (n *notices) notePass(pass int, tracker *report.Tracker) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if int64(pass) <= n.pass.Load() {
		return
	}
	n.pass.Store(int64(pass))
	sent := tracker.Direct.Load() + tracker.Relayed.Load()
	if took := n.passBegan[1].Sub(n.passBegan[0]); pass > 2 && took > 0 {
		n.dirtyRate = uint64(float64(sent-n.passBytes) / took.Seconds())
	}
	n.passBegan, n.passBytes = [2]time.Time{n.passBegan[1], time.Now()}, sent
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

// passes returns QEMU's own figures, or else the stream's. Those that come through libvirt lag behind.
func (m *Migration) passes() (pass int, dirtyRate uint64) {
	status := m.Host.Status()
	if status.Pass > 0 && m.Host.Control() == handover.QMP {
		return status.Pass, status.DirtyRate
	}
	m.notices.mu.Lock()
	defer m.notices.mu.Unlock()
	return max(status.Pass, int(m.notices.pass.Load())), cmp.Or(status.DirtyRate, m.notices.dirtyRate)
}

// announce keeps the peer, the session and the report up to date.
func (m *Migration) announce(ctx context.Context) error {
	m.Tracker.Follow(func(r *report.Report) { r.Pass, r.DirtyRate = m.passes() })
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
		notice.Pass, notice.DirtyRate = m.passes()
		m.lookAhead(&ahead)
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
