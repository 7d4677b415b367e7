package libvirt_test

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestPlainVirshGoesThroughTheRedirect(t *testing.T) {
	a, b := hosts(t, redirectOn)
	noClearBytes(a, b)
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

func TestDisksGoThroughTheDaemonsUnderTheCap(t *testing.T) {
	a, b := hosts(t, redirectOn, "max-bandwidth: 64KiB")
	noClearBytes(b)
	disks := []localDisk{a.newDisk("vda"), a.newDisk("vdb")}
	g := a.boot(spec{backing: plain, devices: disks[0].xml + disks[1].xml})
	began := time.Now()
	virsh := g.startMigration("--copy-storage-all")
	const arrived = `qrdma_bytes_total{kind="disk",role="destination"}`
	lab.Eventually(t, "a disk to move", func() bool { return virsh.Exited() || b.metrics()[arrived] > 64<<10 })
	if got := b.metrics()[arrived]; got > time.Since(began).Seconds()*(64<<10)+256<<10 {
		t.Errorf("%v bytes have crossed in %v", got, time.Since(began))
	}
	lab.Contains(t, a.run(lab.Binary, "status"), g.name, "to hostb", "running")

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
		{g, 16509, true, "does not listen"}, // libvirtd
		{g, 16509, false, "does not listen"},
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
		lab.Contains(t, a.refusalOf(hello), "does not listen for a migration")
	}
	g.hurry()
	virsh.Expect(0)
	g.runsOn(b)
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
