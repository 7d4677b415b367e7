package ram

import (
	"bytes"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

const pageSize = 4096

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// block is a store over memory of this process, which stands in for QEMU.
type block struct {
	*Store
	memory []byte
	// existing counts the pages that are no holes.
	existing func() int
}

func (b block) apply(kind rdmaproto.OpKind, offset, length uint64, payload []byte) error {
	frame := &rdmaproto.Frame{Ops: []rdmaproto.Op{{Kind: kind, Offset: offset, Length: uint32(length)}}, Payload: payload}
	return new(Writer).Apply(frame, []*Store{b.Store})
}

// mapPages maps memory in which the listed pages hold old content.
func mapPages(t *testing.T, fd, flags, pages int, old []int) []byte {
	memory, err := unix.Mmap(fd, 0, pages*pageSize, unix.PROT_READ|unix.PROT_WRITE, flags)
	check(t, err)
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE)
	for _, n := range old {
		memory[n*pageSize+7] = 0xee
	}
	return memory
}

func sharedBlock(t *testing.T, pages int, old []int, postcopy bool) block {
	fd, err := unix.MemfdCreate("ram", unix.MFD_CLOEXEC)
	check(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	check(t, unix.Ftruncate(fd, int64(pages*pageSize)))
	file := &ramblocks.Block{Memory: mapPages(t, fd, unix.MAP_SHARED, pages, old)}
	for _, n := range old {
		file.Extents = append(file.Extents, ramblocks.Extent{Offset: uint64(n * pageSize), Length: pageSize})
	}
	store := NewStore(Mapped(file, nil, postcopy), stream.Block{Size: uint64(pages * pageSize)}, pageSize, postcopy)
	return block{store, file.Memory, func() int {
		var stat unix.Stat_t
		check(t, unix.Fstat(fd, &stat))
		return int(stat.Blocks) * 512 / pageSize
	}}
}

func privateBlock(t *testing.T, pages int, old []int, postcopy bool) block {
	memory, self := mapPages(t, -1, unix.MAP_PRIVATE|unix.MAP_ANON, pages, old), proc.PID(os.Getpid()).Open()
	t.Cleanup(self.Close)
	reach, err := self.Memory()
	check(t, err)
	medium := &private{reach, uint64(uintptr(unsafe.Pointer(&memory[0]))), uint64(len(memory))}
	touched := func() (extents []ramblocks.Extent, pages int) {
		check(t, self.EachTouched(t.Context(), medium.address, medium.size, func(offset, length uint64) {
			extents, pages = append(extents, ramblocks.Extent{Offset: offset, Length: length}), pages+int(length/pageSize)
		}))
		return extents, pages
	}
	extents, _ := touched()
	store := NewStore(Found{Medium: medium, Extents: extents}, stream.Block{Size: medium.size}, pageSize, postcopy)
	return block{store, memory, func() int {
		_, pages := touched()
		return pages
	}}
}

func eachMedium(t *testing.T, test func(t *testing.T, newBlock func(t *testing.T, pages int, old []int, postcopy bool) block)) {
	t.Run("shared", func(t *testing.T) { test(t, sharedBlock) })
	t.Run("private", func(t *testing.T) { test(t, privateBlock) })
}

func TestMemoryEndsAsAFreshOneWouldAndKeepsItsHolesUnlessPostcopyMayFollow(t *testing.T) {
	eachMedium(t, func(t *testing.T, newBlock func(*testing.T, int, []int, bool) block) {
		const pages = 200
		for seed := range uint64(50) {
			random, postcopy := rand.New(rand.NewPCG(seed, 0)), seed%2 == 1
			old := random.Perm(pages)[:pages/3]
			b := newBlock(t, pages, old, postcopy)
			check(t, b.Sweep(t.Context()))
			want, existing := make([]byte, pages*pageSize), slices.Clone(old)
			for range 20 {
				first := random.IntN(pages)
				count := min(1+random.IntN(70), pages-first)
				offset := uint64(first * pageSize)
				switch random.IntN(3) {
				case 0:
					page := bytes.Repeat([]byte{byte(1 + random.IntN(255))}, pageSize)
					check(t, b.apply(rdmaproto.OpStaged, offset, pageSize, page))
					copy(want[offset:], page)
					existing = append(existing, first)
				case 1:
					check(t, b.apply(rdmaproto.OpDelta, offset, 3, []byte{3, 1, 0x55}))
					want[offset+3], existing = 0x55, append(existing, first)
				default:
					check(t, b.apply(rdmaproto.OpZero, offset, uint64(count*pageSize), nil))
					clear(want[offset:][:count*pageSize])
					for n := first; n < first+count && postcopy; n++ {
						existing = append(existing, n)
					}
				}
			}
			slices.Sort(existing)
			if got, want := b.existing(), len(slices.Compact(existing)); got != want {
				t.Errorf("seed %d: %d pages exist, not %d", seed, got, want)
			}
			if !bytes.Equal(b.memory, want) {
				t.Errorf("seed %d: the memory differs from the model", seed)
			}
		}
	})
}

func TestAZeroPageClearsWhatWasThereWithoutASweep(t *testing.T) {
	eachMedium(t, func(t *testing.T, newBlock func(*testing.T, int, []int, bool) block) {
		b := newBlock(t, 130, []int{0, 63, 64, 65, 129}, false)
		check(t, b.apply(rdmaproto.OpZero, 0, 129*pageSize, nil))
		if at := bytes.IndexByte(b.memory, 0xee); at/pageSize != 129 {
			t.Errorf("the first old byte is at %d, and only the last page was to keep one", at)
		}
	})
}

func TestAnOperationTakesOnlyWholePagesOfTheBlock(t *testing.T) {
	b := sharedBlock(t, 4, nil, false)
	for _, r := range [][2]uint64{{1, pageSize}, {0, 1}, {4 * pageSize, pageSize}, {pageSize, 4 * pageSize}, {1<<64 - pageSize, 2 * pageSize}} {
		if b.apply(rdmaproto.OpWritten, r[0], r[1], nil) == nil {
			t.Errorf("%d bytes at %#x were taken", r[1], r[0])
		}
	}
}

func TestAFrameWithMorePiecesThanOneCallTakesIsWrittenWhole(t *testing.T) {
	const pieces = 2100
	b := privateBlock(t, 2*pieces, nil, false)
	frame, want := new(rdmaproto.Frame), make([]byte, len(b.memory))
	for n := range pieces {
		page := bytes.Repeat([]byte{byte(1 + n%255)}, pageSize)
		frame.Ops = append(frame.Ops, rdmaproto.Op{Kind: rdmaproto.OpStaged, Offset: uint64(2 * n * pageSize), Length: pageSize})
		frame.Payload = append(frame.Payload, page...)
		copy(want[2*n*pageSize:], page)
	}
	if check(t, new(Writer).Apply(frame, []*Store{b.Store})); !bytes.Equal(b.memory, want) {
		t.Error("the memory differs from the frame")
	}
}

func TestAShortWriteFails(t *testing.T) {
	b := privateBlock(t, 2, nil, false)
	check(t, unix.Mprotect(b.memory[pageSize:], unix.PROT_NONE))
	if b.apply(rdmaproto.OpStaged, 0, 2*pageSize, make([]byte, 2*pageSize)) == nil || b.Settle() == nil {
		t.Error("a block that has lost a page passes for whole")
	}
}
