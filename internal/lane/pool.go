package lane

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Router decides which pages go by WRITE.
type Router interface {
	// Expect is told of each run of pages as it is queued, and appends to held the
	// chunks that are given to Release when the run is acknowledged.
	Expect(held []rdmaproto.Chunk, pass, block int, offset, length uint64) []rdmaproto.Chunk
	Release(held []rdmaproto.Chunk)
	// Route speaks for the first n bytes of a range. They are written at key if
	// direct is set, and staged otherwise. It is asked again for a replay.
	// If it cannot tell soon, n is 0.
	Route(ctx context.Context, domain, block int, offset, length uint64) (n uint64, key rdmaproto.Key, direct bool, err error)
}

// Pool carries the pages of all channels, in any order, over whichever of its lanes has least to do.
//
// Two versions of a page must never be on their way together, since they could land in either
// order, and a replay could repeat the older one. No page comes twice between two barriers. So a
// batch only has to wait for those from before the last barrier whose span overlaps its own.
type Pool struct {
	// These are set while no batch is on its way. Without a Router, all pages are staged.
	Router Router
	// Verify adds a checksum to each frame.
	Verify bool
	// Written counts the acknowledged bytes that went by WRITE.
	Written *atomic.Uint64
	Log     *slog.Logger

	link     *Link
	admitted int // the effort of its batches in the link's window, whose lock guards it

	// turnstile has the channels take turns in the order of their arrival, and guards the next two.
	turnstile *semaphore.Weighted
	lanes     []*Lane
	turn      int // where the search for the next lane begins

	state     notify.Cond // guards the fields below
	pending   []*Batch    // not acknowledged, the oldest first
	epoch     int         // barriers so far
	submitted uint64
}

// NewPool returns a pool that has no lanes yet.
func NewPool(link *Link, log *slog.Logger) *Pool {
	return &Pool{link: link, Log: log, Written: new(atomic.Uint64), turnstile: semaphore.NewWeighted(1)}
}

// Add gives the pool more lanes of its link. No batch may be being submitted.
func (p *Pool) Add(lanes ...*Lane) { p.lanes = append(p.lanes, lanes...) }

// Size returns how many lanes the pool has.
func (p *Pool) Size() int { return len(p.lanes) }

// Expect has a batch's chunks registered, and keeps them so until it is acknowledged. It comes before Submit.
func (p *Pool) Expect(b *Batch) {
	for _, o := range b.ops {
		if p.Router != nil && o.Kind == rdmaproto.OpStaged {
			b.held = p.Router.Expect(b.held, b.Pass, int(o.Block), o.Offset, uint64(o.Length))
		}
	}
}

// Submit queues a batch of pages, which is the pool's from now on. Any goroutine may call it.
func (p *Pool) Submit(ctx context.Context, b *Batch) error {
	if err := p.link.probe(ctx, b, p.Submit); err != nil {
		return err
	}
	l, err := p.admit(ctx, b)
	if err != nil {
		return err
	}
	return l.sendAdmitted(ctx, b)
}

// admit returns the lane for a batch, once that may go.
func (p *Pool) admit(ctx context.Context, b *Batch) (*Lane, error) {
	if p.turnstile.Acquire(ctx, 1) != nil {
		return nil, context.Cause(ctx)
	}
	defer p.turnstile.Release(1)
	p.state.Lock()
	b.pool, b.epoch = p, p.epoch
	err := p.state.Await(ctx, func() bool { return !p.hasEarlierVersion(b) })
	p.pending = append(p.pending, b)
	p.submitted++
	p.state.Unlock()
	if err == nil {
		err = p.link.admit(ctx, b, &p.admitted)
	}
	return p.leastBusy(), err
}

// hasEarlierVersion says whether a batch from before the last barrier may have a page of b. The caller holds state.
func (p *Pool) hasEarlierVersion(b *Batch) bool {
	for _, earlier := range p.pending {
		if earlier.epoch == b.epoch {
			break
		} else if earlier.span.overlaps(b.span) {
			return true
		}
	}
	return false
}

// leastBusy gives a slow or broken connection fewer batches.
func (p *Pool) leastBusy() (least *Lane) {
	p.turn++
	fewest := 0
	for i := range p.lanes {
		l := p.lanes[(p.turn+i)%len(p.lanes)]
		if queued := l.Queued(); least == nil || queued < fewest {
			least, fewest = l, queued
		}
	}
	return least
}

// Barrier says that the pages which have been submitted may come again from now on.
func (p *Pool) Barrier() { p.state.Update(func() { p.epoch++ }) }

// Submitted returns how many batches the pool has been given.
func (p *Pool) Submitted() uint64 {
	p.state.Lock()
	defer p.state.Unlock()
	return p.submitted
}

// Drain returns once the peer has applied every batch. None may be submitted meanwhile.
func (p *Pool) Drain(ctx context.Context) error {
	return p.state.Wait(ctx, func() bool { return len(p.pending) == 0 })
}

// acknowledge frees what a batch holds of the pool.
func (p *Pool) acknowledge(b *Batch) {
	if len(b.held) > 0 {
		p.Router.Release(b.held)
	}
	p.Written.Add(b.written)
	p.state.Update(func() {
		i := slices.Index(p.pending, b)
		p.pending = slices.Delete(p.pending, i, i+1)
	})
}
