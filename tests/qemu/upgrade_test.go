package qemu_test

import (
	"fmt"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The hosts of a cluster are upgraded one at a time, so guests move both ways between
// this proxy and the released one.
func TestGuestsMoveToAndFromTheRelease(t *testing.T) {
	t.Parallel()
	for _, released := range []string{"send", "receive"} {
		for _, w := range []way{byQMP, bySockets} {
			for _, c := range []struct {
				name string
				play func(*testing.T, way, lab.Proxies, lab.Guest)
				inCI bool
			}{
				{"on one channel", precopy(1, false), false},
				{"with multifd", precopy(3, false), false},
				{"on one channel that is reset", precopy(1, true), w == bySockets},
				{"with multifd that is reset", precopy(3, true), w == byQMP},
				{"by postcopy", postcopy, true},
			} {
				for _, qemu := range []string{"7.2", "10.0", "11.1"} {
					run(t, fmt.Sprintf("%s is the release/%v/%s/QEMU %s", released, w, c.name, qemu), func(t *testing.T) {
						longUnless(t, c.inCI && qemu == "10.0")
						proxies := lab.Proxies{Programs: map[string]string{released: lab.Release(t)}}
						c.play(t, w, proxies, small(newest(lab.Guest{QEMU: qemu})))
					})
				}
			}
		}
	}
}

// precopy returns a migration of several passes, whose link may be reset in the first.
func precopy(n int, reset bool) func(*testing.T, way, lab.Proxies, lab.Guest) {
	return func(t *testing.T, w way, p lab.Proxies, g lab.Guest) {
		from, to := g.Boot(t), g.Await(t)
		if w == byQMP {
			p.Send = channels(n).Send
		} else if n > 1 {
			for _, vm := range []*lab.VM{from, to} {
				vm.Enable("multifd")
				vm.Set(lab.Args{"multifd-channels": n})
			}
		}
		s := w.start(t, p, from, to, firstPass)
		outages := 0
		s.at(firstPass, func() {
			if reset {
				s.wire.Reset()
				outages++
			}
		})
		from.AwaitPass(3)
		from.Converge()
		s.resumed(outages)
		lab.Placed(t, s.sender.Report(), "ram", rdmaproto.Staged, "TCP")
		lab.MostlyDirect(t, s.sender.Report())
		lab.Arrived(t, from, to)
	}
}

// postcopy has the destination run the guest while pages are still to come.
func postcopy(t *testing.T, w way, p lab.Proxies, g lab.Guest) {
	from, to := bootForPostcopy(t, g), g.Start(t, "-incoming", "defer")
	if w == bySockets {
		to.Enable("postcopy-ram")
	}
	s := w.start(t, p, from, to)
	s.startPostcopy()
	s.completesByPostcopy()
	s.runsAtTheDestination()
}
