package redirect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/advice"
)

// A socket that has the mark is routed to loopback, and its addresses stay as they are. So the
// host's filters see a local connection, connection tracking plays no part, and the connection
// stays on this host whatever becomes of the table or the daemon.

const (
	routingTable = 49300
	rulePriority = 1
)

// routing returns the policy rule and its route. Both claim to be the kernel's, since
// systemd-networkd removes all others that it has not made itself.
func (f family) routing() (*netlink.Rule, *netlink.Route) {
	rule := netlink.NewRule()
	rule.Family, rule.Priority, rule.Protocol = int(f.protocol), rulePriority, unix.RTPROT_KERNEL
	rule.Mark, rule.Table = Mark, routingTable
	size := f.loopback.BitLen()
	return rule, &netlink.Route{
		Table: routingTable, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, Protocol: unix.RTPROT_KERNEL,
		LinkIndex: loopbackIndex, Dst: &net.IPNet{IP: make(net.IP, size/8), Mask: net.CIDRMask(0, size)},
	}
}

// addRoute does nothing if the route is there.
func (f family) addRoute() error {
	rule, route := f.routing()
	for _, err := range []error{netlink.RouteAdd(route), netlink.RuleAdd(rule)} {
		if err != nil && !errors.Is(err, os.ErrExist) {
			return advice.With(fmt.Errorf("route IPv%s packets with the mark %#x to loopback: %w", f.name, Mark, err), "redirect needs CAP_NET_ADMIN, and a kernel with policy routing")
		}
	}
	return nil
}

func removeRoutes() {
	for _, f := range families {
		rule, route := f.routing()
		_ = netlink.RuleDel(rule) // neither need be there
		_ = netlink.RouteDel(route)
	}
}

// writeRouting hands a marked SYN to the daemon's listener, and keeps a marked flow from leaving
// the host if its route has gone. A firewall may overwrite marks, so the rules note the flows that
// have it ahead of the host's own, and act on those behind them.
func (r Rules) writeRouting(b *batch, output *nftables.Chain) {
	const markTime = 10 * time.Second
	arriving := b.hook("arriving", nftables.ChainHookPrerouting, first)
	leaving := b.hook("leaving", nftables.ChainHookPostrouting, first)
	// firewalld's check of the reverse path drops a packet that has its socket already.
	deliver := b.hook("deliver", nftables.ChainHookPrerouting, last)
	b.rule(leaving, toLoopback, accept)
	for i, f := range families {
		marked := b.set(f.changingSet("marked", markTime))
		b.rule(output, isMarked, f.change(marked, unix.NFT_DYNSET_OP_UPDATE))
		b.rule(leaving, f.isIn(marked, false), drop)
		b.rule(arriving, isMarked, fromLoopback, isSYN, f.change(marked, unix.NFT_DYNSET_OP_UPDATE)) // NAT may have changed it
		arrives := slices.Concat(fromLoopback, isSYN, f.isIn(marked, false))
		if port := r.listeners[i]; port != 0 {
			b.rule(deliver, arrives, steps{
				&expr.Immediate{Register: 1, Data: f.loopback.AsSlice()},
				&expr.Immediate{Register: 2, Data: be16(port)},
				&expr.TProxy{Family: f.protocol, RegAddr: 1, RegPort: 2},
			}, accept)
		}
		b.rule(deliver, arrives, drop) // a QEMU of this host may listen on the same port
	}
}

func mark(fd int, value uint32) error {
	return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, int(value))
}

// control makes a dialler's or a listener's Control of what sets socket options.
func control(set func(fd int) error) func(string, string, syscall.RawConn) error {
	return func(_, _ string, raw syscall.RawConn) (err error) {
		closed := raw.Control(func(fd uintptr) { err = set(int(fd)) })
		return errors.Join(closed, err)
	}
}

// listen opens the socket to which the table hands marked connections. The kernel hands them only to a
// transparent one, which takes a capability to make, so no user can take the port over from a dead daemon.
// Its packets have the mark too, so that one rule in a firewall lets both directions by.
func (f family) listen() (*net.TCPListener, error) {
	config := net.ListenConfig{Control: control(func(fd int) error {
		return errors.Join(unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1), mark(fd, Mark))
	})}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp", netip.AddrPortFrom(f.loopback, 0).String())
	if errors.Is(err, os.ErrPermission) {
		return nil, advice.With(err, "redirect needs CAP_NET_ADMIN")
	} else if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}
