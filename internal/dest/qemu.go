package dest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/watch"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// causeTimeout is how long a failed write waits for a better explanation.
const causeTimeout = 3 * time.Second

func (m *Migration) open(ctx context.Context, request rdmaproto.Open) (any, error) {
	m.opening.Lock()
	defer m.opening.Unlock()
	next := len(m.channels) // only this method changes that
	switch {
	case request.Channel < next || request.Channel >= rdmaproto.MaxChannels || request.Channel > 0 && next == 0:
		return nil, handover.ErrOutOfTurn
	case next == 0:
		return nil, m.openMain(ctx, request)
	}
	for index := next; index <= request.Channel; index++ {
		if _, err := m.connect(ctx); err != nil {
			return nil, cmp.Or(proc.Shortage(err), fmt.Errorf("the destination QEMU does not take channel %d: %w; give both QEMUs the same multifd settings", index, err))
		}
		m.spawn(func(ctx context.Context) error {
			_, err := m.passReplies(ctx, index, nil)
			return err
		})
	}
	return nil, nil
}

func (m *Migration) openMain(ctx context.Context, request rdmaproto.Open) error {
	// A source that knows its QEMU's settings has listed them all.
	_, told := m.source.Capabilities["postcopy-ram"]
	setup := handover.Setup{Unreadable: request.ReturnPathUnreadable, MayPostcopy: request.Postcopy || request.ReturnPathUnreadable && !told}
	if err := m.loop.Send(handover.Event{Kind: handover.StreamOpened, Setup: setup}); err != nil {
		return err
	}
	conn, err := m.connect(ctx)
	if err != nil {
		return cmp.Or(proc.Shortage(err), fmt.Errorf("the destination QEMU is not waiting for a migration: %w; start it with -incoming", err))
	}
	if pid := proc.Peer(conn); m.traits.Control == handover.Bare && pid != 0 && pid != m.pid {
		m.process.Close()
		m.pid, m.process = pid, pid.Open()
		err = m.refuseSourceFiles()
	}
	m.spawn(func(ctx context.Context) error { return m.watchMain(ctx, request.ReturnPathUnreadable) })
	m.spawn(m.limitLoad)
	return err
}

// connect adds a channel. It waits out a full accept queue, which a unix socket reports as an error.
// It fails if halt has closed the channels already.
func (m *Migration) connect(ctx context.Context) (net.Conn, error) {
	conn, err := m.Host.Dial(ctx)
	for errors.Is(err, syscall.EAGAIN) && notify.Sleep(ctx, time.Millisecond) == nil {
		conn, err = m.Host.Dial(ctx)
	}
	if err != nil {
		return nil, err
	}
	m.state.Update(func() { m.channels = append(m.channels, &channel{Conn: conn}) })
	return conn, context.Cause(ctx)
}

func (m *Migration) channel(index int) *channel {
	m.state.Lock()
	defer m.state.Unlock()
	if index < len(m.channels) {
		return m.channels[index]
	}
	return nil
}

func (m *Migration) closeChannels() {
	m.state.Lock()
	defer m.state.Unlock()
	for _, c := range m.channels {
		_ = c.Close()
	}
}

// passReplies sends back what QEMU writes to a channel, until QEMU closes it. reset means
// that it has left some of the stream unread. If watch is set, it sees the bytes first,
// and may keep them back by failing.
func (m *Migration) passReplies(ctx context.Context, index int, watch func([]byte) error) (reset bool, err error) {
	conn, buffer := m.channel(index), make([]byte, 16<<10)
	for err == nil {
		var n int
		switch n, err = conn.Read(buffer); {
		case errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET):
			return !errors.Is(err, io.EOF), nil
		case err != nil:
			return false, fmt.Errorf("read channel %d of the destination QEMU: %w", index, err)
		case watch != nil:
			err = watch(buffer[:n])
		}
		if err == nil {
			err = m.session.Replies(index).Write(ctx, buffer[:n])
		}
	}
	return false, err
}

// sink takes what arrives on one channel's lane.
type sink struct {
	migration *Migration
	index     int
	// shut means that a write has failed, or a condition for the bytes that follow. QEMU never gets those.
	shut bool
}

// channel waits for one beside the main channel, whose first bytes may overtake the request to open it.
func (s *sink) channel() (*channel, error) {
	m := s.migration
	m.state.Lock()
	defer m.state.Unlock()
	if len(m.channels) == 0 {
		return nil, fmt.Errorf("the peer uses channel %d, which it has not opened", s.index)
	}
	if err := m.state.Await(m.work, func() bool { return s.index < len(m.channels) }); err != nil {
		return nil, err
	}
	return m.channels[s.index], nil
}

// Write gives QEMU bytes. If QEMU takes no more, its watcher will say why. It may
// also have all it needs, since the last bytes of a stream are optional.
func (s *sink) Write(p []byte) (int, error) {
	c, err := s.channel()
	if err != nil {
		return 0, err
	}
	if _, err := c.Write(p); err != nil {
		ctx, cancel := context.WithTimeout(s.migration.work, causeTimeout)
		defer cancel()
		if s.migration.loop.Await(ctx, (*handover.Destination).Loaded) != nil {
			return 0, fmt.Errorf("the destination QEMU has closed channel %d: %w; its log says why", s.index, err)
		}
	}
	return len(p), nil
}

// Count implements [lane.Counter].
func (s *sink) Count(bytes lane.Tally) error {
	s.migration.Tracker.Saved.Add(bytes.Saved)
	return nil
}

func (s *sink) Bytes(p []byte) error {
	if s.shut {
		return nil
	}
	m := s.migration
	c, err := s.channel()
	if err == nil {
		m.checkMachine(c, p)
		m.Tracker.Relayed.Add(uint64(len(p)))
		_, err = s.Write(p)
	}
	if err == nil {
		m.state.Update(func() { c.fed += len(p) })
	}
	s.require(err)
	return nil
}

// Await implements [lane.Director].
func (s *sink) Await(batch rdmaproto.Await) error {
	s.require(s.migration.session.AwaitApplied(s.migration.work, batch))
	return nil
}

// AwaitCommit implements [lane.Director].
func (s *sink) AwaitCommit() {
	m := s.migration
	s.require(cmp.Or(m.loop.Await(m.work, (*handover.Destination).Committed), context.Cause(m.work)))
}

// require shuts the sink at an error. That fails the migration but keeps the lane, whose end would hide the cause from the peer.
func (s *sink) require(err error) {
	s.shut = s.shut || err != nil
	s.migration.loop.Fail(err)
}

// MarkReceived implements [lane.Director].
func (s *sink) MarkReceived(r rdmaproto.Received) error {
	const perWrite = 64 << 10
	if s.shut {
		return nil
	}
	name, pageSize, err := s.migration.memory.locate(r)
	if err != nil || s.index != 0 {
		return cmp.Or(err, fmt.Errorf("the peer marks pages as received on channel %d", s.index))
	}
	records := stream.AppendDelta(nil, name, r.Offset, nil) // it names the block
	for at, end := r.Offset, r.Offset+r.Length; at < end && err == nil; records = records[:0] {
		for ; at < end && len(records) < perWrite; at += pageSize {
			records = watch.AppendMark(records, at)
		}
		_, err = s.Write(records)
	}
	s.require(err)
	return nil
}

func (s *sink) EOF() error {
	c, err := s.channel()
	if err != nil {
		return err
	}
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite() // QEMU may have closed it first
	}
	s.migration.state.Update(func() { c.ended = true })
	return nil
}
