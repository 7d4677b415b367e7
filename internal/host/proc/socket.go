package proc

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Peer returns the process that made the other end of a local connection.
func Peer(conn net.Conn) (p PID) {
	switch conn := conn.(type) {
	case *net.UnixConn:
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) {
				if cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
					p = PID(cred.Pid)
				}
			})
		}
	case *net.TCPConn:
		near, far := conn.LocalAddr().(*net.TCPAddr).AddrPort(), conn.RemoteAddr().(*net.TCPAddr).AddrPort()
		if inode := tcpInode(far, near); inode != "" {
			p = owner(inode)
		} else if near.Addr() == far.Addr() || far.Addr().IsLoopback() {
			p = owner(tcpInode(far, netip.AddrPort{})) // not accepted yet
		}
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

// TCPListener returns the process that listens on a local address.
func TCPListener(addr netip.AddrPort) PID { return owner(tcpInode(addr, netip.AddrPort{})) }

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

// tcpInode finds a socket by its addresses, or a listener if remote is invalid.
func tcpInode(local, remote netip.AddrPort) string {
	const listening = "0A"
	same := func(a, b netip.AddrPort) bool {
		return a.Port() == b.Port() && a.Addr().Unmap() == b.Addr().Unmap().WithZone("")
	}
	for _, name := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		table, _ := os.ReadFile(name)
		for line := range strings.Lines(string(table)) {
			f := strings.Fields(line)
			if len(f) < 10 || f[9] == "0" {
				continue
			}
			bound := parseAddr(f[1])
			anywhere := bound.Addr().IsUnspecified() && bound.Port() == local.Port()
			if remote.IsValid() && same(bound, local) && same(parseAddr(f[2]), remote) ||
				!remote.IsValid() && f[3] == listening && (anywhere || same(bound, local)) {
				return f[9]
			}
		}
	}
	return ""
}

// parseAddr reads an address that the kernel prints as words in host order.
func parseAddr(text string) netip.AddrPort {
	var raw []byte
	var port uint16
	if _, err := fmt.Sscanf(text, "%x:%x", &raw, &port); err != nil {
		return netip.AddrPort{}
	}
	for i := 0; i+4 <= len(raw); i += 4 {
		binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
	}
	addr, _ := netip.AddrFromSlice(raw)
	return netip.AddrPortFrom(addr, port)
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
