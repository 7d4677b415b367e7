package proc

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Peer returns the process that made the other end of a local connection.
func Peer(conn net.Conn) (p PID) {
	socket, isSocket := conn.(syscall.Conn)
	if !isSocket {
		return 0
	}
	if _, isTCP := conn.LocalAddr().(*net.TCPAddr); isTCP {
		return tcpPeer(conn)
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				p = PID(cred.Pid)
			}
		})
	}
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
	var inodes []string
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); len(f) > 7 && f[3] == listening && strings.HasSuffix(line, " "+path+"\n") {
			inodes = append(inodes, f[6])
		}
	}
	if len(inodes) != 1 { // the path has been bound again, and leads to only one of them
		return 0
	}
	return owner(inodes[0])
}

// owner returns a process that has the socket open, a QEMU if there is one.
func owner(inode string) PID {
	if inode == "" {
		return 0
	}
	var others []PID
	for _, p := range slices.Backward(numbersIn[PID]("/proc")) { // a destination is young
		if !p.IsQEMU() {
			others = append(others, p)
		} else if _, holds := p.socket(inode); holds {
			return p
		}
	}
	for _, p := range others {
		if _, holds := p.socket(inode); holds {
			return p
		}
	}
	return 0
}

// socket returns the descriptor under which p has a socket open.
func (p PID) socket(inode string) (fd int, holds bool) {
	for _, fd := range slices.Backward(numbersIn[int](fmt.Sprintf("/proc/%d/fd", p))) {
		if target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", p, fd)); target == "socket:["+inode+"]" {
			return fd, true
		}
	}
	return 0, false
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
