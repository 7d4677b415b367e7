package redirect

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/intake"
)

// Way is how a connection goes on.
type Way uint32

// The ways.
const (
	Undecided Way = iota
	Carried       // as a channel of the daemon's migration
	Passed        // as if there were no daemon
)

// Conn is a connection that a process of this host has made to a peer.
type Conn struct {
	*net.TCPConn
	// Dialled is the address that the process takes it to have.
	Dialled netip.AddrPort

	way  atomic.Uint32
	open *openConns
}

// LocalAddr returns the dialled address, by which the process's socket can be found.
func (c *Conn) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.Dialled) }

// Close implements [net.Conn].
func (c *Conn) Close() error {
	defer c.open.remove(c)
	return c.TCPConn.Close()
}

// Reset ends the connection as a refusal would have.
func (c *Conn) Reset() {
	_ = c.SetLinger(0)
	_ = c.Close()
}

// Go notes the way that the connection takes.
func (c *Conn) Go(way Way) { c.way.Store(uint32(way)) }

// Beside says whether another live connection to the same address has gone that way.
func (c *Conn) Beside(way Way) bool {
	c.open.mu.Lock()
	defer c.open.mu.Unlock()
	return slices.ContainsFunc(c.open.conns, func(other *Conn) bool {
		return other != c && other.Dialled == c.Dialled && Way(other.way.Load()) == way && !intake.HungUp(other)
	})
}

// openConns are the connections that have not been closed. The anchor is down while there are any.
type openConns struct {
	mu    sync.Mutex
	conns []*Conn
	lift  func()
}

func (o *openConns) add(c *Conn) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.conns = append(o.conns, c)
	if o.lift == nil {
		o.lift = dropAnchor()
	}
}

func (o *openConns) remove(c *Conn) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.conns = slices.DeleteFunc(o.conns, func(other *Conn) bool { return other == c })
	if len(o.conns) == 0 && o.lift != nil {
		o.lift()
		o.lift = nil
	}
}

// originalDestination asks connection tracking what was dialled. x/sys has no getter for a
// socket address, so two of its structs stand in that begin with room for one.
func originalDestination(conn *net.TCPConn) (dialled netip.AddrPort, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return dialled, err
	}
	closed := raw.Control(func(fd uintptr) {
		if conn.LocalAddr().(*net.TCPAddr).IP.To4() != nil {
			var room *unix.IPv6Mreq
			if room, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST); err == nil {
				dialled = netip.AddrPortFrom(netip.AddrFrom4([4]byte(room.Multiaddr[4:])), binary.BigEndian.Uint16(room.Multiaddr[2:]))
			}
			return
		}
		var room *unix.IPv6MTUInfo
		if room, err = unix.GetsockoptIPv6MTUInfo(int(fd), unix.SOL_IPV6, unix.SO_ORIGINAL_DST); err == nil {
			port := binary.NativeEndian.AppendUint16(nil, room.Addr.Port)
			dialled = netip.AddrPortFrom(netip.AddrFrom16(room.Addr.Addr), binary.BigEndian.Uint16(port))
		}
	})
	return dialled, errors.Join(closed, err)
}

// DialOn makes the connection that the process had meant to make, from the same address.
func (c *Conn) DialOn(ctx context.Context) (*net.TCPConn, error) {
	dialer := net.Dialer{
		Timeout: 10 * time.Second, KeepAlive: -1, LocalAddr: &net.TCPAddr{IP: c.RemoteAddr().(*net.TCPAddr).IP},
		Control: func(_, _ string, raw syscall.RawConn) (err error) {
			closed := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, mark) })
			return errors.Join(closed, err)
		},
	}
	conn, err := dialer.DialContext(ctx, "tcp", c.Dialled.String())
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// Splice joins the connection to far, which first gets what has been read already. It returns
// once both directions have ended, or one has broken, or ctx has ended, and closes both.
func (c *Conn) Splice(ctx context.Context, far *net.TCPConn, head []byte) {
	defer c.Close()
	defer far.Close()
	reset := func() {
		_ = far.SetLinger(0)
		_ = far.Close()
		_ = c.CloseWrite() // the keeper may hold the socket too
		c.Reset()
	}
	defer context.AfterFunc(ctx, reset)()
	copyAll := func(to, from *net.TCPConn, head []byte) {
		_, err := to.Write(head)
		if err == nil {
			_, err = io.Copy(to, from)
		}
		if err != nil || to.CloseWrite() != nil {
			reset()
		}
	}
	var back sync.WaitGroup
	back.Go(func() { copyAll(c.TCPConn, far, nil) })
	copyAll(far, c.TCPConn, head)
	back.Wait()
}
