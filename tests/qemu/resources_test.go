package qemu_test

import (
	"fmt"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestAProxysMemoryDoesNotGrowWithTheGuest(t *testing.T) {
	t.Parallel()
	const limit = 128 * MiB
	for _, c := range []struct {
		backend        string
		channels, size int
	}{
		{lab.Shared, 16, 256 * MiB},
		{lab.Private, 1, 256 * MiB},
		{lab.PrivateFile, 1, 256 * MiB},
		{lab.Shared, 8, 2048 * MiB},
		{lab.Private, 64, 2048 * MiB},
		{lab.PrivateFile, 64, 2048 * MiB},
	} {
		run(t, fmt.Sprintf("%d MiB of %s on %d channels", c.size/MiB, strings.Split(c.backend, ",")[0], c.channels), func(t *testing.T) {
			if c.size > 256*MiB {
				lab.Long(t)
			}
			g := lab.Guest{Backend: c.backend, Size: c.size, Load: testguest.Load{Hot: MiB, Rate: 8 * MiB}}
			from, to := g.Boot(t), g.Await(t)
			lab.Fill(t, from, 2*MiB, uint64(c.size-2*MiB))
			sender, receiver := channels(c.channels).Start(t, from, to)
			peaks := map[string]func() uint64{"send": sender.Peak("RssAnon"), "receive": receiver.Peak("RssAnon")}
			lab.Completed(t, sender, receiver)
			for name, peak := range peaks {
				if t.Logf("%s: %d MiB", name, peak()/MiB); peak() == 0 || peak() >= limit {
					t.Errorf("%s has used %d bytes of its own", name, peak())
				}
			}
			lab.Arrived(t, from, to)
		})
	}
}

func TestAStalledPeerStallsQEMU(t *testing.T) {
	t.Parallel()
	g := lab.Guest{Size: 160 * MiB}
	from, to := g.Boot(t), g.Await(t)
	lab.Fill(t, from, 20*MiB, 140*MiB)
	s := newScene(t, channels(1), from, to, firstPass)
	from.Converge()
	s.at(firstPass, func() { s.wire.SetDown(true) })
	for range 4 { // QEMU would have sent all its memory many times over
		from.AwaitRunning()
	}
	if taken := from.Migration().RAM.Transferred; taken > 64*MiB {
		t.Errorf("the proxy has taken %d MiB that it cannot pass on", taken/MiB)
	}
	s.wire.SetDown(false)
	lab.Completed(t, s.sender, s.receiver)
}

type settings struct {
	capabilities map[string]bool
	parameters   map[string]any
}

func settingsOf(t *testing.T, vm *lab.VM) settings {
	s := settings{capabilities: map[string]bool{}}
	var list []struct {
		Capability string
		State      bool
	}
	lab.Check(t, vm.Try("query-migrate-capabilities", nil, &list))
	lab.Check(t, vm.Try("query-migrate-parameters", nil, &s.parameters))
	for _, c := range list {
		s.capabilities[c.Capability] = c.State
	}
	return s
}

func TestSendKeepsTheUsersSettingsAndPutsItsOwnBack(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, c := range []struct {
			name                string
			capabilities        []string
			parameters, inForce lab.Args
		}{
			{"QEMU's defaults", nil, lab.Args{"downtime-limit": 300}, lab.Args{"max-bandwidth": 0}},
			{"the user's own", []string{"multifd", "auto-converge"}, lab.Args{"multifd-channels": 5, "max-bandwidth": 99 * MiB, "downtime-limit": 77}, nil},
		} {
			run(t, c.name, func(t *testing.T) {
				from, to := small(g).Boot(t), small(g).Await(t)
				from.Enable(c.capabilities...)
				from.Set(c.parameters)
				before := settingsOf(t, from)
				receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
				wire := lab.NewWire(t, address)
				prepare := wire.HoldAt(lab.Message("prepare"))
				blocks := wire.HoldAt(lab.Message("blocks"))
				sender := lab.Proxies{}.StartSender(t, wire.Address, "--qmp", from.QMP)
				prepare.Do(t, func() {
					during := settingsOf(t, from)
					for _, want := range []lab.Args{c.parameters, c.inForce} {
						for name, value := range want {
							if got := during.parameters[name]; got != float64(value.(int)) {
								t.Errorf("%s is %v, not %v", name, got, value)
							}
						}
					}
					for _, name := range append(c.capabilities, "multifd", "return-path") {
						if !during.capabilities[name] {
							t.Errorf("%s is off", name)
						}
					}
				})
				blocks.Do(t, func() {
					sender.Signal(syscall.SIGTERM)
					lab.Eventually(t, "the migration to end", func() bool { return from.Migration().Ended() })
				})
				sender.Expect(1, "interrupted")
				receiver.Expect(1)
				if after := settingsOf(t, from); !reflect.DeepEqual(before, after) {
					t.Errorf("the settings were\n%v\nand are\n%v", before, after)
				}
				from.AwaitRunning()
			})
		}
	})
}
