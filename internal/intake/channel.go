package intake

import (
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/descriptor"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
	"github.com/qrdma/qrdma-proxy/stream"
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
	// Local means that it came through a unix socket.
	Local bool
	PID   proc.PID

	keeper *keeper.Keeper
	kept   bool
	farEnd proc.Socket
	narrow bool
	// pipeSize is what the pipe has yet to shrink to, or 0.
	pipeSize int
}

// Read returns Head, and then what QEMU sends.
func (c *Channel) Read(p []byte) (int, error) {
	if c.pipeSize > 0 {
		_ = c.fitPipe() // the first try has shown that only a full pipe stands in the way
	}
	if len(c.Head) > 0 {
		n := copy(p, c.Head)
		c.Head = c.Head[n:]
		return n, nil
	}
	n, err := c.Conn.Read(p)
	if errors.Is(err, syscall.ECONNRESET) { // QEMU closed it with replies unread
		err = io.EOF
	}
	return n, err
}

func (c *Channel) identify() error {
	var first [4]byte
	for have := copy(first[:], c.Head); have < len(first); {
		n, err := c.readNoting(first[have:])
		have += max(n, 0)
		if c.Head = first[:have]; err != nil {
			return err
		}
	}
	c.Kind = stream.Identify(first)
	return nil
}

// readNoting also notes the writer, if the listener passes credentials. Under libvirt
// that is not the process that connected.
func (c *Channel) readNoting(p []byte) (int, error) {
	conn, local := c.Conn.(*net.UnixConn)
	if !local {
		return c.Conn.Read(p)
	}
	extra := make([]byte, unix.CmsgSpace(unix.SizeofUcred)) // no room for a descriptor
	n, size, _, _, err := conn.ReadMsgUnix(p, extra)
	if messages, _ := unix.ParseSocketControlMessage(extra[:size]); n > 0 && len(messages) > 0 {
		if credentials, err := unix.ParseUnixCredentials(&messages[0]); err == nil {
			c.PID = proc.PID(credentials.Pid)
		}
	}
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}

// quieten spares the proxy wake-ups. Where that fails, the migration is only slower.
func (c *Channel) quieten(socket *net.UnixConn) {
	if c.PID == 0 {
		c.PID = proc.Peer(socket)
	}
	if q, err := quieten(socket); err == nil {
		c.Conn = q
	}
}

// StillSilent says whether nothing at all has come by now. Silent may be older than that.
func (c *Channel) StillSilent() bool {
	silent := len(c.Head) == 0
	descriptor.Use(c.Conn, func(fd int) {
		unread, err := unix.IoctlGetInt(fd, unix.SIOCINQ)
		silent = silent && err == nil && unread == 0
	})
	return silent
}

// HungUp says whether either end has closed the connection, even with bytes unread.
func (c *Channel) HungUp() bool { return HungUp(c.Conn) }

// HungUp is that for any connection. One that is no socket may tell for itself.
func HungUp(conn Conn) bool {
	if telling, tells := conn.(interface{ HungUp() bool }); tells {
		return telling.HungUp()
	}
	_, closed := conn.(syscall.Conn)
	descriptor.Use(conn, func(fd int) {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
		closed = n > 0
	})
	return closed
}

// Keep makes the connection outlive this process. That is for all but a main channel.
func (c *Channel) Keep() {
	if socket, ok := c.Conn.(syscall.Conn); ok && !c.kept {
		c.keeper.Hold(socket)
		c.kept = true
	}
}

// decline is Close for a connection that nobody has taken. A QEMU that is blocked on a
// multifd channel would not notice its main one closing, and must notice that first.
func (c *Channel) decline() {
	const noticeTime = 2 * time.Second
	if c.Kind == stream.ChannelMultifd {
		_ = c.Conn.SetDeadline(time.Now().Add(noticeTime))
		_, _ = io.Copy(io.Discard, c.Conn)
	}
	c.Close()
}

// Close ends the connection, even if a keeper has it too.
func (c *Channel) Close() {
	descriptor.Use(c.Conn, func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_RDWR) })
	_ = c.Conn.Close()
}
