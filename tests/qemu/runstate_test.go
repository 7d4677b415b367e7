package qemu_test

import (
	"os"
	"reflect"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// runState is a state that a guest can be moved in.
type runState struct {
	name string
	// status is what query-status says after each move.
	status string
	// devices are options for every QEMU, first for the first, and later for the others.
	devices, first, later []string
	// enter takes the first QEMU to the state, and leave has the last one run the guest.
	enter, leave func(*lab.VM)
	inCI         bool
}

// commands returns a step that runs QMP commands.
func commands(names ...string) func(*lab.VM) {
	return func(vm *lab.VM) {
		for _, name := range names {
			vm.Do(name, nil)
		}
	}
}

// portWrites returns a step that writes to I/O ports as the guest would. Each write is
// a width, a port and a value.
func portWrites(writes ...string) func(*lab.VM) {
	return func(vm *lab.VM) {
		for _, write := range writes {
			vm.Human("o " + write)
		}
	}
}

// acpiSleep returns a step that maps the chipset's power management to port 0x600, as
// firmware does, and then writes to its control register.
func acpiSleep(control string) func(*lab.VM) {
	return portWrites(
		"/w 0xcf8 0x80000b40", "/w 0xcfc 0x601",
		"/w 0xcf8 0x80000b80", "/b 0xcfc 1",
		"/h 0x604 "+control)
}

// reboot continues a guest that QEMU will not run without a reset.
func reboot(vm *lab.VM) {
	vm.Do("system_reset", nil)
	vm.AwaitState("prelaunch") // QEMU resets after it has replied
	vm.Do("cont", nil)
}

var runStates = []runState{
	{name: "a running guest", status: "running", enter: commands(), leave: commands()},
	{name: "a paused guest", status: "paused", enter: commands("stop"), leave: commands("cont"), inCI: true},
	{name: "a guest that -S holds at each destination", status: "paused", later: []string{"-S"},
		enter: commands(), leave: commands("cont"), inCI: true},
	{name: "a guest that has never run", status: "prelaunch", first: []string{"-S"}, enter: commands(), leave: commands("cont")},
	{name: "a suspended guest", status: "suspended", enter: acpiSleep("0x2400"), leave: commands("system_wakeup"), inCI: true},
	{name: "a guest that has shut down", status: "shutdown", devices: []string{"-no-shutdown"}, enter: acpiSleep("0x2000"), leave: reboot},
	{name: "a guest that has panicked", status: "guest-panicked", devices: []string{"-device", "pvpanic", "-action", "panic=pause"},
		enter: portWrites("/b 0x505 1"), leave: reboot},
	{name: "a guest that its watchdog has stopped", status: "watchdog", devices: []string{"-device", "ib700", "-action", "watchdog=pause"},
		enter: portWrites("/b 0x443 15"), leave: commands("cont")},
}

// move migrates a guest to a waiting QEMU.
type move func(t *testing.T, from, to *lab.VM)

func moveByProxies(t *testing.T, from, to *lab.VM) {
	sender, receiver := lab.Proxies{}.Start(t, from, to)
	lab.Completed(t, sender, receiver)
}

func moveByQEMUAlone(t *testing.T, from, to *lab.VM) {
	from.Do("migrate", lab.Args{"uri": listen(t, to, "unix")})
	from.AwaitMigration("completed")
	to.AwaitMigration("completed")
}

// Whatever the proxies set in a QEMU must not change what the guest can do later.
func TestAGuestWithADiskKeepsItsRunStateMoveAfterMove(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		thrice := []move{moveByProxies, moveByProxies, moveByProxies}
		for _, journey := range []struct {
			name  string
			moves []move
			inCI  bool
		}{
			{"moves thrice by the proxies", thrice, false},
			{"moves thrice by the proxies and then by QEMU alone", slices.Concat(thrice, []move{moveByQEMUAlone}), true},
			{"moves thrice by QEMU alone as a control", []move{moveByQEMUAlone, moveByQEMUAlone, moveByQEMUAlone}, false},
		} {
			for _, state := range runStates {
				run(t, state.name+" "+journey.name, func(t *testing.T) {
					longUnless(t, state.inCI && journey.inCI)
					if state.status == "suspended" && g.QEMU == "7.2" {
						t.Skip("QEMU 7.2 wakes a suspended guest when it migrates it")
					}
					state.travel(t, small(newest(g)), journey.moves)
				})
			}
		}
	})
}

func (s runState) travel(t *testing.T, g lab.Guest, moves []move) {
	image := lab.TempDir(t, "") + "/disk"
	lab.Check(t, os.WriteFile(image, make([]byte, MiB), 0o600))
	g.Args = slices.Concat(s.devices, []string{"-drive", "if=none,id=disk,format=raw,file=" + image, "-device", "virtio-blk-pci,drive=disk"})
	from := g.Start(t, s.first...)
	if from.State() == "running" {
		from.AwaitRunning()
	}
	s.enter(from)
	if s.later == nil {
		from.AwaitState(s.status)
	}

	for i, move := range moves {
		to := g.Start(t, slices.Concat(s.later, []string{"-incoming", "defer"})...)
		move(t, from, to)
		if got := to.State(); got != s.status {
			t.Fatalf("after move %d, the guest is %s and not %s", i+1, got, s.status)
		}
		if s.status != "running" {
			lab.SameRAM(t, from, to)
		}
		from.Kill()
		from = to
	}

	s.leave(from)
	from.AwaitRunning()
	from.Human(`qemu-io disk "write -P 0x5a 0 512"`)
	content, err := os.ReadFile(image)
	lab.Check(t, err)
	if content[0] != 0x5a {
		t.Error("the last QEMU cannot write to the disk")
	}
}

func TestReceivePutsTheDestinationsSettingsBack(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, w := range []way{byQMP, fromSocket} {
			run(t, "with "+w.String(), func(t *testing.T) {
				from, to := small(g).Boot(t), small(g).Start(t, "-incoming", "defer")
				from.Enable("multifd")
				from.Set(lab.Args{"multifd-channels": 3})
				to.Enable("auto-converge")
				to.Set(lab.Args{"multifd-channels": 5, "downtime-limit": 77})
				before := settingsOf(t, to)
				s := w.start(t, lab.Proxies{}, from, to)
				lab.Completed(t, s.sender, s.receiver)
				if after := settingsOf(t, to); !reflect.DeepEqual(before, after) {
					t.Errorf("the settings were\n%v\nand are\n%v", before, after)
				}
			})
		}
	})
}

// Without QMP at the source, only the stream tells whether the guest was running. A
// device that was hot-plugged comes after the run state in it.
func TestTheRunStateIsKeptWhenOnlyTheDestinationHasQMP(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, c := range []struct {
			name            string
			paused, plugged bool
		}{
			{"a running guest runs", false, false},
			{"a paused guest stays paused", true, false},
			{"a running guest with a hot-plugged device runs", false, true},
			{"a paused guest with a hot-plugged device stays paused", true, true},
		} {
			run(t, c.name, func(t *testing.T) {
				longUnless(t, c.plugged || g.QEMU == "10.0")
				g := small(newest(g))
				from := g.Boot(t)
				if c.plugged {
					from.Do("device_add", lab.Args{"driver": "virtio-rng-pci", "addr": "5"})
					g.Args = []string{"-device", "virtio-rng-pci,addr=5"}
				}
				if c.paused {
					from.Do("stop", nil)
				}
				s := fromSocket.start(t, lab.Proxies{}, from, g.Start(t, "-incoming", "defer"))
				lab.Completed(t, s.sender, s.receiver)
				s.arrivesAs(c.paused)
			})
		}
	})
}

// arrivesAs checks a guest that has moved, and is either to be paused or to run.
func (s *scene) arrivesAs(paused bool) {
	s.t.Helper()
	state := s.to.State()
	switch {
	case paused && s.destinationHasRun():
		s.t.Fatal("the destination has run a guest that was to stay paused")
	case paused:
		lab.Arrived(s.t, s.from, s.to)
	case state != "running":
		s.t.Fatalf("a guest that was running is %s at the destination", state)
	default:
		s.runsAtTheDestination()
	}
}
