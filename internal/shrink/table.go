package shrink

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	// ways is among how many places a page may have its digests.
	ways = 8
	// maxCredit bounds the passes for which a page that came often may stay away and keep its place.
	maxCredit = 8
	// bytesPerPage is what the table needs for one page.
	bytesPerPage = uint64(unsafe.Sizeof(slot{}) + unsafe.Sizeof(digests{}))
)

// DefaultMemory returns the table's budget for a guest of that size.
func DefaultMemory(guest uint64) uint64 { return min(guest/32, 1<<30) }

// Parts has a bit for each part of a page, the first part's lowest.
type Parts uint8

// AllParts stands for a page of which the peer is known to have nothing.
const AllParts Parts = 1<<maxParts - 1

// slot says whose digests are in a place.
type slot struct {
	page   uint64 // its number plus one, or 0 if the place is free
	pass   uint32 // in which it last came
	credit uint32 // how often it has come after the first pass
}

// Table has digests of pages as the peer holds them, or will once it has applied all that is
// queued. So each version of a page must be shown to Changed or Forget, and in order.
// Different goroutines may work on different pages at once.
type Table struct {
	digester digester
	pageSize uint64
	first    []uint64 // by block: the number of its first page

	memory []byte // outside the Go heap, so that only what is used is allocated
	sets   [][ways]slot
	// digests has all of one way before the next, so a sparse guest touches little of it.
	digests []digests
	locks   [256]sync.Mutex // each guards every 256th set, and its digests
	used    atomic.Bool
}

// NewTable returns a table of at most memory bytes, for blocks of those sizes. It returns nil
// if that has no room for a page, or if such pages cannot be split into parts.
func NewTable(memory uint64, pageSize int, blocks []uint64) (*Table, error) {
	if pageSize%rdmaproto.PartSize != 0 || pageSize/rdmaproto.PartSize > maxParts {
		return nil, nil
	}
	t := &Table{digester: newDigester(), pageSize: uint64(pageSize)}
	var pages uint64
	for _, size := range blocks {
		t.first = append(t.first, pages)
		pages += size / t.pageSize
	}
	sets := min(memory/bytesPerPage/ways, pages/ways+2)
	if sets == 0 {
		return nil, nil
	}
	sets -= 1 - sets%2 // with an odd number, pages a power of two apart do not share a set
	var err error
	t.memory, err = unix.Mmap(-1, 0, int(sets*ways*bytesPerPage), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("allocate %d MiB: %w", sets*ways*bytesPerPage>>20, err)
	}
	_ = unix.Madvise(t.memory, unix.MADV_DONTDUMP)
	t.sets = unsafe.Slice((*[ways]slot)(unsafe.Pointer(&t.memory[0])), sets)
	t.digests = unsafe.Slice((*digests)(unsafe.Pointer(&t.memory[sets*uint64(unsafe.Sizeof(t.sets[0]))])), sets*ways)
	return t, nil
}

// Close frees the table, which nobody may be using.
func (t *Table) Close() {
	if t != nil {
		_ = unix.Munmap(t.memory)
	}
}

// PageSize returns the size of the table's pages.
func (t *Table) PageSize() int { return int(t.pageSize) }

// Changed takes the next version of a page, and returns in which parts it differs from the last.
func (w *Worker) Changed(t *Table, pass, block int, offset uint64, page []byte) Parts {
	t.digester.digest(&w.digests, page)
	number := t.first[block] + offset/t.pageSize
	set := number % uint64(len(t.sets))
	lock := &t.locks[set%uint64(len(t.locks))]
	lock.Lock()
	defer lock.Unlock()

	way, known := t.find(set, number)
	if !known {
		if way, known = t.vacate(set, uint32(pass)); !known {
			return AllParts
		}
		t.sets[set][way] = slot{}
	}
	s, held := &t.sets[set][way], &t.digests[uint64(way)*uint64(len(t.sets))+set]
	changed := AllParts
	if s.page != 0 {
		changed = differing(held, &w.digests, len(page)/rdmaproto.PartSize)
	} else if !t.used.Load() {
		t.used.Store(true)
	}
	*held = w.digests
	s.page, s.pass = number+1, uint32(pass)
	if pass > 1 {
		s.credit = min(s.credit+1, maxCredit)
	}
	return changed
}

func differing(a, b *digests, parts int) (changed Parts) {
	for part := range parts {
		if at := part * digestSize; !bytes.Equal(a[at:at+digestSize], b[at:at+digestSize]) {
			changed |= 1 << part
		}
	}
	return changed
}

// Forget is for pages that the peer gets in any other way.
func (t *Table) Forget(block int, offset, length uint64) {
	if !t.used.Load() {
		return
	}
	for at := offset; at < offset+length; at += t.pageSize {
		number := t.first[block] + at/t.pageSize
		set := number % uint64(len(t.sets))
		lock := &t.locks[set%uint64(len(t.locks))]
		lock.Lock()
		if way, known := t.find(set, number); known {
			t.sets[set][way] = slot{}
		}
		lock.Unlock()
	}
}

func (t *Table) find(set, number uint64) (way int, known bool) {
	for way, s := range &t.sets[set] {
		if s.page == number+1 {
			return way, true
		}
	}
	return 0, false
}

// vacate returns a free place, or else that of the page which has most overdrawn its credit.
// A page that keeps coming is never put out. Otherwise a working set larger than the table
// would put out each page just before it came again. And one that has come twice gives way only
// by chance, or those that come early in a pass would take all places, however seldom they come.
func (t *Table) vacate(set uint64, pass uint32) (way int, found bool) {
	earliest := pass
	for i, s := range &t.sets[set] {
		if s.page == 0 {
			return i, true
		}
		if due := s.pass + s.credit; due < earliest {
			way, earliest = i, due
		}
	}
	const odds = 4
	return way, earliest < pass && (t.sets[set][way].credit == 0 || rand.N(odds) == 0)
}
