package placement

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// regrowAfter is how long a refusal for want of budget keeps the pool small.
// Another migration may have had the budget, and may be done with it.
const regrowAfter = time.Second

// Router is the source's side. A lane tells it which pages are queued, and
// asks it later how to send them; the time between is registration's.
type Router struct {
	// Waited is the time that writers have spent waiting for keys, in nanoseconds.
	Waited atomic.Int64

	state    notify.Cond // guards the fields below, and those of the blocks
	blocks   []routedBlock
	pool     *Pool
	next     rdmaproto.Register
	ahead    []rdmaproto.Chunk // held, because the stream is expected there
	shrunkAt time.Time
}

type routedBlock struct {
	rdmaproto.Block
	fill     map[int]uint64 // bytes of data seen in this pass, by unregistered chunk
	pass     int
	refillAt int // the chunk at which to ask for more ahead
}

// NewRouter returns a router that follows the destination's table.
func NewRouter(table rdmaproto.Table) (*Router, error) {
	r := &Router{pool: NewPool(table.MaxBytes, table.MaxChunks)}
	for i, b := range table.Blocks {
		if b.ChunkSize%MinChunk != 0 && b.ChunkSize != b.Size || b.Ahead < 0 || b.Ahead > rdmaproto.MaxRegister {
			return nil, fmt.Errorf("the peer's plan for block %q is malformed", b.Name)
		}
		r.blocks = append(r.blocks, routedBlock{Block: b, fill: map[int]uint64{}})
		for index := 0; b.ChunkSize > 0 && b.Threshold == 0 && r.blocks[i].sizeOf(index) > 0; index++ {
			r.want(rdmaproto.Chunk{Block: i, Index: index})
		}
	}
	return r, nil
}

// Lag returns how many bytes a reader should be ahead of its writer in the first
// pass, for a chunk to show as dense and be registered before its first page goes.
func (r *Router) Lag() (lag int) {
	for i := range r.blocks {
		if b := &r.blocks[i]; b.Threshold > 1 && b.Ahead == 0 {
			lag = max(lag, 3*int(min(b.ChunkSize, lookahead)))
		}
	}
	return lag
}

// sizeOf returns the size of a chunk, which is 0 past the block's end.
func (b *routedBlock) sizeOf(index int) uint64 {
	return min(b.ChunkSize, b.Size-min(b.Size, uint64(index)*b.ChunkSize))
}

// Expect notes that a run of pages will be routed. It appends the chunks that the
// run touches to held; they stay registered until they are given to Release.
func (r *Router) Expect(held []rdmaproto.Chunk, pass, block int, offset, length uint64) []rdmaproto.Chunk {
	b := &r.blocks[block]
	if b.ChunkSize == 0 {
		return held
	}
	r.state.Lock()
	defer r.state.Unlock()
	if pass > b.pass {
		b.pass = pass
		clear(b.fill)
	}
	for length > 0 {
		c := rdmaproto.Chunk{Block: block, Index: int(offset / b.ChunkSize)}
		n := min(length, b.ChunkSize-offset%b.ChunkSize)
		if len(held) == 0 || held[len(held)-1] != c {
			r.pool.Hold(c)
			held = append(held, c)
		}
		r.fill(b, c, n)
		offset, length = offset+n, length-n
	}
	return held
}

func (r *Router) fill(b *routedBlock, c rdmaproto.Chunk, n uint64) {
	keys, pending := r.pool.Keys(c)
	if keys == nil && !pending {
		// A later pass has scattered pages, for which staging is cheaper.
		threshold := min(b.Threshold, dense(b.sizeOf(c.Index)))
		if b.pass > 1 {
			threshold = dense(b.sizeOf(c.Index))
		}
		if b.fill[c.Index] += n; b.fill[c.Index] < threshold {
			return
		}
		delete(b.fill, c.Index)
		r.want(c)
	}
	if b.pass > 1 || b.Ahead == 0 || c.Index < b.refillAt {
		return
	}
	b.refillAt = c.Index + max(1, b.Ahead/2) // half of them at a time, in one request
	behind := r.ahead
	r.ahead = make([]rdmaproto.Chunk, 0, b.Ahead)
	for c.Index++; len(r.ahead) < b.Ahead && b.sizeOf(c.Index) > 0; c.Index++ {
		r.pool.Hold(c)
		r.ahead = append(r.ahead, c)
	}
	r.release(behind)
	for _, c := range r.ahead {
		r.want(c)
	}
}

func (r *Router) want(c rdmaproto.Chunk) {
	b := &r.blocks[c.Block]
	var cost uint64
	switch b.Placement {
	case rdmaproto.Pinned:
		cost = b.sizeOf(c.Index)
	case rdmaproto.ODP:
	default:
		return
	}
	if time.Since(r.shrunkAt) > regrowAfter {
		r.pool.Regrow()
	}
	admitted, retire := r.pool.Admit(c, cost)
	if r.next.Retire = append(r.next.Retire, retire...); admitted {
		r.next.Want = append(r.next.Want, c)
		r.state.Broadcast()
	}
}

// Release gives back chunks from Expect, once their pages are acknowledged.
func (r *Router) Release(held []rdmaproto.Chunk) {
	r.state.Lock()
	defer r.state.Unlock()
	r.release(held)
}

func (r *Router) release(held []rdmaproto.Chunk) {
	for _, c := range held {
		r.pool.Release(c)
	}
}

// Route implements lane.Router. It waits for a chunk that has been asked for, and
// never for budget.
func (r *Router) Route(ctx context.Context, domain, block int, offset, length uint64) (uint64, rdmaproto.Key, bool, error) {
	b := &r.blocks[block]
	if key, ok := keyFor(b.Keys, domain, offset); ok || b.ChunkSize == 0 {
		return length, key, ok, nil
	}
	c, within := rdmaproto.Chunk{Block: block, Index: int(offset / b.ChunkSize)}, offset%b.ChunkSize
	length = min(length, b.ChunkSize-within)

	r.state.Lock()
	defer r.state.Unlock()
	keys, pending := r.pool.Keys(c)
	if pending {
		began := time.Now()
		err := r.state.Await(ctx, func() bool {
			keys, pending = r.pool.Keys(c)
			return !pending
		})
		if r.Waited.Add(int64(time.Since(began))); err != nil {
			return 0, rdmaproto.Key{}, false, err
		}
	}
	key, ok := keyFor(keys, domain, within)
	return length, key, ok, nil
}

func keyFor(keys []rdmaproto.Key, domain int, offset uint64) (rdmaproto.Key, bool) {
	for _, key := range keys {
		if key.Domain == domain {
			key.Addr += offset
			return key, true
		}
	}
	return rdmaproto.Key{}, false
}

// Serve sends the wishes through call until ctx ends. One request is out at a
// time, so those that come up meanwhile make the next batch.
func (r *Router) Serve(ctx context.Context, call func(context.Context, rdmaproto.Message, any) error) error {
	for {
		var request rdmaproto.Register
		var reply rdmaproto.Grants
		r.state.Lock()
		err := r.state.Await(ctx, func() bool { return len(r.next.Want) > 0 })
		// A wish counts on every retirement before it.
		if request.Retire = cut(&r.next.Retire); len(r.next.Retire) == 0 {
			request.Want = cut(&r.next.Want)
		}
		r.state.Unlock()
		if err == nil {
			err = call(ctx, request, &reply)
		}
		if err != nil {
			return err
		}
		if len(reply.Grants) != len(request.Want) {
			return errors.New("the peer's grants do not match the request")
		}
		r.state.Update(func() {
			for i, c := range request.Want {
				r.take(c, reply.Grants[i])
			}
		})
	}
}

func cut(chunks *[]rdmaproto.Chunk) (first []rdmaproto.Chunk) {
	n := min(len(*chunks), rdmaproto.MaxRegister)
	first, *chunks = (*chunks)[:n:n], (*chunks)[n:]
	return first
}

func (r *Router) take(c rdmaproto.Chunk, grant rdmaproto.Grant) {
	pinned := grant.Placement == rdmaproto.Pinned
	if !pinned {
		r.blocks[c.Block].Placement = grant.Placement
	}
	if len(grant.Keys) > 0 {
		r.pool.Grant(c, grant.Keys, pinned)
		return
	}
	if r.pool.Refuse(c); pinned {
		r.pool.Shrink()
		r.shrunkAt = time.Now()
	}
}
