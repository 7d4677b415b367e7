package source

import (
	"context"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	minRead = 8 << 10
	// minRing has room for an incomplete record at each end, and for a read.
	minRing = 2*stream.MaxRecord + 28<<10
)

// ring holds one channel's bytes from when they are read until the peer has
// acknowledged them. A position counts bytes over all laps.
type ring struct {
	mem        []byte // outside the Go heap, so that a NIC may read it
	start, end int    // of the bytes not yet parsed
	lap        uint64 // the position of mem[0]

	state notify.Cond // guards holds
	holds []uint64    // the positions from which batches need the ring, in order
}

func newRing(size int) (*ring, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("allocate a ring of %d KiB: %w", size>>10, err)
	}
	_ = unix.Madvise(mem, unix.MADV_HUGEPAGE)
	_ = unix.Madvise(mem, unix.MADV_DONTDUMP) // it holds the guest's secrets
	return &ring{mem: mem}, nil
}

func (r *ring) close() {
	if r != nil {
		_ = unix.Munmap(r.mem)
	}
}

func (r *ring) unread() []byte   { return r.mem[r.start:r.end] }
func (r *ring) consume(n int)    { r.start += n }
func (r *ring) position() uint64 { return r.lap + uint64(r.start) }

// Memory implements [lane.Ring].
func (r *ring) Memory() []byte { return r.mem }

// hold keeps what lies from the present position on, and returns that position.
func (r *ring) hold() uint64 {
	r.state.Lock()
	defer r.state.Unlock()
	r.holds = append(r.holds, r.position())
	return r.position()
}

// Release implements [lane.Ring]. Any goroutine may call it.
func (r *ring) Release(position uint64) {
	r.state.Lock()
	defer r.state.Unlock()
	i := slices.Index(r.holds, position)
	if r.holds = slices.Delete(r.holds, i, i+1); i == 0 {
		r.state.Broadcast()
	}
}

// awaitRelease returns once the oldest hold is no longer at that position.
func (r *ring) awaitRelease(ctx context.Context, position uint64) error {
	return r.state.Wait(ctx, func() bool { return len(r.holds) == 0 || r.holds[0] != position })
}

// room returns where to read to, or nil while the oldest position that is needed is in the way. At
// the end of a lap it moves the incomplete record to the front, so that records stay in one piece.
func (r *ring) room() (room []byte, oldest uint64) {
	r.state.Lock()
	if oldest = r.position(); len(r.holds) > 0 {
		oldest = r.holds[0]
	}
	r.state.Unlock()
	size := uint64(len(r.mem))
	if len(r.mem)-r.end < minRead {
		if oldest < r.lap+uint64(r.end-r.start)+minRead {
			return nil, oldest
		}
		r.start, r.end, r.lap = 0, copy(r.mem, r.unread()), r.lap+size
		return r.room()
	}
	limit := int(min(size, oldest+size-r.lap))
	if limit-r.end < minRead {
		return nil, oldest
	}
	return r.mem[r.end:limit], oldest
}

// rings shares out the memory for rings, among the main channel and so many others.
type rings struct{ all, main, each, others int }

func newRings(s *session.Source, others int, parsed bool) *rings {
	const pageSize, fewOthers, idleMain = 4096, 8, 1 << 20
	r := &rings{others: others}
	if !parsed && others == 0 {
		others = fewOthers // they may be yet to come
	}
	r.all, r.each = s.Rings(others)
	r.each = max(minRing, r.each&^(pageSize-1))
	if r.main = r.each; parsed && others > 0 {
		r.main = min(r.each, idleMain)
	}
	return r
}

// of returns the size of a further channel's ring. They count from 1.
func (r *rings) of(index int) int {
	if r.main+index*r.each > r.all {
		return minRing
	}
	return r.each
}
