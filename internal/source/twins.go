package source

import "sync"

// twins finds the pages that QEMU 7.2 sends twice between two sync points. By a race of its own,
// it may put the last page of a full packet at the head of the next packet too.
//
// The two copies can differ, and nothing orders them, so the digests could describe one while the
// destination holds the other. Either copy will do: a write between them has dirtied the page again.
// The zero value is ready.
type twins struct {
	mu    sync.Mutex
	edges map[edge]struct{}
}

// edge is the first or the last page of a packet.
type edge struct {
	block  int
	offset uint64
	last   bool
}

// seen notes an edge, and says whether its twin has come since the last sync point.
func (t *twins) seen(e edge) bool {
	const most = 1 << 16 // QEMU 7.2 syncs long before that, and later ones may not for a whole pass
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, has := t.edges[edge{e.block, e.offset, !e.last}]; has {
		return true
	}
	if t.edges == nil || len(t.edges) >= most {
		t.edges = map[edge]struct{}{}
	}
	t.edges[e] = struct{}{}
	return false
}

// forget is called at a sync point, while all channels stand still.
func (t *twins) forget() {
	t.mu.Lock()
	defer t.mu.Unlock()
	clear(t.edges)
}
