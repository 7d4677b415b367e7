package qemu_test

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// With auto-converge, a timer in QEMU's main loop waits for the stalled migration, and
// the guest's devices with it. The default of minutes would outlast the test's patience.
func TestAStallIsNotWaitedOutWhereAutoConvergeBlocksQEMU(t *testing.T) {
	t.Parallel()
	for _, way := range []string{"--qmp", "--from"} {
		run(t, "with send "+way, func(t *testing.T) {
			if way == "--from" {
				lab.Long(t)
			}
			g := lab.Guest{QEMU: "11.1", Load: lab.Restless}
			from, to := g.Boot(t), g.Await(t)
			from.Prolong()
			from.Enable("auto-converge")
			_, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
			wire := lab.NewWire(t, address)
			var sender *lab.Process
			if way == "--qmp" {
				sender = lab.Proxies{}.StartSender(t, wire.Address, "--qmp", from.QMP)
			} else {
				var uri string
				sender, uri = sendFrom(t, lab.Proxies{}, wire.Address, "unix")
				from.Do("migrate", lab.Args{"uri": uri})
			}
			wire.HoldAt(lab.LaterPass).Do(t, func() { wire.SetSilent(true) })
			sender.Expect(1, "did not come back within 3s", "auto-converge")
			from.AwaitMigration("failed")
			from.AwaitRunning()
		})
	}
}
