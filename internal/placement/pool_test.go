package placement

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const mib = 1 << 20

var someKeys = []rdmaproto.Key{{Domain: 1, Key: 7}}

// poolModel is what a pool should know, kept the plain way.
type poolModel struct {
	cost    map[rdmaproto.Chunk]uint64 // of each admitted chunk
	granted map[rdmaproto.Chunk]bool
	holds   map[rdmaproto.Chunk]int
	usedAt  map[rdmaproto.Chunk]int
}

// pinned returns what the chunks would pin, and those that may go, the oldest first.
func (m poolModel) pinned() (bytes uint64, chunks int, idle []rdmaproto.Chunk) {
	for c, cost := range m.cost {
		if cost > 0 {
			bytes, chunks = bytes+cost, chunks+1
		}
		if cost > 0 && m.granted[c] && m.holds[c] == 0 {
			idle = append(idle, c)
		}
	}
	slices.SortFunc(idle, func(a, b rdmaproto.Chunk) int { return m.usedAt[a] - m.usedAt[b] })
	return bytes, chunks, idle
}

func (m poolModel) forget(c rdmaproto.Chunk) {
	delete(m.cost, c)
	delete(m.granted, c)
}

func TestThePoolFollowsItsModel(t *testing.T) {
	var retired, refused int
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		maxBytes, maxChunks := random.Uint64N(40), random.IntN(16)
		pool, capacity := NewPool(maxBytes, maxChunks), maxBytes
		m := poolModel{map[rdmaproto.Chunk]uint64{}, map[rdmaproto.Chunk]bool{}, map[rdmaproto.Chunk]int{}, map[rdmaproto.Chunk]int{}}
		for step := range 400 {
			must := func(holds bool, what string) {
				if !holds {
					t.Fatalf("seed %d, step %d: %s", seed, step, what)
				}
			}
			c := rdmaproto.Chunk{Block: random.IntN(2), Index: random.IntN(10)}
			_, known := m.cost[c]
			switch action := random.IntN(20); {
			case action < 2:
				pool.Hold(c)
				m.holds[c]++
			case action < 6 && m.holds[c] > 0:
				pool.Release(c)
				m.holds[c], m.usedAt[c] = m.holds[c]-1, step
			case action == 6:
				pool.Shrink()
				capacity, _, _ = m.pinned()
			case action < 10:
				pool.Regrow()
				capacity = maxBytes
			case known && !m.granted[c] && action == 10:
				pool.Refuse(c)
				m.forget(c)
			case known && !m.granted[c]:
				pinned := action != 11
				pool.Grant(c, someKeys, pinned)
				if m.granted[c], m.usedAt[c] = true, step; !pinned {
					m.cost[c] = 0
				}
			default:
				cost := random.Uint64N(6)
				bytes, chunks, idle := m.pinned()
				fitted := cost == 0 || bytes+cost <= capacity && chunks < maxChunks
				admitted, retire := pool.Admit(c, cost)
				must(len(retire) <= len(idle) && slices.Equal(retire, idle[:len(retire)]), "it retires other than the oldest idle chunks")
				must(len(retire) == 0 || !fitted && !known, "it retires without need")
				must(!admitted || !known, "it admits a chunk twice")
				must(admitted || known || cost > capacity || !fitted && len(retire) == len(idle), "it refuses although there could be room")
				for _, gone := range retire {
					m.forget(gone)
				}
				if retired += len(retire); admitted {
					m.cost[c] = cost
				} else if !known {
					refused++
				}
			}
			bytes, chunks, _ := m.pinned()
			must(bytes <= capacity && chunks <= maxChunks, "it exceeds its limits")
			keys, pending := pool.Keys(c)
			_, known = m.cost[c]
			must((keys != nil) == m.granted[c] && pending == (known && !m.granted[c]), "its keys are wrong")
		}
	}
	if retired == 0 || refused == 0 {
		t.Errorf("the runs retired %d chunks and refused %d, so they never met the limits", retired, refused)
	}
}

func TestThePoolRetiresInBatches(t *testing.T) {
	const size, total = 64, 1000
	for name, pool := range map[string]*Pool{"by bytes": NewPool(size, total), "by regions": NewPool(total, size)} {
		for i := range total {
			c := rdmaproto.Chunk{Index: i}
			if admitted, retire := pool.Admit(c, 1); !admitted || len(retire) != 0 && len(retire) != size/8+1 {
				t.Fatalf("%s: chunk %d: admitted is %t, after retiring %d", name, i, admitted, len(retire))
			}
			pool.Grant(c, someKeys, true)
		}
	}
}

func TestTheBudgetFollowsItsModel(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		var budget Budget
		var used uint64
		for step := range 200 {
			// Each migration has its own limit, which may be below what is in use.
			n, limit := random.Uint64N(30), random.Uint64N(100)
			if random.IntN(3) == 0 {
				budget.give(min(n, used))
				used -= min(n, used)
			} else if took := budget.take(n, limit); took != (used+n <= limit) {
				t.Fatalf("seed %d, step %d: taking %d with %d of %d in use gives %t", seed, step, n, used, limit, took)
			} else if took {
				used += n
			}
			if budget.Used() != used || used > 0 && budget.take(^uint64(0), limit) {
				t.Fatalf("seed %d, step %d: %d are in use, and not %d", seed, step, budget.Used(), used)
			}
		}
	}
}

func TestTheBudgetHoldsAcrossGoroutines(t *testing.T) {
	const limit = 10
	var budget Budget
	var held atomic.Int64
	var migrations sync.WaitGroup
	for range 8 {
		migrations.Go(func() {
			for range 2000 {
				if budget.take(3, limit) {
					if now := held.Add(3); now > limit {
						t.Errorf("%d are held", now)
					}
					held.Add(-3)
					budget.give(3)
				}
			}
		})
	}
	if migrations.Wait(); budget.Used() != 0 {
		t.Errorf("%d are left in use", budget.Used())
	}
}
