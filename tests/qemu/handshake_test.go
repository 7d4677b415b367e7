package qemu_test

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The receiver has admitted its one migration by then.
func TestAGuestMovesAlthoughTheWelcomeIsLost(t *testing.T) {
	t.Parallel()
	g := small(newest(lab.Guest{}))
	from, to := g.Boot(t), g.Await(t)
	receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
	wire := lab.NewWire(t, address)
	welcome := wire.HoldWelcome()
	sender := lab.Proxies{}.StartSender(t, wire.Address, "--qmp", from.QMP)
	welcome.Do(t, wire.Reset)
	if sent := lab.Completed(t, sender, receiver); sent.Reconnects != 1 {
		t.Errorf("the report counts %d reconnects", sent.Reconnects)
	}
	lab.Arrived(t, from, to)
}
