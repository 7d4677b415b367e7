package virt

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/digitalocean/go-libvirt"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// TCPListener is a socket that libvirt has had a QEMU open for a migration.
type TCPListener struct {
	// Disks means that it is the NBD server, and not the migration's own listener.
	Disks bool
	// Doubtful means that the domain has QEMU options of its own, which may have opened the socket.
	Doubtful bool

	pid   proc.PID
	bound netip.AddrPort
	// local leads to it from this host. It is the socket's own address, and never a peer's word.
	local netip.AddrPort
}

// TCPListeners returns those of a domain's sockets that belong to none of its devices. It never
// connects to find out, since QEMU takes its first connection for the migration.
func (h Host) TCPListeners(ctx context.Context, d Domain) (found []*TCPListener, err error) {
	var description string
	if err := h.ask(ctx, func(l *libvirt.Libvirt) (err error) {
		description, err = l.DomainGetXMLDesc(d.handle, 0)
		return err
	}); err != nil {
		return nil, err
	}
	err = findListening(d.PID, func(socket int, name unix.Sockaddr) (bool, error) {
		bound, local := tcpAddresses(socket, name)
		if !bound.IsValid() || mentionsPort(description, bound.Port()) {
			return false, nil
		}
		info, err := unix.GetsockoptTCPInfo(socket, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err == nil {
			backlog := info.Sacked // a listener has it there
			found = append(found, &TCPListener{
				Disks: isNBDBacklog(backlog), Doubtful: strings.Contains(description, "<qemu:arg"), pid: d.PID, bound: bound, local: local,
			})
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

// mentionsPort finds the consoles, serial ports and forwarded ports in a domain's XML. The ports of a migration are not in it.
func mentionsPort(xml string, port uint16) bool {
	return regexp.MustCompile(fmt.Sprintf(`(?i)(port|service|websocket|start)=['"]?%d\b|:%[1]d\b`, port)).MatchString(xml)
}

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

// IsEncryptedPort says whether a port is that of libvirt's TLS or of SSH.
func IsEncryptedPort(port uint16) bool { return port == 16514 || port == 22 }

// Bypass is a connection that another host has made to a QEMU's listener, and so without the daemons.
type Bypass struct {
	proc.Connection
	Disks bool
}

// Bypasses returns those of an incoming domain.
func (h Host) Bypasses(ctx context.Context, d Domain) (found []Bypass, err error) {
	clients := slices.DeleteFunc(d.PID.Connections(), func(c proc.Connection) bool { return !c.Incoming })
	if len(clients) == 0 { // which spares libvirt a question
		return nil, nil
	}
	listeners, err := h.TCPListeners(ctx, d)
	for _, client := range clients {
		if i := slices.IndexFunc(listeners, func(l *TCPListener) bool { return l.Takes(client.Local) }); i >= 0 {
			found = append(found, Bypass{client, listeners[i].Disks})
		}
	}
	return found, err
}
