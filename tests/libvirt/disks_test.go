package libvirt_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// localDisk is an image of noise that one host has. The other has a blank one at the same path.
type localDisk struct {
	path, xml string
	content   []byte
}

const diskSize = 4 * MiB

func (h *host) newDisk(device string) localDisk {
	h.t.Helper()
	d := localDisk{path: "/var/lib/libvirt/" + device + ".img", content: make([]byte, diskSize)}
	d.xml = fmt.Sprintf("<disk type='file'><driver type='raw'/><source file='%s'/><target dev='%s' bus='virtio'/></disk>", d.path, device)
	rand.Read(d.content)
	lab.Check(h.t, os.WriteFile(h.path(d.path), d.content, 0o644))
	d.blank(h.peer)
	return d
}

func (d localDisk) blank(h *host) {
	h.t.Helper()
	lab.Check(h.t, os.WriteFile(h.path(d.path), make([]byte, diskSize), 0o644))
}

func (d localDisk) isOn(h *host) {
	h.t.Helper()
	if copied, _ := os.ReadFile(h.path(d.path)); !bytes.Equal(copied, d.content) {
		h.t.Errorf("%s on %s has other content", d.path, h.name)
	}
}

// sharedDisk returns the XML of a disk whose image both hosts see.
func (h *host) sharedDisk(options string) string {
	h.t.Helper()
	image := h.dir + "/disk"
	lab.Check(h.t, os.WriteFile(image, make([]byte, MiB), 0o666))
	lab.Check(h.t, os.Chmod(image, 0o666))
	return fmt.Sprintf(`<disk type='file'><driver type='raw' cache='none'/><source file='%s'><seclabel model='dac' relabel='no'/></source>
<target dev='vda' bus='virtio'/>%s</disk>`, image, options)
}

// arrivesPaused checks that a command moves the guest, and leaves it paused.
func (g *guest) arrivesPaused(client *lab.Process) {
	t := g.on.t
	t.Helper()
	client.Expect(0)
	g.on = g.on.peer
	if !g.is(g.on, libvirt.DomainPaused) {
		t.Fatalf("%s is not paused on %s", g.name, g.on.name)
	}
}

// movePaused suspends the guest, and moves it to the other host.
func (g *guest) movePaused() {
	h := g.on
	h.t.Helper()
	h.run("virsh", "suspend", g.name)
	g.arrivesPaused(h.start(lab.Binary, "migrate", g.name, h.peer.name))
}

// The disk is read-only, since libvirt takes a writable image for shared only on a
// network file system. QEMU aborts on either.
func TestTheMigrateCommandRefusesADomainWithInactiveDisksUntilItHasRun(t *testing.T) {
	a, b := hosts(t)
	g := a.boot(spec{devices: a.sharedDisk("<readonly/>")})
	g.movePaused()
	b.start(lab.Binary, "migrate", g.name, a.name).Expect(1, "arrived paused", "virsh resume "+g.name, "was not started")
	b.run("virsh", "resume", g.name)
	g.movePaused()
	a.run("virsh", "resume", g.name)
	g.runsOn(a)
}

func TestTheMigrateCommandMovesAPausedDomainWithoutDisksAgain(t *testing.T) {
	lab.Long(t)
	a, _ := hosts(t)
	g := a.boot(spec{})
	g.movePaused()
	g.movePaused()
	a.run("virsh", "resume", g.name)
	g.runsOn(a)
}

// The peer's daemon is down for these checks, so none of them leads to a migration.
func TestTheCheckOfAWritableDiskGoesByTheReleaseAndByWhetherTheGuestHasRun(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t)
	g := a.boot(spec{devices: a.sharedDisk("")})
	g.arrivesPaused(g.startMigration("--suspend", "--unsafe")) // libvirt cannot tell that the image is shared
	a.daemon.Kill()
	for _, c := range []struct {
		name, release   string
		hasRun, refused bool
	}{
		{"QEMU 9.2 is refused", "9.2.0", false, true},
		{"QEMU 10.0 is not refused", "10.0.0", false, false},
		{"QEMU 7.2 is refused", "7.2.0", false, true},
		{"a guest that has run here is not refused", "7.2.0", true, false},
	} {
		// The hosts' libvirt cannot start a newer QEMU, so only the log claims one.
		log := g.log(b) + "starting up libvirt version: 9.0.0, qemu version: " + c.release + "\n"
		lab.Check(t, os.WriteFile(b.path("/var/log/libvirt/qemu/"+g.name+".log"), []byte(log), 0o600))
		if c.hasRun {
			b.run("virsh", "resume", g.name)
			b.run("virsh", "suspend", g.name)
		}
		command := b.start(lab.Binary, "migrate", g.name, a.name)
		command.Expect(1, "connection refused")
		if strings.Contains(command.Log(), "arrived paused") != c.refused {
			t.Errorf("want that %s, but the checks say:\n%s", c.name, command.Log())
		}
	}
}

func TestDisksArePartOfTheMigration(t *testing.T) {
	a, b := hosts(t, redirectOn)
	first, second := a.newDisk("vda"), a.newDisk("vdb")
	g := a.boot(spec{devices: first.xml + second.xml})
	copying := func() (id string) {
		t.Helper()
		for h, role := range map[*host]string{a: report.Source, b: report.Destination} {
			lab.Eventually(t, h.name+" to show the copy", func() bool {
				r := h.latest(g)
				id = r.ID
				return r.Status == report.Running && r.Phase == report.PhaseDisks && r.BytesDisk > 0 && r.Rate > 0 && r.EtaMS != nil &&
					r.TotalBytes == 2*diskSize+ramSize && *r.RemainingBytes < r.TotalBytes && r.Encrypted && h.metrics()[`qrdma_migrations_active{role="`+role+`"}`] == 1
			})
		}
		return id
	}

	t.Log("a job that ends among the disks has one row")
	a.reload("reloaded", redirectOn, "max-bandwidth: 1MiB")
	virsh := g.startMigration("--copy-storage-all")
	copying()
	lab.Contains(t, a.run(lab.Binary, "status"), "copying disks", "to go")
	a.reload("reloaded", redirectOn)
	a.run("virsh", "domjobabort", g.name)
	if r := g.stays(virsh); r.BytesDisk == 0 || len(a.status().Migrations) != 1 {
		t.Errorf("the rows: %+v", a.status().Migrations)
	}

	a.reload("reloaded", redirectOn, "max-bandwidth: 1MiB")
	g.hurry()
	virsh = g.startMigration("--copy-storage-all")
	id := copying()
	began := a.latest(g).Started
	a.reload("reloaded", redirectOn)
	r := g.arrives(virsh)
	if r.ID != id || r.Started != began || r.BytesDisk < 2*diskSize || r.BytesWire < 2*diskSize+noiseSize || b.ended(g).BytesDisk < 2*diskSize {
		t.Errorf("the report: %+v", r)
	}
	first.isOn(b)
	second.isOn(b)
}
