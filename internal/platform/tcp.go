package platform

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// TCPListener is a socket that a QEMU has opened for a migration.
type TCPListener struct {
	// Disks means that it is the NBD server, and not the migration's own listener.
	Disks bool
	// Doubtful means that the domain has QEMU options of its own, which may have opened the socket.
	Doubtful bool

	pid    proc.PID
	socket proc.Socket
	bound  netip.AddrPort
	// local leads to it from this host. It is the socket's own address, and never a peer's word.
	local netip.AddrPort
}

// tcpListeners returns all of a QEMU's. It never connects to one, since QEMU takes its first connection for the migration.
func tcpListeners(pid proc.PID) (found []*TCPListener, err error) {
	err = findListening(pid, func(socket int, name unix.Sockaddr) (bool, error) {
		bound, local := tcpAddresses(socket, name)
		if !bound.IsValid() {
			return false, nil
		}
		var stat unix.Stat_t
		info, err := unix.GetsockoptTCPInfo(socket, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err = errors.Join(err, unix.Fstat(socket, &stat)); err == nil {
			backlog := info.Sacked // a listener has it there
			found = append(found, &TCPListener{Disks: isNBDBacklog(backlog), pid: pid, socket: proc.Socket(stat.Ino), bound: bound, local: local})
		}
		return false, err
	})
	if errors.Is(err, ErrNotListening) {
		err = nil
	}
	return found, err
}

// Takes says whether a connection to an address would come to the socket.
func (l *TCPListener) Takes(dialled netip.AddrPort) bool { return proc.Reaches(dialled, l.bound) }

// isNBDBacklog tells QEMU's two listeners apart. It gives the migration's a backlog of its
// channels, which are fewer than 256, and the NBD server's the most that the host allows.
func isNBDBacklog(backlog uint32) bool {
	text, _ := os.ReadFile("/proc/sys/net/core/somaxconn")
	most, err := strconv.Atoi(strings.TrimSpace(string(text)))
	return backlog >= 256 || err == nil && int(backlog) >= most
}

// tcpAddresses returns what a socket is bound to, and what to dial for it.
func tcpAddresses(socket int, name unix.Sockaddr) (bound, local netip.AddrPort) {
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		bound = netip.AddrPortFrom(netip.AddrFrom4(name.Addr), uint16(name.Port))
	case *unix.SockaddrInet6:
		bound = netip.AddrPortFrom(netip.AddrFrom16(name.Addr).Unmap(), uint16(name.Port))
		if only, _ := unix.GetsockoptInt(socket, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY); only != 0 {
			loopback = netip.IPv6Loopback()
		}
	}
	if bound.Addr().IsUnspecified() {
		return bound, netip.AddrPortFrom(loopback, bound.Port())
	}
	return bound, bound
}

// Dial connects to the QEMU, and sends nothing to any other process that has got its port since.
func (l *TCPListener) Dial(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", l.local.String())
	if err != nil {
		return nil, err
	}
	// The kernel's table is not read in one step, so a socket that QEMU accepts meanwhile can be missed.
	const looks = 3
	for range looks {
		if l.pid.ServesAlone(l.local) {
			return conn, nil
		}
	}
	_ = conn.Close()
	return nil, fmt.Errorf("port %d is no longer process %d's", l.local.Port(), l.pid)
}

// Close does nothing, since nothing of the socket is held.
func (*TCPListener) Close() {}

// Bypass is a connection that another host has made to a QEMU's listener, and so without the daemons.
type Bypass struct {
	proc.Connection
	Disks bool
}

// Bypasses returns those of an incoming guest.
func Bypasses(ctx context.Context, p Platform, g Guest) (found []Bypass, err error) {
	clients := slices.DeleteFunc(g.PID.Connections(), func(c proc.Connection) bool { return !c.Incoming })
	if len(clients) == 0 { // which spares the platform a question
		return nil, nil
	}
	listeners, err := p.Listeners(ctx, g)
	for _, client := range clients {
		if i := slices.IndexFunc(listeners, func(l *TCPListener) bool { return l.Takes(client.Local) }); i >= 0 {
			found = append(found, Bypass{client, listeners[i].Disks})
		}
	}
	return found, err
}
