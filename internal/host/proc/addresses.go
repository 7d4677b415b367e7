package proc

import (
	"net"
	"net/netip"
	"slices"
)

// Addresses returns this host's IP addresses, without zones.
func Addresses() (addrs []netip.Addr) {
	assigned, _ := net.InterfaceAddrs() // a host whose addresses cannot be read seems to have none
	for _, a := range assigned {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs
}

// IsLocal says whether a connection to an address stays on this host.
func IsLocal(addr netip.Addr) bool { return Local()(addr) }

// Local returns [IsLocal] as of now, for many addresses.
func Local() func(netip.Addr) bool {
	own := Addresses()
	return func(addr netip.Addr) bool {
		addr = addr.Unmap().WithZone("")
		return addr.IsLoopback() || addr.IsUnspecified() || slices.Contains(own, addr)
	}
}
