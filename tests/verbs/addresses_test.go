package verbs_test

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// Each script puts an interface named upper on the device's, which is lower.
func TestVerbsAnAddressAboveThePortIsFound(t *testing.T) {
	labDevice(t)
	for name, script := range map[string]string{
		"a VLAN":    "ip link add link $lower name $upper type vlan id 7",
		"a macvlan": "ip link add link $lower name $upper type macvlan mode bridge",
		"a bridge":  "ip link add $upper type bridge; ip link set $lower master $upper",
		"a bond":    "ip link add $upper type bond mode active-backup; ip link set $lower down; ip link set $lower master $upper",
	} {
		t.Run(name, func(t *testing.T) {
			d, upper := newDevice("below", 1), newDevice("above", 1)
			d.deleteLater(t)
			upper.deleteLater(t)
			sh(t, "lower=%s upper=%s; ip link add $lower type dummy; %s; %s; ip link set $lower up; ip link set $upper up; ip address add %v/24 dev $upper",
				d.link, upper.link, d.add(), script, upper.addr)
			provider := &rdma.Provider{Devices: []string{d.name}}
			lab.Eventually(t, "the kernel to give the port the address", func() bool { return slices.Contains(provider.Locals(), upper.addr) })
			port := fabrictest.Listen(t, provider, netip.Addr{})
			lab.Contains(t, port.Addrs()[0], upper.addr.String()+":")
			port.Connect(t).Deliver(t)
		})
	}
}

func TestVerbsTheAddressFollowsTheWayToThePeer(t *testing.T) {
	d := spareDevice(t)
	sh(t, "ip address add 10.1.1.1/24 dev %s; ip address add 10.1.2.1/24 dev %[1]s; ip route add 10.9.0.0/16 via 10.1.2.254", d.link)
	session := netip.MustParseAddr("127.0.0.1")
	for _, provider := range []*rdma.Provider{{}, {Devices: []string{d.name}}} {
		lab.Eventually(t, "the kernel to give the port the addresses", func() bool { return slices.Contains(provider.Locals(), netip.MustParseAddr("10.1.2.1")) })
		for peer, want := range map[string]string{
			"10.1.1.7": "10.1.1.1", "10.1.2.7": "10.1.2.1", "10.9.3.3": "10.1.2.1", d.addr6().Next().String(): d.addr6().String(),
		} {
			listener, err := provider.Listen(session, []netip.Addr{netip.MustParseAddr(peer)}, fabrictest.Options(t))
			lab.Check(t, err)
			if listener.Close(); netip.MustParseAddrPort(listener.Addrs()[0]).Addr().String() != want {
				t.Errorf("for %s, %+v listens on %v", peer, provider, listener.Addrs())
			}
			links, err := provider.Links([]string{netip.AddrPortFrom(netip.MustParseAddr(peer), 1).String()}, fabrictest.Options(t))
			if lab.Check(t, err); provider.Devices != nil {
				lab.Contains(t, links[0].String(), "from "+want+" ")
			}
		}
	}
}

func TestVerbsADeviceWithoutAnAddressIsNotOpened(t *testing.T) {
	used := labDevice(t)
	idle := newDevice("idle", 1)
	idle.deleteLater(t)
	sh(t, "ip link add %s up type dummy; %s", idle.link, idle.add())
	daemon, address := startDaemon(t, "--insecure")
	_, err := check(t, overRDMA(new(rdma.Provider)), address)
	lab.Check(t, err)
	var open []string
	files, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", daemon.PID()))
	lab.Check(t, err)
	for _, file := range files {
		target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%s", daemon.PID(), file.Name()))
		if name, found := strings.CutPrefix(target, "/dev/infiniband/"); found {
			device, _ := os.ReadFile("/sys/class/infiniband_verbs/" + name + "/ibdev")
			open = append(open, strings.TrimSpace(string(device)))
		}
	}
	if !slices.Contains(open, used.name) || slices.Contains(open, idle.name) {
		t.Errorf("the daemon has %v open", open)
	}
}
