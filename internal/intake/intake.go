// Package intake takes a source QEMU's connections, and finds out what each one
// carries and which process writes it.
package intake

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	// A connection that says nothing is offered at this interval, since
	// postcopy's preempt channel may be needed before it has anything to say.
	silenceInterval = 100 * time.Millisecond
	maxSilence      = time.Minute
	maxPending      = 1024
)

// Serve offers each connection to take, and closes those that it declines. They
// are read side by side, because the main channel may speak last. Serve closes the
// listener and returns when ctx ends.
func Serve(ctx context.Context, listener net.Listener, k *keeper.Keeper, log *slog.Logger, take func(Channel) bool) {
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
			if c := (Channel{Conn: conn, keeper: k}); !c.offer(ctx, conn, take) {
				c.Close()
			}
			<-slots
		})
	}
}

func (c *Channel) offer(ctx context.Context, conn net.Conn, take func(Channel) bool) bool {
	peer := sync.OnceValue(func() proc.PID { return proc.Peer(conn) })
	socket, local := conn.(*net.UnixConn)
	c.Local = local
	for began := time.Now(); ctx.Err() == nil && time.Since(began) < maxSilence; {
		_ = c.Conn.SetDeadline(time.Now().Add(silenceInterval))
		err := c.identify()
		_ = c.Conn.SetDeadline(time.Time{})
		if c.Kind == stream.ChannelMultifd {
			c.Keep()
		}
		// Finding a TCP peer means searching /proc. Multifd channels cannot wait for
		// that, since they are counted as soon as the main channel has spoken.
		if c.PID == 0 && (local || c.Kind != stream.ChannelMultifd) {
			c.PID = peer()
		}
		if c.Kind == stream.ChannelMultifd && local {
			if q, err := quieten(socket); err == nil {
				c.Conn = q
			}
		}
		if c.Silent = errors.Is(err, os.ErrDeadlineExceeded); !c.Silent {
			taken := len(c.Head) > 0 && take(*c) // one that closes without a byte was a port check
			if taken {
				c.widen()
			}
			return taken
		}
		if take(*c) {
			return true
		}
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
