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

// pool is what the link has seen of the lanes that carry the pages.
type pool struct {
	// began is told of each post that has pages.
	began func()

	mu       sync.Mutex        // guards the fields below
	breakers map[uint16]func() // by lane: each breaks its latest connection
	used     map[uint16]bool   // by lane: it has carried pages
	cuts     int
}

func (s *pool) init(began func()) {
	s.began, s.breakers, s.used = began, map[uint16]func(){}, map[uint16]bool{}
}

func (s *pool) join(join rdmaproto.Join, breaker func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if join.Lane >= rdmaproto.FirstPoolLane {
		s.breakers[join.Lane] = breaker
	}
}

// carry notes a post. One that is smaller than any page may be a heartbeat.
func (s *pool) carry(join rdmaproto.Join, size int) {
	if join.Lane < rdmaproto.FirstPoolLane || size < 1024 {
		return
	}
	s.mu.Lock()
	s.used[join.Lane] = true
	s.mu.Unlock()
	s.began()
}

// cutOne breaks the connection of one of them, and no other.
func (s *pool) cutOne(r *rand.Rand) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if lanes := slices.Sorted(maps.Keys(s.used)); len(lanes) > 0 {
		s.breakers[pick(r, lanes...)]()
		s.cuts++
	}
}

// pooled returns a guest whose passes are long enough to need every lane of the pool.
func pooled(transport string, change func(*qemusim.Config)) scenario {
	s := busy(func(g *qemusim.Config) { g.Blocks[0].Pages, g.Zero = 250, 20 })
	s.Transport, s.PoolSize, s.Buffer = transport, 4, 200<<10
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

func TestPagesGoOverEveryLaneOfThePool(t *testing.T) {
	eachFabric(t, func(t *testing.T, transport string) {
		for name, change := range map[string]func(*qemusim.Config){
			"shared memory":       nil,
			"one multifd channel": func(g *qemusim.Config) { g.Multifd = 1 },
			"private memory":      inPrivateMemory,
			"deltas":              func(g *qemusim.Config) { g.XBZRLE = true },
			"before postcopy":     func(g *qemusim.Config) { g.EnablePostcopy(true, true) },
		} {
			t.Run(name, func(t *testing.T) {
				s := pooled(transport, change)
				simulate(t, s, nil, func(w *world) {
					if judge(w); len(w.link.pool.used) != s.PoolSize {
						w.t.Errorf("the lanes %v have carried pages", w.link.pool.used)
					}
				})
			})
		}
	})
}

func TestALaneOfThePoolThatIsCutResumesAlone(t *testing.T) {
	eachFabric(t, func(t *testing.T, transport string) {
		s := pooled(transport, nil)
		s.Faults = []fault{{Kind: cutPoolLane, From: pooling, After: 10}}
		simulate(t, s, nil, func(w *world) {
			if judge(w); w.source.Report().Reconnects != 1 {
				w.t.Errorf("%d lanes have reconnected", w.source.Report().Reconnects)
			}
		})
	})
}
