package placement

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// regrowAfter is how long a refusal for want of budget keeps the pool small.
// Another migration may have had the budget, and may be done with it.
const regrowAfter = time.Second

// refillStep is how many chunks ahead are asked for in one request.
const refillStep = 4

// patience is how long Route waits before it lets its lane send a heartbeat. Registering may
// take longer than the silence after which the peer takes the link for broken.
const patience = 250 * time.Millisecond

// Router is the source's side. It is told which pages are queued, and a
// lane asks it later how to send them; the time between is registration's.
type Router struct {
	// Waited is the time that writers have spent waiting for keys, in nanoseconds.
	Waited atomic.Int64

	requests int // that may be out at once

	state    notify.Cond // guards the fields below, and those of the blocks
	blocks   []routedBlock
	pool     *Pool
	next     rdmaproto.Register
	ahead    []rdmaproto.Chunk // held, because the stream is expected there
	shrunkAt time.Time
	retiring bool // a request that retires chunks is out
}

type routedBlock struct {
	rdmaproto.Block
	fill     map[int]uint64 // bytes of data seen in this pass, by unregistered chunk
	pass     int
	refillAt int // the chunk at which to ask for more ahead
	growth   growth
}

// NewRouter returns a router that follows the destination's table. window is the bytes that
// the path holds.
func NewRouter(table rdmaproto.Table, window uint64) (*Router, error) {
	r := &Router{pool: NewPool(table.MaxBytes, table.MaxChunks), requests: max(1, min(table.MaxRequests, maxRequests))}
	for i, b := range table.Blocks {
		if b.ChunkSize%MinChunk != 0 && b.ChunkSize != b.Size || b.Ahead < 0 || b.Ahead > rdmaproto.MaxRegister ||
			b.Grow > maxGrowth || b.Grow > 0 && (b.ChunkSize == 0 || b.ChunkSize > wholeChunk) {
			return nil, fmt.Errorf("the peer's plan for block %q is malformed", b.Name)
		}
		if b.Ahead > 0 && b.ChunkSize > 0 { // a wish and its grant must cross the path too
			b.Ahead = int(max(uint64(b.Ahead), min(uint64(b.Ahead)+window/b.ChunkSize, table.MaxBytes/4/b.ChunkSize, rdmaproto.MaxRegister)))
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
	_, size := rangeOf(&b.Block, rdmaproto.Chunk{Index: index})
	return size
}

// mayFault says whether a WRITE could find its page unmapped, which stalls its whole lane. Writeback
// takes away the pages of an on-demand block after their prefetch, so later passes stage them.
func (b *routedBlock) mayFault() bool { return b.Placement == rdmaproto.ODP && b.pass > 1 }

// cover returns the large chunk in the pool that c is part of, or else c.
func (r *Router) cover(c rdmaproto.Chunk) rdmaproto.Chunk {
	for i := 0; i < len(orders) && r.blocks[c.Block].growth.grown > 0; i++ {
		if large := (rdmaproto.Chunk{Block: c.Block, Index: c.Index >> orders[i], Order: orders[i]}); r.pool.Has(large) {
			return large
		}
	}
	return c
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
	if b.mayFault() {
		return held
	}
	for at, end := offset, offset+length; at < end; {
		c := rdmaproto.Chunk{Block: block, Index: int(at / b.ChunkSize)}
		n, cover := min(end-at, b.ChunkSize-at%b.ChunkSize), r.cover(c)
		// Both are held, since the small one may be registered if the large one is refused.
		for _, chunk := range [...]rdmaproto.Chunk{c, cover} {
			if !slices.Contains(held[max(0, len(held)-2):], chunk) {
				r.pool.Hold(chunk)
				held = append(held, chunk)
			}
		}
		if cover == c {
			r.fill(b, c, n)
		}
		at += n
	}
	if b.Grow > 0 && b.pass <= 1 && b.Placement == rdmaproto.Pinned {
		r.grow(block, offset, length)
	}
	return held
}

func (r *Router) grow(block int, offset, length uint64) {
	b := &r.blocks[block]
	b.growth.see(offset, length, b.Grow)
	for {
		index, order, found := b.growth.next(b.ChunkSize)
		c := rdmaproto.Chunk{Block: block, Index: index, Order: order}
		if _, size := rangeOf(&b.Block, c); !found || size == 0 {
			return
		}
		r.want(c)
	}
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
	b.refillAt = c.Index + min(max(1, b.Ahead/2), refillStep)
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
		_, cost = rangeOf(&b.Block, c)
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
	if b.ChunkSize == 0 {
		return length, rdmaproto.Key{}, false, nil
	}
	r.state.Lock()
	defer r.state.Unlock()
	if b.mayFault() {
		return length, rdmaproto.Key{}, false, nil
	}
	c := r.cover(rdmaproto.Chunk{Block: block, Index: int(offset / b.ChunkSize)})
	keys, pending := r.pool.Keys(c)
	if pending {
		began := time.Now()
		waiting, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		err := r.state.Await(waiting, func() bool {
			keys, pending = r.pool.Keys(c)
			return !pending
		})
		if r.Waited.Add(int64(time.Since(began))); err != nil {
			return 0, rdmaproto.Key{}, false, context.Cause(ctx)
		}
	}
	size := b.ChunkSize << c.Order
	key, ok := keyFor(keys, domain, offset%size)
	return min(length, size-offset%size), key, ok, nil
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

// Caller sends a request to the destination, and waits for its reply.
type Caller func(ctx context.Context, request rdmaproto.Message, reply any) error

// Serve sends the wishes through call until ctx ends. Those that come up while all requests
// are out make the next one.
func (r *Router) Serve(ctx context.Context, call Caller) error {
	group, ctx := errgroup.WithContext(ctx)
	for range r.requests {
		group.Go(func() (err error) {
			for err == nil {
				err = r.ask(ctx, call)
			}
			return err
		})
	}
	return group.Wait()
}

// ask sends one request. A wish counts on every retirement before it, and requests may overtake
// each other, so no wish goes while a retirement is out.
func (r *Router) ask(ctx context.Context, call Caller) error {
	var request rdmaproto.Register
	r.state.Lock()
	err := r.state.Await(ctx, func() bool { return len(r.next.Want) > 0 && !r.retiring })
	if request.Retire = cut(&r.next.Retire); len(request.Retire) > 0 {
		r.retiring = true
	} else {
		request.Want = cut(&r.next.Want)
	}
	r.state.Unlock()

	var reply rdmaproto.Grants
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
		r.retiring = r.retiring && len(request.Retire) == 0
		for i, c := range request.Want {
			r.take(c, reply.Grants[i])
		}
	})
	return nil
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
