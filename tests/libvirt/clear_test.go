package libvirt_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// These tests try each way in which a guest could cross in the clear.

// countClear returns what tells how many bytes have come to the host but for the daemons' and libvirt's
// own connections. It counts ahead of the guard, and leaves out each packet's headers.
func (h *host) countClear() func() int {
	h.t.Helper()
	h.run("nft", `add table inet clear; delete table inet clear; table inet clear {
		chain in { type filter hook prerouting priority -500
			iif != lo tcp dport != { 49300, 16509 } tcp sport != { 49300, 16509 } tcp flags & (syn | rst) == 0 counter
		}
	}`)
	h.t.Cleanup(func() { h.start("nft", "delete table inet clear").Wait() })
	return func() int {
		h.t.Helper()
		const leastHeaders = 52
		counts := regexp.MustCompile(`packets (\d+) bytes (\d+)`).FindStringSubmatch(h.run("nft", "list table inet clear"))
		packets, _ := strconv.Atoi(counts[1])
		bytes, _ := strconv.Atoi(counts[2])
		return bytes - packets*leastHeaders
	}
}

// noClearBytes fails the test if by its end a host has had more in the clear than the openings of
// some connections. That is less than a page.
func noClearBytes(hosts ...*host) {
	for _, h := range hosts {
		count := h.countClear()
		h.t.Cleanup(func() {
			if n := count(); n >= 2048 {
				h.t.Errorf("%d bytes have come to %s in the clear", n, h.name)
			}
		})
	}
}

var lastDisksPort = 10808

// newDisksPort never returns the same twice, since libvirt 9.0 keeps a chosen one reserved until it restarts.
func newDisksPort() string {
	lastDisksPort++
	return strconv.Itoa(lastDisksPort)
}

// eachWayFails tries one channel, multifd, a chosen port and disks, for a guest with one local disk.
func (g *guest) eachWayFails() {
	g.on.t.Helper()
	for _, way := range []string{"", "--parallel", "--migrateuri tcp://" + g.on.peer.name + ":4444", "--copy-storage-all --disks-port " + newDisksPort()} {
		g.isReset(strings.Fields(way + " --unsafe")...)
	}
}

// isReset checks that a migration fails by the source's guard, while no daemon there reads its counter.
func (g *guest) isReset(options ...string) {
	h := g.on
	h.t.Helper()
	count := func() string { return h.run("nft", "list counter inet qrdma refusals") }
	before := count()
	g.startMigration(options...).Expect(1)
	if g.runsOn(h); count() == before {
		h.t.Fatalf("the guard has not reset the migration with %q", options)
	}
}

// goesAlone checks that virsh moves the guest past the daemons, and returns the source's row for that.
func (g *guest) goesAlone(options ...string) report.Report {
	from, t := g.on, g.on.t
	t.Helper()
	const counter = `qrdma_migrations_total{result="bypassed",role="source"}`
	earlier, before := from.latest(g).ID, from.metrics()[counter]
	g.hurry()
	g.startMigration(options...).Expect(0)
	g.runsOn(from.peer)
	r := from.awaitRow(g, earlier)
	if r.Status != report.Bypassed || from.metrics()[counter] != before+1 {
		t.Fatalf("the source does not have one bypass, but %+v", r)
	}
	return r
}

func TestNoGuestLeavesWhileEitherDaemonIsDown(t *testing.T) {
	a, b := hosts(t, redirectOn)
	noClearBytes(b)
	disk := a.newDisk("vda")
	g := a.boot(spec{devices: disk.xml})

	t.Log("the destination's is killed")
	b.daemon.Kill()
	for _, way := range []string{"--unsafe", "--unsafe --parallel", "--copy-storage-all"} {
		lab.Contains(t, g.isRefused(strings.Fields(way)...), "connection refused", "start qrdma-proxy")
	}
	b.restart()

	t.Log("the source's is stopped")
	a.stop()
	g.eachWayFails()
	withIPv6(a, b)
	g.isReset("--unsafe", "--migrateuri", "tcp://[2001:db8::2]")
	a.restart()
	lab.Contains(t, a.run(lab.Binary, "status"), "while the daemon was not running, the guard reset")
	if r := g.migrate("--copy-storage-all"); !r.Encrypted {
		t.Errorf("the report: %+v", r)
	}
	disk.isOn(b)
}

func TestNoGuestLeavesAHostWhoseDaemonIsKilledOrFrozen(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	noClearBytes(b)
	g := a.boot(spec{devices: a.newDisk("vda").xml})
	a.daemon.Signal(syscall.SIGSTOP)
	g.eachWayFails()
	a.restart()

	t.Log("in mid-flight, with the rule set flushed too")
	virsh := g.startSlowly("--unsafe", "--parallel")
	a.daemon.Kill()
	a.run("nft", "flush", "ruleset")
	virsh.Expect(1)
	g.runsOn(a)
	a.restart()
	a.daemon.Kill()
	g.eachWayFails()
}

func TestAFaultyCertificateOrAnUnlistedHostIsRefused(t *testing.T) {
	a, b := hosts(t, redirectOn)
	noClearBytes(b)
	g := a.boot(spec{})

	b.reload("reloaded", redirectOn, "allowed-peers: [hostc]")
	lab.Contains(t, g.isRefused(), "not in the destination's allowed-peers")
	b.reload("reloaded", redirectOn, "peers: [hostb, hostc]")
	lab.Contains(t, g.isRefused("--parallel"), "not among the peers of hostb", "add the host")
	b.reload("reloaded", redirectOn)

	a.reload("reloaded", redirectOn, "peers: [hosta, hostc]")
	lab.Contains(t, g.isRefused(), "not among this host's peers", "add it to peers")
	finds(t, a.examine(1, "--peer", b.name), "peer hostb", doctor.Fail, "it is not in peers")

	lab.Run(t, lab.Binary, "certs", "--out", a.dir+"/other", a.name)
	a.reload("reloaded", redirectOn, "tls-dir: "+a.dir+"/other/hosta")
	lab.Contains(t, g.isRefused(), "certificate")

	t.Log("a certificate that has expired")
	a.reload("reloaded", redirectOn)
	b.expireCertificate()
	b.reload("reloaded", redirectOn)
	lab.Contains(t, g.isRefused(), "expired")
}

// expireCertificate gives the host a server certificate of the CA that was valid once.
func (h *host) expireCertificate() {
	h.t.Helper()
	template := filepath.Join(h.dir, "expired.info")
	info := "cn = " + h.name + "\ndns_name = " + h.name + "\ntls_www_server\nsigning_key\nactivation_date = \"2020-01-01 00:00:00\"\nexpiration_date = \"2020-02-01 00:00:00\"\n"
	lab.Check(h.t, os.WriteFile(template, []byte(info), 0o600))
	lab.Run(h.t, lab.NeedProgram(h.t, "certtool"), "--generate-certificate", "--template", template, "--load-privkey", h.tlsDir()+"/server-key.pem",
		"--load-ca-certificate", h.dir+"/pki/ca-cert.pem", "--load-ca-privkey", h.dir+"/pki/ca-key.pem", "--outfile", h.tlsDir()+"/server-cert.pem")
}

func TestATypoAndARebootLeaveTheGuardInForce(t *testing.T) {
	a, b := hosts(t, redirectOn)
	noClearBytes(b)
	g := a.boot(spec{})
	a.stop()
	b.stop()
	b.run(lab.Binary, "guard", "--lift")
	for _, c := range []struct {
		settings []string
		command  string
		code     int
	}{
		{[]string{"redirct: true"}, "guard", 0},
		{[]string{redirectOn, "peers: [hosta"}, "serve", 2},
		{[]string{redirectOn, "tls-dir: /absent"}, "serve", 2},
	} {
		a.run("nft", "flush", "ruleset")
		a.configure(c.settings...)
		a.start(lab.Binary, c.command).Expect(c.code)
		g.startMigration().Expect(1)
		g.runsOn(a)
	}

	t.Log("valid settings without the redirect take the guard away")
	a.serve()
	if rules := a.run("nft", "list", "ruleset") + a.run("ip", "rule", "list", "table", "49300"); rules != "" {
		t.Errorf("rules are left:\n%s", rules)
	}
}

func TestADrainFinishesABlockMigrationWhole(t *testing.T) {
	a, b := hosts(t, redirectOn, "max-bandwidth: 1MiB")
	noClearBytes(b)
	disk := a.newDisk("vda")
	g, other := a.boot(spec{devices: disk.xml}), a.boot(spec{})
	g.hurry()
	virsh := g.startMigration("--copy-storage-all")
	lab.Eventually(t, "the disk to move", func() bool { return virsh.Exited() || len(b.status().Disks) > 0 })
	for _, h := range []*host{b, a} {
		h.daemon.Signal(syscall.SIGTERM)
		h.daemon.AwaitLog("draining migrations=1")
		lab.Contains(t, other.isRefused(), "shutting down", "try again")
	}
	virsh.Expect(0)
	g.runsOn(b)
	disk.isOn(b)
	a.daemon.Expect(0, "migration completed")
	b.daemon.Expect(0, "migration completed")
}

func TestAChosenPortIsCarried(t *testing.T) {
	a, b := hosts(t, redirectOn)
	noClearBytes(a, b)
	disk := a.newDisk("vda")
	g := a.boot(spec{devices: disk.xml})
	g.placedDirectly(g.migrate("--copy-storage-all", "--disks-port", newDisksPort(), "--migrateuri", "tcp://hostb:4444"))
	disk.isOn(b)
	g.placedDirectly(g.migrate("--unsafe", "--p2p", "--parallel", "--migrateuri", "tcp://hosta:4444"))
}

// configureLibvirt adds lines to the host's qemu.conf until the test ends. No domain may be running.
func (h *host) configureLibvirt(lines string) {
	h.t.Helper()
	conf := h.path("/etc/libvirt/qemu.conf")
	usual, err := os.ReadFile(conf)
	lab.Check(h.t, err)
	restart := func(text string) {
		lab.Check(h.t, os.WriteFile(conf, []byte(text), 0o644))
		h.restartLibvirtd()
		h.connect()
	}
	restart(string(usual) + lines + "\n")
	h.t.Cleanup(func() { restart(string(usual)) })
}

// restartLibvirtd starts one that outlives the test, and ends with the host.
func (h *host) restartLibvirtd(environment ...string) {
	h.t.Helper()
	h.run("sh", "-c", `kill "$(cat /run/libvirtd.pid)" && while test -e /run/libvirtd.pid; do sleep 0.05; done`)
	h.run(append([]string{"sh", "-c", `setsid env "$@" libvirtd --daemon --listen >/dev/null 2>&1 </dev/null`, "sh"}, environment...)...)
}

func TestThePortsComeFromQEMUConf(t *testing.T) {
	lab.Long(t)
	a, b := idleHosts(t)
	for _, h := range []*host{a, b} {
		h.configureLibvirt("migration_port_min = 61152\nmigration_port_max = 61215")
		h.serve(redirectOn)
	}
	noClearBytes(a, b)
	lab.Contains(t, a.run("nft", "list", "ruleset"), "61152")
	finds(t, a.examine(0), "redirect", doctor.OK, "is refused")
	g := a.boot(spec{})
	g.hurry()
	g.placedDirectly(g.arrives(a.start(lab.Binary, "migrate", g.name, b.name)))
	g.hurry()
	g.placedDirectly(g.arrives(b.start(lab.Binary, "evacuate", a.name)))
}

func TestMigrateWaitsForAFullDaemon(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn, "max-migrations: 1")
	noClearBytes(b)
	first, second := a.boot(spec{}), a.boot(spec{})
	virsh := first.startSlowly()
	second.hurry()
	command := a.start(lab.Binary, "migrate", "--json", "--timeout", "5s", second.name, b.name)
	lab.Eventually(t, "it to wait for longer than its timeout", func() bool { r := a.latest(second); return r.Waiting && r.TotalMS > 6000 })
	if !second.is(a, libvirt.DomainRunning) {
		t.Error("the guest was suspended while it waited")
	}
	first.hurry()
	first.arrives(virsh)
	if second.placedDirectly(second.arrives(command)); !command.Report().Encrypted {
		t.Errorf("the report: %+v", command.Report())
	}
}

func TestNeitherNotrackNorAFlushTakesAMigrationFromTheDaemon(t *testing.T) {
	a, b := hosts(t, redirectOn)
	noClearBytes(b)
	g := a.boot(spec{})
	a.run("nft", `table inet own {
		chain raw { type filter hook output priority -300; tcp dport 49152-49215 notrack; }
		chain out { type filter hook output priority 0; ct state established counter; }
	}`)
	virsh := g.startSlowly("--parallel")
	a.run("nft", "flush chain inet own raw")
	a.run(lab.NeedProgram(t, "conntrack"), "--flush")
	a.run("nft", "flush", "ruleset")
	lab.Eventually(t, "the table to be back", func() bool { return strings.Contains(a.run("nft", "list", "ruleset"), "tproxy") })
	a.run("ip", "rule", "delete", "table", "49300")
	g.hurry()
	g.placedDirectly(g.arrives(virsh))
}

func TestDisksHaveAWayThroughTheSockets(t *testing.T) {
	a, b := hosts(t)
	clear := b.countClear()
	disk := a.newDisk("vda")
	g := a.boot(spec{devices: disk.xml})
	g.hurry()
	if r := g.arrives(a.start(lab.Binary, "migrate", "--copy-storage-all", g.name, b.name)); !r.Encrypted || clear() > 0 {
		t.Errorf("%d bytes were clear, and the report is %+v", clear(), r)
	}
	disk.isOn(b)

	t.Log("a migration by the socket is stopped if its disks go past")
	virsh := g.startMigration("--copy-storage-all", "--disks-uri", "tcp://hosta", "--bandwidth", "1")
	virsh.Expect(1)
	g.runsOn(b)
	lab.Contains(t, a.run(lab.Binary, "status"), "bypassed", "it was stopped", "--disks-uri unix:")

	t.Log("on a trusted network it goes on, and no report says that it was encrypted")
	a.reload("reloaded", trusted)
	b.reload("reloaded", trusted)
	if r := g.migrate("--copy-storage-all", "--disks-uri", "tcp://hosta"); r.Encrypted || a.latest(g).Encrypted {
		t.Errorf("the reports are\n%+v\n%+v", r, a.latest(g))
	}
}

func TestOnlyATrustedNetworkFallsBackToPlainQEMU(t *testing.T) {
	a, b := hosts(t, redirectOn, trusted)
	clear := b.countClear()
	g := a.boot(spec{})

	t.Log("the destination's guard holds, although the source would fall back")
	b.reload("reloaded", redirectOn)
	b.stop()
	g.startMigration().Expect(1)
	if g.runsOn(a); clear() > 64<<10 { // TCP's first flight may cross before the reset is back
		t.Errorf("%d bytes have come in the clear", clear())
	}

	b.serve(redirectOn, trusted)
	b.stop()
	r := g.goesAlone("--parallel")
	if lab.Contains(t, r.Error, "QEMU sends it alone", "connection refused"); r.Encrypted || r.Peer != b.name || clear() < noiseSize {
		t.Errorf("%d bytes were clear, and the row is %+v", clear(), r)
	}
	if rules := b.run("nft", "list", "tables") + b.run("ip", "rule", "list", "table", "49300"); rules != "table inet clear\n" {
		t.Errorf("rules are left:\n%s", rules)
	}

	t.Log("the destination has a row too")
	earlier := a.latest(g).ID
	g.startMigration().Expect(0)
	if r := a.awaitRow(g, earlier); r.Status != report.Bypassed || r.Role != report.Destination {
		t.Errorf("the row is %+v", r)
	}
}

func TestQEMUsOwnTLSGoesOnWithoutADaemon(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	a.giveQEMUCertificates()
	b.giveQEMUCertificates()
	disk := a.newDisk("vda")
	g := a.boot(spec{devices: disk.xml})
	b.stop()
	if r := g.goesAlone("--tls", "--tls-destination", b.name, "--parallel", "--copy-storage-all"); !r.Encrypted {
		t.Errorf("the row is %+v", r)
	}
	disk.isOn(b)
}

func TestATunnelledMigrationInTheClearIsStopped(t *testing.T) {
	a, _ := hosts(t, redirectOn)
	g := a.boot(spec{})
	virsh := g.startMigration("--p2p", "--tunnelled", "--bandwidth", "1")
	lab.Contains(t, g.staysAs(report.Bypassed, virsh).Error, "it was stopped", "without --tunnelled")
}

func TestWithoutTheRedirectAPlainMigrationIsTold(t *testing.T) {
	lab.Long(t)
	a, _ := hosts(t)
	g := a.boot(spec{})
	a.redirects = true // so that virsh is given no URI
	lab.Contains(t, g.goesAlone().Error, "set redirect: true")
	finds(t, a.examine(0), "redirect", doctor.Warn, "set redirect: true")
}

func TestAPostcopyRecoveryIsNotSentInTheClear(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn, "resume-timeout: 0")
	noClearBytes(b)
	g := a.boot(spec{more: asRoot})
	virsh := g.startPostcopy()
	b.daemon.Kill()
	virsh.Expect(1)
	g.awaitBrokenPostcopy()
	g.startMigration("--postcopy", "--postcopy-resume").Expect(1)
	a.daemon.AwaitLog("cannot carry it")
	a.stop()
	g.startMigration("--postcopy", "--postcopy-resume").Expect(1)
	a.restart()
	b.restart()
	g.recover()
}

func TestAMigrationThatLibvirtsKeepaliveEndsIsOver(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	g := a.boot(spec{})
	virsh := g.startSlowly("--p2p")
	b.run("nft", "table inet own { chain in { type filter hook input priority 0; iif eth0 drop; }; }")
	lab.Contains(t, g.stays(virsh).Error, "keepalive")
	if r := b.ended(g); r.Status != report.Failed || r.OutcomeUnknown {
		t.Errorf("the destination's report: %+v", r)
	}
	b.run("nft", "delete table inet own")
	g.placedDirectly(g.migrate())
}
