package qemu_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// These migrations have no return path, and whoever starts them goes by the source QEMU's "completed" alone.

const overExec = "exec"

// startUnconfirmed starts one over a unix socket, TCP or exec:, once cue has set the wire up.
func startUnconfirmed(t *testing.T, p lab.Proxies, network string, from, to *lab.VM, cue func(*scene)) *scene {
	s := &scene{t: t, from: from, to: to}
	from.Enable("events")
	incoming := network
	if network == overExec {
		incoming = "unix"
	}
	var address, uri string
	s.receiver, address = p.StartReceiver(t, "--to", listen(t, to, incoming))
	s.wire = lab.NewWire(t, address)
	cue(s)
	if network == overExec {
		uri = "exec:" + strings.Join(p.Command("send", "--from", "stdio", "--peer", s.wire.Address), " ")
	} else {
		s.sender, uri = sendFrom(t, p, s.wire.Address, network)
	}
	from.Do("migrate", lab.Args{"uri": uri})
	return s
}

func destination(t *testing.T, g lab.Guest, held bool) *lab.VM {
	if held {
		return g.Await(t)
	}
	return g.Start(t, "-incoming", "defer")
}

// moments are the last ones of such a migration. QEMU has completed only in the last.
var moments = []struct {
	name string
	hold func(*lab.Wire) lab.Hold
}{
	{"switchover", func(w *lab.Wire) lab.Hold { return w.HoldAt(lab.Seal) }},
	{"the request to confirm", func(w *lab.Wire) lab.Hold { return w.HoldAt(lab.Message("arrival")) }},
	{"the confirmation", func(w *lab.Wire) lab.Hold {
		w.At(lab.Message("arrival"), func() {})
		return w.HoldReply()
	}},
	{"the request to finish", func(w *lab.Wire) lab.Hold { return w.HoldAt(lab.Message("finish")) }},
}

func TestCompletedMeansArrived(t *testing.T) {
	faults := []struct {
		name   string
		inject func(*scene)
	}{
		{"the link is reset", func(s *scene) { s.wire.SetDown(true) }},
		{"send is killed", func(s *scene) { s.sender.Kill() }},
		{"receive is killed", func(s *scene) { s.receiver.Kill() }},
	}
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		cell := 0
		for _, network := range []string{"unix", "tcp:127.0.0.1", overExec} {
			for _, held := range []bool{true, false} {
				for i, moment := range moments {
					for _, f := range faults {
						completed := i == len(moments)-1
						if completed && !held || network == overExec && f.name == "send is killed" {
							continue
						}
						cell++
						inCI := cell%7 == len(g.QEMU)
						run(t, fmt.Sprintf("%s/held %t/%s/%s", network, held, moment.name, f.name), func(t *testing.T) {
							longUnless(t, inCI)
							playUnconfirmed(t, small(g), network, held, completed, moment.hold, f.inject)
						})
					}
				}
			}
		}
	})
}

func playUnconfirmed(t *testing.T, g lab.Guest, network string, held, completed bool, at func(*lab.Wire) lab.Hold, fault func(*scene)) {
	var hold lab.Hold
	g.Machine = "q35" // its description is the shortest of a PC's
	proxies := lab.Proxies{Both: []string{"--resume-timeout", "0"}}
	s := startUnconfirmed(t, proxies, network, g.Boot(t), destination(t, g, held), func(s *scene) { hold = at(s.wire) })
	hold.Do(t, func() {
		time.Sleep(300 * time.Millisecond) // a QEMU that could complete has done so by then
		fault(s)
		if !completed { // a confirmation that still came through would let QEMU complete
			s.from.AwaitMigration("failed")
		}
	})
	if completed {
		lab.Arrived(t, s.from, s.to)
		return
	}
	s.from.AwaitRunning()
	lab.Eventually(t, "the destination to stop loading", func() bool { return s.to.State() != "inmigrate" })
	if s.destinationHasRun() {
		t.Error("the destination has run the guest too")
	}
}

// The destination lacks the stream's last byte then, so the proxies wait for longer than a switchover may take.
func TestAGuestThatHasCompletedWaitsForTheLink(t *testing.T) {
	t.Parallel()
	var hold lab.Hold
	g := small(lab.Guest{})
	s := startUnconfirmed(t, lab.Proxies{}, "unix", g.Boot(t), destination(t, g, false), func(s *scene) {
		s.wire.At(lab.Message("arrival"), func() {})
		hold = s.wire.HoldAt(lab.Message("finish"))
	})
	hold.Do(t, func() { s.wire.SetDown(true) })
	time.Sleep(4 * time.Second)
	s.wire.SetDown(false)
	lab.Completed(t, s.sender, s.receiver)
	s.runsAtTheDestination()
}

// QEMU alone says "completed" here.
func TestTheGuestStaysIfTheDestinationRefusesItsLastDevice(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, network := range []string{"unix", "tcp:127.0.0.1"} {
			g := small(g)
			from := g.Start(t, "-device", "pci-bridge,chassis_nr=1")
			from.AwaitRunning()
			s := startUnconfirmed(t, lab.Proxies{}, network, from, g.Await(t), func(*scene) {})
			s.sender.Expect(1, "the destination QEMU")
			from.AwaitMigration("failed")
			from.AwaitRunning()
		}
	})
}

// The guest can write its CMOS, which is part of the devices' state.
func TestAForgedEndOfTheStreamDoesNoHarm(t *testing.T) {
	t.Parallel()
	const first, forged = 0x40, "\x7e\x00\x00\x00\x28\x00\x06\x00\x00\x00\x10{\"page_size\": 4}"
	for _, held := range []bool{true, false} {
		g := small(lab.Guest{})
		// The bridges put more than one read between the forged end and the true one.
		for i := range 24 {
			g.Args = append(g.Args, "-device", fmt.Sprintf("pci-bridge,chassis_nr=%d", i+1))
		}
		from, asked := g.Boot(t), make(chan struct{}, 2)
		for i, b := range []byte(forged) {
			from.Human(fmt.Sprint("o/b 0x70 ", first+i))
			from.Human(fmt.Sprint("o/b 0x71 ", b))
		}
		s := startUnconfirmed(t, lab.Proxies{}, "unix", from, destination(t, g, held), func(s *scene) {
			for range cap(asked) {
				s.wire.At(lab.Message("arrival"), func() { asked <- struct{}{} })
			}
		})
		if lab.Completed(t, s.sender, s.receiver); len(asked) != cap(asked) {
			t.Errorf("the source has stopped %d times", len(asked))
		}
		for i, b := range []byte(forged) {
			s.to.Human(fmt.Sprint("o/b 0x70 ", first+i))
			lab.Contains(t, s.to.Human("i/b 0x71"), fmt.Sprintf("= 0x%02x", b))
		}
		if strings.Contains(s.sender.Log(), "may have said completed") {
			t.Error("the source warns without a cause")
		}
	}
}

func TestAMachineWithoutADescriptionGetsAWarning(t *testing.T) {
	t.Parallel()
	g := small(lab.Guest{Machine: "pc,suppress-vmdesc=on"})
	s := startUnconfirmed(t, lab.Proxies{}, "unix", g.Boot(t), destination(t, g, false), func(*scene) {})
	lab.Completed(t, s.sender, s.receiver)
	lab.Contains(t, s.sender.Log(), "may have said completed", "suppress-vmdesc", "return-path")
	s.runsAtTheDestination()
}
