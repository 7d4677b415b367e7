package qemu_test

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// A connection that has carried more than this has carried pages: all else in the stream is less.
const manyPages = MiB

func TestOneChannelIsSpreadOverSeveralConnections(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		const fewestLanes = 4
		for _, c := range []struct {
			name, backend string
			way           way
			reset         bool
			inCI          string
		}{
			{"shared memory", lab.Shared, bySockets, false, "7.2"},
			{"private memory", lab.Private, byQMP, false, ""},
			{"shared memory, and two of them are reset", lab.Shared, byQMP, true, ""},
			{"private memory, and two of them are reset", lab.Private, bySockets, true, "10.0"},
		} {
			run(t, c.name, func(t *testing.T) {
				longUnless(t, g.QEMU == c.inCI)
				g := withBackend(heavy(g), c.backend)
				from, to := g.Boot(t), g.Await(t)
				from.Set(lab.Args{"downtime-limit": 1, "max-bandwidth": 24 * MiB})
				var p lab.Proxies
				if c.way == byQMP {
					p = channels(1)
				}
				s := c.way.start(t, p, from, to)
				lab.Eventually(t, "several connections to carry pages", func() bool { return len(s.wire.Busy(manyPages)) >= fewestLanes })
				if c.reset {
					s.wire.ResetOnly(s.wire.Busy(manyPages)[1:3]...)
				}
				from.AwaitPass(3)
				from.Converge()
				r := lab.Completed(t, s.sender, s.receiver)
				if (r.Reconnects > 0) != c.reset {
					t.Errorf("the report counts %d reconnects", r.Reconnects)
				}
				lab.MostlyDirect(t, r)
				lab.Arrived(t, from, to)
			})
		}
	})
}

// QEMU 7.2 can listen before it knows of multifd, and then has a backlog of one. It accepts
// each channel only once it has read the greeting of the last.
func TestManyChannelsReachAQEMUThatAcceptsOneAtATime(t *testing.T) {
	t.Parallel()
	g := lab.Guest{QEMU: "7.2"}
	from, to := g.Boot(t), g.Await(t)
	receiver, address := lab.Proxies{}.StartReceiver(t, "--to", listen(t, to, "unix"))
	for _, vm := range []*lab.VM{from, to} {
		vm.Enable("multifd")
		vm.Set(lab.Args{"multifd-channels": 16})
	}
	sender, uri := sendFrom(t, lab.Proxies{}, address, "unix")
	from.Do("migrate", lab.Args{"uri": uri})
	lab.MostlyDirect(t, lab.Completed(t, sender, receiver))
	lab.Arrived(t, from, to)
}

func TestTooManyChannelsAreCappedOrRefused(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		g = small(g)
		longUnless(t, g.QEMU == "10.0")
		setMany := func(vm *lab.VM) {
			vm.Enable("multifd")
			vm.Set(lab.Args{"multifd-channels": 64})
		}
		from, refusing := g.Boot(t), g.Await(t)
		setMany(from)
		setMany(refusing)
		s := bySockets.start(t, lab.Proxies{}, from, refusing)
		s.sender.Expect(1, "cannot keep the guest's downtime limit, and QEMU has opened 64")
		from.AwaitMigration("failed")
		from.AwaitRunning()

		// The first takes QEMU's own setting.
		for _, p := range []lab.Proxies{{}, channels(64)} {
			to := g.Await(t)
			sender, receiver := p.Start(t, from, to)
			lab.MostlyDirect(t, lab.Completed(t, sender, receiver))
			lab.Arrived(t, from, to)
			lab.Contains(t, sender.Log(), "wanted=64 channels=32")
			from = to
		}
	})
}
