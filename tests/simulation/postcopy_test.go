package simulation

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// withPostcopy returns a guest that has clean pages, zero ones among them, when it switches.
func withPostcopy(changes ...func(*qemusim.Config)) scenario {
	return busy(func(g *qemusim.Config) {
		g.Dirty = 30
		g.EnablePostcopy(true, false)
		for _, change := range changes {
			change(g)
		}
	})
}

func preempting(g *qemusim.Config) { g.Preempt = true }

// The loader refuses a clean page that is a hole or lacks its mark, and judge wants all memory
// let go of by the first discard.
func TestHazard05PagesArePlacedUntilPostcopyBegins(t *testing.T) {
	for name, change := range map[string]func(*qemusim.Config){
		"on one channel":                      func(*qemusim.Config) {},
		"in private memory":                   inPrivateMemory,
		"in huge pages":                       func(g *qemusim.Config) { g.Blocks[0].Huge = true },
		"with nothing but zeros":              func(g *qemusim.Config) { g.Zero = 100 },
		"with deltas":                         func(g *qemusim.Config) { g.XBZRLE = true },
		"with nothing to discard":             func(g *qemusim.Config) { g.Dirty, g.Rounds = 0, 6 },
		"with a switch in the first pass":     func(g *qemusim.Config) { g.SwitchesEarly = true },
		"with a precopy that completes":       func(g *qemusim.Config) { g.EntersPostcopy = false },
		"with the preempt channel":            preempting,
		"with that from the start":            func(g *qemusim.Config) { g.Preempt, g.Style = true, qemusim.QEMU72 },
		"with that unused":                    func(g *qemusim.Config) { g.Preempt, g.Style, g.EntersPostcopy = true, qemusim.QEMU72, false },
		"with multifd":                        func(g *qemusim.Config) { g.Multifd = 2 },
		"with multifd and preempt":            func(g *qemusim.Config) { g.Multifd, g.Preempt = 2, true },
		"with multifd that syncs at each EOS": func(g *qemusim.Config) { g.Multifd, g.Style = 2, qemusim.QEMU10Machine80 },
	} {
		t.Run(name, func(t *testing.T) {
			eachFabric(t, func(t *testing.T, transport string) {
				s := withPostcopy(change)
				s.Transport = transport
				if r := mustComplete(t, s, nil); r.BytesDirect+r.BytesZero == 0 || r.Blocks[0].Placement == "relay" {
					t.Errorf("the report shows no direct placement: %+v", r)
				}
			})
		})
	}
}

func TestHazard05PagesAreMarkedBeforeASwitchToRelaying(t *testing.T) {
	for _, c := range []struct {
		obstacle qemusim.Obstacle
		multifd  int
		style    qemusim.Style
	}{
		{qemusim.UnknownCommand, 0, qemusim.QEMU10},
		{qemusim.UnknownCommand, 2, qemusim.QEMU10},
		{qemusim.UnknownCommand, 2, qemusim.QEMU10Machine82},
		{qemusim.UnknownCommand, 2, qemusim.QEMU10Machine80},
		{qemusim.UnknownSection, 2, qemusim.QEMU10},
		{qemusim.UnknownSection, 2, qemusim.QEMU10Machine80},
		{qemusim.UnknownRecord, 0, qemusim.QEMU10},
	} {
		t.Run(string(c.obstacle), func(t *testing.T) {
			mustSwitch(t, withPostcopy(preempting, func(g *qemusim.Config) { g.Obstacle, g.Multifd, g.Style = c.obstacle, c.multifd, c.style }))
		})
	}
}

// An older machine type has its zero pages on the main channel, where they may be placed first.
func TestHazard06CompressionBeforePostcopyPlacesNoData(t *testing.T) {
	for _, style := range []qemusim.Style{qemusim.QEMU10, qemusim.QEMU10Machine82, qemusim.QEMU10Machine80} {
		s := withPostcopy(func(g *qemusim.Config) { g.Obstacle, g.Multifd, g.Style = qemusim.CompressedPackets, 2, style })
		if r := mustComplete(t, s, nil); r.BytesDirect > 0 {
			t.Errorf("%d bytes were placed", r.BytesDirect)
		}
	}
}
