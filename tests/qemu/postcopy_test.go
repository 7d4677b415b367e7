package qemu_test

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// bootForPostcopy boots a guest whose migration will last until postcopy is started,
// and is then so slow that the guest has to ask for its pages.
func bootForPostcopy(t *testing.T, g lab.Guest) *lab.VM {
	lab.NeedRoot(t) // for userfaultfd
	from := g.Boot(t)
	from.Enable("postcopy-ram")
	from.Prolong()
	from.Set(lab.Args{"max-postcopy-bandwidth": 2 * MiB})
	return from
}

// startPostcopy switches to postcopy once pages are on their way.
func (s *scene) startPostcopy() {
	s.t.Helper()
	lab.Eventually(s.t, "pages to move", func() bool {
		if s.sender.Exited() {
			s.t.Fatal("send has exited before postcopy")
		}
		return s.from.Migration().RAM.Transferred > MiB
	})
	s.from.Do("migrate-start-postcopy", nil)
}

// completesByPostcopy checks that the migration completes, and has used postcopy to do so.
func (s *scene) completesByPostcopy() {
	s.t.Helper()
	lab.Eventually(s.t, "the destination to run", func() bool { return s.destinationHasRun() || s.sender.Exited() })
	if s.destinationHasRun() {
		s.to.AwaitRunning()
	}
	s.from.Set(lab.Args{"max-postcopy-bandwidth": 0})
	lab.Completed(s.t, s.sender, s.receiver)
	s.from.AwaitMigration("completed")
	var info struct {
		RAM struct {
			Postcopy uint64 `json:"postcopy-bytes"`
		}
	}
	lab.Check(s.t, s.from.Try("query-migrate", nil, &info))
	if info.RAM.Postcopy == 0 {
		s.t.Error("the migration has completed without postcopy")
	}
}

// QEMU 11.1 stays in postcopy-device until it hears that the destination has loaded the
// devices. If its stream breaks before that, it resumes the guest by itself.
func TestTheDestinationWaitsUntilTheSourceIsInPostcopyProper(t *testing.T) {
	t.Parallel()
	g := small(newest(lab.Guest{QEMU: "11.1"}))
	from, to := bootForPostcopy(t, g), g.Start(t, "-incoming", "defer")
	to.Enable("events")
	s := newScene(t, lab.Proxies{Both: []string{"--resume-timeout", "1s"}}, from, to)
	s.wire.At(lab.DeviceState, s.wire.LoseWayBack)
	s.startPostcopy()
	from.AwaitMigration("postcopy-device")
	lab.Eventually(t, "the destination to load the devices", func() bool { return !to.Event("MIGRATIONpostcopy-active").IsZero() })

	// By the time that send notices the silence, receive has had seconds to run the guest.
	s.sender.AwaitLog("lost the peer proxy")
	s.wire.SetDown(true)
	s.sender.Wait()
	s.receiver.Wait()
	from.AwaitRunning()
	to.DoOutOfBand("query-yank", nil) // its events have come once it has answered
	if s.destinationHasRun() {
		t.Fatal("both QEMUs have run the guest")
	}
	s.sender.Expect(1)
	s.receiver.Expect(3)
}

func TestPostcopyWorksWhenOnlyTheDestinationHasQMP(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		g = small(newest(g))
		s := fromSocket.start(t, lab.Proxies{}, bootForPostcopy(t, g), g.Start(t, "-incoming", "defer"))
		s.startPostcopy()
		s.completesByPostcopy()
		s.runsAtTheDestination()
	})
}
