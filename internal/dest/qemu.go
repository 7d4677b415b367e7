package dest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/proc"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	dialTimeout = 10 * time.Second
	// causeTimeout is how long a failed write waits for a better explanation.
	causeTimeout = 3 * time.Second
	// exitTime is how long a QEMU that has failed may take to exit.
	exitTime = 500 * time.Millisecond
	// completionTimeout is how long the source may take to complete after the destination.
	completionTimeout = 10 * time.Second
	// maxHandshake is more than QEMU's TLS handshake takes, and less than any guest.
	maxHandshake = 16 << 10
)

// loadFailed means that QEMU has given up, and so has not run the guest.
type loadFailed struct{ error }

func (m *Migration) loadFailure(cause error) error {
	m.state.Lock()
	defer m.state.Unlock()
	if m.hint != "" {
		return loadFailed{fmt.Errorf("the destination QEMU: %w: %s", cause, m.hint)}
	}
	return loadFailed{fmt.Errorf("the destination QEMU: %w; its log says more", cause)}
}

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
	if m.Target.Incoming == nil {
		if pid := proc.Peer(conn); pid != 0 {
			m.pid = pid
		}
	}
	return nil, m.refuseSourceFiles()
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

// watchMain passes the return path back, and learns from it how QEMU has fared.
func (m *Migration) watchMain(ctx context.Context, conn net.Conn, mute bool) error {
	var replies stream.ReturnPath
	managed := m.Target.Incoming != nil
	err := m.passReplies(ctx, 0, conn, func(data []byte) error {
		if mute {
			return nil
		}
		_, _ = replies.Write(data)
		reported, loaded := replies.Result()
		if loaded {
			return m.noteLoaded(!managed)
		} else if reported {
			return m.afterQMP(ctx, errors.New("it could not load the guest"))
		}
		return nil
	})
	_, loaded := replies.Result()
	switch {
	case err != nil || loaded || mute && managed:
		return err
	case !mute:
		return m.afterQMP(ctx, errors.New("it has exited, or closed the migration"))
	case m.Target.Confirm != nil:
		err = m.Target.Confirm(ctx)
	default:
		return m.presumeLoaded(ctx)
	}
	if err != nil {
		return m.loadFailure(err)
	}
	return m.noteLoaded(true)
}

// presumeLoaded judges a QEMU that has closed its main channel where nothing else
// tells of it. If it has loaded the guest, it lives on and the source completes.
func (m *Migration) presumeLoaded(ctx context.Context) error {
	if err := notify.Sleep(ctx, exitTime); err != nil {
		return err
	} else if m.qemu() != 0 && !m.qemu().Alive() {
		return m.loadFailure(errors.New("it has exited"))
	} else if m.Tracker.Relayed.Load() < maxHandshake {
		return m.loadFailure(errors.New("it has closed the migration after the TLS handshake at the latest"))
	}
	err := m.noteLoaded(true)
	for waited := time.Duration(0); err == nil && !m.now().finished; err = notify.Sleep(ctx, exitTime) {
		if m.session.Broken() {
			waited = 0
		} else if waited += exitTime; waited > completionTimeout {
			return errors.New("the destination QEMU has closed the migration, and the source QEMU has not completed; the destination's log says why")
		}
	}
	return err
}

func (m *Migration) qemu() proc.PID {
	m.opening.Lock()
	defer m.opening.Unlock()
	return m.pid
}

// afterQMP gives QMP, which knows the cause, the first word on a failure.
func (m *Migration) afterQMP(ctx context.Context, cause error) error {
	if m.Target.Incoming != nil {
		_ = notify.Sleep(ctx, time.Second)
	}
	return m.loadFailure(cause)
}

func (m *Migration) watchByQMP(ctx context.Context) error {
	err := m.Target.Incoming.Wait(ctx, func() error {
		if !m.now().committed {
			return errEarly
		}
		m.state.Update(func() { m.postcopy = true })
		return m.release(ctx)
	})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return m.loadFailure(err)
	}
	return m.noteLoaded(true)
}

var errEarly = errors.New("the destination QEMU has the guest, although the peer has not given up access to its memory")

// noteLoaded takes one witness's word that QEMU has the guest. With QMP, the return
// path's is not final.
func (m *Migration) noteLoaded(final bool) error {
	if !m.now().committed {
		return errEarly
	}
	m.state.Update(func() { m.answered, m.loaded = true, m.loaded || final })
	return nil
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
