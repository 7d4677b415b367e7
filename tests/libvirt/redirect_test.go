package libvirt_test

import (
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// leases returns the kernel's sets of redirected addresses, as nft prints them.
func (h *host) leases() (sets string) {
	h.t.Helper()
	for _, name := range []string{"peers4", "peers6"} {
		nft := h.start("nft", "list", "set", "inet", "qrdma", name)
		nft.Wait() // it fails if there is no table
		sets += nft.Output()
	}
	return sets
}

func (h *host) awaitRedirect(address string) {
	h.t.Helper()
	lab.Eventually(h.t, h.name+" to redirect "+address, func() bool { return strings.Contains(h.leases(), address+" ") })
}

// migratesAlone checks that virsh moves the guest, and that no daemon has a part in it.
func (g *guest) migratesAlone(options ...string) {
	from, t := g.on, g.on.t
	t.Helper()
	carried := func() int { return strings.Count(from.daemon.Log()+from.peer.daemon.Log(), "migration started") }
	before := carried()
	g.hurry()
	g.startMigration(options...).Expect(0)
	if g.runsOn(from.peer); carried() != before {
		t.Error("a daemon has carried the migration")
	}
}

func TestPlainVirshGoesThroughTheRedirect(t *testing.T) {
	a, _ := hosts(t, redirectOn)
	g := a.boot(a.stock())
	for _, way := range []string{"", "--parallel", "--p2p", "--p2p --parallel --parallel-connections 4"} {
		t.Log("virsh migrate", way)
		from := g.on
		r := g.migrate(strings.Fields(way)...)
		g.placedDirectly(r)
		placedPrivately(t, r)
		if !r.Encrypted || r.DowntimeMS == nil || g.on.latest(g).DowntimeMS == nil {
			t.Errorf("the reports lack encryption or the downtime:\n%+v\n%+v", r, g.on.latest(g))
		}
		g.logsSay(r, "downtime_ms=")
		if m := from.metrics(); m[`qrdma_migration_downtime_seconds_count{role="source"}`] == 0 || m[`qrdma_migration_duration_seconds_count{role="source"}`] == 0 {
			t.Errorf("the histograms are empty: %v", m)
		}
	}
	finds(t, a.examine(0), "redirect to hostb", "ok", "192.0.2.2")
}

// The settings name only the IPv4 address, so the other is the peer's own claim.
func TestTheRedirectTakesIPv6AndPostcopy(t *testing.T) {
	a, b := idleHosts(t)
	addresses := map[*host]string{a: "2001:db8::1", b: "2001:db8::2"}
	for h, address := range addresses {
		h.run("ip", "address", "add", address+"/64", "dev", "eth0", "nodad")
		defer h.run("ip", "address", "delete", address+"/64", "dev", "eth0")
	}
	b.serve(redirectOn)
	a.serve(redirectOn)
	a.awaitRedirect(addresses[b])
	g := a.boot(spec{backing: plain, more: asRoot})
	g.placedDirectly(g.migrate("--parallel", "--migrateuri", "tcp://["+addresses[b]+"]"))

	virsh := g.startPostcopy()
	g.hurryPostcopy()
	g.placedUntilPostcopy(g.arrives(virsh))
}

func TestDisksGoThroughTheDaemonsUnderTheCap(t *testing.T) {
	a, b := hosts(t, redirectOn, "max-bandwidth: 64KiB")
	disks := []localDisk{a.newDisk("vda"), a.newDisk("vdb")}
	g := a.boot(spec{backing: plain, devices: disks[0].xml + disks[1].xml})
	began := time.Now()
	virsh := g.startMigration("--copy-storage-all")
	const arrived = `qrdma_bytes_total{kind="disk",role="destination"}`
	lab.Eventually(t, "a disk to move", func() bool { return virsh.Exited() || b.metrics()[arrived] > 64<<10 })
	if got := b.metrics()[arrived]; got > time.Since(began).Seconds()*(64<<10)+256<<10 {
		t.Errorf("%v bytes have crossed in %v", got, time.Since(began))
	}
	lab.Contains(t, a.run(lab.Binary, "status"), g.name+": copying a disk to hostb")

	t.Log("a peer reaches nothing but what the domain's QEMU has opened for it")
	nbd, migration := b.listenersOf(g)
	other := b.boot(spec{devices: "<serial type='tcp'><source mode='bind' host='0.0.0.0' service='49210'/></serial>"})
	defer b.listen(":49211").Close()
	at := func(port uint16) netip.AddrPort { return netip.AddrPortFrom(netip.MustParseAddr(b.ip()), port) }
	for _, c := range []struct {
		guest *guest
		port  uint16
		disks bool
		says  string
	}{
		{g, nbd, false, "is its NBD server"},
		{g, migration, true, "is not its NBD server"},
		{g, 16509, true, "not in the redirect-ports"}, // libvirtd
		{g, 16509, false, "not in the redirect-ports"},
		{g, 49210, true, "does not listen"},
		{g, 49211, true, "does not listen"},
		{g, 49211, false, "does not listen"},
		{other, 49210, true, "is not waiting for a migration"},
		{other, nbd, true, "is not waiting for a migration"},
	} {
		lab.Contains(t, a.refusalOf(rdmaproto.Hello{GuestUUID: c.guest.uuidText(), Listener: at(c.port), Disks: c.disks}), c.says)
	}

	a.reload("reloaded", redirectOn)
	b.reload("reloaded", redirectOn)
	g.hurry()
	g.placedDirectly(g.arrives(virsh))
	for _, disk := range disks {
		disk.isOn(b)
	}
	if got := b.metrics()[arrived]; got < 2*diskSize {
		t.Errorf("only %v bytes of the disks have gone through the daemons", got)
	}
}

// listenersOf returns the ports of an incoming guest. libvirt takes the migration's first.
func (h *host) listenersOf(g *guest) (nbd, migration uint16) {
	h.t.Helper()
	pid := g.process(h)[strings.LastIndex(g.process(h), "/")+1:]
	var ports []uint16
	for line := range strings.Lines(h.run("ss", "--listening", "--tcp", "--numeric", "--processes", "--no-header")) {
		if local := strings.Fields(line)[3]; strings.Contains(line, "pid="+pid+",") {
			ports = append(ports, netip.MustParseAddrPort("0.0.0.0"+local[strings.LastIndex(local, ":"):]).Port())
		}
	}
	if len(ports) < 2 {
		h.t.Fatalf("%s listens on %v", g.name, ports)
	}
	return slices.Max(ports), slices.Min(ports)
}

func TestAPeerCannotReachADeviceOfTheIncomingDomain(t *testing.T) {
	a, b := hosts(t, redirectOn)
	g := a.boot(spec{devices: "<serial type='tcp'><source mode='bind' host='0.0.0.0' service='49212'/></serial>"})
	virsh := g.startSlowly()
	for _, disks := range []bool{false, true} {
		hello := rdmaproto.Hello{GuestUUID: g.uuidText(), Listener: netip.MustParseAddrPort(b.ip() + ":49212"), Disks: disks}
		lab.Contains(t, a.refusalOf(hello), "one of its devices'")
	}
	g.hurry()
	virsh.Expect(0)
	g.runsOn(b)
}

func TestTheRedirectLeavesOtherTrafficAndOtherRulesAlone(t *testing.T) {
	a, b := idleHosts(t)
	a.run("nft", "add table inet own; add chain inet own out { type filter hook output priority 0; }; add rule inet own out tcp dport 9 drop")
	own := a.run("nft", "list", "ruleset")
	b.serve(redirectOn)
	a.serve(redirectOn)

	t.Log("a service on a migration port is reached at once, and soon without the daemon")
	// The server speaks first, as NBD does, and the client begins as QEMU does.
	b.start(lab.NeedProgram(t, "socat"), "-d", "-d", "TCP4-LISTEN:49200,fork,reuseaddr", "SYSTEM:echo $SOCAT_PEERADDR; cat").AwaitLog("listening")
	converse := func() {
		t.Helper()
		if got := a.run("sh", "-c", "printf QEVM | socat -t 60 - TCP4:hostb:49200"); got != a.ip()+"\nQEVM" {
			t.Errorf("the client got %q", got)
		}
	}
	converse()
	lab.Eventually(t, "the port to be let by", func() bool {
		return strings.Contains(a.run("nft", "list", "set", "inet", "qrdma", "others4"), "49200")
	})
	a.daemon.Signal(syscall.SIGSTOP)
	converse()
	a.daemon.Signal(syscall.SIGCONT)
	if strings.Contains(a.daemon.Log(), "WARN") {
		t.Error("the daemon has taken the service for a migration")
	}

	a.daemon.Signal(syscall.SIGTERM)
	a.daemon.Expect(0)
	if now := a.run("nft", "list", "ruleset"); now != own {
		t.Errorf("the rules were\n%s\nand are now\n%s", own, now)
	}
	t.Log("with the daemon stopped, QEMU migrates alone")
	a.boot(spec{}).migratesAlone()
}

func TestAFlushedRuleSetIsMendedAndBreaksNoMigration(t *testing.T) {
	a, b := hosts(t, redirectOn)
	g := a.boot(spec{})
	virsh := g.startSlowly("--parallel")
	a.run("nft", "flush", "ruleset")
	a.awaitRedirect(b.ip())
	lab.Contains(t, a.run("nft", "list", "ruleset"), "redirect to :1002") // which no user could take over
	g.hurry()
	g.placedDirectly(g.arrives(virsh))
}

func TestAPeerWithoutADaemonGetsPlainQEMU(t *testing.T) {
	a, b := hosts(t, redirectOn)
	disk := a.newDisk("vda")
	g := a.boot(spec{devices: disk.xml})
	b.daemon.Signal(syscall.SIGTERM)
	b.daemon.Expect(0)
	g.migratesAlone("--parallel", "--copy-storage-all") // while the lease still holds
	disk.isOn(b)
	a.daemon.AwaitLog("a peer's daemon does not answer")
	lab.Contains(t, a.run(lab.Binary, "status"), "redirect to hostb", "connection refused")
}

func TestAKilledDaemonsLeasesRunOut(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	g := a.boot(spec{})
	a.daemon.Kill()
	lab.Contains(t, a.leases(), "timeout 10s")
	lab.Eventually(t, "the lease to end", func() bool { return !strings.Contains(a.leases(), b.ip()) })
	g.migratesAlone()
}

func TestADaemonAtItsLimitLeavesARedirectedMigrationToQEMU(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn, "max-migrations: 1")
	first := a.boot(spec{})
	virsh := first.startSlowly()
	for i, h := range []*host{a, a, b, b} {
		h.reload("reloaded", redirectOn, "max-migrations: 1")
		h.peer.reload("reloaded", redirectOn)
		a.boot(spec{}).migratesAlone(ways(i)...)
	}
	a.daemon.AwaitLog("a migration is left to plain QEMU")
	first.hurry()
	first.arrives(virsh)
}

func TestRequireEncryptionRefusesWhatTheDaemonsCannotCarry(t *testing.T) {
	a, b := hosts(t, redirectOn, "require-encryption: true")
	g := a.boot(spec{})
	refused := func(options ...string) {
		t.Helper()
		g.startMigration(options...).Expect(1)
		if g.runsOn(a); !g.is(b, libvirt.DomainShutoff) {
			t.Fatal("the guest has gone in the clear")
		}
	}
	b.daemon.Kill()
	refused()
	a.daemon.AwaitLog("require-encryption is set")

	t.Log("the guard outlives the daemon")
	a.daemon.Signal(syscall.SIGTERM)
	a.daemon.Expect(0)
	refused("--parallel")

	b.restart()
	a.restart()
	if r := g.migrate(); r.Status != report.Completed || !r.Encrypted {
		t.Errorf("the report: %+v", r)
	}

	t.Log("a daemon that starts without the redirect takes the guard away")
	a.daemon.Kill()
	a.serve()
	if rules := a.run("nft", "list", "ruleset"); rules != "" {
		t.Errorf("rules are left:\n%s", rules)
	}
}

func TestAHostKnowsItselfByAnyName(t *testing.T) {
	a, b := idleHosts(t)
	lab.Run(t, lab.Binary, "certs", "--renew", "--out", a.dir+"/pki", "hosta,hosta.example.org,"+a.ip(), "hostb,hostb.example.org,"+b.ip())
	g := a.boot(spec{})
	for _, names := range []map[*host]string{{a: "hosta.example.org", b: "hostb.example.org"}, {a: a.ip(), b: b.ip()}} {
		peers := "peers: [" + names[a] + ", " + names[b] + "]"
		a.serve(peers)
		b.serve(peers)
		to := g.on.peer
		g.hurry()
		g.on.run("virsh", "migrate", "--live", g.name, to.libvirtURI(), "--migrateuri", "unix:///run/qrdma/"+names[to]+"/sock")
		g.runsOn(to)
		g.placedDirectly(to.ended(g))
		a.start(lab.Binary, "migrate", g.name, names[a]).Expect(2, "is this host")
	}
}
