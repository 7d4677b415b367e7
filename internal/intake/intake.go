// Package intake takes a source QEMU's connections, and finds out what each one
// carries and which process writes it.
package intake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/descriptor"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	// A connection that says nothing is offered at this interval, since
	// postcopy's preempt channel may be needed before it has anything to say.
	silenceInterval = 100 * time.Millisecond
	maxSilence      = 2 * time.Minute // as long as QEMU may take to set up
	maxPending      = 1024
	// flushMark is all that the port's own connection says.
	flushMark = "sync"
)

// Port is a listener for the connections of source QEMUs.
type Port struct {
	net.Listener
	// Keeper, if set, holds the channels beside the main ones.
	Keeper *keeper.Keeper
	// Narrow means that its TCP connections come from a listener that was given to [Narrow].
	Narrow bool
	// Dial, if set, replaces a connection to the listener's address.
	Dial func(context.Context) (net.Conn, error)

	readers sync.WaitGroup
	state   notify.Cond // guards pending
	pending []*arrival  // in the order of their arrival
}

// arrival is a connection that has been neither taken nor declined.
type arrival struct{ multifd bool }

// Serve offers each connection to take, and closes those that it declines. They are
// read side by side, because the main channel may speak last. trouble is told why one
// cannot be accepted. Serve returns when the listener is closed, as the end of ctx does.
func (p *Port) Serve(ctx context.Context, take func(Channel) bool, trouble func(error)) {
	defer p.Wait()
	defer context.AfterFunc(ctx, func() { _ = p.Close() })()
	for {
		conn, err := p.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			trouble(cmp.Or(proc.Shortage(err), fmt.Errorf("accept a connection from QEMU: %w", err)))
			_ = notify.Sleep(ctx, silenceInterval) // descriptors may come free
			continue
		}
		p.Add(ctx, conn, take)
	}
}

// Add is Serve for one connection that has been accepted elsewhere.
func (p *Port) Add(ctx context.Context, conn net.Conn, take func(Channel) bool) {
	a := new(arrival)
	p.state.Update(func() { p.pending = append(p.pending, a) })
	p.readers.Go(func() {
		c := Channel{Conn: conn, keeper: p.Keeper, narrow: p.Narrow}
		if c.narrow {
			descriptor.Use(conn, fixWindow) // a read would make the kernel widen it
		}
		taken := p.before(a, true) < maxPending && p.offer(ctx, a, &c, conn, take)
		p.state.Update(func() { p.pending = slices.DeleteFunc(p.pending, func(other *arrival) bool { return other == a }) })
		if !taken {
			c.decline()
		}
	})
}

// Wait returns once each connection has been taken or declined.
func (p *Port) Wait() { p.readers.Wait() }

// before counts the pending connections that came before a.
func (p *Port) before(a *arrival, multifdToo bool) int {
	p.state.Lock()
	defer p.state.Unlock()
	return p.countBefore(a, multifdToo)
}

func (p *Port) countBefore(a *arrival, multifdToo bool) (n int) {
	for _, other := range p.pending[:slices.Index(p.pending, a)] {
		if multifdToo || !other.multifd {
			n++
		}
	}
	return n
}

// offer gives the connection to take once it has shown its kind, and meanwhile as a silent one.
func (p *Port) offer(ctx context.Context, a *arrival, c *Channel, conn net.Conn, take func(Channel) bool) bool {
	peer := sync.OnceValue(func() proc.PID { return proc.Peer(conn) })
	socket, local := conn.(*net.UnixConn)
	c.Local = local
	for began := time.Now(); ctx.Err() == nil && time.Since(began) < maxSilence; {
		_ = conn.SetDeadline(time.Now().Add(silenceInterval))
		c.Silent = errors.Is(c.identify(), os.ErrDeadlineExceeded)
		_ = conn.SetDeadline(time.Time{})
		switch {
		case !c.Silent && len(c.Head) == 0: // a port check
			return false
		case string(c.Head) == flushMark:
			_ = p.state.Wait(ctx, func() bool { return p.countBefore(a, true) == 0 })
			return false
		case c.Kind == stream.ChannelMultifd:
			c.Keep()
			if local {
				c.quieten(socket)
			}
			return p.offerMultifd(ctx, a, c, take)
		case !local && !c.Silent: // libvirt may have connected, and only then handed the socket to QEMU
			c.PID = proc.Peer(conn)
		case c.PID == 0: // for a TCP peer this searches /proc, which multifd channels are spared
			c.PID = peer()
		}
		if take(*c) {
			return true
		} else if !c.Silent {
			return false
		}
	}
	return false
}

// offerMultifd offers a channel again after each earlier connection, since QEMU has
// connected the main channel first. Once there is none, the migration has ended or was refused.
func (p *Port) offerMultifd(ctx context.Context, a *arrival, c *Channel, take func(Channel) bool) bool {
	p.state.Update(func() { a.multifd = true })
	for {
		earlier := p.before(a, false)
		if take(*c) {
			return true
		}
		if earlier == 0 || p.state.Wait(ctx, func() bool { return p.countBefore(a, false) < earlier }) != nil {
			return false
		}
	}
}

// Flush returns once every connection that was made before the call has been taken or
// declined. It makes one more, which the accept queue keeps behind them.
func (p *Port) Flush(ctx context.Context) error {
	dial := p.Dial
	if dial == nil {
		dial = Dialer(p.Addr().Network(), p.Addr().String())
	}
	conn, err := dial(ctx)
	if err != nil {
		return cmp.Or(proc.Shortage(err), fmt.Errorf("count QEMU's channels: %w", err))
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_, _ = io.WriteString(conn, flushMark) // either way, the port closes its end in due course
	_, _ = io.Copy(io.Discard, conn)
	return context.Cause(ctx)
}

// Dialer returns what connects to an address.
func Dialer(network, address string) func(context.Context) (net.Conn, error) {
	return func(ctx context.Context) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, network, address) }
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
