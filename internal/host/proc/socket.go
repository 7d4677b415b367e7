package proc

import (
	"fmt"
	"iter"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/descriptor"
)

// Peer returns the process that made the other end of a local connection.
func Peer(conn net.Conn) (p PID) {
	if _, isSocket := conn.(syscall.Conn); !isSocket {
		return 0
	}
	if _, isTCP := conn.LocalAddr().(*net.TCPAddr); isTCP {
		return tcpPeer(conn)
	}
	descriptor.Use(conn, func(fd int) {
		if cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			p = PID(cred.Pid)
		}
	})
	return p
}

// UnixListener returns the process that listens on a socket that is safe to
// connect to, which a migration socket is not.
func UnixListener(path string) PID {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
	if err != nil {
		return 0
	}
	defer conn.Close()
	return Peer(conn)
}

// SocketFileOwner returns the process that listens on path, without connecting.
func SocketFileOwner(path string) PID {
	const listening = "00010000"
	table, _ := os.ReadFile("/proc/net/unix")
	var sockets []Socket
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); len(f) > 7 && f[3] == listening && strings.HasSuffix(line, " "+path+"\n") {
			inode, _ := strconv.ParseUint(f[6], 10, 64)
			sockets = append(sockets, Socket(inode))
		}
	}
	if len(sockets) != 1 { // the path has been bound again, and leads to only one of them
		return 0
	}
	return sockets[0].owner()
}

// Socket is the inode of one. 0 is none.
type Socket uint64

// owner returns a process that has the socket open, a QEMU if there is one.
func (s Socket) owner() PID {
	if s == 0 {
		return 0
	}
	var others []PID
	for _, p := range slices.Backward(All()) { // a destination is young
		if !p.IsQEMU() {
			others = append(others, p)
		} else if p.Holds(s) {
			return p
		}
	}
	for _, p := range others {
		if p.Holds(s) {
			return p
		}
	}
	return 0
}

// Sockets yields the descriptors under which p has sockets open, the highest first.
func (p PID) Sockets() iter.Seq2[int, Socket] {
	return func(yield func(int, Socket) bool) {
		for _, fd := range slices.Backward(numbersIn[int](fmt.Sprintf("/proc/%d/fd", p))) {
			target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", p, fd))
			var s Socket
			if _, err := fmt.Sscanf(target, "socket:[%d]", &s); err == nil && !yield(fd, s) {
				return
			}
		}
	}
}

func (p PID) descriptor(wanted Socket) (fd int, holds bool) {
	for fd, s := range p.Sockets() {
		if s == wanted {
			return fd, true
		}
	}
	return 0, false
}

// Holds says whether p has a socket open.
func (p PID) Holds(s Socket) bool {
	_, holds := p.descriptor(s)
	return holds
}

// WithSocket calls use with a descriptor of one of p's sockets. It needs the right to trace p.
func (p PID) WithSocket(s Socket, use func(fd int) error) error {
	number, holds := p.descriptor(s)
	if !holds {
		return fmt.Errorf("process %d does not hold the socket", p)
	}
	process := p.Open()
	defer process.Close()
	fd, err := process.Duplicate(number)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || Socket(stat.Ino) != s {
		return fmt.Errorf("process %d has closed the socket", p)
	}
	return use(fd)
}

// IsClientOf says whether p has a unix connection to a socket that another process listens on.
func (p PID) IsClientOf(server PID) bool {
	process := p.Open()
	defer process.Close()
	for number := range p.Sockets() {
		fd, err := process.Duplicate(number)
		if err != nil {
			continue
		}
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		_ = unix.Close(fd)
		if err == nil && PID(peer.Pid) == server {
			return true
		}
	}
	return false
}

// numbersIn returns the names in a folder that are numbers, in rising order.
func numbersIn[Number ~int](dir string) (numbers []Number) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if n, err := strconv.Atoi(entry.Name()); err == nil {
			numbers = append(numbers, Number(n))
		}
	}
	slices.Sort(numbers)
	return numbers
}

// Unread returns more than 0 while the other end of a connection within this host has yet to read some of what it was sent.
func Unread(conn net.Conn) (n int) {
	request := uint(unix.SIOCOUTQ)
	if _, isTCP := conn.(*net.TCPConn); isTCP {
		request = unix.SIOCOUTQNSD // the acknowledgement of what has been sent may be late
	}
	descriptor.Use(conn, func(fd int) { n, _ = unix.IoctlGetInt(fd, request) })
	if n == 0 && request == unix.SIOCOUTQNSD {
		near, far := ends(conn)
		if other := lookUpTCP(far, near, 0); other.established() {
			n = int(other.unread)
		}
	}
	return n
}
