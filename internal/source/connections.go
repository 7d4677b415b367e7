package source

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// connections are QEMU's channels, and what decides whether one more belongs to them.
type connections struct {
	state   notify.Cond // guards the fields below, none of which is ever unset
	pid     proc.PID
	process *proc.Process // nil unless pid is a QEMU
	main    *channel
	others  []*channel

	mayPostcopy bool // the settings or the stream say so
	listed      bool // the main channel has been read up to the block list
	opened      bool // the destination QEMU has been given that
	counted     bool // the destination QEMU is set up for just these multifd channels
	agreed      bool // the peers have settled how each block is placed
	sealing     bool // a seal has been asked for, and the main channel has gone on
	closed      bool
}

// Take adds a connection from QEMU, and owns it if it returns true. It declines
// one that belongs to another QEMU or another attempt.
func (m *Migration) Take(in intake.Channel) bool {
	m.state.Lock()
	defer m.state.Unlock()
	if m.closed || m.pid != 0 && in.PID != 0 && in.PID != m.pid || m.isLaterAttempt(in) {
		return false
	}
	c := &channel{Channel: in, migration: m}
	switch {
	case m.main == nil && in.Kind != stream.ChannelMultifd && !in.Silent:
		m.main = c
		if in.Kind == stream.ChannelRecovery {
			m.loop.Note(handover.PostcopyEntered)
		}
	case !m.expects(in):
		return false
	case m.counted && in.Kind == stream.ChannelMultifd:
		// Its pages would miss the sync points that have passed.
		m.loop.Fail(errors.New("a multifd channel connected late; give both QEMUs the same multifd-channels"))
		return false
	case len(m.others)+1 == rdmaproto.MaxChannels:
		m.loop.Fail(fmt.Errorf("QEMU opened more than %d connections", rdmaproto.MaxChannels))
		return false
	default:
		c.Keep() // under QEMU's TLS, only now is it known not to be the main one
		m.others = append(m.others, c)
	}
	m.identify(in.PID)
	m.state.Broadcast()
	return true
}

// identify notes which process sends the guest. The caller holds state.
func (cs *connections) identify(pid proc.PID) {
	if cs.pid != 0 {
		return
	}
	if cs.pid = pid; pid.IsQEMU() { // the end of a relay in between says nothing of the guest
		cs.process = pid.Open()
	}
}

// isLaterAttempt says whether QEMU made a connection after it had left this
// migration. A short stream may be complete and closed before its multifd channels
// are accepted, and to decline one of those would lose its pages. QEMU closes them
// before the main one, which only a unix socket shows at once. Under libvirt, QEMU
// waits for the return path, so its stream never ends that early.
func (m *Migration) isLaterAttempt(in intake.Channel) bool {
	if m.main == nil || !m.main.HungUp() {
		return false
	}
	return in.Kind != stream.ChannelMultifd || (in.Local || m.Host.Control() == handover.Libvirt) && !in.HungUp()
}

// expects says whether a connection can be one beside the main channel.
func (m *Migration) expects(in intake.Channel) bool {
	switch {
	case in.Kind == stream.ChannelMultifd:
		return true
	case m.main == nil:
		return false
	case m.main.Kind == stream.ChannelTLS:
		return in.Kind == stream.ChannelTLS
	}
	// Postcopy's preempt channel has no magic, and may be silent for long. So may a multifd
	// channel of a busy QEMU, but that has sent its greeting before the block list.
	return in.Kind == stream.ChannelUnknown && m.mayPostcopy && (!in.Silent || m.listed && in.StillSilent())
}

// countChannels returns what QEMU has opened beside the main channel. It has connected
// each multifd channel before it sends the block list.
func (m *Migration) countChannels(ctx context.Context) (multifd int, preempt bool, err error) {
	if m.Port != nil {
		err = m.Port.Flush(ctx)
	}
	m.state.Lock()
	defer m.state.Unlock()
	m.counted = true
	for _, c := range m.others {
		if c.Kind == stream.ChannelMultifd {
			multifd++
		}
	}
	return multifd, multifd < len(m.others), err
}

func (cs *connections) qemu() proc.PID {
	cs.state.Lock()
	defer cs.state.Unlock()
	return cs.pid
}

func (cs *connections) channels() []*channel {
	cs.state.Lock()
	defer cs.state.Unlock()
	if cs.main == nil {
		return cs.others
	}
	return append([]*channel{cs.main}, cs.others...)
}

// placers returns the channels that may have pages to place, the main one first.
func (cs *connections) placers() []*channel {
	return slices.DeleteFunc(cs.channels(), (*channel).isPreempt)
}

// discard reads the channels until they end, for a limited time: QEMU may be asleep to
// keep to its bandwidth, or short of CPU.
func discard(channels []*channel) {
	var readers sync.WaitGroup
	for _, c := range channels {
		_ = c.Conn.SetDeadline(time.Now().Add(patience))
		readers.Go(func() { _, _ = io.Copy(io.Discard, c.Conn) })
	}
	readers.Wait()
}
