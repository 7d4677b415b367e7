package intake

import (
	"cmp"
	"errors"
	"math/bits"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/descriptor"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// This file sets how far QEMU can write ahead of the proxy's reads.

// NarrowBuffer is the size of a TCP connection that has not been widened.
//
// QEMU can write what the window takes, and one more segment of up to half the largest window that
// it has ever seen. So a connection that is to be narrow at its end must be so from its first packet.
const NarrowBuffer = 10 << 10

// tcpConn is a [net.TCPConn], or a redirected connection that has one inside.
type tcpConn interface {
	net.Conn
	SetLinger(int) error
}

// Narrow makes a listener's connections begin narrow. A [Port] for those must have Narrow set.
func Narrow(listener syscall.Conn) {
	descriptor.Use(listener, func(fd int) {
		fixWindow(fd)
		freeWindow(fd) // with a fixed one, the connections would agree on no window scale
	})
}

func fixWindow(fd int) { _ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, NarrowBuffer) }

// freeWindow lets the kernel tune the window again. Before Linux 5.15 it stays narrow, which is only slower.
func freeWindow(fd int) { _ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0) }

// Widen lets a narrow connection's window grow, for good.
func (c *Channel) Widen() {
	if c.narrow {
		descriptor.Use(c.Conn, freeWindow)
	}
	c.narrow = false
}

// SetBuffer sets how much qemu can write without waiting, which is about twice the size. That needs the right to trace it.
func (c *Channel) SetBuffer(qemu proc.PID, size int) (err error) {
	switch conn := c.Conn.(type) {
	case tcpConn:
		const least = 128 << 10 // two segments of the loopback device; with fewer, TCP waits for timers
		return qemu.SetSendBuffer(c.farEndOf(conn), max(size, least))
	case pipes:
		return c.resizePipe(2 * size)
	}
	err = errors.ErrUnsupported
	if c.Local {
		descriptor.Use(c.Conn, func(fd int) { err = cmp.Or(c.PID, qemu).SetUnixSendBuffer(fd, size) })
	}
	return err
}

// Restrict is SetBuffer with the promise that qemu can write at most three times the size.
func (c *Channel) Restrict(qemu proc.PID, size int) error {
	conn, isTCP := c.Conn.(tcpConn)
	if !isTCP {
		return c.SetBuffer(qemu, size)
	} else if !c.narrow || size < NarrowBuffer {
		return errors.New("its TCP connection takes more than the end of its stream")
	}
	return qemu.WithSocket(c.farEndOf(conn), func(fd int) error {
		return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, 1)
	})
}

func (c *Channel) farEndOf(conn tcpConn) proc.Socket {
	if c.farEnd == 0 {
		c.farEnd = proc.FarEndOf(conn)
	}
	return c.farEnd
}

// maxPipe is the largest pipe that takes no privilege.
const maxPipe = 1 << 20

// resizePipe gives the pipe at most that size, now or before it is read again.
func (c *Channel) resizePipe(size int) error {
	c.pipeSize = 1 << (bits.Len(uint(min(size, maxPipe))) - 1)
	return c.fitPipe()
}

// fitPipe applies pipeSize. A pipe that holds more does not shrink, so it is emptied into Head first. QEMU
// may refill it at once, many times in a row. So the try is repeated whenever Head is used up, and no sooner.
func (c *Channel) fitPipe() (err error) {
	descriptor.Use(c.Conn.(pipes).in, func(fd int) {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, c.pipeSize)
		if errors.Is(err, unix.EBUSY) && len(c.Head) == 0 {
			held := make([]byte, maxPipe)
			n, _ := unix.Read(fd, held)
			_, err = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, c.pipeSize)
			c.Head = held[:max(n, 0)]
		}
	})
	if errors.Is(err, unix.EBUSY) {
		return nil
	}
	c.pipeSize = 0
	return err
}
