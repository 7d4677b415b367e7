package intake

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/descriptor"
)

// quietConn is a socket that wakes this process only while a Read waits. On Go's
// poller, each 36 KiB that QEMU writes would wake a thread, reader or not. So the
// poller watches an epoll instance, which has the socket only during a wait.
// A Write does not wait.
type quietConn struct {
	socket, gate *os.File
	waiting      syscall.RawConn // the gate's

	// These belong to the one reader. try is made once, so that reading allocates nothing.
	try  func(gate uintptr) bool
	open bool // the gate has the socket
	into []byte
	n    int
	err  error
}

// quieten takes over conn, unless it fails.
func quieten(conn *net.UnixConn) (*quietConn, error) {
	gate, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	socket := -1
	descriptor.Use(conn, func(fd int) { socket, _ = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) })
	if socket < 0 {
		return nil, errors.Join(errors.New("the socket cannot be duplicated"), unix.Close(gate))
	}
	// NewFile puts a descriptor on the poller if it is non-blocking at that moment.
	_, _ = unix.SetNonblock(gate, true), unix.SetNonblock(socket, false)
	q := &quietConn{socket: os.NewFile(uintptr(socket), "QEMU"), gate: os.NewFile(uintptr(gate), "QEMU")}
	_ = unix.SetNonblock(socket, true)
	// Close closes the gate first, which waits for a Read. So the socket outlives that.
	q.try = func(gate uintptr) bool { return q.read(gate, uintptr(socket)) }
	q.waiting, _ = q.gate.SyscallConn()
	if err := q.gate.SetDeadline(time.Time{}); err != nil { // the poller has refused it
		return nil, errors.Join(err, q.Close())
	}
	_ = conn.Close()
	return q, nil
}

func (q *quietConn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	q.into, q.n, q.err = p, 0, nil
	if err := q.waiting.Read(q.try); err != nil {
		return 0, err
	}
	if q.err == nil && q.n == 0 {
		return 0, io.EOF
	}
	return q.n, q.err
}

// read tries once, and opens the gate if there is nothing yet. Its calls are raw: they
// cannot block, and to tell Go's scheduler of them would wake its monitor thread.
func (q *quietConn) read(gate, socket uintptr) (done bool) {
	n, _, errno := unix.RawSyscall(unix.SYS_READ, socket, uintptr(unsafe.Pointer(&q.into[0])), uintptr(len(q.into)))
	done = errno != unix.EAGAIN
	if errno == 0 {
		q.n = int(n)
	} else if done {
		q.err = errno
	}
	if done && q.open {
		q.open, _ = false, unix.EpollCtl(int(gate), unix.EPOLL_CTL_DEL, int(socket), nil)
	} else if !done && !q.open {
		q.err = unix.EpollCtl(int(gate), unix.EPOLL_CTL_ADD, int(socket), &unix.EpollEvent{Events: unix.EPOLLIN})
		q.open = q.err == nil
	}
	return done || q.err != nil
}

func (q *quietConn) Write(p []byte) (int, error)           { return q.socket.Write(p) }
func (q *quietConn) SyscallConn() (syscall.RawConn, error) { return q.socket.SyscallConn() }
func (q *quietConn) SetDeadline(t time.Time) error         { return q.gate.SetDeadline(t) }
func (q *quietConn) Close() error                          { return errors.Join(q.gate.Close(), q.socket.Close()) }
