package source

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// mainTimeout bounds the wait for the main channel, once QEMU has begun.
const mainTimeout = prologueTimeout

// Take adds a connection from QEMU, and owns it if it returns true. It declines
// one that belongs to another QEMU or another attempt.
func (m *Migration) Take(in intake.Channel) bool {
	m.state.Lock()
	defer m.state.Unlock()
	if m.closed || m.pid != 0 && in.PID != 0 && in.PID != m.pid || m.isLaterAttempt(in) {
		return false
	}
	c := &channel{Channel: in, migration: m, idle: make(chan struct{}, 1)}
	switch {
	case m.main == nil && in.Kind != stream.ChannelMultifd && !in.Silent:
		m.main = c
	case !m.expects(in):
		return false
	case m.placing != nil || m.counted && in.Kind == stream.ChannelMultifd:
		// Its pages would miss the sync points that have passed.
		m.fail(errors.New("a multifd channel connected late; give both QEMUs the same multifd-channels"))
		return false
	case len(m.others)+1 == rdmaproto.MaxChannels:
		m.fail(fmt.Errorf("QEMU opened more than %d connections", rdmaproto.MaxChannels))
		return false
	default:
		c.Keep() // under QEMU's TLS, only now is it known not to be the main one
		m.others = append(m.others, c)
	}
	if m.pid == 0 {
		m.pid = in.PID
	}
	m.state.Broadcast()
	return true
}

// isLaterAttempt says whether QEMU made a connection after it had left this
// migration. A short stream may be complete and closed before its multifd channels
// are accepted, and to decline one of those would lose its pages. QEMU closes them
// before the main one, which only a unix socket shows at once.
func (m *Migration) isLaterAttempt(in intake.Channel) bool {
	if m.main == nil || !m.main.HungUp() {
		return false
	}
	return in.Kind != stream.ChannelMultifd || in.Local && !in.HungUp()
}

// expects says whether a connection can be one beside the main channel.
func (m *Migration) expects(in intake.Channel) bool {
	switch in.Kind {
	case stream.ChannelMultifd:
		return true
	case stream.ChannelTLS:
		return m.main.Kind == stream.ChannelTLS
	case stream.ChannelUnknown: // postcopy's preempt channel
		s := m.progress.now()
		return s.mayPostcopy && !s.mute && m.placing == nil
	}
	return false
}

func (m *Migration) qemu() proc.PID {
	m.state.Lock()
	defer m.state.Unlock()
	return m.pid
}

func (m *Migration) channels() []*channel {
	m.state.Lock()
	defer m.state.Unlock()
	if m.main == nil {
		return m.others
	}
	return append([]*channel{m.main}, m.others...)
}

func (m *Migration) awaitPrologue(ctx context.Context) (*prologue, error) {
	waiting, cancel := context.WithTimeoutCause(ctx, mainTimeout, fmt.Errorf("the source QEMU's main channel said nothing for %v", mainTimeout))
	defer cancel()
	if err := m.state.Wait(waiting, func() bool { return m.main != nil }); err != nil {
		return nil, err
	}
	pro, err := m.main.readPrologue(ctx)
	if err != nil {
		return nil, err
	}
	m.progress.noteFacts(pro.parser.Facts())
	m.progress.update(func(s *standing) {
		s.mute = !pro.answered
		s.returnPath = s.returnPath || s.mute
		if m.main.Kind == stream.ChannelRecovery {
			s.returnPath, s.mayPostcopy, s.qemu.Postcopy = true, true, true
		}
	})
	return pro, nil
}

// openChannels connects the main channel and sends its prologue. The others follow
// as they come, in order, which is how some QEMUs tell them apart.
func (m *Migration) openChannels(ctx context.Context, pro *prologue, settings rdmaproto.Prepare) error {
	m.rings.share(max(len(m.channels())-1, multifdChannels(settings)), pro.blockList != nil, m.session.Status().Transport == session.RDMA)
	s := m.progress.now()
	err := m.session.Call(ctx, rdmaproto.Open{Mute: s.mute, Postcopy: s.mayPostcopy}, nil)
	if err == nil {
		err = m.main.connect(ctx, 0, m.rings.main)
	}
	if err != nil {
		return err
	}
	m.main.relayCopy(pro.before)
	if err := m.main.drain(ctx); err != nil {
		return err
	}
	m.group.Go(func() error {
		for index := 1; ; index++ {
			if err := m.state.Wait(ctx, func() bool { return len(m.others) >= index }); err != nil {
				return err
			}
			if err := m.session.Call(ctx, rdmaproto.Open{Channel: index}, nil); err != nil {
				return err
			}
			c, ringSize := m.channels()[index], m.rings.next()
			m.group.Go(func() error {
				if err := c.connect(ctx, index, ringSize); err != nil {
					return err
				}
				return m.explain(ctx, c.pump(ctx))
			})
		}
	})
	return nil
}

// interruptChannels unblocks all that use the channels when ctx ends. The function
// that it returns waits for that, and makes the channels usable again.
func (m *Migration) interruptChannels(ctx context.Context) (restore func()) {
	done := make(chan struct{})
	context.AfterFunc(ctx, func() {
		defer close(done)
		m.state.Update(func() { m.closed = true })
		for _, c := range m.channels() {
			c.interrupt()
		}
	})
	return func() {
		<-done
		m.progress.endReplies()
		for _, c := range m.channels() {
			_ = c.Conn.SetDeadline(time.Time{})
		}
	}
}

func (m *Migration) closeChannels() {
	m.state.Update(func() { m.closed = true })
	for _, c := range m.channels() {
		c.Close()
	}
}

// failChannels makes QEMU's migration fail on the main channel, and lets QEMU close
// the others. Package keeper says why.
func (m *Migration) failChannels() {
	const patience = 3 * time.Second // QEMU may be asleep to keep to its bandwidth, or short of CPU
	defer m.closeChannels()
	m.state.Update(func() { m.closed = true })
	if m.main == nil {
		return
	}
	m.main.Close()
	discard(m.others, patience)
}

// discard reads the channels until they end, for a limited time.
func discard(channels []*channel, limit time.Duration) {
	var readers sync.WaitGroup
	for _, c := range channels {
		_ = c.Conn.SetDeadline(time.Now().Add(limit))
		readers.Go(func() { _, _ = io.Copy(io.Discard, c.Conn) })
	}
	readers.Wait()
}

// freeRings must come after the lanes have ended.
func (m *Migration) freeRings() {
	for _, c := range m.channels() {
		if c.ring != nil {
			c.ring.close()
		}
	}
}
