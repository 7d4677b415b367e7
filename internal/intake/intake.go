// Package intake takes a source QEMU's connections, and finds out what each one
// carries and which process writes it.
package intake

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/proc"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	// A connection that says nothing is offered at this interval, since
	// postcopy's preempt channel may be needed before it has anything to say.
	silenceInterval = 100 * time.Millisecond
	maxSilence      = time.Minute
	maxPending      = 1024
)

// Conn is a connection from QEMU.
type Conn interface {
	io.ReadWriteCloser
	SetDeadline(time.Time) error
}

// Channel is a connection whose first bytes have been read.
type Channel struct {
	Conn Conn
	// Head is what has been read.
	Head []byte
	Kind stream.Channel
	// Silent means that the connection has not shown its kind yet.
	Silent bool
	PID    proc.PID
}

// Serve offers each connection to take, and closes those that it declines. They
// are read side by side, because the main channel may speak last. Serve closes the
// listener and returns when ctx ends.
func Serve(ctx context.Context, listener net.Listener, log *slog.Logger, take func(Channel) bool) {
	var pending sync.WaitGroup
	defer pending.Wait()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	slots := make(chan struct{}, maxPending)
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			log.Error("cannot accept a connection from QEMU", "cause", err)
			_ = notify.Sleep(ctx, silenceInterval) // descriptors may come free
			continue
		}
		select {
		case slots <- struct{}{}:
		default:
			_ = conn.Close()
			continue
		}
		pending.Go(func() {
			if !offer(ctx, conn, take) {
				_ = conn.Close()
			}
			<-slots
		})
	}
}

func offer(ctx context.Context, conn net.Conn, take func(Channel) bool) bool {
	c, peer := Channel{Conn: conn}, sync.OnceValue(func() proc.PID { return proc.Peer(conn) })
	_, local := conn.(*net.UnixConn)
	for began := time.Now(); ctx.Err() == nil && time.Since(began) < maxSilence; {
		_ = c.Conn.SetDeadline(time.Now().Add(silenceInterval))
		err := c.identify()
		_ = c.Conn.SetDeadline(time.Time{})
		// Finding a TCP peer means searching /proc. Multifd channels cannot wait for
		// that, since they are counted as soon as the main channel has spoken.
		if c.PID == 0 && (local || c.Kind != stream.ChannelMultifd) {
			c.PID = peer()
		}
		if c.Silent = errors.Is(err, os.ErrDeadlineExceeded); !c.Silent {
			taken := len(c.Head) > 0 && take(c) // one that closes without a byte was a port check
			if taken {
				c.widen()
			}
			return taken
		}
		if take(c) {
			return true
		}
	}
	return false
}

func (c *Channel) identify() error {
	var first [4]byte
	for have := copy(first[:], c.Head); have < len(first); {
		n, err := c.read(first[have:])
		have += max(n, 0)
		if c.Head = first[:have]; err != nil {
			return err
		}
	}
	c.Kind = stream.Identify(first)
	return nil
}

// read also notes the writer, if the listener passes credentials. Under libvirt
// that is not the process that connected.
func (c *Channel) read(p []byte) (int, error) {
	conn, local := c.Conn.(*net.UnixConn)
	if !local {
		return c.Conn.Read(p)
	}
	control := make([]byte, unix.CmsgSpace(unix.SizeofUcred)) // no room for a descriptor
	n, size, _, _, err := conn.ReadMsgUnix(p, control)
	if messages, _ := unix.ParseSocketControlMessage(control[:size]); n > 0 && len(messages) > 0 {
		if credentials, err := unix.ParseUnixCredentials(&messages[0]); err == nil {
			c.PID = proc.PID(credentials.Pid)
		}
	}
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}

// widen lets QEMU write whole packets without waiting. Where that is not allowed,
// the migration is only slower.
func (c *Channel) widen() {
	const size = 1 << 20
	if conn, local := c.Conn.(*net.UnixConn); local {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = c.PID.GrowSendBuffer(int(fd), size) })
		}
	}
}

// HungUp says whether QEMU has closed the connection, even with bytes unread.
func (c *Channel) HungUp() (closed bool) {
	if socket, ok := c.Conn.(syscall.Conn); ok {
		raw, err := socket.SyscallConn()
		return err != nil || raw.Control(func(fd uintptr) {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
			closed = n > 0
		}) != nil || closed
	}
	return false
}

// ListenUnix listens on a socket whose connections tell who writes to them.
func ListenUnix(path string) (*net.UnixListener, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PASSCRED, 1) }), err)
	}}
	listener, err := config.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, err
	}
	return listener.(*net.UnixListener), nil
}

// RemoveStale removes a socket file that no process has bound. A datagram tells
// that without making a connection, which a listening QEMU would not survive.
func RemoveStale(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != os.ModeSocket {
		return
	}
	if conn, err := net.Dial("unixgram", path); err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path)
	}
}
