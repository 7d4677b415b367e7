package simulation

import (
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// stripes is what the link has seen of the lanes that share one channel's pages.
type stripes struct {
	// beyond is the highest lane of QEMU's own channels.
	beyond uint16
	// began is told of each post that has pages.
	began func()

	mu       sync.Mutex        // guards the fields below
	breakers map[uint16]func() // by lane: each breaks its latest connection
	used     map[uint16]bool   // by lane: it has carried pages
	cuts     int
}

func (s *stripes) init(guest qemusim.Config, began func()) {
	s.beyond, s.began = uint16(2*(2+guest.Multifd)), began
	s.breakers, s.used = map[uint16]func(){}, map[uint16]bool{}
}

func (s *stripes) join(join rdmaproto.Join, breaker func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if join.Lane > s.beyond {
		s.breakers[join.Lane] = breaker
	}
}

// carry notes a post. One that is smaller than any page may be a heartbeat.
func (s *stripes) carry(join rdmaproto.Join, size int) {
	if join.Lane <= s.beyond || size < 1024 {
		return
	}
	s.mu.Lock()
	s.used[join.Lane] = true
	s.mu.Unlock()
	s.began()
}

// cutOne breaks the connection of one stripe, and no other.
func (s *stripes) cutOne(r *rand.Rand) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if lanes := slices.Sorted(maps.Keys(s.used)); len(lanes) > 0 {
		s.breakers[pick(r, lanes...)]()
		s.cuts++
	}
}

// striped returns a guest on one channel, whose passes are long enough to need every stripe.
func striped(transport string, change func(*qemusim.Config)) scenario {
	s := busy(func(g *qemusim.Config) { g.Blocks[0].Pages, g.Zero = 250, 20 })
	s.Transport, s.Stripes, s.Buffer = transport, 4, 200<<10
	if change != nil {
		change(&s.Guest)
	}
	return s
}

func eachFabric(t *testing.T, test func(t *testing.T, transport string)) {
	for _, transport := range []string{session.TCP, session.RDMA} {
		t.Run(transport, func(t *testing.T) { test(t, transport) })
	}
}

func TestOneChannelsPagesGoOverEveryStripe(t *testing.T) {
	eachFabric(t, func(t *testing.T, transport string) {
		for name, change := range map[string]func(*qemusim.Config){
			"shared memory":   nil,
			"private memory":  inPrivateMemory,
			"deltas":          func(g *qemusim.Config) { g.XBZRLE = true },
			"before postcopy": func(g *qemusim.Config) { g.EnablePostcopy(true, true) },
		} {
			t.Run(name, func(t *testing.T) {
				s := striped(transport, change)
				simulate(t, s, nil, func(w *world) {
					if judge(w); len(w.link.stripes.used) != s.Stripes {
						w.t.Errorf("the lanes %v have carried pages", w.link.stripes.used)
					}
				})
			})
		}
	})
}

func TestMultifdIsNotStriped(t *testing.T) {
	simulate(t, striped(session.TCP, func(g *qemusim.Config) { g.Multifd = 1 }), nil, func(w *world) {
		if judge(w); len(w.link.stripes.breakers) > 0 {
			w.t.Errorf("%d stripes have connected", len(w.link.stripes.breakers))
		}
	})
}

func TestAStripeThatIsCutResumesAlone(t *testing.T) {
	eachFabric(t, func(t *testing.T, transport string) {
		s := striped(transport, nil)
		s.Faults = []fault{{Kind: cutStripe, From: striping, After: 10}}
		simulate(t, s, nil, func(w *world) {
			if judge(w); w.source.Report().Reconnects != 1 {
				w.t.Errorf("%d lanes have reconnected", w.source.Report().Reconnects)
			}
		})
	})
}
