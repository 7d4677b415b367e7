package libvirt_test

import (
	"encoding/json"
	"strings"
	"syscall"
	"testing"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func (h *host) startEvacuation(flags ...string) *lab.Process {
	h.t.Helper()
	return h.start(append([]string{lab.Binary, "evacuate", h.peer.name}, flags...)...)
}

// summaryOf waits for an evacuation with --json, and returns its domains by name.
func summaryOf(t *testing.T, evacuation *lab.Process, code int) map[string]migrate.Domain {
	t.Helper()
	evacuation.Expect(code)
	var summary migrate.Summary
	lab.Check(t, json.Unmarshal([]byte(evacuation.Output()), &summary))
	domains := map[string]migrate.Domain{}
	for _, d := range summary.Domains {
		domains[d.Name] = d
	}
	return domains
}

func TestEvacuateMovesSixGuestsUnderACap(t *testing.T) {
	const rate = 40 * MiB
	a, b := idleHosts(t)
	b.serve(redirectOn, "max-migrations: 2")
	a.serve(redirectOn, "max-bandwidth: 40MiB")
	var guests []*guest
	for range 6 {
		guests = append(guests, a.boot(spec{backing: plain}))
	}
	defined := guests[0]
	description, err := a.libvirt.DomainGetXMLDesc(defined.domain(), libvirt.DomainXMLInactive)
	lab.Check(t, err)
	_, err = a.libvirt.DomainDefineXML(description)
	lab.Check(t, err)

	lab.Contains(t, a.run(lab.Binary, "evacuate", b.name, "--dry-run"), "6 of 6 domains would be moved")
	if len(b.status().Migrations) > 0 {
		t.Fatal("a dry run has moved something")
	}

	evacuation := a.startEvacuation("--json", "--concurrency", "4", "--downtime", "60s")
	domains := summaryOf(t, evacuation, 0)
	for _, g := range guests {
		// A guest that had been started beyond the peer's limit would have gone past the daemons.
		r := g.arrived()
		g.placedDirectly(r)
		if d := domains[g.name]; d.Status != migrate.Moved || d.Tries != 1 || d.Peer != b.name || d.Report.ID != r.ID {
			t.Errorf("the summary of %s: %+v", g.name, d)
		}
	}
	var summary migrate.Summary
	lab.Check(t, json.Unmarshal([]byte(evacuation.Output()), &summary))
	if wire := a.metrics()[`qrdma_bytes_total{kind="wire",role="source"}`]; wire > float64(summary.TotalMS)*rate/1000+MiB {
		t.Errorf("%v bytes have crossed in %d ms", wire, summary.TotalMS)
	}
	if here, there := a.run("virsh", "list", "--all", "--name"), b.run("virsh", "list", "--persistent", "--name"); strings.TrimSpace(here+there) != defined.name {
		t.Errorf("the source has %q, and the destination has defined %q", here, there)
	}
	lab.Contains(t, a.run(lab.Binary, "evacuate", b.name), "no active domains")
}

func TestEvacuateStopsCleanlyAndASecondRunCarriesOn(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t)
	guests := []*guest{a.boot(spec{}), a.boot(spec{})}
	disk := a.newDisk("vda")
	withDisk := a.boot(spec{devices: disk.xml})

	evacuation := a.startEvacuation("--json", "--bandwidth", "1", "--concurrency", "1")
	guests[0].awaitPages(evacuation, "")
	evacuation.Signal(syscall.SIGINT)
	domains := summaryOf(t, evacuation, 1)
	lab.Contains(t, domains[guests[0].name].Reason, "aborted")
	lab.Contains(t, domains[guests[1].name].Reason, "not started")
	guests[0].runsOn(a)

	t.Log("a domain that libvirt refuses is left, with the reason, and not tried again")
	evacuation = a.startEvacuation("--bandwidth", "10000", "--downtime", "60s")
	evacuation.Expect(1, "1 of 3 domains are left")
	lab.Contains(t, evacuation.Output(), "Moved 2 of 3 domains", withDisk.name+": ", "shared storage")
	if strings.Contains(evacuation.Log(), "tried again") {
		t.Error("a refusal was taken for a passing cause")
	}
	for _, g := range guests {
		g.arrived()
	}
	summaryOf(t, a.startEvacuation("--json", "--copy-storage-all", "--bandwidth", "10000", "--downtime", "60s"), 0)
	withDisk.arrived()
	disk.isOn(b)
}

func TestEvacuateTriesAgainAfterAPassingFailure(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	g := a.boot(spec{})
	evacuation := a.startEvacuation("--json", "--bandwidth", "4", "--downtime", "60s")
	g.awaitPages(evacuation, "")
	g.kill(b)
	if d := summaryOf(t, evacuation, 0)[g.name]; d.Tries != 2 || d.Status != migrate.Moved {
		t.Errorf("the summary: %+v", d)
	}
	g.placedDirectly(g.arrived())
}

// The source has two places. One migration has the first, and another waits for the peer.
func TestEvacuateCountsNoPlaceForAMigrationThatWaits(t *testing.T) {
	lab.Long(t)
	a, b := idleHosts(t)
	b.serve(redirectOn, "max-migrations: 1")
	a.serve(redirectOn, "max-migrations: 2")
	queued, first, second := a.boot(spec{}), a.boot(spec{}), a.boot(spec{})
	virsh := first.startSlowly()
	second.hurry()
	waiting := second.startMigration()
	lab.Eventually(t, "it to wait", func() bool { return a.latest(second).Waiting })
	screen := a.openTerminal(lab.Binary + " evacuate hostb --downtime 60s")
	screen.await(queued.name + ` +hostb +waits its turn`)
	first.hurry()
	first.arrives(virsh)
	second.arrives(waiting)
	screen.await(`Moved 1 of 3 domains`)
	queued.placedDirectly(queued.arrived())
}

func TestEvacuateTurnsToAutoConvergeAndShowsItsProgress(t *testing.T) {
	lab.Long(t)
	a, _ := hosts(t, redirectOn)
	g, queued := a.boot(spec{}), a.boot(spec{})
	screen := a.openTerminal(lab.Binary + " evacuate hostb --concurrency 1 --bandwidth 8 --downtime 20")
	screen.await(`0 of 2 domains moved, about \d+s left\n` + g.name + ` +hostb +\[[# ]+\] .* to go\n` + queued.name + ` +hostb +queued`)
	screen.await(`does not converge`)
	screen.await(`\(slowed\)`)
	lab.Eventually(t, "a guest to arrive", func() bool { return g.is(a, libvirt.DomainShutoff) || queued.is(a, libvirt.DomainShutoff) })
	screen.await(`(?s)moved with auto-converge +2 .*Moved 2 of 2 domains`)
	g.arrived()
	queued.arrived()
}

func TestMigrateStepsInAsVirshDoes(t *testing.T) {
	lab.Long(t)
	a, _ := hosts(t, redirectOn)
	g := a.boot(spec{more: asRoot})
	for flags, says := range map[string]string{
		"--live --timeout 1":                        "the guest is suspended until it has arrived",
		"--timeout 1 --postcopy --timeout-postcopy": "the timeout has passed, so the migration switches to postcopy",
		"--postcopy":                                "not converging, so it switches to postcopy",
	} {
		t.Log(flags)
		command := g.on.start(append([]string{lab.Binary, "migrate", g.name, g.on.peer.name, "--bandwidth", "8", "--downtime", "1"}, strings.Fields(flags)...)...)
		command.Expect(0, says)
		g.arrived()
	}
}

func TestMigrateTakesUnsafe(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t)
	g := a.boot(spec{devices: a.sharedDisk("")})
	a.start(lab.Binary, "migrate", g.name, b.name).Expect(1, "Unsafe migration")
	g.arrives(a.start(lab.Binary, "migrate", g.name, b.name, "--unsafe", "--downtime", "60s"))
}
