package libvirt_test

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/daemon/state"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// These tests give the hosts the networks and the firewalls of real ones.

// addAddress gives a device of the host one more address until the test ends.
func (h *host) addAddress(prefix, device string) {
	h.t.Helper()
	h.run("ip", "address", "add", prefix, "dev", device, "nodad")
	h.t.Cleanup(func() { h.run("ip", "address", "delete", prefix, "dev", device) })
}

// link joins the host to another network namespace by a device of that name in each.
func (h *host) link(device, pid string) {
	h.t.Helper()
	own := strconv.Itoa(h.init)
	lab.Run(h.t, "ip", "link", "add", device, "netns", own, "type", "veth", "peer", "name", device, "netns", pid)
	h.t.Cleanup(func() { h.start("ip", "link", "delete", device).Wait() })
	for _, end := range []string{own, pid} {
		lab.Run(h.t, "nsenter", "--net", "--target", end, "ip", "link", "set", device, "up")
	}
}

// migrationNetwork joins the hosts by eth1, on 198.51.100.0/24.
func migrationNetwork(a, b *host) {
	a.link("eth1", strconv.Itoa(b.init))
	a.addAddress("198.51.100.1/24", "eth1")
	b.addAddress("198.51.100.2/24", "eth1")
}

func (h *host) receivedOn(device string) int {
	h.t.Helper()
	bytes, err := strconv.Atoi(strings.TrimSpace(h.run("cat", "/sys/class/net/"+device+"/statistics/rx_bytes")))
	lab.Check(h.t, err)
	return bytes
}

// onlyByEth1 checks that a migration brings a host the guest by that device, and next to nothing by the other.
func (h *host) onlyByEth1(migrate func()) {
	h.t.Helper()
	management, migration := h.receivedOn("eth0"), h.receivedOn("eth1")
	migrate()
	if management, migration = h.receivedOn("eth0")-management, h.receivedOn("eth1")-migration; management > diskSize/2 || migration < noiseSize {
		h.t.Errorf("%d bytes have come by the management network, and %d by that for migrations", management, migration)
	}
}

func TestPagesAndDisksTakeThePathThatQEMUDialled(t *testing.T) {
	a, b := hosts(t, redirectOn)
	migrationNetwork(a, b)
	noClearBytes(b)
	disk := a.newDisk("vda")
	g := a.boot(spec{devices: disk.xml})
	options := []string{"--copy-storage-all", "--migrateuri", "tcp://198.51.100.2"}
	lab.Contains(t, g.isRefused(options...), "198.51.100.2:49300", "listens on this address")
	b.serve(redirectOn, everywhere)
	b.onlyByEth1(func() { g.placedDirectly(g.migrate(options...)) })
	disk.isOn(b)
}

func TestMigrateAndEvacuateKeepToThePeersMigrationNetwork(t *testing.T) {
	lab.Long(t)
	a, b := idleHosts(t)
	migrationNetwork(a, b)
	a.configureLibvirt(`migration_host = "198.51.100.1"`)
	b.configureLibvirt(`migration_address = "198.51.100.2"`)
	a.serve(redirectOn, everywhere)
	b.serve(redirectOn, everywhere)
	noClearBytes(a, b)
	g := a.boot(spec{})
	// The commands' own checks cross the management network, so the counts begin with the migration.
	for _, command := range [][]string{{"evacuate", b.name}, {"migrate", g.name, a.name}} {
		to := g.on.peer
		g.limit(1)
		earlier := to.latest(g).ID
		client := g.on.start(append([]string{lab.Binary}, command...)...)
		g.awaitPages(client, earlier)
		management := to.receivedOn("eth0")
		g.hurry()
		if g.placedDirectly(g.arrives(client)); to.receivedOn("eth0")-management > MiB {
			t.Errorf("%s has used the management network", command[0])
		}
		a.run(lab.Binary, "uncordon")
	}
	b.onlyByEth1(func() { g.migrate("--migrateuri", "tcp://198.51.100.2") })
	a.onlyByEth1(func() { g.migrate() })
}

// hostc has the address of hostb too, and tells hosta so. hostd is a dead host whose address hostb has now.
func TestNoPeerDrawsAGuestByClaimingAnAddress(t *testing.T) {
	lab.Long(t)
	a, b := idleHosts(t)
	noClearBytes(b)
	lab.Run(t, lab.Binary, "certs", "--out", a.dir+"/pki", "hostc,203.0.113.3")
	c := lab.Start(t, "unshare", "--net", "sh", "-c", fmt.Sprintf(
		"ip link set lo up && ip address add %s/32 dev lo && ip address add 2001:db8::2/128 dev lo && exec %s serve --config /dev/null --name hostc --tls-dir %s/pki/hostc --socket-dir %[3]s/c",
		b.ip(), lab.Binary, a.dir))
	c.AwaitLog("listening")
	a.link("eth2", strconv.Itoa(c.PID()))
	a.addAddress("203.0.113.1/24", "eth2")
	lab.Run(t, "nsenter", "--net", "--target", strconv.Itoa(c.PID()), "ip", "address", "add", "203.0.113.3/24", "dev", "eth2")
	withIPv6(a, b)
	b.serve(redirectOn, everywhere)
	g := a.boot(spec{})

	claims := func() bool { return strings.Contains(fmt.Sprint(a.status().Redirect[0].Addresses), "2001:db8::2") }
	a.serve(redirectOn, "peers: [hostc=203.0.113.3]")
	lab.Eventually(t, "hostc to claim the addresses", claims)
	lab.Contains(t, g.isRefused(), "not among this host's peers")

	a.serve(redirectOn, "peers: [hostc=203.0.113.3, hostd="+b.ip()+", hostb]")
	lab.Eventually(t, "hostc to claim the addresses", claims)
	g.placedDirectly(g.migrate("--migrateuri", "tcp://[2001:db8::2]"))
	if strings.Contains(c.Log(), "migration") {
		t.Errorf("hostc has heard of the guest:\n%s", c.Log())
	}
}

func TestADeadSecondAddressOfAPeerDoesNoHarm(t *testing.T) {
	lab.Long(t)
	a, b := idleHosts(t)
	noClearBytes(b)
	a.addAddress("198.51.100.1/24", "eth0")
	a.run("sh", "-c", "{ echo 198.51.100.9 hostb; cat /etc/hosts; } >/run/hosts && mount --bind /run/hosts /etc/hosts")
	defer a.run("umount", "/etc/hosts")
	b.serve(redirectOn)
	a.serve(redirectOn)
	g := a.boot(spec{})
	g.placedDirectly(g.migrate("--parallel"))
}

func withIPv6(a, b *host) {
	a.addAddress("2001:db8::1/64", "eth0")
	b.addAddress("2001:db8::2/64", "eth0")
}

func TestTheRedirectTakesIPv6AndPostcopy(t *testing.T) {
	a, b := hosts(t, redirectOn, everywhere)
	withIPv6(a, b)
	noClearBytes(a, b)
	g := a.boot(spec{backing: plain, more: asRoot})
	g.placedDirectly(g.migrate("--parallel", "--migrateuri", "tcp://[2001:db8::2]"))

	virsh := g.startPostcopy()
	g.hurryPostcopy()
	g.placedUntilPostcopy(g.arrives(virsh))
}

func TestASecondaryAddressAndAMasqueradeAreCarried(t *testing.T) {
	a, b := hosts(t, redirectOn, everywhere)
	noClearBytes(a, b)
	a.addAddress("198.51.100.1/24", "eth0")
	b.addAddress("198.51.100.2/24", "eth0")
	b.addAddress("198.51.100.3/24", "eth0")
	disk := a.newDisk("vda")
	g := a.boot(spec{devices: disk.xml})
	g.placedDirectly(g.migrate("--copy-storage-all", "--migrateuri", "tcp://198.51.100.3", "--listen-address", "198.51.100.3"))

	for _, h := range []*host{a, b} {
		h.run("nft", "table inet own { chain post { type nat hook postrouting priority 100; masquerade random; }; }")
	}
	g.placedDirectly(g.migrate("--copy-storage-all", "--parallel", "--migrateuri", "tcp://198.51.100.1"))
	disk.isOn(a)
}

func TestAFirewallThatDropsByDefault(t *testing.T) {
	a, b := hosts(t, redirectOn)
	noClearBytes(a, b)
	g := a.boot(spec{})
	firewall := func(h *host, loopback string) {
		h.run("nft", `add table inet own; delete table inet own; table inet own { chain out { type filter hook output priority 0; policy drop
			ct state established accept; `+loopback+`; tcp dport { 49300, 16509, 49299 } accept; }; }`)
	}
	t.Log("it needs to accept only loopback and the daemon's port")
	firewall(a, "oif lo accept")
	finds(t, a.examine(0), "redirect", doctor.OK, "migrations reach the daemon")
	g.placedDirectly(g.migrate())

	t.Log("where it leaves no way, the daemon and doctor name the rule, and virsh does not hang")
	firewall(b, "ip daddr 127.0.0.0/8 accept")
	lab.Contains(t, g.isRefused(), "this host's firewall", "nft insert rule inet own out")
	b.daemon.AwaitLog("migrations cannot reach the daemon")
	lab.Contains(t, b.run(lab.Binary, "status"), "0 of 1 peers redirected", "redirect: this host's firewall")
	b.followDoctor()
	g.placedDirectly(g.migrate("--parallel"))
}

func TestAFirewallThatOverwritesMarksLeaksNothing(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	noClearBytes(a, b)
	g := a.boot(spec{})
	a.run("nft", "table inet own { chain pre { type filter hook prerouting priority mangle; meta mark set ct mark; }; }")
	g.placedDirectly(g.migrate())

	t.Log("one that routes by them stalls a migration, until the rule that doctor names is added")
	virsh := g.startSlowly()
	b.run("nft", "table inet own { chain out { type route hook output priority mangle; meta mark set ct mark; }; }")
	b.followDoctor()
	g.hurry()
	g.placedDirectly(g.arrives(virsh))
}

// followDoctor runs the command in the remedy of each check that fails, after which none may.
func (h *host) followDoctor() {
	h.t.Helper()
	for _, f := range h.examine(1) {
		if f.Result == doctor.Fail {
			h.run("sh", "-c", regexp.MustCompile("`(.*)`").FindStringSubmatch(f.Remedy)[1])
		}
	}
	h.examine(0)
}

func TestDebiansFirewalld(t *testing.T) {
	lab.Long(t)
	for _, release := range []string{"firewalld-1.3", "firewalld-2.3"} {
		t.Run(release, func(t *testing.T) {
			root := lab.Item(t, release)
			a, b := hosts(t, redirectOn, everywhere)
			withIPv6(a, b)
			for _, h := range []*host{a, b} {
				h.start(lab.Script("firewalld"), root, "--add-port=49300/tcp", "--add-port=16509/tcp", "--add-masquerade").AwaitLog("firewalld is ready")
			}
			noClearBytes(a, b)
			lab.Contains(t, a.run("nft", "list", "tables"), "firewalld")
			disk := a.newDisk("vda")
			g := a.boot(spec{devices: disk.xml})
			for _, uri := range []string{"tcp://hostb", "tcp://hosta", "tcp://[2001:db8::2]", "tcp://[2001:db8::1]"} {
				finds(t, g.on.examine(0), "redirect", doctor.OK, "migrations reach the daemon")
				g.placedDirectly(g.migrate("--copy-storage-all", "--parallel", "--migrateuri", uri))
			}
			disk.isOn(a)
		})
	}
}

func TestAClusterOf500(t *testing.T) {
	a, b := idleHosts(t)
	peers := "peers: ["
	claimed := map[string][]string{}
	for n := range 500 {
		name := fmt.Sprint("node", n)
		peers += fmt.Sprintf("%s=10.9.%d.%d, ", name, n/250, n%250+1)
		for i := range 64 {
			claimed[name] = append(claimed[name], fmt.Sprintf("2001:db8:%x::%x", n+1, i+1))
		}
	}
	lab.Check(t, os.MkdirAll(a.path("/run/qrdma"), 0o755))
	lab.Check(t, state.File[map[string][]string]{Path: a.path("/run/qrdma/addresses.json"), Version: 1}.Save(claimed))
	b.serve(redirectOn, peers+"hosta, hostb]")
	a.serve(redirectOn, peers+"hosta, hostb]")
	noClearBytes(b)
	g := a.boot(spec{})
	g.placedDirectly(g.migrate("--parallel"))
	known := a.status().Redirect
	if len(known) != 501 || len(known[0].Addresses) != 65 {
		t.Errorf("the status has %d peers, and the first is %+v", len(known), known[0])
	}
}
