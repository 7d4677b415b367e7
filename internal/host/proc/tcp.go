package proc

import (
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

func plain(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap().WithZone(""), addr.Port())
}

// ends returns the addresses of a TCP connection.
func ends(conn net.Conn) (near, far netip.AddrPort) {
	return plain(conn.LocalAddr().(*net.TCPAddr).AddrPort()), plain(conn.RemoteAddr().(*net.TCPAddr).AddrPort())
}

// Reaches says whether a connection to an address comes to a listener that is bound to another.
func Reaches(dialled, bound netip.AddrPort) bool {
	dialled, bound = plain(dialled), plain(bound)
	return dialled == bound || dialled.Port() == bound.Port() && bound.Addr().IsUnspecified()
}

// TCPListener returns the process that listens on a local address.
func TCPListener(addr netip.AddrPort) PID {
	for _, s := range tcpSockets() {
		if s.listening() && Reaches(addr, s.local) {
			return s.owner()
		}
	}
	return 0
}

// SocketsOn returns the sockets that listen on some ports, as true, and those that this host has made to such a port of another.
func SocketsOn(isAmong func(port uint16) bool) map[Socket]bool {
	found, all, isLocal := map[Socket]bool{}, tcpSockets(), Local()
	for _, s := range all {
		isAccepted := func(l tcpSocket) bool { return l.listening() && Reaches(s.local, l.local) }
		switch {
		case s.Socket == 0:
		case s.listening() && isAmong(s.local.Port()):
			found[s.Socket] = true
		case isAmong(s.remote.Port()) && !isLocal(s.remote.Addr()) && !slices.ContainsFunc(all, isAccepted):
			found[s.Socket] = false
		}
	}
	return found
}

// FarEndOf returns the other socket of a TCP connection within this host, or 0 while that has not
// been accepted. A connection may tell for itself, since NAT can hide the other end's address.
func FarEndOf(conn net.Conn) Socket {
	if telling, tells := conn.(interface{ FarEnd() Socket }); tells {
		return telling.FarEnd()
	}
	near, far := ends(conn)
	return SocketFor(far, near, 0)
}

// tcpPeer returns the process at the other end of a connection within this host.
func tcpPeer(conn net.Conn) PID {
	if socket := FarEndOf(conn); socket != 0 {
		return socket.owner()
	}
	if _, far := ends(conn); IsLocal(far.Addr()) {
		return TCPListener(far)
	}
	return 0
}

// ownSocket is a TCP socket, and whether a certain process has it open.
type ownSocket struct {
	tcpSocket
	held bool
}

func (p PID) tcpSockets() (sockets []ownSocket) {
	all, held := tcpSockets(), map[Socket]bool{}
	for _, s := range p.Sockets() {
		held[s] = true
	}
	for _, s := range all {
		sockets = append(sockets, ownSocket{s, held[s.Socket]})
	}
	return sockets
}

// ServesAlone says whether p has the sockets at a local address, and no other process has any. A
// connection to that address has then come to p, whatever NAT has made of its source.
func (p PID) ServesAlone(addr netip.AddrPort) bool {
	serves := false
	for _, s := range p.tcpSockets() {
		if s.Socket == 0 || !Reaches(addr, s.local) || !s.listening() && !s.established() {
			continue
		}
		if !s.held {
			return false
		}
		serves = true
	}
	return serves
}

// Connection is one between a process and another host.
type Connection struct {
	// Socket is 0 until the process has accepted it.
	Socket
	Local, Remote netip.AddrPort
	// Incoming means that it has come to a socket that the process listens on.
	Incoming bool
}

// Connections returns those of p.
func (p PID) Connections() (connections []Connection) {
	sockets, isLocal := p.tcpSockets(), Local()
	listeners := slices.DeleteFunc(slices.Clone(sockets), func(s ownSocket) bool { return !s.held || !s.listening() })
	for _, s := range sockets {
		if !s.established() || isLocal(s.remote.Addr()) {
			continue
		}
		incoming := slices.ContainsFunc(listeners, func(l ownSocket) bool { return Reaches(s.local, l.local) })
		if s.held || incoming && s.Socket == 0 {
			connections = append(connections, Connection{s.Socket, s.local, s.remote, incoming})
		}
	}
	return connections
}

// Traffic returns how many bytes have crossed one of p's connections, or zeros if that cannot be told.
func (p PID) Traffic(s Socket) (sent, received uint64) {
	_ = p.WithSocket(s, func(fd int) error {
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err == nil {
			sent, received = info.Bytes_sent, info.Bytes_received
		}
		return err
	})
	return sent, received
}

// Cut shuts one of p's connections down, so that p and its other end both see it close.
func (p PID) Cut(s Socket) error {
	return p.WithSocket(s, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) })
}
