package libvirt_test

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/digitalocean/go-libvirt"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// Each guest checks its hot pages itself. Behind them lie noise of its own and
// then zeros, which the test checks.
const (
	ramSize   = 32 * MiB
	hotSize   = 4 * MiB
	noiseAt   = testguest.Base + hotSize
	noiseSize = 16 * MiB
)

// emulator adds lab.OddSize to the RAM, which libvirt rounds to whole mebibytes.
var emulator = fmt.Sprintf(`#!/bin/bash
for argument; do
	[[ ${previous:-} != -m || $argument != %[3]d ]] || argument=%[2]dB
	arguments+=("${argument/'"size":%[1]d'/'"size":%[2]d'}") previous=$argument
done
exec qemu-system-x86_64 "${arguments[@]}"
`, ramSize, ramSize+lab.OddSize, ramSize/MiB)

// libvirt probes each new emulator, which is slow, so all tests use one.
const emulatorPath = "/var/lib/libvirt/qemu-odd-size"

// The ways to back a guest's memory.
const (
	memfd = "<source type='memfd'/><access mode='shared'/>"
	file  = "<source type='file'/><access mode='shared'/>"
	// privateFile is memory that the daemons relay.
	privateFile = "<source type='file'/><access mode='private'/>"
	// plain leaves out the element memoryBacking.
	plain = "none"
)

// asRoot lets QEMU use userfaultfd, for postcopy, whatever the machine allows.
const asRoot = "<seclabel type='static' model='dac' relabel='yes'><label>+0:+0</label></seclabel>"

// spec is what sets a domain apart, as pieces of its XML.
type spec struct {
	backing, machine, features, devices, more string
	// builtIn has the devices that libvirt adds unless it is told otherwise.
	builtIn string
}

// guest is a domain, and the host that it is on.
type guest struct {
	on    *host
	name  string
	uuid  libvirt.UUID
	still []byte // its RAM from noiseAt
}

var guestCount int

func (h *host) boot(s spec) *guest {
	t := h.t
	t.Helper()
	guestCount++
	g := &guest{on: h, name: fmt.Sprintf("vm%04d", guestCount)} // so that names sort in the order of booting
	bios := filepath.Join(h.dir, g.name+".bios")
	lab.Check(t, os.WriteFile(bios, testguest.Load{Hot: hotSize, Rate: 64 * MiB}.Image(), 0o644))
	t.Cleanup(g.destroy)
	backing := "<memoryBacking>" + cmp.Or(s.backing, memfd) + "</memoryBacking>"
	if s.backing == plain {
		backing = ""
	}
	builtIn := cmp.Or(s.builtIn, "<controller type='usb' model='none'/><memballoon model='none'/>")
	domain, err := h.libvirt.DomainCreateXML(fmt.Sprintf(`<domain type='qemu'>
  <name>%s</name><memory unit='B'>%d</memory>%s
  <os><type arch='x86_64' machine='%s'>hvm</type><loader type='rom'>%s</loader></os>
  <features>%s<tcg><tb-cache unit='MiB'>16</tb-cache></tcg></features>
  <devices>
    <emulator>%s</emulator>%s
    <serial type='file'><source path='%s'/></serial>%s
  </devices>%s
</domain>`, g.name, ramSize, backing, cmp.Or(s.machine, "pc"), bios, s.features, emulatorPath, builtIn, g.serial(), s.devices, s.more), 0)
	lab.Check(t, err)
	g.uuid = domain.UUID

	g.still = make([]byte, ramSize-noiseAt)
	rand.Read(g.still[:noiseSize])
	memory, at := g.memory(h)
	defer memory.Close()
	_, err = memory.WriteAt(g.still[:noiseSize], at+noiseAt)
	lab.Check(t, err)
	lab.AwaitGuest(t, h.path(g.serial()))
	return g
}

func (g *guest) serial() string         { return "/var/log/libvirt/" + g.name + ".serial" }
func (g *guest) domain() libvirt.Domain { return libvirt.Domain{Name: g.name, UUID: g.uuid} }

func (g *guest) log(h *host) string {
	text, _ := os.ReadFile(h.path("/var/log/libvirt/qemu/" + g.name + ".log"))
	return string(text)
}

var commandLine = regexp.MustCompile(`(?m)^.*( \\|timestamp=on)\n`)

func (g *guest) destroy() {
	for _, h := range g.on.cluster {
		if h.t.Failed() {
			h.t.Logf("%s on %s:\n%s", g.name, h.name, commandLine.ReplaceAllString(g.log(h), ""))
		}
		_ = h.libvirt.DomainDestroy(g.domain()) // it is on one host at most
		_ = h.libvirt.DomainUndefineFlags(g.domain(), libvirt.DomainUndefineSnapshotsMetadata|libvirt.DomainUndefineCheckpointsMetadata)
	}
}

// process returns the folder in /proc of the guest's QEMU on a host.
func (g *guest) process(h *host) string {
	h.t.Helper()
	pid, err := os.ReadFile(h.path("/run/libvirt/qemu/" + g.name + ".pid"))
	lab.Check(h.t, err)
	return h.path("/proc/" + strings.TrimSpace(string(pid)))
}

// kill ends the guest's QEMU on a host, behind libvirt's back.
func (g *guest) kill(h *host) {
	h.t.Helper()
	process, err := os.Open(g.process(h))
	lab.Check(h.t, err)
	defer process.Close()
	lab.Check(h.t, unix.PidfdSendSignal(int(process.Fd()), unix.SIGKILL, nil, 0))
}

// mapping returns where the guest's QEMU on a host has its RAM.
func (g *guest) mapping(h *host) (start, end int64) {
	h.t.Helper()
	mappings, err := os.ReadFile(g.process(h) + "/maps")
	lab.Check(h.t, err)
	for line := range strings.Lines(string(mappings)) {
		if _, _ = fmt.Sscanf(line, "%x-%x", &start, &end); end-start == ramSize+lab.OddSize {
			return start, end
		}
	}
	h.t.Fatalf("QEMU has no mapping of the RAM's size:\n%s", mappings)
	return 0, 0
}

// memory opens QEMU's own view of the RAM, which begins at the offset returned.
func (g *guest) memory(h *host) (*os.File, int64) {
	h.t.Helper()
	start, _ := g.mapping(h)
	memory, err := os.OpenFile(g.process(h)+"/mem", os.O_RDWR, 0)
	lab.Check(h.t, err)
	return memory, start
}

// backingFile returns a path to the guest's shared memory on a host.
func (g *guest) backingFile(h *host) string {
	h.t.Helper()
	start, end := g.mapping(h)
	return fmt.Sprintf("%s/map_files/%x-%x", g.process(h), start, end)
}

// holds checks the RAM on a host, from an address on.
func (g *guest) holds(h *host, address int64, want []byte) {
	t := h.t
	t.Helper()
	memory, at := g.memory(h)
	defer memory.Close()
	got := make([]byte, MiB)
	for piece := range slices.Chunk(want, MiB) {
		_, err := memory.ReadAt(got[:len(piece)], at+address)
		if lab.Check(t, err); !bytes.Equal(got[:len(piece)], piece) {
			t.Fatalf("%s on %s has other RAM in the mebibyte at %#x", g.name, h.name, address)
		}
		address += MiB
	}
}

// state returns the domain's state on a host, where one that is absent is shut off.
func (g *guest) state(h *host) (state libvirt.DomainState, reason int32) {
	h.t.Helper()
	number, reason, err := h.libvirt.DomainGetState(g.domain(), 0)
	if libvirt.IsNotFound(err) {
		return libvirt.DomainShutoff, 0
	}
	lab.Check(h.t, err)
	return libvirt.DomainState(number), reason
}

func (g *guest) is(h *host, want libvirt.DomainState) bool {
	h.t.Helper()
	state, _ := g.state(h)
	return state == want
}

// runsOn checks that the guest runs intact and untainted on a host, and only there.
func (g *guest) runsOn(h *host) {
	t := h.t
	t.Helper()
	g.on = h
	lab.Eventually(t, g.name+" to run on "+h.name+" alone", func() bool {
		return g.is(h, libvirt.DomainRunning) && !slices.ContainsFunc(h.cluster, func(other *host) bool { return other != h && !g.is(other, libvirt.DomainShutoff) })
	})
	lab.AwaitGuest(t, h.path(g.serial()))
	g.holds(h, noiseAt, g.still)
	if logs := g.log(h) + g.log(h.peer); strings.Contains(logs, "tainted") || !strings.Contains(logs, "starting up") {
		t.Fatalf("%s is tainted, or has no log", g.name)
	}
}

// startMigration starts virsh migrate to the other host.
func (g *guest) startMigration(options ...string) *lab.Process {
	h := g.on
	h.t.Helper()
	command := []string{"virsh", "migrate", "--live", g.name, h.peer.libvirtURI()}
	if !h.redirects {
		command = append(command, "--migrateuri", "unix:///run/qrdma/"+h.peer.name+"/sock")
	}
	return h.start(append(command, options...)...)
}

// startSlowly starts a migration that stays in its first pass until hurry.
func (g *guest) startSlowly(options ...string) *lab.Process {
	g.on.t.Helper()
	earlier := g.on.peer.latest(g).ID
	virsh := g.startMigration(append(options, "--bandwidth", "1")...)
	g.awaitPages(virsh, earlier)
	return virsh
}

// awaitPages waits for a migration other than an earlier one to be under way.
func (g *guest) awaitPages(client *lab.Process, earlier string) {
	t := g.on.t
	t.Helper()
	lab.Eventually(t, "pages of "+g.name+" to move", func() bool {
		if client.Exited() {
			t.Fatal("the migration has ended early")
		}
		r := g.on.peer.latest(g)
		return r.ID != earlier && r.BytesDirect+r.BytesRelayed > 64<<10
	})
}

// limit sets the migration's bandwidth, in MiB/s.
func (g *guest) limit(bandwidth uint64) {
	g.on.t.Helper()
	lab.Check(g.on.t, g.on.libvirt.DomainMigrateSetMaxSpeed(g.domain(), bandwidth, 0))
}

// allowDowntime sets how long the guest may stop, in milliseconds.
func (g *guest) allowDowntime(ms uint64) {
	g.on.t.Helper()
	lab.Check(g.on.t, g.on.libvirt.DomainMigrateSetMaxDowntime(g.domain(), ms, 0))
}

// prolong keeps a migration from converging. QEMU sends in bursts of 100 ms, and
// would catch up with the guest if a pass fitted in one.
func (g *guest) prolong() {
	g.on.t.Helper()
	g.allowDowntime(1)
	g.limit(12)
}

// hurry lets a migration converge, however loaded the machine is.
func (g *guest) hurry() {
	g.on.t.Helper()
	g.allowDowntime(60_000)
	g.limit(10_000)
}

// migrate moves the guest to the other host, and returns the source's report.
func (g *guest) migrate(options ...string) report.Report {
	g.on.t.Helper()
	g.hurry()
	return g.arrives(g.startMigration(options...))
}

// arrives checks that the command that migrates the guest succeeds.
func (g *guest) arrives(client *lab.Process) report.Report {
	g.on.t.Helper()
	client.Expect(0)
	return g.arrived()
}

// arrived checks that the guest has moved, and that both daemons say so.
func (g *guest) arrived() report.Report {
	from, t := g.on, g.on.t
	t.Helper()
	g.runsOn(from.peer)
	sent, received := from.ended(g), from.peer.ended(g)
	if sent.Status != report.Completed || received.Status != report.Completed || sent.ID != received.ID || !slices.Equal(sent.Blocks, received.Blocks) ||
		sent.Role != report.Source || received.Role != report.Destination || sent.Peer != from.peer.name || received.Peer != from.name {
		t.Fatalf("the daemons do not agree on success:\n%+v\n%+v", sent, received)
	}
	return sent
}

// stays checks that a migration fails, and returns the source's report.
func (g *guest) stays(client *lab.Process) report.Report {
	g.on.t.Helper()
	return g.staysAs(report.Failed, client)
}

func (g *guest) staysAs(status string, client *lab.Process) report.Report {
	t := g.on.t
	t.Helper()
	client.Expect(1)
	g.runsOn(g.on)
	r := g.on.ended(g)
	if r.Status != status || r.OutcomeUnknown {
		t.Fatalf("the daemon does not report it as %s: %+v", status, r)
	}
	return r
}

// isRefused checks that a migration does not begin, and that the source's daemon has a row, a log
// line and a count for that. It returns the cause and the remedy.
func (g *guest) isRefused(options ...string) string {
	h := g.on
	h.t.Helper()
	const counter = `qrdma_migrations_total{result="refused",role="source"}`
	earlier, before := h.latest(g).ID, h.metrics()[counter]
	virsh := g.startMigration(options...)
	virsh.Expect(1)
	h.awaitRow(g, earlier)
	r := g.staysAs(report.Refused, virsh)
	if counted := h.metrics()[counter] - before; counted != 1 || r.Encrypted {
		h.t.Errorf("%v refusals are counted for %+v", counted, r)
	}
	return r.Error
}

// placedDirectly checks that the guest's pages went past the destination QEMU.
func (g *guest) placedDirectly(r report.Report) {
	t := g.on.t
	t.Helper()
	lab.Placed(t, r, "pc.ram", rdmaproto.Staged, "")
	if lab.MostlyDirect(t, r); r.BytesDirect < noiseSize {
		t.Errorf("only %d bytes were placed directly", r.BytesDirect)
	}
}
