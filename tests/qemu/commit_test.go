package qemu_test

import (
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// With receive --to and no -S, the destination runs the guest as soon as it has the
// stream. Past the commit point, the source must stay paused whatever has arrived.
func TestTheSourceStaysPausedIfNothingHoldsTheDestination(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, p := range []phase{deviceState, finish} {
			run(t, "after a lost link in "+p.String(), func(t *testing.T) {
				proxies := lab.Proxies{Both: []string{"--resume-timeout", "0"}}
				s := &scene{t: t, from: small(g).Boot(t), to: small(g).Start(t, "-incoming", "defer")}
				receiver, address := proxies.StartReceiver(t, "--to", listen(t, s.to, "unix"))
				s.wire = lab.NewWire(t, address)
				hold := s.hold(p)
				sender := proxies.StartSender(t, s.wire.Address, "--qmp", s.from.QMP)
				hold.Do(t, func() {
					if p == finish {
						lab.Eventually(t, "the destination to run", s.destinationHasRun)
					}
					s.wire.SetDown(true)
				})
				sender.Expect(3, "the source is left paused")
				if state := s.from.State(); state != "postmigrate" || !s.from.Event("RESUME").IsZero() {
					t.Fatalf("the source is %s, or has run again", state)
				}
				if p == finish {
					receiver.Expect(3, "If this one runs the guest, quit the source")
					s.runsAtTheDestination()
					return
				}
				receiver.Wait()
				s.to.Kill()
				s.from.Do("cont", nil)
				lab.Proxies{}.Migrate(t, s.from)
			})
		}
	})
}

func TestTheSourceResumesIfTheDestinationStartsPaused(t *testing.T) {
	t.Parallel()
	proxies := lab.Proxies{Both: []string{"--resume-timeout", "0"}}
	s := &scene{t: t, from: small(lab.Guest{}).Boot(t), to: small(lab.Guest{}).Await(t)}
	receiver, address := proxies.StartReceiver(t, "--to", listen(t, s.to, "unix"))
	s.wire = lab.NewWire(t, address)
	hold := s.hold(deviceState)
	sender := proxies.StartSender(t, s.wire.Address, "--qmp", s.from.QMP)
	hold.Do(t, func() {
		receiver.AwaitLog("to=committed")
		s.wire.SetDown(true)
	})
	sender.Expect(1, "lost the peer proxy")
	receiver.Expect(1, "has not run the guest: quit it")
	s.from.AwaitRunning()
}

// With send --from, only the stream tells of a cancellation, and by now it is whole.
func TestALateCancelKeepsTheDestinationPaused(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, network := range []string{"unix", "tcp:127.0.0.1"} {
			s := &scene{t: t, from: small(g).Boot(t), to: small(g).Start(t, "-incoming", "defer")}
			s.from.Enable("return-path")
			receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", s.to.QMP)
			s.wire = lab.NewWire(t, address)
			hold := s.hold(switchover)
			sender, uri := sendFrom(t, lab.Proxies{}, s.wire.Address, network)
			s.from.Do("migrate", lab.Args{"uri": uri})
			hold.Do(t, func() {
				s.from.Do("migrate_cancel", nil)
				s.from.AwaitRunning()
			})
			sender.Expect(1, "cancelled")
			if receiver.Expect(1, "cancelled"); s.to.State() == "running" || s.destinationHasRun() {
				t.Error("both QEMUs run the guest")
			}
		}
	})
}

// No timeout ends the wait for a destination QEMU that hangs, but the operator can.
func TestCtrlCTakesTheGuestBackFromAFrozenQEMU(t *testing.T) {
	t.Parallel()
	s := startScene(t, lab.Proxies{}, lab.Guest{}, deviceState)
	s.at(deviceState, func() { freeze(t, s.to.Process) })
	s.sender.Signal(syscall.SIGINT)
	s.sender.Expect(1, "interrupted")
	s.receiver.Expect(1, "interrupted")
	s.from.AwaitRunning()
	s.to.Signal(syscall.SIGCONT)
	lab.Eventually(t, "the destination to stop loading", func() bool { return s.to.State() != "inmigrate" })
	s.neverTwice()
}

// Exit code 1 would say that the source still has the guest.
func TestASourceQEMUThatDiesIsNamedOnBothSides(t *testing.T) {
	t.Parallel()
	for _, w := range []way{byQMP, fromSocket, bySockets} {
		run(t, "with "+w.String(), func(t *testing.T) {
			g := small(lab.Guest{})
			s := w.start(t, lab.Proxies{}, g.Boot(t), g.Start(t, "-incoming", "defer"), firstPass)
			s.at(firstPass, s.from.Kill)
			s.sender.Expect(3, "the source QEMU has died")
			s.receiver.Expect(3, "the source QEMU has died")
			if s.destinationHasRun() {
				t.Error("the destination runs part of a guest")
			}
		})
	}
}
