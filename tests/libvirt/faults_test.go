package libvirt_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/digitalocean/go-libvirt"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// scene is a migration from a to b that a fault strikes.
type scene struct {
	t      *testing.T
	a, b   *host
	guest  *guest
	wire   *lab.Wire
	client *lab.Process
}

type fault struct {
	name   string
	strike func(scene)
	// repair, if set, undoes the fault once it has had its effect.
	repair func(scene)
	// harmless means that the migration must complete.
	harmless bool
	// command means that qrdma-proxy migrate starts the migration, and not virsh.
	command bool
	// storage means that the fault hits the destination's backing file.
	storage bool
	// fatal means that the fault kills any guest, also one that has just arrived. So
	// it strikes before the final acknowledgement is given, and not behind it.
	fatal bool
}

func restart(h func(scene) *host) func(scene) {
	return func(s scene) {
		s.client.Wait()
		h(s).restart()
	}
}

// thaw waits for the other daemon to give up.
func thaw(h func(scene) *host) func(scene) {
	return func(s scene) {
		h(s).peer.ended(s.guest)
		h(s).daemon.Signal(syscall.SIGCONT)
	}
}

func source(s scene) *host      { return s.a }
func destination(s scene) *host { return s.b }

const filler = "/dev/shm/filler"

var faults = []fault{
	{name: "the source daemon is killed", strike: func(s scene) { s.a.daemon.Kill() }, repair: restart(source)},
	{name: "the destination daemon is killed", strike: func(s scene) { s.b.daemon.Kill() }, repair: restart(destination)},
	{name: "the destination QEMU is killed", strike: func(s scene) { s.guest.kill(s.b) }},
	{name: "the source daemon freezes", strike: func(s scene) { s.a.daemon.Signal(syscall.SIGSTOP) }, repair: thaw(source)},
	{name: "the destination daemon freezes", strike: func(s scene) { s.b.daemon.Signal(syscall.SIGSTOP) }, repair: thaw(destination)},
	{name: "the link is reset", strike: func(s scene) { s.wire.Reset() }, harmless: true},
	{name: "the link stays down", strike: func(s scene) { s.wire.SetDown(true) }, repair: func(s scene) {
		s.a.ended(s.guest)
		s.wire.SetDown(false)
	}},
	{name: "the link goes silent", strike: func(s scene) { s.wire.SetSilent(true) }, repair: func(s scene) {
		s.a.ended(s.guest)
		s.wire.SetSilent(false)
	}},
	{name: "the job is aborted", strike: func(s scene) {
		s.a.run("virsh", "domjobabort", s.guest.name)
		s.client.Expect(1)
	}},
	{name: "Ctrl-C", command: true, strike: func(s scene) {
		s.client.Signal(syscall.SIGINT)
		s.client.Expect(1)
	}},
	{name: "the file system fills up", storage: true, strike: func(s scene) { s.b.fill() }, repair: func(s scene) {
		s.client.Wait()
		lab.Check(s.t, os.Remove(s.b.path(filler)))
	}},
	{name: "the backing file shrinks", storage: true, fatal: true, strike: func(s scene) {
		lab.Check(s.t, os.Truncate(s.guest.backingFile(s.b), noiseAt+noiseSize/2))
	}},
}

// fill leaves no room in the file system of the host's backing files.
func (h *host) fill() {
	h.t.Helper()
	h.t.Cleanup(func() {
		_ = os.Remove(h.path(filler))
		h.run("mount", "-o", "remount,size=50%", "/dev/shm")
	})
	h.run("mount", "-o", "remount,size=48M", "/dev/shm")
	f, err := os.Create(h.path(filler))
	lab.Check(h.t, err)
	defer f.Close()
	for zeros := make([]byte, MiB); err == nil; {
		_, err = f.Write(zeros)
	}
	if !errors.Is(err, unix.ENOSPC) {
		h.t.Fatal(err)
	}
}

// quickCells are those that CI has time for.
var quickCells = []string{
	"the source daemon is killed/a later pass/parallel",
	"the destination QEMU is killed/the final acknowledgement/one channel",
	"the link is reset/a later pass/parallel",
	"the backing file shrinks/the first pass/parallel",
	"the backing file shrinks/the final acknowledgement/one channel",
	"the destination daemon is killed/the first pass/private with postcopy",
}

// style is a kind of domain, and how it is migrated.
type style struct {
	name    string
	spec    spec
	options []string
}

var styles = []style{
	{"one channel", spec{}, nil},
	{"parallel", spec{}, []string{"--parallel"}},
	{"private", spec{backing: plain}, nil},
	{"private with postcopy", spec{backing: plain, more: asRoot}, []string{"--postcopy"}},
}

// suits says whether a fault can strike a migration of the style.
func (f fault) suits(s style) bool {
	if f.storage {
		return s.spec.backing != plain
	}
	return !f.command || !slices.Contains(s.options, "--postcopy") // the command has no such option
}

func TestNoFaultLosesTheGuest(t *testing.T) {
	for _, f := range faults {
		for phase, p := range lab.Phases {
			for _, s := range styles {
				if !f.suits(s) {
					continue
				}
				cell := f.name + "/" + p.Name + "/" + s.name
				t.Run(cell, func(t *testing.T) {
					if !slices.Contains(quickCells, cell) {
						lab.Long(t)
					}
					f.test(t, phase, s.spec, s.options)
				})
			}
		}
	}
}

func (f fault) test(t *testing.T, phase int, domain spec, options []string) {
	const switchover, last = 3, 4
	a, b := idleHosts(t)
	patience := "resume-timeout: 500ms"
	if f.harmless {
		patience = "resume-timeout:"
	}
	s := scene{t: t, a: a, b: b, wire: a.wire(patience)}
	idle := a.holdings()
	var bystander *guest
	var bystanderVirsh *lab.Process
	if !f.storage {
		s.guest = a.boot(domain)
	} else {
		s.guest, bystander = a.boot(spec{backing: file}), b.boot(spec{})
		bystanderVirsh = bystander.startSlowly()
		options = append(options, "--suspend") // no guest runs on a full file system
	}
	g := s.guest
	resumes := map[*host]*atomic.Int32{a: g.countResumes(a), b: g.countResumes(b)}

	s.wire.At(lab.Message("prepare"), func() {}) // a check of the link may come first
	var hold lab.Hold
	switch {
	case phase == last && f.fatal:
		hold = s.wire.HoldAt(lab.DeviceState)
	case phase == last:
		hold = s.wire.HoldLoaded()
	default:
		hold = s.wire.HoldAt(lab.Phases[phase].Cue)
	}
	if g.hurry(); phase < switchover {
		g.prolong()
	}
	if f.command {
		s.client = a.start(lab.Binary, "migrate", g.name, b.name, "--channels", fmt.Sprint(1+len(options)))
	} else {
		s.client = g.startMigration(options...)
	}
	hold.Do(t, func() { f.strike(s) })
	if phase < switchover && (f.harmless || f.storage) {
		g.hurry()
	}
	if f.repair != nil {
		f.repair(s)
	}

	moved := s.client.Wait() == 0
	switch {
	case moved && !f.harmless && !f.storage && phase < switchover:
		t.Fatal("the fault has had no effect")
	case !moved && f.harmless:
		t.Fatal("the migration has not survived")
	case moved && f.storage:
		b.run("virsh", "resume", g.name)
	}
	keeper := map[bool]*host{false: a, true: b}[moved]
	g.runsOn(keeper)
	if n := resumes[keeper.peer].Load(); n != 0 {
		t.Errorf("the guest has also been run on %s", keeper.peer.name)
	}
	if bystander != nil {
		bystander.hurry()
		bystander.arrives(bystanderVirsh)
	}
	for _, h := range []*host{a, b} {
		h.awaitNoMoreThan(idle)
		r := h.latest(g)
		t.Logf("moved: %t; %s: %s %s", moved, h.name, r.Status, r.Error)
		switch {
		case f.harmless && (r.Status != report.Completed || h == a && r.Reconnects == 0):
			t.Errorf("%s does not report a migration that has resumed: %+v", h.name, r)
		case moved && r.Status == report.Failed && !r.OutcomeUnknown:
			t.Errorf("%s says that the guest is still the source's", h.name)
		case !moved && r.Status == report.Completed:
			t.Errorf("%s says that the guest has moved", h.name)
		case strings.Contains(r.Error, "cont "):
			t.Errorf("%s advises going behind libvirt's back", h.name)
		case r.OutcomeUnknown && !strings.Contains(r.Error, "virsh domstate"):
			t.Errorf("%s does not say what to do", h.name)
		case f.storage && !moved && h == b && phase > 0 && !strings.Contains(r.Error, "backing file"): // at set-up, QEMU meets the fault first
			t.Errorf("%s does not name the cause", h.name)
		}
	}
	if !moved {
		g.placedDirectly(g.migrate(ways(phase)...))
	}
}

// QEMU 7.2 waits at a sync marker for its multifd channels with its monitor blocked,
// and for ever if they close instead. libvirt's job then never ends.
func TestALinkThatFailsBetweenChannelsDoesNotHangLibvirt(t *testing.T) {
	for name, backing := range map[string]string{"placed directly": memfd, "placed in private memory": plain, "relayed": privateFile} {
		t.Run(name, func(t *testing.T) {
			if backing == plain {
				lab.Long(t)
			}
			a, _ := idleHosts(t)
			wire := a.wire("resume-timeout: 0")
			g := a.boot(spec{backing: backing})
			hold := wire.HoldAt(func(next []byte, at lab.Place) bool { return lab.AfterBytes(MiB)(next, at) && len(next) > 16<<10 })
			g.prolong()
			virsh := g.startMigration("--parallel")
			hold.Do(t, func() {
				for range 3 { // meanwhile the main channel goes as far as it may
					lab.AwaitGuest(t, a.path(g.serial()))
				}
				wire.SetDown(true)
			})
			g.stays(virsh)
			wire.SetDown(false)
			g.migrate("--parallel")
		})
	}
}

// Without a keeper, one kill in some dozens leaves QEMU 7.2 unable to migrate again.
func TestASourceDaemonThatIsKilledAgainAndAgainNeverHarmsQEMU(t *testing.T) {
	lab.Long(t)
	a, _ := hosts(t, "resume-timeout: 0")
	g := a.boot(spec{})
	for i := range 40 {
		virsh := g.startSlowly("--parallel")
		g.prolong()
		for range i % 4 {
			lab.AwaitGuest(t, a.path(g.serial()))
		}
		a.daemon.Kill()
		virsh.Expect(1)
		g.runsOn(a)
		a.restart()
	}
	g.migrate("--parallel")
}

// countResumes counts how often libvirt lets the guest run on a host from now on.
func (g *guest) countResumes(h *host) *atomic.Int32 {
	h.t.Helper()
	events, err := h.libvirt.LifecycleEvents(h.t.Context())
	lab.Check(h.t, err)
	count := new(atomic.Int32)
	go func() {
		for e := range events {
			if e.Dom.UUID == g.uuid && libvirt.DomainEventType(e.Event) == libvirt.DomainEventResumed {
				count.Add(1)
			}
		}
	}()
	return count
}
