package dest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	dialTimeout = 10 * time.Second
	// causeTimeout is how long a failed write waits for a better explanation.
	causeTimeout = 3 * time.Second
)

func (m *Migration) open(ctx context.Context, request rdmaproto.Open) (any, error) {
	m.opening.Lock()
	defer m.opening.Unlock()
	index := request.Channel
	if m.source == nil || index < 0 || index >= rdmaproto.MaxChannels || m.conn(index) != nil || index > 0 && m.conn(index-1) == nil {
		return nil, errOutOfTurn(request)
	}
	conn, err := m.dial(ctx)
	if err != nil && index == 0 {
		return nil, fmt.Errorf("the destination QEMU is not waiting for a migration: %w; start it with -incoming", err)
	} else if err != nil {
		return nil, fmt.Errorf("the destination QEMU does not take channel %d: %w; give both QEMUs the same multifd settings", index, err)
	}
	m.state.Update(func() { m.conns = append(m.conns, conn) })
	if ctx.Err() != nil { // too late for interruptConns
		return nil, context.Cause(ctx)
	}
	if index > 0 {
		m.group.Go(func() error { return m.passReplies(ctx, index, conn, nil) })
		return nil, nil
	}
	m.state.Update(func() { m.mute, m.mayPostcopy = request.Mute, request.Postcopy })
	m.group.Go(func() error { return m.watchMain(ctx, conn, request.Mute) })
	if m.Target.Incoming != nil {
		return nil, nil
	}
	if pid := proc.Peer(conn); pid != 0 && pid != m.pid {
		m.pid = pid
		return nil, m.refuseSourceFiles()
	}
	return nil, nil
}

// dial waits out a full accept queue, which a unix socket reports as an error.
func (m *Migration) dial(ctx context.Context) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	for {
		conn, err := m.Target.Dial(ctx)
		if !errors.Is(err, syscall.EAGAIN) || notify.Sleep(ctx, time.Millisecond) != nil {
			return conn, err
		}
	}
}

func (m *Migration) conn(index int) net.Conn {
	m.state.Lock()
	defer m.state.Unlock()
	if index < len(m.conns) {
		return m.conns[index]
	}
	return nil
}

func (m *Migration) eachConn(do func(net.Conn) error) {
	m.state.Lock()
	defer m.state.Unlock()
	for _, conn := range m.conns {
		_ = do(conn)
	}
}

func (m *Migration) closeConns() { m.eachConn(net.Conn.Close) }

func (m *Migration) interruptConns() {
	m.eachConn(func(conn net.Conn) error { return conn.SetDeadline(time.Unix(1, 0)) })
}

// passReplies sends back what QEMU writes to a channel, until QEMU closes it. If
// watch is set, it sees the bytes first, and may keep them back by failing.
func (m *Migration) passReplies(ctx context.Context, index int, conn net.Conn, watch func([]byte) error) error {
	buffer := make([]byte, 16<<10)
	for {
		n, err := conn.Read(buffer)
		if err != nil {
			return context.Cause(ctx)
		}
		if watch != nil {
			err = watch(buffer[:n])
		}
		if err == nil {
			err = m.session.Replies(index).Write(ctx, buffer[:n])
		}
		if err != nil {
			return err
		}
	}
}

// sink takes what arrives on one channel's lanes.
type sink struct {
	migration *Migration
	channel   int
}

func (s *sink) conn() (net.Conn, error) {
	if conn := s.migration.conn(s.channel); conn != nil {
		return conn, nil
	}
	return nil, fmt.Errorf("the peer uses channel %d, which it has not opened", s.channel)
}

// Write gives QEMU bytes. If QEMU takes no more, its watcher will say why. It may
// also have all it needs, since the last bytes of a stream are optional.
func (s *sink) Write(p []byte) (int, error) {
	conn, err := s.conn()
	if err != nil {
		return 0, err
	}
	if _, err := conn.Write(p); err != nil {
		m := s.migration
		ctx, cancel := context.WithTimeout(m.fault, causeTimeout)
		defer cancel()
		if m.state.Wait(ctx, func() bool { return m.loaded }) != nil {
			return 0, fmt.Errorf("the destination QEMU has closed channel %d: %w; its log says why", s.channel, err)
		}
	}
	return len(p), nil
}

func (s *sink) Bytes(p []byte) error {
	if s.channel == 0 {
		s.migration.begun.Do(func() { s.migration.checkMachine(p) })
	}
	s.migration.Tracker.Relayed.Add(uint64(len(p)))
	if _, err := s.Write(p); err != nil {
		s.migration.fail(err) // and not the lane, which has the failure to carry
	}
	return nil
}

func (s *sink) EOF() error {
	conn, err := s.conn()
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite() // QEMU may have closed it first
	}
	return err
}

func (s *sink) Pages(frame *rdmaproto.Frame, domain int) error {
	return s.migration.memory.apply(frame, domain)
}
