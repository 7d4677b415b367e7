package redirect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
)

const probeTime = 2 * time.Second

// Probe proves that a migration to each IP version among addrs would reach the daemon, by making a
// connection as one would. Nothing leaves this host. It needs CAP_NET_ADMIN.
func Probe(ctx context.Context, addrs []netip.Addr, ports config.Ports) error {
	if _, err := new(nftables.Conn).ListTables(); err != nil {
		return fmt.Errorf("read the rule set: %w", err)
	}
	if !inForce(new(nftables.Conn)) {
		return advice.With(fmt.Errorf("the nftables table %s is not in force", table.Name), "`journalctl -u qrdma-proxy` says why")
	}
	var proven []string
	for _, addr := range addrs {
		// libvirt gives out the last port last, so no QEMU is likely to be dialled there meanwhile.
		to := netip.AddrPortFrom(addr, ports.Last)
		if slices.Contains(proven, familyOf(addr).name) || addr.IsLinkLocalUnicast() {
			continue
		}
		route, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to)) // it sends nothing
		if err != nil {
			continue
		}
		from := route.LocalAddr().(*net.UDPAddr).IP
		_ = route.Close()
		dialer := net.Dialer{Timeout: probeTime, LocalAddr: &net.TCPAddr{IP: from}, Control: control(func(fd int) error { return mark(fd, Mark) })}
		conn, err := dialer.DialContext(ctx, "tcp", to.String())
		if err != nil {
			return errors.Join(context.Cause(ctx), noWay(to))
		}
		_ = conn.Close()
		proven = append(proven, familyOf(addr).name)
	}
	return nil
}

// noWay is the error of a marked connection that has not come to the daemon.
func noWay(to netip.AddrPort) error {
	cause := fmt.Errorf("this host's firewall keeps a connection to %v from the daemon, to which it goes by loopback", to.Addr())
	if commands := openings(); len(commands) > 0 {
		return advice.With(cause, "run `%s`, and add the same to the firewall's saved rules", strings.Join(commands, " && "))
	}
	return advice.With(cause, "accept packets with the mark %#x, as by `iptables -I INPUT -m mark --mark %#[1]x -j ACCEPT` and the same for OUTPUT and ip6tables", Mark)
}

// plainName is one that a shell and nft both take as it is.
var plainName = regexp.MustCompile(`^[A-Za-z_][\w.-]*$`)

// openings returns the commands that let marked packets by each filter that may have dropped them.
func openings() (commands []string) {
	names := map[nftables.TableFamily]string{nftables.TableFamilyINet: "inet", nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6"}
	chains, _ := new(nftables.Conn).ListChains()
	for _, c := range chains {
		kind := names[c.Table.Family]
		filters := c.Type != nftables.ChainTypeNAT && c.Hooknum != nil && *c.Hooknum != *nftables.ChainHookForward && *c.Hooknum <= *nftables.ChainHookPostrouting
		if filters && kind != "" && c.Table.Name != table.Name && plainName.MatchString(c.Table.Name) && plainName.MatchString(c.Name) {
			commands = append(commands, fmt.Sprintf("nft insert rule %s %s %s meta mark %#x accept", kind, c.Table.Name, c.Name, Mark))
		}
	}
	return commands
}
