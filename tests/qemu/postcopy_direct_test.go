package qemu_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// watchful returns a guest that keeps reading all its pages, of which the last 8 MiB are zeros.
// That takes time, so its rate is high enough to outrun a migration even on a busy host.
func watchful(g lab.Guest, backend string) lab.Guest {
	g.Backend, g.Size = backend, 32*MiB+lab.OddSize
	g.Load = testguest.Load{Hot: 7 * MiB, Rate: 256 * MiB, Cold: 16 * MiB, Watched: g.Size}
	return g
}

// switching is a migration whose pages are placed directly until postcopy begins.
type switching struct {
	*scene
	// ram is the destination QEMU's.
	ram lab.Mapping
	// pass is the one in which postcopy is started.
	pass phase
}

// startSwitching starts a migration that stays in precopy.
func startSwitching(t *testing.T, w way, p lab.Proxies, g lab.Guest, pass phase, capabilities ...string) switching {
	from, to := bootForPostcopy(t, g), g.Start(t, "-incoming", "defer")
	from.Enable(capabilities...)
	if w.receive == "--to" {
		to.Enable(append(capabilities, "postcopy-ram")...)
	}
	if pass == laterPass {
		from.Set(lab.Args{"max-bandwidth": 24 * MiB})
	} else if strings.HasPrefix(g.Backend, hugeMemfd) {
		// Unless its first huge page takes long, QEMU sends 64 before it looks for a switch.
		from.Set(lab.Args{"max-bandwidth": 2 * MiB})
	}
	ram := lab.MappingOf(t, to, 0)
	return switching{w.start(t, p, from, to), ram, pass}
}

// awaitWholePass waits until each page has been sent. With postcopy-ram on, QEMU's own count of
// passes runs ahead of that.
func awaitWholePass(t *testing.T, from *lab.VM) {
	t.Helper()
	load := from.Guest.Load
	lab.Eventually(t, "a whole pass", func() bool {
		info := from.Migration()
		if info.Ended() {
			t.Fatalf("the migration is %s too soon", info.Status)
		}
		return info.RAM.Transferred > uint64(load.Cold+2*load.Hot)
	})
}

// hurry raises the limit on postcopy, which holds up the pages that the guest asks for too.
func (s switching) hurry() { s.from.Set(lab.Args{"max-postcopy-bandwidth": 32 * MiB}) }

// mapsGuest says whether the destination proxy has a backend's memfd mapped.
func (s switching) mapsGuest() bool {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", s.receiver.PID()))
	lab.Check(s.t, err)
	return strings.Contains(string(maps), "memory-backend")
}

// switchOver starts postcopy, and looks at the destination as the seal is answered. That is
// before its QEMU hears of any page to discard. Holes must be looked for now: a guest that reads
// one hangs only until postcopy ends.
func (s switching) switchOver(atSeal func()) {
	t, g := s.t, s.from.Guest
	t.Helper()
	shared := strings.Contains(g.Backend, "share=on")
	s.wire.HoldAt(lab.AfterBytes(2*MiB)).Do(t, func() {})
	if s.pass == laterPass {
		awaitWholePass(t, s.from)
	}
	if shared && !s.mapsGuest() {
		t.Error("the destination proxy does not map the guest in precopy")
	}
	s.wire.At(lab.Seal, func() {})
	sealed := s.wire.HoldReply()
	s.from.Do("migrate-start-postcopy", nil)
	sealed.Do(t, func() {
		if s.mapsGuest() {
			t.Error("the destination proxy still maps the guest as postcopy begins")
		}
		holes := s.ram.Absent()
		if shared {
			holes = uint64(g.Size) - s.to.Resident()
		}
		if s.pass == laterPass && holes > 0 {
			t.Errorf("%d KiB of pages that were sent are holes", holes>>10)
		}
		atSeal()
	})
}

// completes checks that the guest reads all its pages at the destination, and that those of
// precopy went there directly.
func (s switching) completes() {
	t, load := s.t, s.from.Guest.Load
	t.Helper()
	lab.Eventually(t, "the destination to run", func() bool { return s.destinationHasRun() || s.sender.Exited() })
	s.hurry()
	s.completesByPostcopy()
	s.runsAtTheDestination()
	r := s.sender.Report()
	lab.Placed(t, r, "ram", rdmaproto.Staged, "")
	wholePass := uint64(load.Cold + load.Hot/2)
	if r.BytesDirect < MiB || (r.BytesDirect > wholePass) != (s.pass == laterPass) {
		t.Errorf("%d bytes were placed directly before a switch in %v", r.BytesDirect, s.pass)
	}
	// QMP may tell of postcopy before the seal is answered, and then committed is skipped.
	wantPhases(t, s.sender, "prepared", "placing", "postcopy", "done")
}

var postcopyBackends = []struct{ name, backend string }{
	{"shared memory", lab.Shared},
	{"private memory", lab.Private},
	{"shared huge pages", hugeMemfd + ",share=on"},
	{"private huge pages", hugeMemfd + ",share=off"},
}

var postcopyChannels = []struct {
	name         string
	capabilities []string
}{
	{"one channel", nil},
	{"a preempt channel", []string{"postcopy-preempt"}},
	{"multifd", []string{"multifd"}},
	{"multifd and a preempt channel", []string{"multifd", "postcopy-preempt"}},
}

// eachPostcopy runs a test for each release, backend and set of channels that go together.
// Its name for inCI is that of the subtest.
func eachPostcopy(t *testing.T, variant string, inCI []string, test func(t *testing.T, g lab.Guest, capabilities []string)) {
	for _, release := range []string{"7.2", "10.0", "11.1"} {
		for _, b := range postcopyBackends {
			for _, c := range postcopyChannels {
				huge := strings.HasPrefix(b.backend, hugeMemfd)
				// Only 11.1 has multifd in postcopy, and 7.2 would lose the guest's writes to huge pages.
				if slices.Contains(c.capabilities, "multifd") && release != "11.1" || huge && release == "7.2" {
					continue
				}
				name := fmt.Sprintf("%s/QEMU %s/%s/%s", variant, release, b.name, c.name)
				run(t, name, func(t *testing.T) {
					longUnless(t, slices.Contains(inCI, name))
					g := watchful(newest(lab.Guest{QEMU: release}), b.backend)
					if huge {
						g, _ = inHugePages(t, g, b.backend)
						g.Load.Watched = g.Size
					}
					test(t, g, c.capabilities)
				})
			}
		}
	}
}

func TestPagesArePlacedDirectlyUntilPostcopyBegins(t *testing.T) {
	t.Parallel()
	inCI := []string{
		"the first pass/QEMU 7.2/shared memory/a preempt channel",
		"the first pass/QEMU 10.0/private memory/one channel",
		"a later pass/QEMU 10.0/shared huge pages/a preempt channel",
		"a later pass/QEMU 11.1/private memory/multifd",
	}
	for _, pass := range []phase{firstPass, laterPass} {
		eachPostcopy(t, pass.String(), inCI, func(t *testing.T, g lab.Guest, capabilities []string) {
			if pass == firstPass && strings.HasPrefix(g.Backend, hugeMemfd) && slices.Contains(capabilities, "multifd") {
				t.Skip("with multifd, QEMU sends more huge pages than the guest has before it looks for a switch")
			}
			s := startSwitching(t, byQMP, lab.Proxies{}, g, pass, capabilities...)
			s.switchOver(func() {})
			s.completes()
		})
	}
}

// On an old machine type each end of a RAM section is a multifd sync point, so the proxies may
// add no section for free.
func TestPostcopyIsPlacedDirectlyOnAnOldMachineWithoutQMP(t *testing.T) {
	t.Parallel()
	lab.Long(t)
	for _, c := range postcopyChannels {
		for _, pass := range []phase{firstPass, laterPass} {
			run(t, fmt.Sprintf("%s/%v", c.name, pass), func(t *testing.T) {
				s := startSwitching(t, bySockets, lab.Proxies{}, watchful(lab.Guest{QEMU: "11.1"}, lab.Private), pass, c.capabilities...)
				s.switchOver(func() {})
				s.completes()
			})
		}
	}
}

func TestTheSwitchToPostcopyOutlastsAReset(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		longUnless(t, g.QEMU == "10.0")
		s := startSwitching(t, byQMP, lab.Proxies{}, watchful(newest(g), lab.Shared), firstPass)
		s.switchOver(s.wire.Reset)
		s.completes()
		s.resumed(1)
	})
}

func TestPrecopyMayCompleteWithPostcopyOn(t *testing.T) {
	t.Parallel()
	inCI := []string{"without a switch/QEMU 7.2/private memory/one channel"}
	eachPostcopy(t, "without a switch", inCI, func(t *testing.T, g lab.Guest, capabilities []string) {
		from, to := bootForPostcopy(t, g), g.Await(t)
		from.Enable(capabilities...)
		from.Set(lab.Args{"max-bandwidth": 24 * MiB})
		if g.QEMU == "11.1" { // which would lose a running guest's last writes, without proxies too
			from.Do("stop", nil)
		}
		sender, receiver := lab.Proxies{}.Start(t, from, to)
		if g.QEMU != "11.1" {
			awaitWholePass(t, from)
		}
		from.Converge()
		r := lab.Completed(t, sender, receiver)
		lab.Placed(t, r, "ram", rdmaproto.Staged, "")
		lab.MostlyDirect(t, r)
		lab.Arrived(t, from, to)
	})
}

// To recover, the source sends every page that the destination QEMU does not count as received.
// The destination fails at one that is there already.
func TestPostcopyRecoversAfterPagesWerePlacedDirectly(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, b := range postcopyBackends[:2] {
			for _, c := range postcopyChannels {
				if slices.Contains(c.capabilities, "multifd") && g.QEMU != "11.1" {
					continue
				}
				for _, pass := range []phase{firstPass, laterPass} {
					for _, how := range []string{"through new proxies", "with no proxy"} {
						name := fmt.Sprintf("%s/%s/%v/%s", b.name, c.name, pass, how)
						run(t, name, func(t *testing.T) {
							longUnless(t, name == map[string]string{
								"7.2":  "shared memory/one channel/a later pass/with no proxy",
								"10.0": "private memory/a preempt channel/the first pass/through new proxies",
							}[g.QEMU])
							// The cut waits for a page on the wire, which it knows by its size.
							impatient := lab.Proxies{Both: []string{"--resume-timeout", "0", "--compress", "off"}}
							s := startSwitching(t, byQMP, impatient, watchful(newest(g), b.backend), pass, c.capabilities...)
							s.cutInPostcopy()
							s.recover(how == "through new proxies")
						})
					}
				}
			}
		}
	})
}

// cutInPostcopy ends both proxies while the guest is asking for its pages.
func (s switching) cutInPostcopy() {
	s.t.Helper()
	var asking lab.Hold
	s.switchOver(func() {
		asking = s.wire.HoldAt(func(next []byte, _ lab.Place) bool { return len(next) > 4096 && s.destinationHasRun() })
	})
	asking.Do(s.t, func() { s.wire.SetDown(true) })
	s.sender.Expect(3, "migrate-recover")
	s.receiver.Expect(3, "migrate-recover")
	if r := s.sender.Report(); r.BytesDirect < MiB {
		s.t.Errorf("only %d bytes were placed directly", r.BytesDirect)
	}
	s.from.AwaitMigration("postcopy-paused")
	s.to.AwaitLog("Migration paused") // it may answer no query while the guest waits for a page
}

// recover joins the two QEMUs again, and checks the guest.
func (s switching) recover(withProxies bool) {
	t := s.t
	t.Helper()
	uri := "unix:" + s.to.Path("again")
	s.to.DoOutOfBand("migrate-recover", lab.Args{"uri": uri})
	if withProxies {
		var address string
		s.receiver, address = lab.Proxies{}.StartReceiver(t, "--to", uri)
		s.sender, uri = sendFrom(t, lab.Proxies{}, address, "unix")
	}
	s.hurry()
	s.from.Do("migrate", lab.Args{"uri": uri, "resume": true})
	s.to.AwaitRunning()
	s.from.Set(lab.Args{"max-postcopy-bandwidth": 0})
	s.from.AwaitMigration("completed")
	if withProxies {
		lab.Completed(t, s.sender, s.receiver)
	}
	s.runsAtTheDestination()
}
