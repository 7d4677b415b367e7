package qemu_test

import (
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// phase is a moment of a migration, known by what crosses the wire.
type phase int

const (
	setUp phase = iota
	firstPass
	laterPass
	lastPass    // the guest is stopped, and QEMU has more to write than the proxy takes
	switchover  // all pages are sent, and the source asks to commit
	deviceState // past the commit point, and the destination has yet to load
	finish      // both QEMUs have completed, and the source asks to run the guest
	finishReply // the destination runs the guest, and says so
)

var phases = []phase{setUp, firstPass, laterPass, lastPass, switchover, deviceState, finish, finishReply}

func (p phase) String() string {
	return [...]string{"set-up", "the first pass", "a later pass", "the last pass", "switchover", "the device state", "the request to finish", "the final acknowledgement"}[p]
}

// scene is a migration whose link the test controls.
type scene struct {
	t                *testing.T
	from, to         *lab.VM
	sender, receiver *lab.Process
	wire             *lab.Wire
	holds            map[phase]lab.Hold
}

// small returns a guest that is quick to move and to compare.
func small(g lab.Guest) lab.Guest {
	g.Size, g.Load = 16*MiB+lab.OddSize, lab.Restless
	return g
}

// guest returns the smallest guest whose migration has the phase.
func (p phase) guest(g lab.Guest) lab.Guest {
	if g = small(g); p == lastPass {
		g.Size, g.Load.Cold = g.Size+32*MiB, g.Load.Cold+32*MiB
	}
	return g
}

// pace sets the source so that its migration will come to the phase.
func (p phase) pace(from *lab.VM) {
	if p <= lastPass {
		from.Prolong()
	}
	if p == lastPass {
		from.Set(lab.Args{"downtime-limit": 1_000_000}) // QEMU stops the guest after one burst
	}
}

// way is how the proxies reach their QEMUs: the flag of send, and that of receive.
type way struct{ send, receive string }

var (
	byQMP     = way{"--qmp", "--qmp"}
	bySockets = way{"--from", "--to"}
	// fromSocket leaves the destination's proxy to learn the settings from the stream.
	fromSocket = way{"--from", "--qmp"}
	toSocket   = way{"--qmp", "--to"}
)

func (w way) String() string { return "send " + w.send + " and receive " + w.receive }

// newScene starts a migration under --qmp that will be held at each of the phases, in order.
func newScene(t *testing.T, p lab.Proxies, from, to *lab.VM, held ...phase) *scene {
	return byQMP.start(t, p, from, to, held...)
}

// start is newScene for any way.
func (w way) start(t *testing.T, p lab.Proxies, from, to *lab.VM, held ...phase) *scene {
	s := &scene{t: t, from: from, to: to, holds: map[phase]lab.Hold{}}
	target := to.QMP
	if w.receive == "--to" {
		target = listen(t, to, "unix")
	}
	var address string
	s.receiver, address = p.StartReceiver(t, w.receive, target)
	s.wire = lab.NewWire(t, address)
	for _, at := range held {
		if at == finishReply && !slices.Contains(held, finish) {
			s.wire.At(lab.Message("finish"), func() {})
		}
		s.holds[at] = s.hold(at)
	}
	if len(held) > 0 {
		held[0].pace(from)
	}
	if w.send == "--qmp" {
		s.sender = p.StartSender(t, s.wire.Address, "--qmp", from.QMP)
		return s
	}
	var uri string
	s.sender, uri = sendFrom(t, p, s.wire.Address, "unix")
	from.Do("migrate", lab.Args{"uri": uri})
	return s
}

func (s *scene) hold(at phase) lab.Hold {
	if at == finishReply {
		return s.wire.HoldReply()
	}
	return s.wire.HoldAt(map[phase]lab.Cue{
		setUp:       lab.Message("blocks"),
		firstPass:   lab.AfterBytes(2 * MiB),
		laterPass:   lab.LaterPass,
		lastPass:    lab.AfterBytes(8 * MiB),
		switchover:  lab.Seal,
		deviceState: lab.DeviceState,
		finish:      lab.Message("finish"),
	}[at])
}

// at calls do in a phase, having made sure that the QEMUs are in it.
func (s *scene) at(p phase, do func()) {
	s.t.Helper()
	s.holds[p].Do(s.t, func() {
		if p >= lastPass {
			lab.Eventually(s.t, "the guest to stop", func() bool { return !s.from.Event("STOP").IsZero() })
		} else if !s.from.Event("STOP").IsZero() {
			s.t.Fatalf("the guest has stopped before %v", p)
		}
		if p == deviceState {
			s.receiver.AwaitLog("to=committed")
		}
		if p == finishReply {
			lab.Eventually(s.t, "the destination to run", s.destinationHasRun)
		} else if s.destinationHasRun() {
			s.t.Fatalf("the destination has run the guest before %v", p)
		}
		do()
	})
}

func (s *scene) destinationHasRun() bool { return !s.to.Event("RESUME").IsZero() }

// neverTwice checks, by QEMU's events, that the source was stopped before the
// destination ran the guest, and has stayed so.
func (s *scene) neverTwice() {
	s.t.Helper()
	state := s.from.State()
	stopped, resumed := s.from.Event("STOP"), s.from.Event("RESUME")
	if s.destinationHasRun() && (state != "postmigrate" || !resumed.IsZero() || !stopped.Before(s.to.Event("RESUME"))) {
		s.t.Fatalf("both QEMUs have run the guest: the source is %s, stopped at %v and resumed at %v", state, stopped, resumed)
	}
}

// staysAtTheSource checks that both proxies fail with the causes, and that the guest runs on.
func (s *scene) staysAtTheSource(causes ...string) {
	s.t.Helper()
	s.sender.Expect(1, causes...)
	s.receiver.Expect(1, causes...)
	s.from.AwaitRunning()
	if s.destinationHasRun() {
		s.t.Error("the destination has run the guest too")
	}
}

// runsAtTheDestination checks a guest that has moved. It checks its hot pages
// itself, and the rest are still as the source has them.
func (s *scene) runsAtTheDestination() {
	s.t.Helper()
	s.to.AwaitRunning()
	s.neverTwice()
	cold := uint64(testguest.Base + s.from.Guest.Load.Hot)
	if difference := lab.Difference(s.t, s.from, s.to, []lab.Range{{Start: cold, Size: uint64(s.from.Guest.Size) - cold}}); difference != "" {
		s.t.Error(difference)
	}
}
