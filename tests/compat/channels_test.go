package compat_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// In the orders, 0 is the main channel. QEMU 7.2 takes the first connection for
// that, so the proxies have to put them right.
func TestMultifdChannelsConnectInAnyOrder(t *testing.T) {
	t.Parallel()
	eachRelease(t, []string{"7.2"}, func(t *testing.T, release string) {
		for _, c := range []struct {
			order       []int
			toQMP, late bool
		}{
			{order: []int{3, 2, 1, 0}, toQMP: true, late: true},
			{order: []int{2, 0, 3, 1}, toQMP: true},
			{order: []int{1, 3, 0, 2}, late: true},
			{order: []int{0, 3, 1, 2}},
		} {
			run(t, fmt.Sprintf("%+v", c), func(t *testing.T) {
				g := small(release, "pc")
				from, to := g.Boot(t), g.Await(t)
				target := []string{"--qmp", to.QMP}
				if useMultifd(from, 3); !c.toQMP {
					useMultifd(to, 3)
					target = []string{"--to", listen(to)}
				}
				receiver, address := lab.Proxies{}.StartReceiver(t, target...)
				sender, socket := sendFrom(t, address)
				link := newRelay(t, 4, c.order, socket)
				if c.late { // the last one comes once the proxies are under way
					link.overtake = true
					link.beforeLast = func() {
						for !strings.Contains(sender.Log(), "using TCP") && !sender.Exited() {
							time.Sleep(time.Millisecond)
						}
						awaitSweeps(t, from)
					}
				}
				prolong(from)
				from.Do("migrate", lab.Args{"uri": link.start()})
				converge(t, from, sender)
				direct(t, lab.Completed(t, sender, receiver), "ram")
				lab.Arrived(t, from, to)
			})
		}
	})
}

// The destination's proxy has to tell its QEMU how many channels there are.
func TestAChannelWhoseFirstBytesComeLateIsCounted(t *testing.T) {
	t.Parallel()
	eachRelease(t, []string{"10.0"}, func(t *testing.T, release string) {
		g := small(release, "pc")
		from, to := g.Boot(t), g.Await(t)
		useMultifd(from, 3)
		receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
		sender, socket := sendFrom(t, address)
		link := newRelay(t, 4, nil, socket)
		link.silence = 500 * time.Millisecond
		from.Do("migrate", lab.Args{"uri": link.start()})
		direct(t, lab.Completed(t, sender, receiver), "ram")
		lab.Arrived(t, from, to)
	})
}

func useMultifd(vm *lab.VM, channels int) {
	vm.Enable("multifd")
	vm.Set(lab.Args{"multifd-channels": channels})
}
