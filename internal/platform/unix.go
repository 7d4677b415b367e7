package platform

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// siocUnixFile opens the file that a unix socket is bound to.
const siocUnixFile = unix.SIOCPROTOPRIVATE

// ErrNotListening means that a QEMU has no migration socket.
var ErrNotListening = errors.New("its QEMU does not listen for a migration")

// UnixListener is one QEMU's migration socket. Every incoming QEMU binds the same
// path, so the path leads to whichever came last. A UnixListener holds the inode.
type UnixListener struct {
	pid  proc.PID
	file *os.File
}

// ownSocket returns a guest's socket in this host's own folder under socket-dir.
func (s Settings) ownSocket(g Guest, disks bool) (*UnixListener, error) {
	path := s.SocketPath
	if disks {
		path = s.DisksPath
	}
	var paths []string
	for _, name := range s.OwnNames {
		paths = append(paths, path(name))
	}
	listener, err := findUnixListener(g.PID, paths...)
	if errors.Is(err, ErrNotListening) {
		err = fmt.Errorf("%w on %s; the source must know this host by that name, and have the same socket-dir", err, paths[0])
	}
	return listener, err
}

// findUnixListener returns the socket that a process has bound to one of the paths.
func findUnixListener(pid proc.PID, paths ...string) (found *UnixListener, err error) {
	err = findListening(pid, func(socket int, name unix.Sockaddr) (bool, error) {
		if addr, local := name.(*unix.SockaddrUnix); !local || !slices.Contains(paths, addr.Name) {
			return false, nil
		}
		inode, err := unix.IoctlRetInt(socket, siocUnixFile)
		if err == nil {
			found = &UnixListener{pid, os.NewFile(uintptr(inode), "migration socket")}
		}
		return true, err
	})
	return found, err
}

// findListening shows matches a copy of each listening socket of a process, until it returns true.
func findListening(pid proc.PID, matches func(socket int, name unix.Sockaddr) (bool, error)) error {
	process := pid.Open()
	defer process.Close()
	look := func(fd int) (bool, error) {
		socket, err := process.Duplicate(fd)
		if err != nil {
			return false, err
		}
		defer unix.Close(socket)
		if listening, _ := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); listening == 0 {
			return false, nil
		}
		name, _ := unix.Getsockname(socket)
		return matches(socket, name)
	}
	dir := fmt.Sprintf("/proc/%d/fd/", pid)
	entries, err := os.ReadDir(dir)
	for i := 0; i < len(entries) && err == nil; i++ {
		var target string
		if target, err = os.Readlink(dir + entries[i].Name()); strings.HasPrefix(target, "socket:") {
			var found bool
			fd, _ := strconv.Atoi(entries[i].Name())
			if found, err = look(fd); found && err == nil {
				return nil
			}
		}
		if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EBADF) { // closed meanwhile
			err = nil
		}
	}
	if err != nil {
		return fmt.Errorf("reach QEMU's socket: %w; the daemon needs CAP_SYS_PTRACE, CAP_DAC_OVERRIDE and CAP_NET_ADMIN", err)
	}
	return ErrNotListening
}

// Dial connects to the QEMU, and to no other process.
func (l *UnixListener) Dial(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d", l.file.Fd()))
	if err != nil {
		return nil, err
	}
	if peer := proc.Peer(conn); peer != l.pid {
		_ = conn.Close()
		return nil, fmt.Errorf("the socket is process %d's, not process %d's", peer, l.pid)
	}
	return conn, nil
}

// Close lets go of the socket.
func (l *UnixListener) Close() { _ = l.file.Close() }
