package compat_test

import (
	"fmt"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// Each guest moves on one channel, on three, and on three with QEMU's own choice of
// where zero pages go.
func TestEveryKindOfMachineArrivesIntact(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		release, machine string
		block            string // "" if the stream cannot be parsed
		inCI             bool
	}{
		{"7.2", "pc-i440fx-1.4", "", true},
		{"7.2", "pc-i440fx-2.3", "", false},
		{"7.2", "pc-q35-2.4", "/objects/ram", false},
		{"7.2", "pc", "ram", false},
		{"7.2", "q35", "ram", true},
		{"7.2", "microvm", "ram", false},
		{"7.2", "isapc", "ram", false},
		{"10.0", "pc-i440fx-2.4", "/objects/ram", true},
		{"10.0", "pc-q35-2.4", "/objects/ram", false},
		{"10.0", "pc-q35-8.1", "ram", false}, // syncs by FLUSH, with zero pages on the main channel
		{"10.0", "pc", "ram", false},
		{"10.0", "q35", "ram", false},
		{"10.0", "microvm", "ram", true},
		{"11.1", "pc-i440fx-5.2", "ram", true},
		{"11.1", "pc-q35-5.2", "ram", false},
		{"11.1", "pc", "ram", false},
		{"11.1", "q35", "ram", true},
		{"11.1", "microvm", "ram", false},
	} {
		run(t, c.machine+" on QEMU "+c.release, func(t *testing.T) {
			longUnless(t, c.inCI)
			g := small(c.release, c.machine)
			from := g.Boot(t)
			var own struct {
				ZeroPages string `json:"zero-page-detection"`
			}
			lab.Check(t, from.Try("query-migrate-parameters", nil, &own))
			for hop, n := range []int{1, 3, 3} {
				if hop == 2 && own.ZeroPages != "multifd" {
					break
				} else if hop == 2 {
					from.Set(lab.Args{"zero-page-detection": own.ZeroPages})
				}
				to := g.Await(t)
				if r := migrate(t, channels(n), from, to); c.block == "" {
					relayed(t, r)
				} else {
					direct(t, r, c.block)
				}
				from = to
			}
		})
	}
}

func TestAGuestMovesBetweenReleases(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		machine string
		path    []string
		inCI    bool
	}{
		{"pc-i440fx-7.2", []string{"7.2", "10.0", "11.1"}, true},
		{"pc-q35-7.2", []string{"7.2", "11.1", "10.0", "7.2"}, false},
		{"pc-q35-10.0", []string{"10.0", "11.1", "10.0"}, false},
	} {
		for _, n := range []int{1, 3} {
			run(t, fmt.Sprint(c.machine, " through ", c.path, " on ", n, " channels"), func(t *testing.T) {
				longUnless(t, c.inCI)
				// Named, since the default model is not the same in each.
				guest := func(release string) lab.Guest { return small(release, c.machine, "-cpu", "qemu64") }
				from := guest(c.path[0]).Boot(t)
				for _, release := range c.path[1:] {
					to := guest(release).Await(t)
					direct(t, migrate(t, channels(n), from, to), "ram")
					from = to
				}
			})
		}
	}
}

func TestWhatQEMUCannotLoadIsRefusedWithTheCause(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name     string
		from, to lab.Guest
		enable   []string
		cause    string
	}{
		{"another machine type", small("7.2", "pc"), small("10.0", "pc"), nil, "pc-i440fx-7.2"},
		{"a capability that the newer QEMU has lost", small("7.2", ""), small("10.0", ""), []string{"compress"}, "capability compress"},
	} {
		run(t, c.name, func(t *testing.T) {
			from := c.from.Boot(t)
			from.Enable(c.enable...)
			sender, receiver := lab.Proxies{}.Start(t, from, c.to.Await(t))
			sender.Expect(1, c.cause)
			receiver.Expect(1, c.cause)
			from.AwaitRunning()

			control := c.to.Await(t)
			startAlone(from, control)
			control.Expect(1, "load of migration failed")
		})
	}
}
