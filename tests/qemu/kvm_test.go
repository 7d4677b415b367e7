package qemu_test

import (
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// underKVM runs a test on every QEMU, and in CI on one. There the dirty log is the kernel's, and so are the guest's page faults.
func underKVM(t *testing.T, accel, inCI string, test func(t *testing.T, g lab.Guest)) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		longUnless(t, g.QEMU == inCI)
		test(t, g.UnderKVM(t, accel))
	})
}

func TestUnderKVMOnlyTheChangedPartsOfPagesCrossAgain(t *testing.T) {
	underKVM(t, "kvm", "10.0", changedPartsOnly)
}

func TestUnderKVMTheDirtyRingServesAsWell(t *testing.T) {
	underKVM(t, "kvm,dirty-ring-size=4096", "", func(t *testing.T, g lab.Guest) {
		if !migratesAlone(t, small(g)) {
			t.Skip("on this KVM, the dirty ring stalls the guest or loses its writes without the proxies too")
		}
		changedPartsOnly(t, g)
	})
}

// migratesAlone says whether QEMU sees the guest's writes for several passes, and moves them all.
func migratesAlone(t *testing.T, g lab.Guest) bool {
	from, to := prolonged(t, g), g.Await(t)
	defer from.Kill()
	defer to.Kill()
	to.Do("migrate-incoming", lab.Args{"uri": "unix:" + to.Path("in")})
	from.Do("migrate", lab.Args{"uri": "unix:" + to.Path("in")})
	hasRepeated := func() bool { return from.Migration().RAM.Transferred > uint64(g.Load.Cold+3*g.Load.Hot) }
	lab.Eventually(t, "several passes", func() bool { return hasRepeated() || from.Migration().Ended() })
	from.Converge()
	from.AwaitMigration("completed")
	to.AwaitState("paused")
	return hasRepeated() && lab.Difference(t, from, to, lab.RAM(t, from)) == ""
}

func changedPartsOnly(t *testing.T, g lab.Guest) {
	g.Backend = lab.Private
	r := severalPasses(t, lab.Proxies{Send: strings.Fields("--channels 2 --max-bandwidth 30Mbit")}, withText(t, g))
	if lab.MostlyDirect(t, r); r.BytesUnchanged == 0 {
		t.Errorf("all pages crossed whole: %+v", r)
	}
}

func TestUnderKVMAGuestConvergesOnALinkThatIsSlowerThanItWrites(t *testing.T) {
	underKVM(t, "kvm", "", func(t *testing.T, g lab.Guest) {
		_, r := lab.Proxies{Send: []string{"--max-bandwidth", "50Mbit"}}.Migrate(t, small(g).Boot(t))
		lab.MostlyDirect(t, r)
	})
}

func TestUnderKVMAGuestThatAutoConvergeSlowsArrivesIntact(t *testing.T) {
	underKVM(t, "kvm", "", func(t *testing.T, g lab.Guest) {
		from := small(g).Boot(t)
		to := from.Guest.Await(t)
		from.Prolong()
		from.Set(lab.Args{"max-bandwidth": MiB}) // a guest that a nested KVM emulates on a busy host must outrun it too
		from.Enable("auto-converge")
		sender, receiver := lab.Proxies{}.Start(t, from, to)
		lab.Eventually(t, "the guest to be slowed down", func() bool { return from.Migration().Throttle > 0 })
		from.Converge()
		lab.MostlyDirect(t, lab.Completed(t, sender, receiver))
		lab.Arrived(t, from, to)
	})
}

func TestUnderKVMPagesArePlacedDirectlyUntilPostcopyBegins(t *testing.T) {
	underKVM(t, "kvm", "", func(t *testing.T, g lab.Guest) {
		for _, backend := range []string{lab.Shared, lab.Private} {
			s := startSwitching(t, byQMP, lab.Proxies{}, watchful(newest(g), backend), firstPass)
			s.switchOver(func() {})
			s.completes()
			s.to.Kill()
		}
	})
}
