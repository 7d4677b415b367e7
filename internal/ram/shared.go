// Package ram stores pages in a mapped RAM block. It sees to it that old
// content never shows through, and that a hole stays one unless data comes for it.
//
// Its methods may fault if the backing file fails, so call them under fault.Guard.
// Different goroutines may work on different pages at once.
package ram

import (
	"bytes"
	"context"
	"fmt"
	"math/bits"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/stream"
)

// MaxPageSize is the largest page that can be placed directly.
const MaxPageSize = 4096

var zeroPage [MaxPageSize]byte

// Memory is one block. Reading a hole would allocate it, so a page is looked at
// only if one of its two bits is set.
type Memory struct {
	mem      []byte
	pageSize uint64
	stale    bitmap // held data before the migration, and no record has covered it
	written  bitmap

	front   atomic.Uint64 // the end of the highest range covered
	checked uint64        // Survey has looked at the pages below this one
}

// New returns the memory of a block whose data lies in extents.
func New(mem []byte, pageSize int, extents []ramblocks.Extent) *Memory {
	m := &Memory{mem: mem, pageSize: uint64(pageSize)}
	words := (m.pages() + 63) / 64
	m.stale, m.written = make(bitmap, words), make(bitmap, words)
	for _, e := range extents {
		first, end := m.span(e.Offset, e.Length)
		m.stale.update(first, end, (*atomic.Uint64).Or)
	}
	return m
}

func (m *Memory) pages() uint64 { return uint64(len(m.mem)) / m.pageSize }

func (m *Memory) span(offset, length uint64) (first, end uint64) {
	return offset / m.pageSize, min((offset+length+m.pageSize-1)/m.pageSize, m.pages())
}

func (m *Memory) page(n uint64) []byte { return m.mem[n*m.pageSize:][:m.pageSize] }

// Range returns whole pages of the block, or an error if there are no such pages.
func (m *Memory) Range(offset, length uint64) ([]byte, error) {
	size := uint64(len(m.mem))
	if offset > size || length > size-offset || (offset|length)%m.pageSize != 0 {
		return nil, fmt.Errorf("%d bytes at %#x are not whole pages of the block", length, offset)
	}
	return m.mem[offset : offset+length], nil
}

// Written notes that a range has been filled.
func (m *Memory) Written(offset, length uint64) {
	first, end := m.span(offset, length)
	m.written.update(first, end, (*atomic.Uint64).Or)
	m.stale.update(first, end, unset)
	m.advance(offset + length)
}

// Zero clears a range.
func (m *Memory) Zero(offset, length uint64) {
	first, end := m.span(offset, length)
	m.stale.each(first, end, m.clear)
	m.written.each(first, end, m.clear)
	m.stale.update(first, end, unset)
	m.written.update(first, end, unset)
	m.advance(offset + length)
}

// clear stores zeros, because punching a hole would detach a pinned page.
func (m *Memory) clear(n uint64) {
	if page := m.page(n); !isZero(page) {
		clear(page)
	}
}

func isZero(page []byte) bool { return bytes.Equal(page, zeroPage[:len(page)]) }

// Patch applies an XBZRLE delta to one page.
func (m *Memory) Patch(offset uint64, delta []byte) error {
	page, err := m.Range(offset, m.pageSize)
	if err != nil {
		return err
	}
	first, end := m.span(offset, m.pageSize)
	m.stale.each(first, end, m.clear)
	m.Written(offset, m.pageSize)
	return stream.ApplyDelta(page, delta)
}

func (m *Memory) advance(to uint64) {
	for front := m.front.Load(); front < to && !m.front.CompareAndSwap(front, to); {
		front = m.front.Load()
	}
}

// Survey takes work off Sweep, which runs while the guest is stopped. It reads
// the pages that the stream has skipped so far, and forgets those that are zero
// already. It stores nothing, so pages may arrive meanwhile. It says whether it
// has found any.
func (m *Memory) Survey(ctx context.Context) (found bool) {
	const inFlight, step = 128 << 20, 4096 // pages this near the front are still to come
	front := m.front.Load()
	for end := (front - min(front, inFlight)) / m.pageSize; m.checked < end && ctx.Err() == nil; {
		next := min(m.checked+step, end)
		m.stale.each(m.checked, next, func(n uint64) {
			if found = true; isZero(m.page(n)) {
				m.stale.update(n, n+1, unset)
			}
		})
		m.checked = next
	}
	return found
}

// Sweep clears the old content of the pages that never came. No page may be on
// its way.
func (m *Memory) Sweep() {
	m.stale.each(0, m.pages(), m.clear)
}

// bitmap has one bit for each page.
type bitmap []atomic.Uint64

func unset(word *atomic.Uint64, mask uint64) uint64 { return word.And(^mask) }

// words calls visit for each word that has bits in [first, end), with their mask.
func words(first, end uint64, visit func(index, mask uint64)) {
	for first < end {
		count := min(64-first%64, end-first)
		visit(first/64, ^uint64(0)>>(64-count)<<(first%64))
		first += count
	}
}

func (b bitmap) update(first, end uint64, change func(*atomic.Uint64, uint64) uint64) {
	words(first, end, func(index, mask uint64) { change(&b[index], mask) })
}

// each calls visit for each page in [first, end) whose bit is set.
func (b bitmap) each(first, end uint64, visit func(page uint64)) {
	words(first, end, func(index, mask uint64) {
		for set := b[index].Load() & mask; set != 0; set &= set - 1 {
			visit(index*64 + uint64(bits.TrailingZeros64(set)))
		}
	})
}
