package libvirt_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// quickly lets a migration converge, however loaded the machine is, and slowly keeps it in its first pass.
var quickly, slowly = []string{"--bandwidth", "10000", "--downtime", "60s"}, []string{"--bandwidth", "1", "--downtime", "1"}

// stateOnDisk returns the setting by which the host's state outlives a reboot.
func (h *host) stateOnDisk() string { return "state-dir: " + h.dir + "/state-" + h.name }

// threeHosts returns hosts that are set up as the README says.
func threeHosts(t *testing.T) (a, b, c *host) {
	t.Helper()
	all := idleCluster(t, "hosta", "hostb", "hostc")
	for _, h := range all {
		h.serve(redirectOn, h.stateOnDisk())
	}
	return all[0], all[1], all[2]
}

// batch starts evacuate or restore, with a summary in JSON.
func (h *host) batch(arguments ...string) *lab.Process {
	h.t.Helper()
	return h.start(slices.Concat([]string{lab.Binary, arguments[0], "--json"}, quickly, arguments[1:])...)
}

// standing is what a guest must have again after a maintenance.
type standing struct {
	host, definition string
	autostart        bool
}

// define gives the guest a definition that differs from how it runs, as after a change for the next boot.
func (g *guest) define(autostart bool) *guest {
	h := g.on
	h.t.Helper()
	description, err := h.libvirt.DomainGetXMLDesc(g.domain(), libvirt.DomainXMLInactive)
	lab.Check(h.t, err)
	_, err = h.libvirt.DomainDefineXML(strings.Replace(description, "</name>", "</name><title>at the next boot</title>", 1))
	lab.Check(h.t, err)
	if autostart {
		lab.Check(h.t, h.libvirt.DomainSetAutostart(g.domain(), 1))
	}
	return g
}

// standing fails the test if more than one host has a definition of the guest.
func (g *guest) standing() (s standing) {
	t := g.on.t
	t.Helper()
	for _, h := range g.on.cluster {
		if defined, _ := h.libvirt.DomainIsPersistent(g.domain()); defined == 0 {
			continue
		} else if s.host != "" {
			t.Fatalf("%s is defined on %s and on %s", g.name, s.host, h.name)
		}
		description, err := h.libvirt.DomainGetXMLDesc(g.domain(), libvirt.DomainXMLInactive)
		lab.Check(t, err)
		autostart, err := h.libvirt.DomainGetAutostart(g.domain())
		lab.Check(t, err)
		s = standing{h.name, description, autostart == 1}
	}
	return s
}

// stands checks that the guest runs on a host, and has there what it had at first.
func (g *guest) stands(h *host, want standing) {
	h.t.Helper()
	if g.runsOn(h); want.host != "" {
		want.host = h.name
	}
	if got := g.standing(); got != want {
		h.t.Fatalf("%s has\n%+v\nand not\n%+v", g.name, got, want)
	}
}

func (h *host) named(name string) *host {
	return h.cluster[slices.IndexFunc(h.cluster, func(other *host) bool { return other.name == name })]
}

func TestARollingMaintenanceLeavesEverythingWhereItWas(t *testing.T) {
	a, b, c := threeHosts(t)
	noClearBytes(a, b, c)
	disk := a.newDisk("vda")
	disk.blank(c)
	withDisk := a.boot(spec{devices: disk.xml}).define(true)
	guests := []*guest{withDisk, a.boot(spec{backing: plain}), b.boot(spec{}).define(false), c.boot(spec{backing: plain}).define(true)}
	homes, first := map[*guest]*host{}, map[*guest]standing{}
	for _, g := range guests {
		homes[g], first[g] = g.on, g.standing()
	}

	for _, h := range a.cluster {
		t.Log(h.name)
		own := slices.DeleteFunc(slices.Clone(guests), func(g *guest) bool { return homes[g] != h })
		left := summaryOf(t, h.batch("evacuate", h.peer.name, h.peer.peer.name, "--copy-storage-all"), 0)
		for _, g := range own {
			g.stands(h.named(left[g.name].Peer), first[g])
		}
		if h == a { // only a copy back can bring its content again
			disk.blank(a)
		}
		if h.reboot(); !h.status().Cordoned || strings.TrimSpace(h.run("virsh", "list", "--all", "--name")) != "" {
			t.Fatalf("after its reboot, %s is not empty and cordoned", h.name)
		}
		back := summaryOf(t, h.batch("restore"), 0)
		for _, g := range own {
			if d := back[g.name]; d.Status != migrate.Moved || d.Tries != 1 || !d.Report.Encrypted || d.Report.DowntimeMS == nil || len(back) != len(own) {
				t.Errorf("the summary of %s: %+v, %+v", g.name, d, d.Report)
			}
		}
		if h.status().Cordoned {
			t.Errorf("%s is still cordoned", h.name)
		}
	}
	for _, g := range guests {
		g.stands(homes[g], first[g])
	}
	disk.isOn(a)
	lab.Contains(t, a.run(lab.Binary, "restore"), "No domain is to be brought back")
}

func TestACordonedHostTakesNoGuestInAnyWay(t *testing.T) {
	a, b := hosts(t, redirectOn, trusted)
	g, resident := a.boot(spec{devices: a.newDisk("vda").xml}), b.boot(spec{})
	g.hurry()
	lab.Contains(t, b.run(lab.Binary, "cordon"), "is cordoned")
	lab.Contains(t, b.run(lab.Binary, "status"), "cordoned")
	for _, way := range []string{"--unsafe", "--copy-storage-all"} {
		lab.Contains(t, g.isRefused(way), "hostb is cordoned", "uncordon")
	}
	a.start(lab.Binary, "migrate", g.name, b.name, "--unsafe").Expect(1, "it is cordoned", "was not started")
	a.startEvacuation("--unsafe").Expect(1, "it is cordoned", "nothing was started")
	if a.status().Cordoned || b.metrics()["qrdma_cordoned"] != 1 {
		t.Error("the wrong host is cordoned")
	}

	t.Log("one that goes past the source's daemon is stopped")
	a.stop()
	earlier := b.latest(g).ID
	g.prolong()
	g.startMigration("--unsafe").Expect(1)
	g.runsOn(a)
	if r := b.awaitRow(g, earlier); r.Status != report.Refused || !strings.Contains(r.Error, "cordoned") {
		t.Errorf("the destination's row: %+v", r)
	}
	a.restart()

	t.Log("guests may leave, and one that was on its way may arrive")
	resident.migrate()
	b.run(lab.Binary, "uncordon")
	virsh := g.startSlowly("--unsafe")
	b.run(lab.Binary, "cordon")
	g.hurry()
	g.arrives(virsh)
}

func TestACordonHoldsForTheSocketsAndOutlivesTheDaemon(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t)
	g := a.boot(spec{})
	b.run(lab.Binary, "cordon")
	b.restart()
	lab.Contains(t, g.isRefused(), "hostb is cordoned")
	b.run(lab.Binary, "restore")
	g.migrate()
}

func TestTheMigrateCommandMovesADefinitionWithItsAutostart(t *testing.T) {
	a, b := hosts(t)
	g := a.boot(spec{}).define(true)
	first := g.standing()
	g.hurry()
	g.arrives(a.start(lab.Binary, "migrate", g.name, b.name))
	g.stands(b, first)

	t.Log("libvirt ends a migration whose command is killed, and the next command sets the autostart")
	earlier := a.latest(g).ID
	command := b.start(append([]string{lab.Binary, "migrate", g.name, a.name}, slowly...)...)
	g.awaitPages(command, earlier)
	command.Kill()
	g.hurry()
	g.arrived()
	b.start(lab.Binary, "migrate", g.name, a.name).Expect(1, "has left this host already")
	g.stands(a, first)

	t.Log("the options may keep the definition")
	g.hurry()
	command = a.start(lab.Binary, "migrate", g.name, b.name, "--undefine-source=false")
	g.arrives(command)
	lab.Contains(t, command.Log(), "its definition stays on hosta with autostart")
	if g.standing() != first {
		t.Errorf("the definition is %+v", g.standing())
	}
}

// Each command is killed while its guest is on the way, and libvirt goes on without it.
func TestAKilledEvacuationOrRestoreIsSafeToRepeat(t *testing.T) {
	a, b := hosts(t, redirectOn)
	g := a.boot(spec{}).define(true)
	first := g.standing()
	for _, step := range []struct {
		command []string
		to      *host
	}{{[]string{"evacuate", b.name}, b}, {[]string{"restore"}, a}} {
		earlier := step.to.latest(g).ID
		killed := a.batch(append(step.command, slowly...)...)
		g.awaitPages(killed, earlier)
		killed.Kill()
		again := a.batch(step.command...)
		again.AwaitLog("has to wait.*it is in a migration")
		g.hurry()
		again.Expect(0)
		g.stands(step.to, first)
	}
	lab.Contains(t, a.run(lab.Binary, "restore"), "No domain is to be brought back")
}

func TestAnInterruptedRestoreCarriesOn(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t)
	guests := []*guest{a.boot(spec{}).define(true), a.boot(spec{})}
	first := []standing{guests[0].standing(), {}}
	summaryOf(t, a.batch("evacuate", b.name), 0)
	guests[0].stands(b, first[0])
	if d := summaryOf(t, a.batch("restore", "--dry-run"), 0); d[guests[1].name].Status != migrate.Queued || !a.status().Cordoned {
		t.Errorf("a dry run gives %+v", d)
	}

	earlier := a.latest(guests[0]).ID
	restore := a.batch(append([]string{"restore", "--concurrency", "1"}, slowly...)...)
	guests[0].awaitPages(restore, earlier)
	restore.Signal(syscall.SIGINT)
	lab.Contains(t, summaryOf(t, restore, 1)[guests[0].name].Reason, "aborted")

	t.Log("a peer that is down is named, and its guests stay in the record")
	b.stop()
	lab.Contains(t, summaryOf(t, a.batch("restore"), 1)[guests[0].name].Reason, "connection refused")
	b.restart()
	summaryOf(t, a.batch("restore"), 0)
	for i, g := range guests {
		g.stands(a, first[i])
	}
}

func TestRestoreFindsEachGuestWhereverItHasGone(t *testing.T) {
	lab.Long(t)
	a, b, c := threeHosts(t)
	var guests [6]*guest
	for i := range guests {
		guests[i] = a.boot(spec{backing: plain}).define(true)
	}
	byVirsh, withItsHost, homeByHand, shutOff, deleted, changed := guests[0], guests[1], guests[2], guests[3], guests[4], guests[5]
	native := b.boot(spec{backing: plain})
	first := map[*guest]standing{}
	for _, g := range guests {
		first[g] = g.standing()
	}
	summaryOf(t, a.batch("evacuate", b.name), 0)
	a.run(lab.Binary, "uncordon")
	for _, g := range guests {
		g.runsOn(b)
		g.hurry()
	}
	b.run("virsh", "migrate", "--live", byVirsh.name, c.libvirtURI())
	b.run("virsh", "migrate", "--live", "--persistent", "--undefinesource", homeByHand.name, a.libvirtURI())
	b.run("virsh", "destroy", shutOff.name)
	b.run("virsh", "destroy", deleted.name)
	b.run("virsh", "undefine", deleted.name)
	b.run("virsh", "autostart", "--disable", changed.name)
	summaryOf(t, b.batch("evacuate", c.name, "--except", changed.name), 0)

	back := summaryOf(t, a.batch("restore"), 1)
	for g, status := range map[*guest]string{byVirsh: migrate.Moved, withItsHost: migrate.Moved, homeByHand: migrate.Home, shutOff: migrate.Left, deleted: migrate.Gone, changed: migrate.Moved} {
		if back[g.name].Status != status || len(back) != len(guests) {
			t.Errorf("%s is not %s, but %+v", g.name, status, back[g.name])
		}
	}
	lab.Contains(t, back[shutOff.name].Reason, "it is shut off on hostb", "restore --forget --only "+shutOff.name)
	for _, g := range []*guest{byVirsh, withItsHost, homeByHand} {
		g.stands(a, first[g])
	}
	changed.stands(a, standing{a.name, first[changed].definition, false})
	a.run(lab.Binary, "restore", "--forget", "--only", shutOff.name)
	lab.Contains(t, a.run(lab.Binary, "restore"), "No domain is to be brought back")

	t.Log("the second host takes back its own guest, and not the one that it has passed on")
	back = summaryOf(t, b.batch("restore"), 0)
	lab.Contains(t, back[withItsHost.name].Reason, "hosta has restored it")
	native.runsOn(b)
	withItsHost.stands(a, first[withItsHost])
}

func TestEvacuateTakesAChoiceOfDomainsAndOfDisks(t *testing.T) {
	a, b := hosts(t)
	local, shared := a.newDisk("vdb"), a.sharedDisk("")
	mixed, diskless, spared := a.boot(spec{devices: shared + local.xml}), a.boot(spec{}), a.boot(spec{})
	a.batch("evacuate", b.name, "--except", spared.name+"x").Expect(2, fmt.Sprintf("did you mean %q", spared.name))
	lab.Contains(t, summaryOf(t, a.batch("evacuate", b.name, "--dry-run", "--migrate-disks", "vda"), 1)[mixed.name].Reason, "its disk vdb", "not on shared storage")

	// libvirt cannot tell that the one image is shared, and a copy would write that onto itself.
	command := []string{"evacuate", b.name, "--only", "vm*", "--except", spared.name, "--copy-storage-all", "--unsafe"}
	moved := summaryOf(t, a.batch(command...), 0)
	if len(moved) != 2 || !slices.Equal(moved[mixed.name].Disks, []string{"vdb"}) || moved[diskless.name].Disks != nil || a.status().Cordoned {
		t.Errorf("the summary: %+v", moved)
	}
	mixed.arrived()
	local.isOn(b)
	spared.runsOn(a)
	summaryOf(t, a.batch("evacuate", b.name, "--only", diskless.name), 0)

	t.Log("a damaged record stops both commands, and is kept")
	record := a.path("/run/qrdma/evacuation.json")
	lab.Check(t, os.Truncate(record, 20))
	a.batch("restore").Expect(1, "evacuation.json is damaged")
	a.batch("evacuate", b.name).Expect(1, "evacuation.json is damaged")
	if _, err := os.Stat(record); err != nil {
		t.Error(err)
	}
}
