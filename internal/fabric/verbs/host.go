package verbs

import (
	"net"
	"net/netip"

	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
)

// System is this host's own [Library].
type System struct{}

// Addresses implements [Library].
func (System) Addresses() (prefixes []netip.Prefix, err error) {
	addrs, err := net.InterfaceAddrs()
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes, err
}

// Source implements [Library]. To connect a UDP socket asks the routing table, and sends nothing.
func (System) Source(peer netip.Addr) netip.Addr {
	socket, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, 1)))
	if err != nil {
		return netip.Addr{}
	}
	defer socket.Close()
	return socket.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}

// LockedMemory implements [Library].
func (System) LockedMemory() (limit, pinned uint64) { return memlock.Limit(), memlock.Pinned() }
