package libvirt_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestVirshPlacesPagesDirectlyThereAndBack(t *testing.T) {
	a, _ := hosts(t)
	g := a.boot(spec{})
	for _, way := range []string{"", "--p2p", "--parallel", "--p2p --parallel --parallel-connections 4", "--auto-converge"} {
		t.Log("virsh migrate", way)
		r := g.migrate(strings.Fields(way)...)
		if g.placedDirectly(r); !r.Encrypted {
			t.Errorf("the link is not encrypted: %+v", r)
		}
	}
}

func TestEveryByteOfRAMArrivesAfterSeveralPasses(t *testing.T) {
	a, _ := hosts(t)
	g := a.boot(spec{backing: file})
	for n := range 2 {
		from := g.on
		left, err := os.Open(g.backingFile(from)) // this outlives the source QEMU
		lab.Check(t, err)
		defer left.Close()
		g.prolong()
		virsh := g.startMigration(append(ways(n), "--suspend")...)
		lab.Eventually(t, "a third pass", func() bool {
			r := from.latest(g)
			return r.Role == report.Source && r.Pass >= 3
		})
		g.hurry()
		virsh.Expect(0)
		want, err := io.ReadAll(left)
		if lab.Check(t, err); len(want) < ramSize {
			t.Fatalf("the source has left only %d bytes", len(want))
		}
		g.holds(from.peer, 0, want)
		from.peer.run("virsh", "resume", g.name)
		g.placedDirectly(g.arrived())
	}
}

func TestAPausedGuestArrivesPaused(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t)
	g := a.boot(spec{})
	a.run("virsh", "suspend", g.name)
	g.startMigration().Expect(0)
	if b.ended(g); !g.is(b, libvirt.DomainPaused) {
		t.Fatal("the guest is not paused")
	}
	b.run("virsh", "resume", g.name)
	g.placedDirectly(g.arrived())
}

// relayed checks that the report and both logs say why the guest was relayed.
func (g *guest) relayed(r report.Report, reason string) {
	t := g.on.t
	t.Helper()
	if lab.Placed(t, r, "pc.ram", rdmaproto.Relay, reason); r.BytesDirect != 0 || r.BytesRelayed < noiseSize {
		t.Errorf("the guest was not relayed: %+v", r)
	}
	g.logsSay(r, reason)
}

func (g *guest) logsSay(r report.Report, text string) {
	g.on.t.Helper()
	for _, h := range []*host{g.on, g.on.peer} {
		var lines string
		for line := range strings.Lines(h.daemon.Log()) {
			if strings.Contains(line, "migration="+r.ID) {
				lines += line
			}
		}
		lab.Contains(h.t, lines, text)
	}
}

func TestAPrivateMappingOfAFileIsRelayed(t *testing.T) {
	a, _ := hosts(t)
	g := a.boot(spec{backing: privateFile})
	g.relayed(g.migrate("--parallel"), "private mapping of a file")
}

func TestQEMUsOwnTLSIsRelayed(t *testing.T) { bySocketAndByRedirect(t, withQEMUsTLS) }

func (h *host) giveQEMUCertificates() {
	h.t.Helper()
	files, _ := filepath.Glob(h.tlsDir() + "/*.pem")
	h.run(append([]string{"install", "-m", "644", "-t", "/etc/libvirt/pki"}, files...)...)
}

func withQEMUsTLS(t *testing.T, a, b *host) {
	a.giveQEMUCertificates()
	b.giveQEMUCertificates()
	g := a.boot(spec{})
	for _, more := range [][]string{nil, {"--parallel"}} {
		r := g.migrate(append(more, "--tls", "--tls-destination", g.on.peer.name)...)
		if g.logsSay(r, "QEMU's own TLS"); r.BytesDirect != 0 || r.BytesRelayed < noiseSize {
			t.Errorf("the guest was not relayed: %+v", r)
		}
		lab.Contains(t, a.latest(g).Advice, "without --tls")
		lab.Contains(t, b.latest(g).Advice, "without --tls")
	}
	lab.Contains(t, a.run(lab.Binary, "status"), "only relay")
	finds(t, a.examine(0), "QEMU's own TLS", doctor.Warn, "without --tls")
	if g.migrate(); a.latest(g).Advice != "" || strings.Contains(a.run(lab.Binary, "doctor"), "own TLS") {
		t.Error("the advice outlasts its cause")
	}
}

func TestASecondTrySucceedsAfterAnAbort(t *testing.T) {
	a, _ := hosts(t, "max-migrations: 1")
	g := a.boot(spec{})
	for _, way := range [][]string{nil, {"--parallel"}} {
		virsh := g.startSlowly(way...)
		g.on.run("virsh", "domjobabort", g.name)
		lab.Contains(t, g.stays(virsh).Error, "cancelled")
		if r := g.on.peer.ended(g); r.Status != report.Failed || r.OutcomeUnknown {
			t.Errorf("the destination's report: %+v", r)
		}
		g.placedDirectly(g.migrate(way...))
	}
}

// startPostcopy returns when the guest runs on the other host, which gets the rest
// of its pages slowly.
func (g *guest) startPostcopy() *lab.Process {
	h := g.on
	h.t.Helper()
	virsh := g.startSlowly("--postcopy", "--postcopy-bandwidth", "1")
	h.run("virsh", "migrate-postcopy", g.name)
	lab.Eventually(h.t, "postcopy", func() bool { return g.is(h.peer, libvirt.DomainRunning) })
	// Without KVM, a guest that lacks a page can block QEMU's monitor, and so a recovery.
	lab.AwaitGuest(h.t, h.peer.path(g.serial()))
	return virsh
}

func (g *guest) hurryPostcopy() {
	g.on.t.Helper()
	g.on.run("virsh", "migrate-setspeed", g.name, "10000", "--postcopy")
}

// placedUntilPostcopy checks a migration that startPostcopy has begun.
func (g *guest) placedUntilPostcopy(r report.Report) {
	t := g.on.t
	t.Helper()
	lab.Placed(t, r, "pc.ram", rdmaproto.Staged, "")
	g.logsSay(r, "to=postcopy")
	if r.BytesDirect == 0 || r.BytesRelayed < noiseSize/2 {
		t.Errorf("%d bytes were placed directly, and %d relayed", r.BytesDirect, r.BytesRelayed)
	}
}

func TestSharedMemoryIsPlacedDirectlyUntilPostcopy(t *testing.T) {
	lab.Long(t)
	a, _ := hosts(t)
	g := a.boot(spec{more: asRoot})
	virsh := g.startPostcopy()
	g.hurryPostcopy()
	g.placedUntilPostcopy(g.arrives(virsh))
}

func (g *guest) awaitBrokenPostcopy() {
	g.on.t.Helper()
	lab.Eventually(g.on.t, "both QEMUs to notice", func() bool {
		_, reason := g.state(g.on.peer)
		return libvirt.DomainRunningReason(reason) == libvirt.DomainRunningPostcopyFailed && strings.Contains(g.log(g.on), "Migration paused")
	})
}

func (g *guest) recover() {
	g.on.t.Helper()
	virsh := g.startMigration("--postcopy", "--postcopy-resume", "--postcopy-bandwidth", "10000")
	// libvirt 9.0 takes a recovery that has yet to reach the destination for one
	// that has failed. It sees the migration through all the same.
	if virsh.Wait() != 0 {
		lab.Contains(g.on.t, virsh.Log(), "failed in post-copy phase")
	}
	g.arrived()
	time.Sleep(time.Second) // a daemon gives a row for a bypass half a second after libvirt's job
	for _, h := range []*host{g.on, g.on.peer} {
		if strings.Contains(h.daemon.Log(), "migration bypassed") {
			h.t.Errorf("%s has taken the recovery for a bypass", h.name)
		}
	}
}

func TestPostcopyResumesAfterACut(t *testing.T) {
	for _, cut := range []struct {
		name string
		do   func(*guest, *lab.Wire)
		// crowded means that the daemons are at their limit, which must not hold up a recovery.
		crowded           bool
		backing, redirect string
	}{
		{"of the link", func(_ *guest, w *lab.Wire) { w.Reset() }, true, plain, "redirect:"},
		{"by a daemon's restart", func(g *guest, _ *lab.Wire) { g.on.peer.restart() }, false, memfd, "redirect:"},
		{"by domjobabort", func(g *guest, _ *lab.Wire) { g.on.run("virsh", "domjobabort", g.name, "--postcopy") }, false, memfd, "redirect:"},
		{"of the link, under the redirect", func(_ *guest, w *lab.Wire) { w.Reset() }, false, plain, redirectOn},
		{"by a daemon's restart, under the redirect", func(g *guest, _ *lab.Wire) { g.on.restart() }, false, plain, redirectOn},
	} {
		t.Run(cut.name, func(t *testing.T) {
			if !cut.crowded { // CI has time for one
				lab.Long(t)
			}
			a, _ := idleHosts(t)
			wire := a.wire("resume-timeout: 0", "max-migrations: 1", cut.redirect)
			g := a.boot(spec{backing: cut.backing, more: asRoot})
			virsh := g.startPostcopy()
			cut.do(g, wire)
			virsh.Expect(1)
			lab.Eventually(t, "the migration to end", func() bool { return a.latest(g).Status != report.Running })
			if r := a.latest(g); !r.OutcomeUnknown || !strings.Contains(r.Error, "--postcopy-resume") {
				t.Errorf("the report does not say what to do: %+v", r)
			}
			g.awaitBrokenPostcopy()
			var other *guest
			var otherVirsh *lab.Process
			if cut.crowded {
				other = a.boot(spec{})
				otherVirsh = other.startSlowly()
			}
			if g.recover(); cut.crowded {
				other.hurry()
				other.arrives(otherVirsh)
			}
		})
	}
}
