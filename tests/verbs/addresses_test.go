package verbs_test

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/session"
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

// Each step changes the two hosts, and then sends one batch to a daemon at the far one.
func TestVerbsRDMAKeepsToTheNetworkThatWasDialled(t *testing.T) {
	h := newFarHost(t, 2)
	first, second := h.links[0], h.links[1]
	sh(t, "ip -n %s link set lo up", h.namespace) // without ::1, Go listens on IPv4 alone
	serve := func(flags ...string) (port uint16) {
		daemon := lab.Start(t, slices.Concat(h.prefix(), []string{lab.Binary, "serve", "--insecure", "--listen", "[::]:0", "--socket-dir", lab.TempDir(t, "") + "/run"}, flags)...)
		return netip.MustParseAddrPort(daemon.AwaitLog(`listening.* address=(\S+)`)).Port()
	}
	port := serve()
	// expect takes the far devices that are left, and which of them is to get the batch, if any.
	expect := func(what string, source *rdma.Provider, dialled netip.Addr, devices []device, want device) {
		t.Helper()
		meters := map[device]func() uint64{}
		for _, d := range devices {
			meters[d] = d.meter(t)
		}
		link, err := check(t, session.Config{RDMA: source}, netip.AddrPortFrom(dialled, port).String())
		lab.Check(t, err)
		if (link.Transport == session.RDMA) != (want != device{}) {
			t.Errorf("%s: the transport is %s: %s", what, link.Transport, link.Reason)
		}
		const batch = 512 << 10 // a few packets may still come from the step before, as its connection closes
		for d, received := range meters {
			if bytes := received(); (bytes >= batch) != (d == want) {
				t.Errorf("%s: %s has received %d bytes", what, d.name, bytes)
			}
		}
	}
	both, unnamed := []device{first.far, second.far}, new(rdma.Provider)
	expect("the first network", unnamed, first.far.addr, both, first.far)
	expect("the second network, by IPv6", unnamed, second.far.addr6(), both, second.far)
	expect("the source names another device", &rdma.Provider{Devices: []string{second.near.name}}, first.far.addr, both, second.far)
	expect("the source names another address", &rdma.Provider{Addresses: []netip.Addr{second.near.addr}}, first.far.addr, both, second.far)

	unnamedPort := port
	port = serve("--device", second.far.name)
	expect("the destination names another device", unnamed, first.far.addr, both, second.far)
	port = unnamedPort

	sh(t, "rdma link delete %s", first.near.name)
	expect("only the destination has a device on the dialled network", unnamed, first.far.addr, both, device{})

	sh(t, "rdma link delete %s", first.far.name)
	expect("the dialled address has no device", unnamed, first.far.addr, []device{second.far}, second.far)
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
