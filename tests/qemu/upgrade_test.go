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
				{"in private memory on one channel", privately(1), w == byQMP},
				{"in private memory with multifd", privately(3), false},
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

// withChannels sets up whoever decides the number of channels.
func (w way) withChannels(p lab.Proxies, n int, from, to *lab.VM) lab.Proxies {
	if w == byQMP {
		p.Send = channels(n).Send
	} else if n > 1 {
		for _, vm := range []*lab.VM{from, to} {
			vm.Enable("multifd")
			vm.Set(lab.Args{"multifd-channels": n})
		}
	}
	return p
}

// precopy returns a migration of several passes, whose link may be reset in the first.
func precopy(n int, reset bool) func(*testing.T, way, lab.Proxies, lab.Guest) {
	return func(t *testing.T, w way, p lab.Proxies, g lab.Guest) {
		from, to := g.Boot(t), g.Await(t)
		s := w.start(t, w.withChannels(p, n, from, to), from, to, firstPass)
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
		if busy := len(s.wire.Busy(manyPages)); busy > n*(1+outages) {
			t.Errorf("%d connections have carried pages, although the release knows no stripes", busy)
		}
		lab.Arrived(t, from, to)
	}
}

// privately returns a migration of private memory, which the release relays on either side.
func privately(n int) func(*testing.T, way, lab.Proxies, lab.Guest) {
	return func(t *testing.T, w way, p lab.Proxies, g lab.Guest) {
		from, to := private(g).Boot(t), private(g).Await(t)
		s := w.start(t, w.withChannels(p, n, from, to), from, to)
		r := lab.Completed(t, s.sender, s.receiver)
		reason := "not shared"
		if p.Programs["send"] != "" {
			reason = "older"
		}
		lab.Placed(t, r, "ram", rdmaproto.Relay, reason)
		nothingPlaced(t, r)
		lab.Arrived(t, from, to)
	}
}

// postcopy has the destination run the guest while pages are still to come. With the
// release on either side, all of them are relayed.
func postcopy(t *testing.T, w way, p lab.Proxies, g lab.Guest) {
	from, to := bootForPostcopy(t, g), g.Start(t, "-incoming", "defer")
	if w == bySockets {
		to.Enable("postcopy-ram")
	}
	s := w.start(t, p, from, to)
	s.startPostcopy()
	s.completesByPostcopy()
	nothingPlaced(t, s.sender.Report())
	s.runsAtTheDestination()
}
