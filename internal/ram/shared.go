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

// Shared is a block whose file this process has mapped. Old content never shows through
// it, and a hole stays one unless data comes for it. Reading a hole would allocate it, so
// a page is looked at only if one of its two bits is set.
type Shared struct {
	*ramblocks.Block
	pageSize uint64
	stale    bitmap // held data before the migration, and no record has covered it
	written  bitmap

	front   atomic.Uint64 // the end of the highest range covered
	checked uint64        // Survey has looked at the pages below this one
}

// NewShared takes over a block.
func NewShared(block *ramblocks.Block, pageSize int) *Shared {
	m := &Shared{Block: block, pageSize: uint64(pageSize)}
	words := (m.pages() + 63) / 64
	m.stale, m.written = make(bitmap, words), make(bitmap, words)
	for _, e := range block.Extents {
		first, end := m.span(e.Offset, e.Length)
		m.stale.update(first, end, (*atomic.Uint64).Or)
	}
	return m
}

func (m *Shared) pages() uint64 { return uint64(len(m.Memory)) / m.pageSize }

func (m *Shared) span(offset, length uint64) (first, end uint64) {
	return offset / m.pageSize, min((offset+length+m.pageSize-1)/m.pageSize, m.pages())
}

func (m *Shared) page(n uint64) []byte { return m.Memory[n*m.pageSize:][:m.pageSize] }

// within returns whole pages of the block, or an error if there are no such pages.
func (m *Shared) within(offset, length uint64) ([]byte, error) {
	size := uint64(len(m.Memory))
	if offset > size || length > size-offset || (offset|length)%m.pageSize != 0 {
		return nil, fmt.Errorf("%d bytes at %#x are not whole pages of the block", length, offset)
	}
	return m.Memory[offset : offset+length], nil
}

// Write implements [Store].
func (m *Shared) Write(offset uint64, data []byte) ([]byte, error) {
	pages, err := m.Landed(offset, uint64(len(data)))
	copy(pages, data)
	return pages, err
}

// Landed implements [Mapped].
func (m *Shared) Landed(offset, length uint64) ([]byte, error) {
	pages, err := m.within(offset, length)
	if err != nil {
		return nil, err
	}
	first, end := m.span(offset, length)
	m.written.update(first, end, (*atomic.Uint64).Or)
	m.stale.update(first, end, unset)
	m.advance(offset + length)
	return pages, nil
}

// Zero implements [Store].
func (m *Shared) Zero(offset, length uint64) error {
	if _, err := m.within(offset, length); err != nil {
		return err
	}
	first, end := m.span(offset, length)
	m.stale.each(first, end, m.clear)
	m.written.each(first, end, m.clear)
	m.stale.update(first, end, unset)
	m.written.update(first, end, unset)
	m.advance(offset + length)
	return nil
}

// clear stores zeros, because punching a hole would detach a pinned page.
func (m *Shared) clear(n uint64) {
	if page := m.page(n); !isZero(page) {
		clear(page)
	}
}

func isZero(page []byte) bool { return bytes.Equal(page, zeroPage[:len(page)]) }

// Patch implements [Store].
func (m *Shared) Patch(offset uint64, delta []byte) error {
	if _, err := m.within(offset, m.pageSize); err != nil {
		return err
	}
	first, end := m.span(offset, m.pageSize)
	m.stale.each(first, end, m.clear)
	page, _ := m.Landed(offset, m.pageSize)
	return stream.ApplyDelta(page, delta)
}

func (m *Shared) advance(to uint64) {
	for front := m.front.Load(); front < to && !m.front.CompareAndSwap(front, to); {
		front = m.front.Load()
	}
}

// Survey implements [Store]. It reads the pages that the stream has skipped so far, and
// forgets those that are zero already.
func (m *Shared) Survey(ctx context.Context) (found bool) {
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

// Seal implements [Store].
func (m *Shared) Seal() error {
	m.stale.each(0, m.pages(), m.clear)
	return m.Settle()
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
