package source

import (
	"fmt"

	"golang.org/x/sys/unix"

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
	freed      uint64 // what lies before this position may be overwritten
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

// ackEvery returns after how many bytes to ask for an acknowledgement, so that the ring is
// freed well before it is full.
func (r *ring) ackEvery() int { return len(r.mem) / 4 }

// room returns where to read to, or nil until more is freed. At the end of a lap
// it moves the incomplete record to the front, so that records stay in one piece.
func (r *ring) room() []byte {
	size := uint64(len(r.mem))
	if len(r.mem)-r.end < minRead {
		if r.freed < r.lap+uint64(r.end-r.start)+minRead {
			return nil
		}
		r.start, r.end, r.lap = 0, copy(r.mem, r.unread()), r.lap+size
	}
	limit := int(min(size, r.freed+size-r.lap))
	if limit-r.end < minRead {
		return nil
	}
	return r.mem[r.end:limit]
}

// rings shares out the memory for rings.
type rings struct{ main, each, left, road int }

func (r *rings) share(s *session.Source, others int, parsed bool) {
	const pageSize, fewOthers, idleMain = 4096, 8, 1 << 20
	if !parsed && others == 0 {
		others = fewOthers // they may be yet to come
	}
	memory := s.Memory(others)
	r.left, r.each, r.road = memory.Rings, max(minRing, memory.Ring&^(pageSize-1)), memory.Road
	if r.main = r.each; parsed && others > 0 {
		r.main = min(r.each, idleMain)
	}
	r.left -= r.main
}

func (r *rings) next() int {
	if r.left < r.each {
		return minRing
	}
	r.left -= r.each
	return r.each
}
