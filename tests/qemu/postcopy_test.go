package qemu_test

import (
	"fmt"
	"strings"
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

// QEMU 7.2 and 10.0 give the guest up before the destination has its devices.
func TestNoRecoveryIsAdvisedIfTheDevicesNeverArrive(t *testing.T) {
	for _, c := range []struct {
		name, release string
		way           way
		cue           lab.Cue
		code          int
		says          string
	}{
		{"at the devices", "7.2", byQMP, lab.DeviceState, 3, "the destination QEMU has exited"},
		{"at the seal", "10.0", fromSocket, lab.Seal, 1, "But if the source QEMU is in postcopy-paused"},
		{"at the devices", "10.0", byQMP, lab.DeviceState, 3, "the destination QEMU has exited"},
		{"at the devices", "10.0", bySockets, lab.DeviceState, 3, "the destination QEMU has exited"},
	} {
		run(t, fmt.Sprintf("send is killed %s on QEMU %s with %v", c.name, c.release, c.way), func(t *testing.T) {
			s := startImpatiently(t, c.way, c.release)
			held := s.wire.HoldAt(c.cue)
			s.startPostcopy()
			held.Do(t, func() {
				s.from.AwaitMigration("postcopy-active")
				s.sender.Kill()
				s.wire.SetDown(true)
			})
			s.receiver.Expect(c.code, c.says, "the guest is lost: quit the source QEMU")
			if strings.Contains(s.receiver.Log(), "migrate-recover") {
				t.Error("receive advises a recovery")
			}
			lab.Eventually(t, "the destination QEMU to exit", s.to.Exited)
			s.from.AwaitMigration("postcopy-paused")
			if s.from.Try("cont", nil, nil) == nil {
				t.Error("the source QEMU can run the guest, which is said to be lost")
			}
		})
	}
}

// startImpatiently starts a migration that waits for postcopy, and fails as soon as its link does.
func startImpatiently(t *testing.T, w way, release string) *scene {
	g := small(newest(lab.Guest{QEMU: release}))
	from, to := bootForPostcopy(t, g), g.Start(t, "-incoming", "defer")
	to.Enable("events", "postcopy-ram")
	return w.start(t, lab.Proxies{Both: []string{"--resume-timeout", "0", "--compress", "off"}}, from, to)
}

// Without the way back, send --from never learns that postcopy has begun, so receive does not run the guest.
func TestARecoveryEndsWithContIfReceiveHasNotRunTheGuest(t *testing.T) {
	t.Parallel()
	s := startImpatiently(t, fromSocket, "10.0")
	s.wire.At(lab.DeviceState, s.wire.LoseWayBack)
	s.startPostcopy()
	lab.Eventually(t, "the destination to load the devices", func() bool { return s.to.State() == "paused" })
	s.wire.SetDown(true)
	s.sender.Expect(3, "migrate-recover", "then cont the destination")
	s.receiver.Expect(3, "migrate-recover", "then cont the destination")
	s.from.AwaitMigration("postcopy-paused")
	s.to.AwaitMigration("postcopy-paused")

	uri := "unix:" + s.to.Path("again")
	s.to.DoOutOfBand("migrate-recover", lab.Args{"uri": uri})
	receiver, address := lab.Proxies{}.StartReceiver(t, "--to", uri)
	sender, uri := sendFrom(t, lab.Proxies{}, address, "unix")
	s.from.Set(lab.Args{"max-postcopy-bandwidth": 0})
	s.from.Do("migrate", lab.Args{"uri": uri, "resume": true})
	lab.Completed(t, sender, receiver)
	if state := s.to.State(); state != "paused" {
		t.Fatalf("the destination is %s without a cont", state)
	}
	s.to.Do("cont", nil)
	s.runsAtTheDestination()
}
