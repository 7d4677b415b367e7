package proc

import (
	"encoding/binary"
	"encoding/hex"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

// tcpSocket is a line of /proc/net/tcp. Its addresses are unmapped.
type tcpSocket struct {
	local, remote          netip.AddrPort
	listening, established bool
	// inode is "" while no process has the socket: before it is accepted, and after it is closed.
	inode string
}

func tcpSockets() (sockets []tcpSocket) {
	const established, listening = "01", "0A"
	for _, name := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		table, _ := os.ReadFile(name)
		for line := range strings.Lines(string(table)) {
			if f := strings.Fields(line); len(f) >= 10 && f[9] != "inode" {
				sockets = append(sockets, tcpSocket{parseAddr(f[1]), parseAddr(f[2]), f[3] == listening, f[3] == established, strings.TrimLeft(f[9], "0")})
			}
		}
	}
	return sockets
}

// parseAddr reads an address that the kernel prints as words in host order.
func parseAddr(text string) netip.AddrPort {
	host, port, _ := strings.Cut(text, ":")
	raw, _ := hex.DecodeString(host)
	number, _ := strconv.ParseUint(port, 16, 16)
	for i := 0; i+4 <= len(raw); i += 4 {
		binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
	}
	addr, _ := netip.AddrFromSlice(raw)
	return netip.AddrPortFrom(addr.Unmap(), uint16(number))
}

func plain(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap().WithZone(""), addr.Port())
}

// ends returns the addresses of a TCP connection.
func ends(conn net.Conn) (near, far netip.AddrPort) {
	return plain(conn.LocalAddr().(*net.TCPAddr).AddrPort()), plain(conn.RemoteAddr().(*net.TCPAddr).AddrPort())
}

func connectedInode(sockets []tcpSocket, local, remote netip.AddrPort) string {
	for _, s := range sockets {
		if s.inode != "" && s.local == local && s.remote == remote {
			return s.inode
		}
	}
	return ""
}

// Reaches says whether a connection to an address comes to a listener that is bound to another.
func Reaches(dialled, bound netip.AddrPort) bool {
	dialled, bound = plain(dialled), plain(bound)
	return dialled == bound || dialled.Port() == bound.Port() && bound.Addr().IsUnspecified()
}

func listenerInode(sockets []tcpSocket, addr netip.AddrPort) string {
	for _, s := range sockets {
		if s.listening && Reaches(addr, s.local) {
			return s.inode
		}
	}
	return ""
}

// TCPListener returns the process that listens on a local address.
func TCPListener(addr netip.AddrPort) PID { return owner(listenerInode(tcpSockets(), addr)) }

// tcpPeer returns the process at the other end of a connection within this host.
func tcpPeer(conn net.Conn) PID {
	near, far := ends(conn)
	sockets := tcpSockets()
	if inode := connectedInode(sockets, far, near); inode != "" {
		return owner(inode)
	}
	if near.Addr() == far.Addr() || far.Addr().IsLoopback() { // it is not accepted yet
		return owner(listenerInode(sockets, far))
	}
	if IsLocal(near.Addr()) {
		return 0
	}
	// The connection was redirected, and NAT has changed its source port too, to keep it apart
	// from another. That leaves no doubt if one process has all the connections to that address.
	var only PID
	for _, s := range sockets {
		if s.remote == near && s.inode != "" {
			p := owner(s.inode)
			if only != 0 && p != only {
				return 0
			}
			only = p
		}
	}
	return only
}

// HasRemoteClient says whether another host has a connection to a port that p listens on.
func (p PID) HasRemoteClient(port uint16) bool {
	return slices.ContainsFunc(tcpSockets(), func(s tcpSocket) bool {
		if !s.established || s.local.Port() != port || s.remote.Addr() == s.local.Addr() || s.remote.Addr().IsLoopback() {
			return false
		}
		_, holds := p.socket(s.inode)
		return holds || s.inode == ""
	})
}

// ServicePorts returns those of the wanted ports on which something other than a QEMU listens.
func ServicePorts(wanted func(port uint16) bool) (ports []uint16) {
	for _, s := range tcpSockets() {
		if port := s.local.Port(); s.listening && wanted(port) && !slices.Contains(ports, port) && !isQEMUs(s.inode) {
			ports = append(ports, port)
		}
	}
	slices.Sort(ports)
	return ports
}

// isQEMUs also counts a socket that nobody has any more, such as libvirt binds to try a port.
func isQEMUs(inode string) bool {
	p := owner(inode)
	return p == 0 || p.IsQEMU() || p.IsLibvirt()
}
