package placement

import (
	"container/list"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Pool is the source's account of the chunks that the destination has registered
// for it, or has been asked to. It stays within its limits by retiring the chunks
// that were least recently used, and never one that is held. It does not lock.
type Pool struct {
	maxBytes  uint64
	maxChunks int
	capacity  uint64 // maxBytes, or less while the destination is short

	bytes   uint64
	chunks  int
	entries map[rdmaproto.Chunk]*entry
	holds   map[rdmaproto.Chunk]int
	idle    list.List // of the entries that may be retired, the oldest first
}

type entry struct {
	chunk   rdmaproto.Chunk
	cost    uint64 // 0 if it pins nothing
	granted bool
	keys    []rdmaproto.Key
	idle    *list.Element
}

// NewPool returns an empty pool.
func NewPool(maxBytes uint64, maxChunks int) *Pool {
	return &Pool{maxBytes: maxBytes, maxChunks: maxChunks, capacity: maxBytes,
		entries: map[rdmaproto.Chunk]*entry{}, holds: map[rdmaproto.Chunk]int{}}
}

// Hold keeps a chunk from being retired until a matching Release. The chunk need
// not be in the pool.
func (p *Pool) Hold(c rdmaproto.Chunk) {
	p.holds[c]++
	if e := p.entries[c]; e != nil && e.idle != nil {
		p.idle.Remove(e.idle)
		e.idle = nil
	}
}

// Release undoes one Hold.
func (p *Pool) Release(c rdmaproto.Chunk) {
	if p.holds[c]--; p.holds[c] == 0 {
		delete(p.holds, c)
		p.rest(p.entries[c])
	}
}

func (p *Pool) rest(e *entry) {
	if e != nil && e.granted && e.cost > 0 && p.holds[e.chunk] == 0 {
		e.idle = p.idle.PushBack(e)
	}
}

// Admit says whether to ask for a chunk that would pin cost bytes, and which ones
// to retire first. To make invalidation a batch, it frees an eighth more than it must.
func (p *Pool) Admit(c rdmaproto.Chunk, cost uint64) (admitted bool, retire []rdmaproto.Chunk) {
	if p.entries[c] != nil {
		return false, nil
	}
	if cost > 0 && !p.fits(cost, 1) {
		for p.idle.Len() > 0 && cost <= p.capacity && !p.fits(cost+p.capacity/8, 1+p.maxChunks/8) {
			e := p.idle.Remove(p.idle.Front()).(*entry)
			p.Refuse(e.chunk)
			retire = append(retire, e.chunk)
		}
		if !p.fits(cost, 1) {
			return false, retire
		}
	}
	p.entries[c] = &entry{chunk: c, cost: cost}
	if p.bytes += cost; cost > 0 {
		p.chunks++
	}
	return true, retire
}

func (p *Pool) fits(bytes uint64, chunks int) bool {
	return p.bytes+bytes <= p.capacity && p.chunks+chunks <= p.maxChunks
}

// Grant gives an admitted chunk its keys.
func (p *Pool) Grant(c rdmaproto.Chunk, keys []rdmaproto.Key, pinned bool) {
	e := p.entries[c]
	if e.granted, e.keys = true, keys; !pinned {
		p.uncount(e)
	}
	p.rest(e)
}

// Refuse takes out an admitted chunk.
func (p *Pool) Refuse(c rdmaproto.Chunk) {
	p.uncount(p.entries[c])
	delete(p.entries, c)
}

func (p *Pool) uncount(e *entry) {
	if e.cost > 0 {
		p.bytes, p.chunks, e.cost = p.bytes-e.cost, p.chunks-1, 0
	}
}

// Shrink makes do with what the pool has now, until Regrow.
func (p *Pool) Shrink() { p.capacity = p.bytes }

// Regrow restores the pool's limit.
func (p *Pool) Regrow() { p.capacity = p.maxBytes }

// Has says whether a chunk is admitted.
func (p *Pool) Has(c rdmaproto.Chunk) bool { return p.entries[c] != nil }

// Keys returns a chunk's keys, and whether they are yet to come.
func (p *Pool) Keys(c rdmaproto.Chunk) (keys []rdmaproto.Key, pending bool) {
	if e := p.entries[c]; e != nil {
		return e.keys, !e.granted
	}
	return nil, false
}
